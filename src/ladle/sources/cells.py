"""What a column of a table becomes in NumPy. Arrow's arrays are the way there."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.sources.formats.extras import require

OBJECT = np.dtype(object)
_SAMPLED = 256


class Cell(NamedTuple):
    """One row of a column. The fixed ones are equal to the `_layout` of an `Array`."""

    dtype: np.dtype[Any]
    # For objects, a word: "text" (str, bytes or None), "ragged" (arrays) or "python" (all else).
    shape: Any = ()

    @property
    def is_fixed(self) -> bool:
        return not isinstance(self.shape, str)

    @property
    def gathers(self) -> bool:
        """Whether a column needs no collation."""
        return self != PYTHON

    @property
    def nbytes(self) -> int:
        """The size of a row, or that of an object without its contents. It decides ids."""
        return self.dtype.itemsize * int(np.prod(self.shape)) if self.is_fixed else 64

    def handed_over(self, objects: NDArray[Any]) -> Any:
        """Return a column of objects as a batch holds it."""
        if self.shape != "ragged":
            return objects.tolist()
        return np.fromiter((row if row is None else row.copy() for row in objects), object)


TEXT, PYTHON = Cell(OBJECT, "text"), Cell(OBJECT, "python")


@cache
def arrow(module: str = "") -> Any:
    """Return pyarrow, or one of its modules."""
    return require(f"pyarrow.{module}".rstrip("."), "tables", "Reading tables")


def cell_of(kind: Any, gaps: bool, shape: tuple[int, ...] | None) -> Cell:
    """Choose for an Arrow type, given whether values are missing and the shape of all its lists."""
    types, (inner, depth) = arrow().types, innermost(kind)
    exact = types.is_integer(inner) or types.is_boolean(inner)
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
        return TEXT if _is_text(inner) else PYTHON
    if depth and shape is None:
        return Cell(dtype, "ragged") if depth == 1 else PYTHON
    if getattr(kind, "permutation", None):
        # A tensor whose axes are to be read in another order stays flat, rather than be scrambled.
        kind = kind.storage_type if kind.permutation != sorted(kind.permutation) else kind
    return Cell(dtype, tuple(getattr(kind, "shape", shape or ())) if depth else ())


def innermost(kind: Any) -> tuple[Any, int]:
    """Return the type of the values, within how many lists."""
    kind = getattr(kind, "storage_type", kind)
    if arrow().types.is_dictionary(kind):
        return innermost(kind.value_type)
    if not _is_list(kind):
        return kind, 0
    inner, depth = innermost(kind.value_type)
    return inner, depth + 1


def survey(array: Any) -> tuple[bool, tuple[int, ...] | None]:
    """Return whether values are missing, and the shape of the rows if they all have one."""
    array, compute = plain(array), arrow("compute")
    if not _is_list(array.type):
        return array.null_count > 0, ()
    lengths = compute.min_max(compute.list_value_length(array)).as_py()
    gaps, shape = survey(compute.list_flatten(array))
    if shape is None or array.null_count or not lengths["min"] or lengths["min"] != lengths["max"]:
        return gaps, None
    return gaps, (lengths["min"], *shape)


def to_numpy(array: Any, cell: Cell) -> NDArray[Any]:
    """Convert a column, without a copy where that can be. What would be lost is a ValueError."""
    pa = arrow()
    if isinstance(array, pa.ChunkedArray):
        chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.array([], array.type)]
        parts = [to_numpy(chunk, cell) for chunk in chunks]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
    if cell == PYTHON:
        return np.fromiter(array.to_pylist(), object, len(array))
    array = plain(array)
    if cell == TEXT:
        return np.asarray(_texts(array))
    if cell.shape == "ragged":
        return _ragged(array, cell.dtype)
    rows = len(array)
    if cell.shape:
        shape = survey(array)[1]
        if rows and (shape is None or np.prod(shape) != np.prod(cell.shape)):
            raise ValueError(f"its lists do not all have the shape {cell.shape}")
        while _is_list(array.type):
            array = plain(array.flatten())
    return _values(array, cell.dtype).reshape(rows, *cell.shape)


def _values(array: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    pa = arrow()
    if array.null_count and dtype.kind in "biu":
        raise ValueError(f"values are missing, which {dtype} cannot hold")
    if dtype.kind == "M" and pa.types.is_null(array.type):
        return np.full(len(array), "NaT", dtype)
    if dtype.kind not in "Mm" and array.type != (wanted := pa.from_numpy_dtype(dtype)):
        # To ask for a narrow float is to ask for rounding.
        array = array.cast(wanted, safe=dtype.kind != "f" or dtype.itemsize == 8)
    values: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    return values.astype(dtype, copy=False)


def _texts(array: Any) -> Any:
    if not _is_text(array.type):
        array = array.cast(arrow().large_string())
    if len(array[:_SAMPLED].unique()) > _SAMPLED // 2:
        return array.to_numpy(zero_copy_only=False)
    # Repeated values share one object, as they share their bytes in a file.
    coded = array.dictionary_encode("encode")
    return coded.dictionary.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()]


def _ragged(array: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    values = _values(plain(array.flatten()), dtype)
    ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy()).tolist()
    rows = (values[start:stop] for start, stop in zip([0, *ends], ends, strict=False))
    column = np.fromiter(rows, object, len(array))
    column[array.is_null().to_numpy(zero_copy_only=False)] = None
    return column


def plain(array: Any) -> Any:
    """Return the same values in a type that all of Arrow's functions take."""
    pa, kind = arrow(), array.type
    if hasattr(kind, "storage_type"):
        return plain(array.cast(kind.storage_type))
    if pa.types.is_dictionary(kind):
        return plain(array.cast(kind.value_type))
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return array.cast(pa.large_string() if kind == pa.string_view() else pa.large_binary())
    return array


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_text(kind: Any) -> bool:
    names = "string", "large_string", "string_view", "binary", "large_binary", "binary_view"
    return any(getattr(arrow().types, f"is_{name}")(kind) for name in (*names, "fixed_size_binary"))
