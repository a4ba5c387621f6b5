"""Reads one column of a data frame or an Arrow table."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._warnings import warn
from ladle.orders.blocks import Stretches
from ladle.sources.memory.array import Array, plain_bytes
from ladle.sources.memory.dataset import Dataset
from ladle.sources.reader import Gather, Reader
from ladle.sources.schema.arrow_forms import form_of_column, form_of_type
from ladle.sources.schema.arrow_types import (
    arrow,
    check_nesting,
    innermost,
    plain,
    survey,
)
from ladle.sources.schema.casts import Lose, check_python_values
from ladle.sources.schema.column_type import (
    PYTHON,
    TEXT,
    ColumnType,
    column_type_of,
    to_numpy,
    to_ragged,
)
from ladle.sources.schema.forms import RECORDS, Form, Forms
from ladle.sources.schema.ragged import Ragged
from ladle.sources.traits import Traits

# A column in several chunks is copied into one, which is quicker to read, up to this size.
_JOINED_UP_TO = 2**28


def pandas_column(column: Any, name: str) -> Reader:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        values = column.to_numpy()
        return NumpyColumn(values, form_of_type(ColumnType(values.dtype)))
    try:
        array = arrow().array(column, from_pandas=True)
    except (ImportError, ValueError, TypeError, OverflowError, NotImplementedError):
        if column.dtype.kind != "O":
            raise
        return _objects(column.tolist())
    return arrow_column(array, name)


def polars_column(column: Any, name: str) -> Reader:
    arrow()
    if column.dtype == sys.modules["polars"].Object:
        # Arrow would be given the addresses of the objects.
        return _objects(column.to_list())
    return arrow_column(column.to_frame().to_arrow().column(0), name)


def _objects(values: list[Any]) -> Reader:
    """Read a column of Python objects for which Arrow has no type."""
    arrays = all(isinstance(value, np.ndarray) for value in values)
    if arrays and len({value.shape for value in values}) > 1:
        return Dataset(values, Form("ragged"))
    items = (value[0] for value in values if isinstance(value, list) and value)
    return Dataset(values, RECORDS if isinstance(next(items, None), (dict, tuple)) else None)


def _nbytes(column: Any) -> int:
    try:
        return int(column.nbytes)
    except TypeError:
        # Older releases of pyarrow cannot measure the view types. This counts whole buffers.
        return int(column.get_total_buffer_size())


def arrow_column(column: Any, name: str, joined_up_to: int = _JOINED_UP_TO) -> Reader:
    """Return a reader of an Arrow column, and warn if its values cannot be read exactly."""
    check_nesting(column.type, name)
    joins = _nbytes(column) <= joined_up_to or len(_chunks(column)) == 1
    seen = survey(column)
    column_type, losses = column_type_of(column.type, seen.gaps, seen.shape()), list[str]()
    source: Reader
    try:
        if column_type.is_fixed and joins:
            values = to_numpy(column, column_type, losses.append)
            source = NumpyColumn(values, form_of_type(column_type, column.type))
        else:
            source = ArrowColumn(column, column_type, joins, losses.append)
        if column_type == PYTHON:
            check_python_values(column, losses.append)
        elif column_type.shape == "ragged" and innermost(column.type)[0] != _arrow_type(
            column_type
        ):
            # Rows are cast as they are read. Cast them once here, to report any loss up front.
            for chunk in _chunks(column):
                to_ragged(chunk, column_type.dtype, losses.append)
    except ValueError as error:
        raise ValueError(
            f"{name} does not fit {column_type.dtype}: {error}. "
            "Fill in its missing values, or drop it."
        ) from None
    if losses:
        warn(
            f"{name} is not read exactly: {losses[0]}. To keep every digit, cast the column to "
            "integers or to text."
        )
    return source


def _arrow_type(column_type: ColumnType) -> Any:
    return arrow().from_numpy_dtype(column_type.dtype)


def _ignore_loss(loss: str) -> None:
    """Ignore a loss of precision, which was already reported when the column was opened."""


class NumpyColumn(Array):
    """A column of a table that is one NumPy array."""

    stored_name = "Array"

    def __init__(self, array: NDArray[Any], form: Form) -> None:
        super().__init__(array)
        self._form = form

    def forms(self) -> Forms:
        return self._form


class ArrowColumn(Reader):
    """Reads a column that stays in Arrow's memory, so that workers share it.

    Rows are converted when they are read. `arrow_column` makes it for any column that does not
    become one NumPy array.
    """

    keeps_offsets = False

    def __init__(self, column: Any, column_type: ColumnType, joins: bool, lose: Lose) -> None:
        self._column_type, chunks = column_type, _chunks(column)
        self._form = (
            form_of_column(column)
            if column_type == PYTHON
            else form_of_type(column_type, column.type)
        )
        if column_type == TEXT:
            chunks = list(map(plain, chunks))
        if len(chunks) > 1 and joins:
            chunks = [arrow().concat_arrays(chunks)]
        self._chunks = (
            [to_numpy(own, column_type, lose) for own in chunks] if column_type.is_fixed else chunks
        )
        self._runs = Stretches(list(map(len, chunks)))
        self.traits = Traits(layout=column_type if column_type.gathers else None, bulk=True)

    def forms(self) -> Forms:
        return self._form

    def pads_by_column(self) -> bool:
        return True

    def keeping_offsets(self) -> Self:
        reader = copy.copy(self)
        reader.keeps_offsets = True
        return reader

    def __len__(self) -> int:
        return self._runs.total

    def read(self, index: int) -> Any:
        return self.read_many([index])[0]

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        return list(self._gather(np.array(ids, np.int64)))

    def gatherer(self) -> Gather:
        return self._offsets_gatherer() if self.keeps_offsets else self._gather

    def _offsets_gatherer(self) -> Gather:
        dtype, find = self._column_type.dtype, self._runs.find
        if self._column_type.shape != "ragged":
            return self._gather
        parts = [to_ragged(chunk, dtype, _ignore_loss) for chunk in self._chunks]
        owners = np.concatenate([part.owners[:1] for part in parts])
        _, starts, lengths = Ragged.joined(parts).arrays
        return lambda ids: Ragged(dtype, owners[find(ids)], starts[ids], lengths[ids])

    def _gather(self, ids: Ids) -> Any:
        chunks, column_type = self._chunks, self._column_type
        # Arrow's `take` does not know every nested type.
        if len(chunks) == 1 and column_type != PYTHON:
            rows = chunks[0].take(ids, axis=0) if column_type.is_fixed else chunks[0].take(ids)
        else:
            # Arrow's own `take` would join all the chunks first.
            owners = self._runs.find(ids)
            places = zip(owners.tolist(), (ids - self._runs.starts[owners]).tolist(), strict=True)
            if column_type.is_fixed:
                return np.array([chunks[owner][row] for owner, row in places], column_type.dtype)
            if column_type.shape != "ragged":
                return [chunks[owner][row].as_py() for owner, row in places]
            rows = arrow().concat_arrays([chunks[owner].slice(row, 1) for owner, row in places])
        if column_type.is_fixed:
            return rows
        column = to_numpy(rows, column_type, _ignore_loss)
        return column.tolist() if column_type == TEXT else column

    def cache_identity(self) -> list[Any]:
        return [self._chunks]

    def probe(self, index: int) -> bytes:
        row = self._gather(np.array([index]))
        if self._column_type.is_fixed:
            return Array(row).probe(0)
        return plain_bytes(row[0].tolist() if isinstance(row[0], np.ndarray) else row[0])

    def __repr__(self) -> str:
        own = self._column_type
        return f"{own.dtype if own.is_fixed else own.shape}[{len(self)}]"


def _chunks(column: Any) -> list[Any]:
    return [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]
