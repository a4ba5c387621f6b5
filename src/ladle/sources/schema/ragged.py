"""Holds rows of varying length as offsets into the arrays that hold their values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._native import kernel

# The start of a row that is missing. Its length is 0.
MISSING = -1


class Ragged:
    """Rows of varying length. Selecting or concatenating rows copies no values.

    Table readers gather it, and `Pad` copies its rows straight into the padded batch. It supports
    indexing and `np.concatenate`, which is all that the joining of batches needs.

    Attributes:
        dtype: the type of the values.
        owners: for each row, a memoryview of the buffer that holds its values.
        starts: where each row starts in its buffer, counted in values.
        lengths: how many values each row has.
    """

    def __init__(
        self, dtype: np.dtype[Any], owners: NDArray[Any], starts: Ids, lengths: Ids
    ) -> None:
        self.dtype, self.owners, self.starts, self.lengths = dtype, owners, starts, lengths

    @classmethod
    def of(cls, values: NDArray[Any], lengths: Ids, missing: NDArray[np.bool_]) -> "Ragged":
        """Return the rows that lie end to end in `values`."""
        owners = np.empty(len(lengths), object)
        owners.fill(np.ascontiguousarray(values).view(np.uint8).data)
        return cls(values.dtype, owners, np.where(missing, MISSING, _starts(lengths)), lengths)

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        if len(parts) == 1:
            return parts[0]
        return cls(
            parts[0].dtype, *map(np.concatenate, zip(*(p.arrays for p in parts), strict=True))
        )

    @property
    def arrays(self) -> tuple[NDArray[Any], Ids, Ids]:
        return self.owners, self.starts, self.lengths

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum()) * self.dtype.itemsize

    def objects(self) -> NDArray[Any]:
        """Return an object array with an array in new memory for each row, or None."""
        values, ends = self.values(), np.cumsum(self.lengths).tolist()
        rows = (values[start:stop] for start, stop in zip([0, *ends], ends, strict=False))
        column = np.fromiter(rows, object, len(self))
        column[self.starts == MISSING] = None
        return column

    def copy_to(self, out: NDArray[Any], places: Ids) -> None:
        """Copy each row to its place in a contiguous array, counted in values."""
        if kernel is not None:
            spans = self.starts.ravel(), self.lengths.ravel(), places.ravel()  # contiguous
            kernel.copy_spans(self.owners.tolist(), *spans, out, self.dtype.itemsize)
            return
        names = np.fromiter(map(id, self.owners), np.int64, len(self))
        for first in np.unique(names, return_index=True)[1]:
            rows = np.flatnonzero(names == names[first])
            lengths = self.lengths[rows]
            steps = np.arange(lengths.sum()) - np.repeat(_starts(lengths), lengths)
            values = np.frombuffer(self.owners[first], self.dtype)
            taken = values.take(np.repeat(self.starts[rows], lengths) + steps)
            out.reshape(-1)[np.repeat(places[rows], lengths) + steps] = taken

    def copy(self) -> "Ragged":
        """Return the same rows in a buffer that holds nothing else."""
        return Ragged.of(self.values(), self.lengths, self.starts == MISSING)

    def values(self) -> NDArray[Any]:
        """Return the values of all the rows, end to end in new memory."""
        values = np.empty(int(self.lengths.sum()), self.dtype)
        self.copy_to(values, _starts(self.lengths))
        return values

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int):
            return self[[rows]].objects()[0]
        return Ragged(self.dtype, *(own[rows] for own in self.arrays))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.joined(args[0]) if function is np.concatenate else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle only these rows' values, and not the blocks that they lie in.
        return Ragged.of, (self.values(), self.lengths.copy(), self.starts == MISSING)


def _starts(lengths: Ids) -> Ids:
    starts: Ids = np.cumsum(lengths) - lengths
    return starts
