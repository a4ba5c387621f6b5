"""Finds where the history of each series ends: at its last point that has a target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.windows.sliding import Sliding

# Points looked at in one go, unless there are more series than this.
_BLOCK = 2**17


def history_ends(targets: Sequence[Sliding], begins: Ids, ends: Ids) -> Ids:
    """Move each of `ends` back past trailing points without any target, but not past `begins`."""
    ends, width = ends.copy(), 1
    searching = np.flatnonzero(ends > begins)
    while len(searching):
        # Each round looks twice as far, so the cost follows the number of points passed over.
        width = max(1, min(2 * width, _BLOCK // len(searching)))
        firsts = begins[searching, None]
        points = np.maximum(ends[searching, None] + np.arange(-width, 0), firsts)
        blank = [is_missing(column.take(points.ravel())) for column in targets]
        known = ~np.all([own.reshape(*points.shape, -1).all(axis=2) for own in blank], axis=0)
        found = known.any(axis=1)
        ends[searching] = np.where(found, (points * known).max(axis=1) + 1, points[:, 0])
        searching = searching[~found & (ends[searching] > firsts[:, 0])]
    return ends


def is_missing(values: NDArray[Any]) -> Any:
    """Tell, for each value, whether it is NaN, NaT, None, pandas's NA or empty text."""
    if values.dtype == object:
        return np.fromiter(map(_is_missing_object, values.flat), bool).reshape(values.shape)
    return values == "" if values.dtype.kind in "UT" else values != values


def _is_missing_object(value: Any) -> bool:
    if value is None or isinstance(value, str):
        return not value
    if isinstance(value, np.ndarray):
        return False
    try:
        return bool(value != value)
    except TypeError:  # pandas.NA is neither equal nor unequal to itself
        return True
