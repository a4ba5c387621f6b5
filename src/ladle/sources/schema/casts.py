"""Casts a column's values from Arrow to NumPy, and reports whatever a cast loses.

A value that does not fit is a ValueError. One that is only rounded is reported to `lose`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.sources.schema.arrow_types import EXACT_UP_TO, arrow, is_list, is_text, plain

# A callback that is told what a cast has lost, as in "its times are cut to datetime64[s]".
Lose = Callable[[str], None]

# A decimal with up to this many digits survives a round trip through float64.
FLOAT_DIGITS = 15


def cast(array: Any, dtype: np.dtype[Any], lose: Lose) -> NDArray[Any]:
    """Return an Arrow array of single values as a NumPy array of `dtype`."""
    pa, kind = arrow(), array.type
    if array.null_count and dtype.kind in "biu":
        raise ValueError(f"values are missing, which {dtype} cannot hold")
    if dtype.kind in "Mm":
        return _times(array, dtype, lose)
    if kind == (wanted := pa.from_numpy_dtype(dtype)):
        return np.asarray(array.to_numpy(zero_copy_only=False), dtype)
    if dtype.kind == "b" and not is_text(kind):
        numbers = cast(array, np.dtype(np.float64), lose)
        if (odd := numbers[(numbers != 0) & (numbers != 1)]).size:
            raise ValueError(f"it holds {odd[0]:g}, which is neither 0 nor 1")
        return numbers.astype(dtype)
    if dtype.kind == "f" and dtype.itemsize < 8:
        # Allow rounding, which a narrow float implies, but refuse an overflow to infinity.
        values = np.asarray(array.cast(wanted, safe=False).to_numpy(zero_copy_only=False), dtype)
        if (infinite := np.isinf(values)).any():
            wide = array.filter(infinite).cast(pa.float64(), safe=False).to_numpy()
            if (finite := wide[np.isfinite(wide)]).size:
                raise ValueError(f"it holds {finite[0]:g}, which would become infinite")
        return values
    values = np.asarray(array.cast(wanted).to_numpy(zero_copy_only=False), dtype)
    if dtype.kind == "f" and pa.types.is_decimal(kind) and kind.precision > FLOAT_DIGITS:
        _check_decimals(array, values, lose)
    return values


def retimed(times: NDArray[Any], dtype: np.dtype[Any], lose: Lose) -> NDArray[Any]:
    """Return times or durations in another unit."""
    if times.dtype == dtype:
        return times
    if times.dtype.kind != dtype.kind:
        raise ValueError(f"it holds {times.dtype}")
    finer = np.can_cast(times.dtype, dtype, "safe")
    try:
        values = times.astype(dtype)
        changed = values.astype(times.dtype).view(np.int64) != times.view(np.int64)
    except OverflowError:
        raise ValueError(f"it holds times beyond the range of {dtype}") from None
    if changed.any():
        first = times[changed][0]
        if finer:
            raise ValueError(f"it holds {first}, which is beyond the range of {dtype}")
        lose(f"its times are cut to {dtype}, as {first} is to {values[changed][0]}")
    return values


def check_python_values(array: Any, lose: Lose) -> None:
    """Report what `to_pylist` would lose: Python's time of day has no nanoseconds."""
    pa, compute = arrow(), arrow("compute")
    if not has_nanoseconds(array.type):
        return
    array = plain(array)
    if isinstance(array, pa.ChunkedArray):
        inner = array.chunks
    elif pa.types.is_struct(array.type):
        inner = array.flatten()
    elif pa.types.is_map(array.type):
        inner = [array.values]
    elif is_list(array.type, views=True):
        inner = [compute.list_flatten(array)]
    else:
        inner = []
        if array.type == pa.time64("ns") and (array.drop_null().cast("i8").to_numpy() % 1000).any():
            lose("its times of day are cut to microseconds")
    for own in inner:
        check_python_values(own, lose)


def has_nanoseconds(kind: Any) -> bool:
    """Tell whether a type contains a time of day in nanoseconds, at any depth."""
    return "time64[ns]" in str(kind)


def _times(array: Any, dtype: np.dtype[Any], lose: Lose) -> NDArray[Any]:
    pa = arrow()
    if array.null_count == len(array):
        return np.full(len(array), "NaT", dtype)
    if is_text(array.type):
        # Without a unit, NumPy takes the finest that the text spells out.
        values = array.to_numpy(zero_copy_only=False)
        return retimed(values.astype("M8" if dtype.kind == "M" else dtype), dtype, lose)
    if pa.types.is_temporal(array.type) and not pa.types.is_time(array.type):
        return retimed(array.to_numpy(zero_copy_only=False), dtype, lose)
    if pa.types.is_time(array.type):
        raise ValueError("it holds times of day")
    # A number counts the units that were asked for.
    if pa.types.is_floating(array.type):
        numbers = array.to_numpy(zero_copy_only=False)
        array = pa.array(np.trunc(numbers), from_pandas=True)
        if (np.abs(numbers - np.trunc(numbers)) > 0).any():
            lose(f"its fractions are cut off, to make {dtype}")
    counts: NDArray[Any] = array.cast("i8").fill_null(np.iinfo(np.int64).min).to_numpy()
    return counts.view(dtype)


def _check_decimals(array: Any, values: NDArray[Any], lose: Lose) -> None:
    compute, scale = arrow("compute"), array.type.scale
    limit = EXACT_UP_TO if scale <= 0 else 10.0 ** (FLOAT_DIGITS - scale)
    long = array.filter(np.abs(values) >= limit)
    if scale > 0 and len(long):
        # Leading and trailing zeros do not count as digits that could be lost.
        digits = compute.replace_substring(long.cast("string"), ".", "")
        pattern = rf"[1-9]\d{{{FLOAT_DIGITS - 1},}}[1-9]"
        long = long.filter(compute.match_substring_regex(digits, pattern))
    if len(long):
        lose(f"its decimals, such as {long[0]}, have more digits than float64 keeps")
