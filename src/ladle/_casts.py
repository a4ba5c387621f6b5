"""Combines values of different types into one array without changing any value.

By default, NumPy rounds large integers to floats, turns numbers into text, wraps dates that do
not fit a finer unit, and drops masks and trailing NULs.
"""

import math
import sys
import warnings
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

_EXACT_IN_FLOAT64 = 2**53
# Values checked in one go, so that a long memory map needs little scratch memory.
_BLOCK = 2**17
_FAMILIES = {"U": "text", "T": "text", "S": "bytes", "M": "dates", "m": "durations", "O": "objects"}
_INTEGERS = (int, np.integer, np.bool_)
_DTYPE = attrgetter("dtype")


class Loss(ValueError):
    """A conversion would change a value. `part` is the index of its array, and `row` its row."""

    def __init__(self, message: str, part: int = 0, row: int = 0) -> None:
        super().__init__(message)
        self.part, self.row = part, row


def is_masked(value: Any) -> bool:
    """Tell whether `value` is a masked array that hides at least one value."""
    ma = sys.modules.get("numpy.ma")
    if ma is None or not isinstance(value, getattr(ma, "MaskedArray", ())):
        return False
    # By its bytes, because the mask of a record array has no `any`.
    return b"\1" in ma.getmask(value).tobytes()


def unmasked(value: Any) -> NDArray[Any]:
    """Return `np.asarray(value)`, unless that would uncover masked values."""
    if type(value) is not np.ndarray and is_masked(value):
        raise Loss("It holds masked values, whose mask would be lost. Use .filled(value).")
    return np.asarray(value)


def whole_numbers(values: Sequence[int]) -> NDArray[Any]:
    """Return Python's ints as the first of int64, uint64 and object that holds them all."""
    try:
        return np.fromiter(values, np.int64, len(values))
    except OverflowError:
        return np.array(values, _whole_type(min(values), max(values)))


def exact_array(values: Any) -> NDArray[Any]:
    """Return a nested list, an array or a table's column as an array, or raise `Loss`.

    Whole numbers stay whole. Text that NumPy would change becomes an array of objects.
    """
    if not isinstance(values, (list, tuple)):
        array = unmasked(values)
        if array.dtype.kind == "f" and array.ndim == 1 and not isinstance(values, np.ndarray):
            _check_column(values, array)
        return array
    items, kinds = values, set(map(type, values))
    if kinds == {int}:
        return whole_numbers(values)
    if kinds == {float}:
        return np.fromiter(values, np.float64, len(values))
    _check_masks(items, kinds)
    array = np.array(values)
    for _ in range(array.ndim - 1):
        items = list(chain.from_iterable(items))
        kinds = set(map(type, items))
        _check_masks(items, kinds)
    if array.dtype.kind in "biu" or not array.size or kinds == {float}:
        return array
    return _corrected(array.ravel(), items, kinds).reshape(array.shape)


def named_array(name: str, values: Any) -> NDArray[Any]:
    """Return `exact_array(values)` for the argument `name`, which an error then names."""
    try:
        return exact_array(values)
    except Loss as loss:
        raise ValueError(f"{name} cannot be read as it is. {loss}") from None


def stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stack arrays of one shape and of any types. The `row` of a `Loss` is the array at fault."""
    groups: dict[np.dtype[Any], list[int]] = {}
    for row, array in enumerate(arrays):
        groups.setdefault(array.dtype, []).append(row)
    parts = [
        (np.stack if dtype.hasobject else np.array)([arrays[row] for row in rows])
        for dtype, rows in groups.items()
    ]
    places = list(groups.values())
    try:
        result = np.empty((len(arrays), *arrays[0].shape), exact_type(parts))
    except Loss as loss:
        raise Loss(str(loss), row=places[loss.part][loss.row]) from None
    for rows, part in zip(places, parts, strict=True):
        result[rows] = part
    return result


def exact_type(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """Like `promoted_type`, but a mix of signed and unsigned integers never becomes float."""
    dtypes = {array.dtype for array in arrays}
    if all(dtype.kind in "biu" for dtype in dtypes) and np.result_type(*dtypes).kind == "f":
        ends = [
            int(end) for array in arrays for end in (array.min(initial=0), array.max(initial=0))
        ]
        return _whole_type(min(ends), max(ends))
    return promoted_type(arrays)


def promoted_type(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """Return the type that NumPy gives arrays together, or raise `Loss` if a value would change."""
    dtype = first = arrays[0].dtype
    for part, array in enumerate(arrays):
        if array.dtype == first:
            continue
        families = {_family(dtype), _family(array.dtype)}
        try:
            # As objects, dates in fine units would become plain integers.
            if len(families) > 1 and (
                "objects" not in families or families & {"dates", "durations"}
            ):
                raise TypeError
            dtype = np.result_type(dtype, array.dtype)
        except (TypeError, OverflowError):
            message = f"No one type holds both {first} and {array.dtype}. Convert them to one."
            raise Loss(message, part) from None
    for part, array in enumerate(arrays):
        if (found := first_changed(array, dtype)) is not None:
            raise Loss(_would_change(found[1], array.dtype, dtype), part, found[0])
    return dtype


def first_changed(array: NDArray[Any], dtype: np.dtype[Any]) -> tuple[int, Any] | None:
    """Return the row and the value of the first integer or time that `dtype` cannot hold."""
    if array.dtype == dtype or not array.size:
        return None
    if array.dtype.names and dtype.names:
        fields = (first_changed(array[name], dtype[name]) for name in dtype.names)
        return next(filter(None, fields), None)
    if not _may_change(array.dtype, dtype):
        return None
    array = np.atleast_1d(array)
    step = max(1, _BLOCK // math.prod(array.shape[1:]))
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if (changed := _changed(block, dtype)).any():
            place = np.unravel_index(changed.argmax(), block.shape)
            return start + int(place[0]), block[place]
    return None


def warn_of_rounding(array: NDArray[Any], dtype: np.dtype[Any], remedy: str) -> bool:
    """Warn and return True if a narrower float would change very large or very small values."""
    if array.dtype.kind not in "fc" or dtype.kind not in "fc" or np.can_cast(array.dtype, dtype):
        return False
    limits, sizes = np.finfo(dtype), np.abs(array)
    whole_up_to = 2 ** (limits.nmant + 1)
    extreme = array[(sizes > whole_up_to) | ((sizes < limits.smallest_subnormal) & (sizes > 0))]
    with np.errstate(all="ignore"):
        if not extreme.size or (extreme.astype(dtype) == extreme).all():
            return False
    # The text names no value, so that Python's filter shows it once.
    warnings.warn(
        f"Values of {array.dtype} change as they become {dtype}, which rounds numbers above "
        f"{whole_up_to:,}, such as ids and times, and holds none below "
        f"{limits.smallest_subnormal:.0e}. {remedy}",
        stacklevel=2,
    )
    return True


def _whole_type(least: int, most: int) -> np.dtype[Any]:
    if least >= -(2**63) and most < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.uint64 if least >= 0 and most < 2**64 else object)


def _family(dtype: np.dtype[Any]) -> str:
    return "records" if dtype.names else _FAMILIES.get(dtype.kind, "numbers")


def _would_change(value: Any, own: object, dtype: object) -> str:
    return (
        f"The {own} {value} would change as {dtype}, the type that the values beside it call for. "
        "Convert them to one type, or keep them in separate fields."
    )


def _may_change(own: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    if own.kind in "iu" and dtype.kind in "fc":
        return bool(8 * own.itemsize > np.finfo(dtype).nmant + 1)
    if own.kind in "iu" and dtype.kind in "iu":
        return not np.can_cast(own, dtype)
    return own.kind in "Mm" or (own.kind in "biufc" and dtype.kind in "US")


def _changed(values: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    with np.errstate(all="ignore"):
        if dtype.kind in "US":  # from numbers, in a field of records
            return np.ones(values.shape, bool)
        if dtype.kind in "Mm":
            changed = (values.astype(dtype).astype(values.dtype) != values) & ~np.isnat(values)
        elif dtype.kind in "iu":
            changed = values.astype(dtype) != values
        else:
            # Some processors clamp a float that is too large, so a round trip can hide the change.
            cast = values.astype(dtype).real
            too_large = cast >= np.float64(np.iinfo(values.dtype).max + 1)
            changed = (cast.astype(values.dtype) != values) | too_large
    return changed


def _check_masks(items: Sequence[Any], kinds: set[type]) -> None:
    for kind in kinds:
        if kind is not np.ndarray and issubclass(kind, np.ndarray):
            for item in filter(is_masked, items):
                unmasked(item)


def _check_column(column: Any, floats: NDArray[Any]) -> None:
    """Check a pandas, Polars or Arrow column, whose integers become floats if it has a null."""
    kind = getattr(column, "dtype", None) or getattr(column, "type", None)
    if "int" in str(kind).lower() and (np.abs(floats) >= _EXACT_IN_FLOAT64).any():
        items = column.to_pylist() if hasattr(column, "to_pylist") else list(column)
        try:
            _check_integers(floats, items)
        except Loss as loss:
            raise Loss(
                f"The integer {items[loss.row]} would change as {floats.dtype}, which a column "
                "with missing values becomes. Fill those in."
            ) from None


def _check_integers(floats: NDArray[Any], items: Sequence[Any]) -> None:
    for place in np.flatnonzero(np.abs(floats) >= _EXACT_IN_FLOAT64).tolist():
        item = items[place]
        item = item.item() if hasattr(item, "item") else item
        if isinstance(item, int) and item != int(floats[place].real):
            raise Loss(_would_change(item, "integer", floats.dtype), row=place)


def _corrected(flat: NDArray[Any], items: Sequence[Any], kinds: set[type]) -> NDArray[Any]:
    """Return `flat`, NumPy's array of `items`, if it is exact. Otherwise build one that is."""
    kind = flat.dtype.kind
    if kinds == {int, float} and kind == "f" and max(map(abs, items)) < _EXACT_IN_FLOAT64:
        return flat
    if (
        kind in "fO"
        and all(issubclass(own, _INTEGERS) for own in kinds)
        and np.timedelta64 not in kinds
    ):
        return whole_numbers(list(map(int, items)))
    if kind in "fc" and not all(issubclass(own, (float, np.inexact)) for own in kinds):
        _check_integers(flat, items)
    elif kind in "US":
        text = all(issubclass(own, str if kind == "U" else bytes) for own in kinds)
        if not text or sum(map(len, items)) != np.strings.str_len(flat).sum():
            return np.fromiter(items, object, len(items))
    elif kind in "MmV":
        if len(kinds) > 1:
            return np.fromiter(items, object, len(items))
        if len(set(map(_DTYPE, items))) > 1:
            return stacked(list(map(np.asarray, items)))
    return flat
