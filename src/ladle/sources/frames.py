"""Data frames and Arrow tables, as a dict of columns."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.sources.array import Array, plain_bytes
from ladle.sources.base import Gather, Source
from ladle.sources.cells import TEXT, Cell, arrow, cell_of, plain, survey, to_numpy
from ladle.sources.dataset import Dataset

# A column in several chunks is copied into one, which is quicker to read, up to this size.
_JOINED_UP_TO = 2**28


def is_a(data: Any, module: str, *names: str) -> bool:
    """Tell whether `data` is of one of a library's classes, without importing the library."""
    return isinstance(data, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def frame_columns(data: Any, name: str) -> dict[Any, Source] | None:
    """Return the columns of a frame or a table, and None for anything else."""
    convert: Callable[[Any, str], Source]
    if is_a(data, "polars", "DataFrame"):
        arrow()
        data = data.to_arrow()
    if is_a(data, "pyarrow", "Table", "RecordBatch"):
        pairs, convert = list(zip(data.column_names, data.columns, strict=True)), arrow_column
    elif is_a(data, "pandas", "DataFrame"):
        pairs, convert = list(data.items()), series_column
    else:
        return None
    labels = [label for label, _ in pairs]
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise ValueError(f"{name} has two columns called {twice!r}. Rename one.")
    return {label: convert(column, f"{name}[{label!r}]") for label, column in pairs}


def series_column(column: Any, name: str) -> Source:
    """Read a pandas Series by position, whatever its index."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return Array(column.to_numpy())
    try:
        array = arrow().array(column, from_pandas=True)
    except (ImportError, ValueError, TypeError, OverflowError, NotImplementedError):
        if column.dtype.kind != "O":
            raise
        return Dataset(column.tolist())
    return arrow_column(array, name)


def arrow_column(column: Any, name: str, joined_up_to: int = _JOINED_UP_TO) -> Source:
    joins = column.nbytes <= joined_up_to or len(_chunks(column)) == 1
    cell = cell_of(column.type, *survey(column))
    try:
        if cell.is_fixed and joins:
            return Array(to_numpy(column, cell))
        return ArrowColumn(column, cell, joins)
    except ValueError as error:
        raise ValueError(
            f"{name} does not fit {cell.dtype}: {error}. Fill in its missing values, or drop it."
        ) from None


class ArrowColumn(Source):
    """A column that stays in Arrow's memory, so that workers share it, until rows are wanted."""

    _bulk = True

    def __init__(self, column: Any, cell: Cell, joins: bool) -> None:
        self._cell, chunks = cell, _chunks(column)
        if cell == TEXT:
            chunks = list(map(plain, chunks))
        if len(chunks) > 1 and joins:
            chunks = [arrow().concat_arrays(chunks)]
        self._chunks = [to_numpy(chunk, cell) for chunk in chunks] if cell.is_fixed else chunks
        self._starts = np.array(list(accumulate(map(len, chunks), initial=0)))
        self._layout = cell if cell.gathers else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _sample(self, index: int) -> Any:
        return self._samples([index])[0]

    def _samples(self, ids: list[int]) -> Sequence[Any]:
        return list(self._gather(np.array(ids, np.int64)))

    def _gatherer(self) -> Gather:
        return self._gather

    def _gather(self, ids: Ids) -> Any:
        chunks, cell = self._chunks, self._cell
        if len(chunks) == 1:
            rows = chunks[0].take(ids, axis=0) if cell.is_fixed else chunks[0].take(ids)
        else:
            # Arrow's own `take` would join all the chunks first.
            owners = self._starts.searchsorted(ids, "right") - 1
            places = zip(owners.tolist(), (ids - self._starts[owners]).tolist(), strict=True)
            if cell.is_fixed:
                return np.array([chunks[owner][row] for owner, row in places], cell.dtype)
            if cell.shape != "ragged":
                return [chunks[owner][row].as_py() for owner, row in places]
            rows = arrow().concat_arrays([chunks[owner].slice(row, 1) for owner, row in places])
        return rows if cell.is_fixed else cell.handed_over(to_numpy(rows, cell))

    def _made_of(self) -> list[Any]:
        return [self._chunks]

    def _probe(self, index: int) -> bytes:
        row = self._gather(np.array([index]))
        if self._cell.is_fixed:
            return Array(row)._probe(0)
        return plain_bytes(row[0].tolist() if isinstance(row[0], np.ndarray) else row[0])

    def __repr__(self) -> str:
        return f"{self._cell.dtype if self._cell.is_fixed else self._cell.shape}[{len(self)}]"


def _chunks(column: Any) -> list[Any]:
    return [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]
