"""Chooses the NumPy type of a table's column, and converts Arrow arrays to it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._warnings import warn
from ladle.sources.schema.arrow_types import (
    arrow,
    innermost,
    is_exact,
    is_list,
    is_text,
    plain,
    survey,
)
from ladle.sources.schema.casts import Lose, cast, check_python_values
from ladle.sources.schema.ragged import Ragged

__all__ = [
    "OBJECT",
    "PYTHON",
    "TEXT",
    "ColumnType",
    "arrow",
    "column_type_of",
    "to_numpy",
    "to_ragged",
]

OBJECT = np.dtype(object)
_SAMPLED = 256


class ColumnType(NamedTuple):
    """The dtype and shape of one row of a column. Table readers choose one for each column.

    It is *fixed* if `shape` is a tuple. A fixed one equals the `traits.layout` of an `Array` with
    such rows, so their batches can be joined.
    """

    dtype: np.dtype[Any]
    # If not fixed: "text" (str, bytes or None), "ragged" (arrays) or "python" (all else).
    shape: Any = ()

    @property
    def is_fixed(self) -> bool:
        return not isinstance(self.shape, str)

    @property
    def gathers(self) -> bool:
        """Whether a batch of this column can be gathered, with no collation."""
        return self != PYTHON

    @property
    def nbytes(self) -> int:
        """The bytes of one row, or a flat 64 if the type is not fixed. This decides ids."""
        return self.dtype.itemsize * int(math.prod(self.shape)) if self.is_fixed else 64


TEXT, PYTHON = ColumnType(OBJECT, "text"), ColumnType(OBJECT, "python")


def column_type_of(kind: Any, gaps: bool, shape: tuple[int, ...] | None) -> ColumnType:
    """Choose the column type for the Arrow type `kind`.

    `gaps` says whether values are missing. `shape` is the shape of its lists, or None if they vary.
    """
    types, (inner, depth) = arrow().types, innermost(kind)
    exact = is_exact(inner)
    if types.is_floating(inner) or (exact and not gaps):
        dtype = np.dtype(inner.to_pandas_dtype())
    elif exact or types.is_decimal(inner) or types.is_null(inner):
        dtype = np.dtype(np.float64)
    elif depth:
        return PYTHON
    elif types.is_timestamp(inner) or types.is_duration(inner):
        dtype = np.dtype(f"{'M' if types.is_timestamp(inner) else 'm'}8[{inner.unit}]")
    elif types.is_date(inner):
        dtype = np.dtype("M8[D]")
    else:
        return TEXT if is_text(inner) else PYTHON
    if depth and shape is None:
        return ColumnType(dtype, "ragged") if depth == 1 else PYTHON
    if getattr(kind, "permutation", None):
        # A tensor whose axes are to be read in another order stays flat, rather than be scrambled.
        kind = kind.storage_type if kind.permutation != sorted(kind.permutation) else kind
    # The first axis of a Hugging Face array may be of any length.
    declared = tuple(getattr(kind, "shape", [None]))
    return ColumnType(dtype, (shape or () if None in declared else declared) if depth else ())


def _warn(loss: str) -> None:
    warn(f"A column is not read exactly: {loss}. Give it another type.")


def to_numpy(array: Any, column_type: ColumnType, lose: Lose = _warn) -> NDArray[Any]:
    """Convert a column to NumPy, without a copy if possible.

    A value that does not fit raises ValueError. A value that is rounded is reported to `lose`.
    """
    pa = arrow()
    if isinstance(array, pa.ChunkedArray):
        chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.nulls(0, array.type)]
        parts = [to_numpy(chunk, column_type, lose) for chunk in chunks]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
    if column_type == PYTHON:
        check_python_values(array, lose)
        return np.fromiter(array.to_pylist(), object, len(array))
    array = plain(array)
    if column_type == TEXT:
        return np.asarray(_texts(array))
    if column_type.shape == "ragged":
        return to_ragged(array, column_type.dtype, lose).objects()
    rows = len(array)
    if column_type.shape:
        shape = survey(array).shape()
        # A tensor is stored as one flat list.
        if rows and shape not in (column_type.shape, (math.prod(column_type.shape),)):
            raise ValueError(f"its lists do not all have the shape {column_type.shape}")
        while is_list(array.type):
            array = plain(array.flatten())
    return cast(array, column_type.dtype, lose).reshape(rows, *column_type.shape)


def _texts(array: Any) -> Any:
    if not is_text(array.type):
        array = array.cast(arrow().large_string())
    if len(array[:_SAMPLED].unique()) > _SAMPLED // 2:
        return array.to_numpy(zero_copy_only=False)
    # Repeated values share one object, as they share their bytes in a file.
    coded = array.dictionary_encode("encode")
    return coded.dictionary.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()]


def to_ragged(array: Any, dtype: np.dtype[Any], lose: Lose = _warn) -> Ragged:
    """Convert a column of lists, with no Python work for each row, and no copy if possible."""
    pa = arrow()
    if isinstance(array, pa.ChunkedArray):
        return Ragged.joined([to_ragged(own, dtype, lose) for own in array.chunks or [pa.nulls(0)]])
    array, rows = plain(array), len(array)
    if array.null_count == rows:
        return Ragged.of(np.empty(0, dtype), np.zeros(rows, np.int64), np.ones(rows, bool))
    lengths = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    missing = array.is_null().to_numpy(zero_copy_only=False)
    return Ragged.of(cast(plain(array.flatten()), dtype, lose), lengths, missing)
