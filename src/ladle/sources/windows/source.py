"""Defines `Windows`: its arguments, its splits, and the series and time of each id."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ladle._checks import whole
from ladle._keys import Ids
from ladle.sources.memory.columns import Columns
from ladle.sources.reader import Source
from ladle.sources.windows.points import Points
from ladle.sources.windows.reader import WindowsReader
from ladle.sources.windows.sliding import Comb, slide, slide_targets
from ladle.sources.windows.table import read_table

# The windows from whose times `split` finds its cuts.
_SURVEYED = 2**20


class Place(NamedTuple):
    """The result of `Windows.locate`: the series, time and row of a point in each window."""

    series: Any
    time: Any
    row: Any


class Windows(Source[WindowsReader]):
    """Every whole window of one series or many. Nothing is copied until a batch is made.

        hours = ladle.Windows(frame, 48, horizon=6, by="station", time="hour", targets="rain")

    Ids run through each series in time order. No window crosses a series or a gap.

    Args:
        data: an array, a memory map or a tensor with time on its first axis; a data frame; a
            tuple or dict of columns; or a list of series, each of which is one of these.
        size: the points in a window.
        shift: the points from the start of one window to the start of the next.
        stride: the points from one point of a window to the next.
        horizon: if not 0, a sample is `(window, the next this many points)`, at the same stride.
        by: the series of each row: a column's name, an array, or a list of either.
        time: the time of each row: a column's name, or an array. Rows may be in any order.
        targets: the column, or list of columns, that the next points hold. By default, all.
        max_step: a longer step of the clock is a gap. By default, 1.5 times its shortest step.
    """

    def __init__(
        self,
        data: Any,
        size: int,
        shift: int = 1,
        stride: int = 1,
        horizon: int = 0,
        by: Any = None,
        time: Any = None,
        *,
        targets: Any = None,
        max_step: Any = None,
    ) -> None:
        size, stride = whole("size", size), whole("stride", stride)
        self._shift, horizon = whole("shift", shift), whole("horizon", horizon, 0)
        if targets is not None and not horizon:
            raise ValueError(f"targets is {targets!r}, and horizon is 0. Pass a horizon as well.")
        window = Comb(0, size, stride)
        # What a split keeps apart: the next points, or without any, the window itself.
        self._ahead = Comb(size * stride, horizon, stride) if horizon else window
        reach = self._ahead.reach
        table = read_table(data, by, time)
        if (total := sum(table.lengths)) < reach:
            raise ValueError(
                f"A sample spans {reach} points, and data has {total} along its first axis. "
                "Use a smaller size, stride or horizon."
            )
        self._points = Points(table)
        bounds = self._points.stretches(max_step)
        counts = np.maximum((np.diff(bounds) - reach) // self._shift + 1, 0)
        if not counts.any():
            hint = "" if time is None else " If its clock has harmless gaps, pass max_step."
            raise ValueError(
                f"A sample spans {reach} points, and the longest unbroken stretch of data has "
                f"{np.diff(bounds).max()}. Use a smaller size, stride or horizon.{hint}"
            )
        rows = self._points.rows
        at = slide(table.columns, rows, window)
        if horizon:
            pair = [at, slide_targets(table.columns, rows, self._ahead, targets)]
            at = Columns((), range(2), pair)
        super().__init__(WindowsReader(at, self._points, self._shift, bounds[:-1], counts))
        self._reader.dropped = max(0, (total - reach) // self._shift + 1 - len(self))

    @property
    def dropped(self) -> int:
        """The windows left out because they would cross from one series to the next, or a gap.

        For a part of a split: those whose targets would cross the cut that ends it.
        """
        return self._reader.dropped

    def locate(self, ids: Any, *, point: int = 0) -> Place:
        """Return `(series, time, row)` for one point of a window, or of each of an array of them.

        `point` counts through the window and on through its horizon, as an index does.
        """
        wanted = np.asarray(ids)
        if wanted.dtype.kind not in "iu" and wanted.size:
            raise TypeError(
                f"ids holds {wanted.dtype}. Give an int, or an array such as batch.ids."
            )
        if (outside := wanted[(wanted < -len(self)) | (wanted >= len(self))]).size:
            raise IndexError(f"Index {outside[0]} is outside a source of {len(self)} samples.")
        offsets = range(0, self._ahead.reach, self._ahead.stride)
        if whole("point", point, -len(offsets)) >= len(offsets):
            raise ValueError(f"point is {point}. Use less than {len(offsets)}, a sample's points.")
        points = self._reader.starts(wanted.astype(np.int64) % len(self)) + offsets[point]
        names = self._points.names[self._points.series(points)]
        return Place(names, self._points.time(points), self._points.own_row(points))

    def split(self, sizes: Sequence[float]) -> tuple[Windows, ...]:
        """Split as `split_at` does, at the times that give about these shares of the windows.

        With a clock, one time cuts all series. Without one, each is cut by its own length.
        """
        shares = list(sizes) if np.ndim(sizes) == 1 else []
        if not all(isinstance(share, numbers.Real) and share > 0 for share in shares) or (
            not math.isclose(sum(shares), 1, abs_tol=1e-6)
        ):
            raise ValueError(
                f"sizes is {sizes!r}. Give fractions that add up to 1, as in [0.8, 0.2]. "
                "To cut at given times, use split_at."
            )
        ends = np.array(list(accumulate(shares[:-1])), float)
        if self._points.clock is not None:
            ids = np.arange(0, len(self), -(-len(self) // _SURVEYED))
            return self._parts(list(np.sort(self._target_times(ids))[_share(ends, len(ids))]))
        counts = np.diff(self._reader.bounds)
        return self._parts(
            [self._target_times(self._reader.bounds[:-1] + _share(e, counts)) for e in ends]
        )

    def split_at(self, *times: Any) -> tuple[Windows, ...]:
        """Return the windows whose targets lie before the first time, from it to the next, etc.

        No point is a target in two parts. With no horizon, all points of a window are targets.
        Without a clock, a time is an index into each series, so a negative one counts from its end.
        """
        clock, points = self._points.clock, self._points
        if not times:
            raise TypeError("split_at was given no time. Pass one for each cut.")
        if clock is not None:
            return self._parts(list(map(clock.moment, times)))
        indices = [whole("Without a clock, a time", time, -len(points)) for time in times]
        lengths = np.diff(points.bounds)[points.series(self._reader.firsts)]
        return self._parts([index + lengths * (index < 0) for index in indices])

    def _parts(self, cuts: list[Any]) -> tuple[Windows, ...]:
        """Split at some cuts, each of them one time, or one for each stretch."""
        if any(np.any(later < earlier) for earlier, later in pairwise(cuts)):
            raise ValueError("A cut comes before the one that it follows. Give them in time order.")
        first, last, counts = self._ahead.lead, self._ahead.reach - 1, np.diff(self._reader.bounds)
        begins = [counts * 0, *(self._count_before(cut, first) for cut in cuts), counts]
        ends = [*(self._count_before(cut, last) for cut in cuts), counts]
        parts = []
        for number, ((begin, following), end) in enumerate(
            zip(pairwise(begins), ends, strict=True)
        ):
            firsts, part = self._reader.firsts + begin * self._shift, copy.copy(self)
            reader = WindowsReader(self._reader.at, self._points, self._shift, firsts, end - begin)
            reader.dropped = int((following - begin).sum()) - len(reader)
            Source.__init__(part, reader)
            if not len(part):
                earliest = self._points.time(self._reader.firsts + first).min()
                latest = self._points.time(
                    self._reader.starts(self._reader.bounds[1:] - 1) + last
                ).max()
                raise ValueError(
                    f"Part {number + 1} of {len(ends)} would hold no window. Targets lie from "
                    f"{earliest} to {latest}, and each spans {last - first + 1} points. "
                    "Move the cuts."
                )
            parts.append(part)
        return tuple(parts)

    def _count_before(self, cut: Any, offset: int) -> Ids:
        """Count, in each stretch, the windows whose point at `offset` comes before the cut."""
        counts = np.diff(self._reader.bounds)
        found = np.zeros_like(counts)
        for bit in reversed(range(int(counts.max()).bit_length())):
            tried = np.minimum(found + 2**bit, counts)
            times = self._points.time(self._reader.firsts + (tried - 1) * self._shift + offset)
            found = np.where(times < cut, tried, found)
        return found

    def _target_times(self, ids: Ids) -> Any:
        return self._points.time(self._reader.starts(ids) + self._ahead.lead)


def _share(fraction: Any, count: Any) -> Any:
    """Return the index, among `count` things, before which a fraction of them stand."""
    return np.minimum(np.rint(fraction * count).astype(np.int64), count - 1)
