"""Orders the rows as *points*: one series after another, each in time order."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._warnings import warn
from ladle.sources.windows.table import Table
from ladle.sources.windows.workdays import working_steps

# Rows looked at in one go, so that a long memory map needs little scratch memory.
_BLOCK = 2**17
# A step above this multiple of the shortest is a gap. It allows for months, summer time and jitter.
_GAP_FROM = 1.5


class Points:
    """The series and the time of each point.

    Attributes:
        bounds: the first point of each series, and then the number of all points.
        names: the name of each series.
        rows: the row of each point, or None if the rows are in that order already.
    """

    def __init__(self, table: Table) -> None:
        self.clock, self._listed = table.clock, len(table.lengths) > 1
        self.rows: Ids | None = None
        self.bounds = np.array(list(accumulate(table.lengths, initial=0)), np.int64)
        self.names: NDArray[Any] = np.arange(len(table.lengths))
        if table.keys:
            self._group(table.keys)
        self._shortest = None if self.clock is None else self._sort()

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def series(self, points: Any) -> Any:
        return self.bounds.searchsorted(points, "right") - 1

    def row(self, points: Any) -> Any:
        """Return the rows of some points, counted through all the series of a list."""
        return points if self.rows is None else self.rows[points]

    def own_row(self, points: Any) -> Any:
        """Return the row numbers that a user sees. In a list of series, each starts from 0."""
        return self.row(points) - self.bounds[self.series(points)] * self._listed

    def time(self, points: Any) -> Any:
        """Return the times of some points. With no clock, each series counts them from 0."""
        if self.clock is None:
            return points - self.bounds[self.series(points)]
        return self.clock.times[self.row(points)]

    def cut(self, time: Any) -> Ids:
        """Return, for each series, its first point at or after `time`, or its end if it has none.

        Without a clock, `time` holds one index for each series.
        """
        found, ends = self.bounds[:-1], self.bounds[1:]
        if self.clock is None:
            index: Ids = np.clip(time, 0, ends - found)
            return found + index
        for bit in reversed(range(int((ends - found).max()).bit_length())):
            tried = np.minimum(found + 2**bit, ends)
            found = np.where(self.time(tried - 1) < time, tried, found)
        return found

    def stretches(self, max_step: Any, calendar: np.busdaycalendar | None) -> Ids:
        """Return the first point of each unbroken stretch, and the number of all points."""
        if self.clock is None:
            if max_step is not None or calendar is not None:
                option = "workdays" if max_step is None else "max_step"
                raise ValueError(f"{option} needs a clock. Pass time= as well.")
            return np.unique(self.bounds)
        shortest = self._shortest
        if max_step is not None:
            limit = self.clock.span(max_step)
        else:
            shortest = shortest if calendar is None else self._shortest_step(calendar)[1]
            limit = None if shortest is None else shortest * _GAP_FROM
        gaps, steps = [], 0
        for first, sizes, inner in self._steps(calendar) if limit is not None else ():
            gaps.append(np.flatnonzero((sizes > limit) & inner) + first + 1)
            steps += int(np.count_nonzero(inner))
        if max_step is None and 2 * sum(map(len, gaps)) > steps:
            warn(
                f"{sum(map(len, gaps))} of the clock's {steps} steps count as gaps, because its "
                f"shortest step is {_spell(shortest)}. Pass max_step to say what a gap is."
            )
        return np.unique(np.concatenate([self.bounds, *gaps]))

    def _group(self, keys: list[NDArray[Any]]) -> None:
        """Find the series, in the order of their first rows."""
        found = [np.zeros(1, np.int64)]
        for first in range(0, len(self), _BLOCK):
            blocks = [_without_missing(key[first : first + _BLOCK + 1], first) for key in keys]
            changes = np.any([block[1:] != block[:-1] for block in blocks], axis=0)
            found.append(np.flatnonzero(changes) + first + 1)
        heads = np.concatenate(found)
        runs = np.diff(heads, append=len(self))
        seen: dict[Any, int] = {}
        names = zip(*(key[heads].tolist() for key in keys), strict=True)
        codes = np.array([seen.setdefault(name, len(seen)) for name in names])
        if len(seen) < len(heads):
            owners = np.repeat(codes.astype(np.min_scalar_type(len(seen))), runs)
            self.rows, runs = np.argsort(owners, kind="stable"), np.bincount(owners)
        self.bounds = np.concatenate([[0], np.cumsum(runs)])
        columns = [key[self.row(self.bounds[:-1])] for key in keys]
        self.names = columns[0] if len(keys) == 1 else np.fromiter(seen, object)

    def _sort(self) -> Any:
        """Put each series in time order, and return the shortest step, if there is any."""
        for first in range(0, len(self), _BLOCK):
            if not (known := np.isfinite(self.time(slice(first, first + _BLOCK)))).all():
                point = first + int(known.argmin())
                raise ValueError(
                    f"time is {self.time(point)} in row {self.own_row(point)}{self.of(point)}. "
                    "Fill it in, or leave that row out."
                )
        point, shortest = self._shortest_step()
        if shortest is not None and shortest < shortest * 0:
            points = np.arange(len(self))
            self.rows = self.row(np.lexsort((self.time(points), self.series(points))))
            point, shortest = self._shortest_step()
        if shortest is not None and shortest == shortest * 0:
            raise ValueError(
                f"The time {self.time(point)}{self.of(point)} is repeated, in rows "
                f"{self.own_row(point)} and {self.own_row(point + 1)}. Merge or drop such rows. "
                "If they belong to different series, tell those apart with by=."
            )
        return shortest

    def of(self, point: int) -> str:
        """Name the series of a point in a message, if there are several."""
        name = self.names[self.series([point])].tolist()[0]
        return f" of series {name!r}" if len(self.names) > 1 else ""

    def _shortest_step(self, calendar: np.busdaycalendar | None = None) -> tuple[int, Any]:
        point, shortest = 0, None
        for first, sizes, inner in self._steps(calendar):
            if (places := np.flatnonzero(inner)).size:
                place = int(places[sizes[places].argmin()])
                if shortest is None or sizes[place] < shortest:
                    point, shortest = first + place, sizes[place]
        return point, shortest

    def _steps(
        self, calendar: np.busdaycalendar | None
    ) -> Iterator[tuple[int, NDArray[Any], NDArray[np.bool_]]]:
        """Yield the time steps in chunks: (first point, step sizes, which are within one series).

        The days off in `calendar` do not count towards a step.
        """
        for first in range(0, len(self) - 1, _BLOCK):
            block = slice(first, first + _BLOCK + 1)
            times = self.time(block)
            sizes = np.diff(times.astype(np.int64) if times.dtype.kind in "iu" else times)
            if calendar is not None:
                assert self.clock is not None and self.clock.local is not None
                sizes = working_steps(sizes, self.clock.local[self.row(block)], calendar)
            inner = np.ones(len(sizes), bool)
            low, high = self.bounds.searchsorted([first, first + len(sizes)], "right")
            inner[self.bounds[low:high] - first - 1] = False
            yield first, sizes, inner


def _without_missing(keys: NDArray[Any], first: int) -> NDArray[Any]:
    try:
        missing = keys != keys
    except TypeError:  # pandas.NA is neither equal nor unequal to itself
        missing = np.array([not isinstance(key == key, (bool, np.bool_)) for key in keys])
    if keys.dtype == object:
        missing = missing if missing.any() else np.equal(keys, np.array(None))
    if missing.any():
        row = int(missing.argmax())
        raise ValueError(f"by is {keys[row]} in row {first + row}. Name the series of every row.")
    return keys


def _spell(step: Any) -> str:
    if isinstance(step, np.timedelta64) and np.can_cast(step.dtype, "m8[ns]"):
        return str(step.astype("m8[us]").item() or step)
    return str(step)
