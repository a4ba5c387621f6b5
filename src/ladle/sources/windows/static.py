"""Reads the columns that have one value for each series."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.memory.array import Array
from ladle.sources.reader import Gather, Reader
from ladle.sources.schema.column_type import TEXT
from ladle.sources.traits import Traits
from ladle.sources.windows.grid import Grid
from ladle.sources.windows.history import is_missing
from ladle.sources.windows.sliding import Slicer, Sliding, by_range

# Values compared in one go, so that a long memory map needs little scratch memory.
_BLOCK = 2**17


class Static(Reader):
    """Reads the value that a column has throughout the series of each origin.

    A batch of text is a list, as it is from a table.
    """

    def __init__(self, name: Any, column: Sliding, grid: Grid) -> None:
        """Raise `ValueError`, with the column's `name`, if it varies within a series."""
        _check_constant(name, column, grid)
        self._bounds = np.unique(grid.points.bounds)
        values = column.take(self._bounds[:-1])
        layout: object = (values.dtype, values.shape[1:])
        if values.ndim == 1 and values.dtype.kind in "OUST":
            values = values.astype(object)
            absent = is_missing(values)
            values[absent] = [one if isinstance(one, str) else None for one in values[absent]]
            # Only collation knows what to make of other objects.
            layout = TEXT if set(map(type, values)) <= {str, bytes, type(None)} else None
        self._values, self._is_text = Array(values), layout is TEXT
        self.traits = Traits(layout=layout, in_memory=True)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def _series(self, origins: Any) -> Any:
        return self._bounds[1:].searchsorted(origins, "right")

    def read(self, index: int) -> Any:
        return self._values.read(self._series(index))

    def gatherer(self) -> Gather:
        gather = self._values.gatherer()
        if self._is_text:
            return lambda origins: gather(self._series(origins)).tolist()
        return lambda origins: gather(self._series(origins))

    def range_gatherer(self) -> Slicer:
        return by_range(self.gatherer())

    def cache_identity(self) -> list[Any]:
        return [self._values.array, self._bounds]

    def probe(self, index: int) -> bytes:
        return b"static:" + self._values.probe(self._series(index))

    def __repr__(self) -> str:
        return f"{self._values.array.dtype}{list(self._values.array.shape[1:])}"


def _check_constant(name: Any, column: Sliding, grid: Grid) -> None:
    """Compare neighbouring points. Those after a series' history may leave the column empty."""
    points, step = grid.points, max(1, _BLOCK // max(1, math.prod(column.shape[1:])))
    for first in range(0, len(points) - 1, step):
        values = column.take(np.arange(first, min(first + step + 1, len(points))))
        changes = _changes(values)
        later = changes + first + 1
        series = points.series(later)
        within = later > points.bounds[series]
        changes, later, series = changes[within], later[within], series[within]
        if len(wrong := np.flatnonzero(later < grid.ends[series])):
            place, point = changes[wrong[0]], int(later[wrong[0]])
            raise ValueError(
                f"The static column {name!r} varies within a series: it is "
                f"{values[place]!s:.80} in row {points.own_row(point - 1)} and "
                f"{values[place + 1]!s:.80} in row {points.own_row(point)}{points.of(point)}. "
                "Leave it out of static, or tell such rows apart with by=."
            )


def _changes(values: NDArray[Any]) -> Ids:
    """Return the places of the values that differ from the next. Missing ones are all alike."""
    earlier, later = values[:-1], values[1:]
    try:
        unequal = earlier != later
    except (TypeError, ValueError):  # from pandas.NA, and from arrays among objects
        pairs = zip(earlier.flat, later.flat, strict=True)
        unequal = np.reshape([_differ(*pair) for pair in pairs], later.shape)
    unequal[unequal] = ~(is_missing(earlier[unequal]) & is_missing(later[unequal]))
    return np.flatnonzero(unequal.any(axis=tuple(range(1, unequal.ndim))))


def _differ(one: Any, other: Any) -> bool:
    try:
        return not np.array_equal(one, other)
    except TypeError:
        return True
