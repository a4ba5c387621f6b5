"""Defines `Windows`, with its splits, its forecast inputs (`latest`) and `locate`."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ladle._checks import one_of, whole
from ladle._keys import Ids
from ladle.sources.memory.columns import Columns
from ladle.sources.reader import Source
from ladle.sources.windows import losses
from ladle.sources.windows.grid import Grid, Shape
from ladle.sources.windows.history import history_ends
from ladle.sources.windows.points import Points
from ladle.sources.windows.reader import WindowsReader
from ladle.sources.windows.roles import Roles
from ladle.sources.windows.sliding import Sliding
from ladle.sources.windows.table import Wanted, read_table
from ladle.sources.windows.workdays import calendar_of

# `split` samples at most this many windows to choose its cuts.
_SURVEYED = 2**20


class Place(NamedTuple):
    """The result of `Windows.locate`: a named tuple that describes one point of each window.

    Attributes:

    - `series`: the value of `by` (a tuple for several keys), or the series' index in a list of
      series, or 0 for a single series.
    - `time`: the point's time, as a NumPy value. Without `time`, its index within the series.
    - `row`: the point's row in `data`. For a list of series, its row within that series.
    """

    series: Any
    time: Any
    row: Any


class Windows(Source[WindowsReader]):
    """A source whose samples are the sliding windows of one time series or many.

    A *point* is one row of a series. Ids run through each series in time order, and no window
    crosses into another series or over a gap in time. Windows are copied only when a batch is made.

    - `data`: an array, a memory map or a tensor with time on its first axis; a data frame; a
      tuple or dict of columns; paths or a reader, which are read into memory; or a list of
      series, each of which is one of these.
    - `size`: the number of points in a window.
    - `shift`: the distance, in points, between the starts of consecutive windows.
    - `stride`: the distance between consecutive points within a window.
    - `horizon`: how many points after the window to use as targets, at the same stride. If it is
      not 0, a sample is `(window, targets)`.
    - `by`: which series each row belongs to: a column's name, an array, or a list of either.
    - `time`: the time of each row: a column's name or an array. Rows may then be in any order.
    - `targets`: the column, or list of columns, to predict. The default is every column of the
      window that is neither static nor future.
    - `columns`: the columns of a window, in addition to the static and future ones. The default
      is all columns except those named by `by` and `time`.
    - `static`: columns that have one value for each series. A window holds that value once.
    - `future`: columns that are known in advance. In a window they extend through the horizon.
      Rows at the end of a series that have no targets are then used only by `latest()`.
    - `min_size`: the fewest real points that a window may have. A window with fewer than `size`
      is padded on the left, and every window gets a mask.
    - `align`: `"start"` or `"end"`: the end of each series from which `shift` is counted.
    - `max_step`: the longest time between two rows that is not a gap. The default is 1.5 times
      the shortest such time in the data.
    - `workdays`: `True` for Monday to Friday, or a `numpy.busdaycalendar`. Days off then do not
      count as gaps.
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
        columns: Any = None,
        static: Any = None,
        future: Any = None,
        min_size: int | None = None,
        align: str = "start",
        max_step: Any = None,
        workdays: bool | np.busdaycalendar = False,
    ) -> None:
        size, stride = whole("size", size), whole("stride", stride)
        shift, horizon = whole("shift", shift), whole("horizon", horizon, 0)
        least = size if min_size is None else whole("min_size", min_size)
        if least > size:
            raise ValueError(f"min_size is {least}, and size is {size}. Use {size} or less.")
        shape, calendar = Shape(size, least, stride, horizon), calendar_of(workdays)
        self._align = one_of("align", align, ("start", "end"))
        roles = Roles.of(columns, static, future, targets, horizon)
        wanted = Wanted(roles.inputs, roles.target_list, columns is None, calendar is not None)
        table = read_table(data, by, time, wanted)
        if (total := sum(table.lengths)) < shape.reach:
            raise losses.too_short(shape, f"data has {total} along its first axis")
        points, roles = Points(table), roles.checked(table.columns)
        ahead = roles.target_reader(table.columns, points.rows, shape) if horizon else None
        self._targets = cast(list[Sliding], [] if ahead is None else list(ahead.leaves()))
        self._future, ends = bool(roles.future), points.bounds[1:]
        if self._future:
            ends = history_ends(self._targets, points.bounds[:-1], ends)
        self._grid = grid = Grid(points, points.stretches(max_step, calendar), ends, shape)
        self._inputs = at = roles.input_reader(table.columns, grid, masked=min_size is not None)
        if ahead is not None:
            at = Columns((), range(2), [at, ahead])
        marked = any([roles.static, roles.future, min_size, calendar, align == "end"])
        firsts, counts = grid.windows(shift, align, ends)
        super().__init__(WindowsReader(at, points, shift, firsts, counts, marked=marked))
        history = int((ends - points.bounds[:-1]).sum())
        self._reader.dropped = max(0, (history - shape.reach) // shift + 1 - len(self))
        if len(self):
            losses.warn_of_short(grid, self.lost)
        # With `future`, the data may be just what `latest` needs: a window and its horizon.
        elif not (self._future and np.logical_and(*grid.latest(ends)[1:]).any()):
            found = f"the longest unbroken stretch of data has {grid.lengths(ends).max()}"
            raise losses.too_short(shape, found, timed=time is not None)

    @property
    def dropped(self) -> int:
        """The number of windows left out because they would cross a gap or into another series.

        For a part of a split, it counts the windows whose targets would cross the cut at its end.
        For `latest()`, it counts the series that were left out.
        """
        return self._reader.dropped

    @property
    def lost(self) -> NDArray[Any]:
        """The names of the series that have rows in the data but no window in this source."""
        points = self._grid.points
        return points.names[(np.diff(points.bounds) > 0) & ~self._reader.holds()]

    def locate(self, ids: Any, *, point: int = 0) -> Place:
        """Return the series, time and row of one point of each window, as a named tuple.

        - `ids`: the id of a window, or an array of them such as `batch.ids`.
        - `point`: an index into the window followed by its horizon. 0 is the first point, `size`
          is the first target, and -1 is the last point. A point of padding is located at the first
          real row after it.
        """
        wanted, points = np.asarray(ids), self._grid.points
        if wanted.dtype.kind not in "iu" and wanted.size:
            raise TypeError(
                f"ids holds {wanted.dtype}. Give an int, or an array such as batch.ids."
            )
        if (outside := wanted[(wanted < -len(self)) | (wanted >= len(self))]).size:
            raise IndexError(f"Index {outside[0]} is outside a source of {len(self)} samples.")
        no_horizon = self._reader.is_latest and not self._future
        comb = self._grid.shape.window if no_horizon else self._grid.shape.whole
        offsets = range(comb.lead, comb.reach, comb.stride)
        if whole("point", point, -len(offsets)) >= len(offsets):
            hint = " The forecast follows point=-1." * no_horizon
            raise ValueError(
                f"point is {point}. Use less than {len(offsets)}, a sample's points.{hint}"
            )
        origins = self._reader.starts(wanted.astype(np.int64) % len(self))
        found = self._grid.point(origins, offsets[point])
        return Place(points.names[points.series(found)], points.time(found), points.own_row(found))

    def latest(self) -> Windows:
        """Return a source of forecast inputs: the last window of each series, without targets.

        Each window ends at its series' last row that has a target. In a part of a split, it ends at
        the last such row before the cut. The `future` columns extend through the rows that follow.
        A series that has too few rows is left out, with a warning.
        """
        grid, points, cut = self._grid, self._grid.points, self._reader.cut
        ends = history_ends(self._targets, points.bounds[:-1], cut) if self._targets else cut
        origins, fits, known = grid.latest(ends)
        kept = fits & known if self._future else fits
        reader = WindowsReader(self._inputs, points, 1, origins, kept.astype(np.int64), marked=True)
        absent = points.names[(cut > points.bounds[:-1]) & ~reader.holds()]
        reader.cut, reader.is_latest, reader.dropped = cut, True, len(absent)
        losses.check_latest(grid, absent, len(reader), unknown=int((fits & ~kept).sum()))
        return self._with(reader)

    def split(self, sizes: Sequence[float]) -> tuple[Windows, ...]:
        """Split by time into parts that have about the given shares of the windows.

        With `time`, all series are cut at the same time. Without it, each series is cut according
        to its own length. Windows are assigned to parts as in `split_at`.

        - `sizes`: fractions that add up to 1, such as `[0.8, 0.2]`.
        """
        self._check_divisible()
        shares = list(sizes) if np.ndim(sizes) == 1 else []
        if not all(isinstance(share, numbers.Real) and share > 0 for share in shares) or (
            not math.isclose(sum(shares), 1, abs_tol=1e-6)
        ):
            raise ValueError(
                f"sizes is {sizes!r}. Give fractions that add up to 1, as in [0.8, 0.2]. "
                "To cut at given times, use split_at."
            )
        ends, points = np.array(list(accumulate(shares[:-1])), float), self._grid.points
        if points.clock is not None:
            ids = np.arange(0, len(self), -(-len(self) // _SURVEYED))
            return self._parts(list(np.sort(self._target_times(ids))[_share(ends, len(ids))]))
        bounds, cuts = self._reader.bounds, np.tile(np.diff(points.bounds), (len(ends), 1))
        for cut, end in zip(cuts, ends, strict=True):
            ids = bounds[:-1] + _share(end, np.diff(bounds))
            cut[self._reader.holds()] = self._target_times(ids)
        return self._parts(list(cuts))

    def split_at(self, *times: Any) -> tuple[Windows, ...]:
        """Split at the given times, and return one `Windows` for each period.

        A window belongs to the period that holds all its targets, so no point is a target in two
        parts. Without a horizon, every point of a window counts as a target.

        - `times`: the cuts, in ascending order, as times or ISO text. A cut's own time belongs to
          the later part. If the source has no `time`, each cut is an index into every series, and
          a negative index counts from the series' end.
        """
        self._check_divisible()
        points = self._grid.points
        if not times:
            raise TypeError("split_at was given no time. Pass one for each cut.")
        if points.clock is not None:
            return self._parts(list(map(points.clock.moment, times)))
        indices = [whole("Without a clock, a time", time, -len(points)) for time in times]
        lengths = self._grid.ends - points.bounds[:-1]
        return self._parts([index + lengths * (index < 0) for index in indices])

    def _parts(self, times: list[Any]) -> tuple[Windows, ...]:
        """Split at some times of the clock. With no clock, each has an index for each series."""
        grid, points, reader = self._grid, self._grid.points, self._reader
        if any(np.any((later < earlier) & reader.holds()) for earlier, later in pairwise(times)):
            raise ValueError("A cut comes before the one that it follows. Give them in time order.")
        cuts = [np.minimum(points.cut(time), reader.cut) for time in times]
        first, last = grid.shape.targets.lead, grid.shape.reach - 1
        runs = reader.firsts, np.diff(reader.bounds), reader.shift
        begins = [runs[1] * 0, *(grid.count_before(*runs, cut, first) for cut in cuts), runs[1]]
        ends = [*(grid.count_before(*runs, cut, last) for cut in cuts), runs[1]]
        parts: list[WindowsReader] = []
        for (begin, following), end, cut in zip(
            pairwise(begins), ends, [*cuts, reader.cut], strict=True
        ):
            firsts = reader.firsts + begin * reader.shift
            part = WindowsReader(
                reader.at, points, reader.shift, firsts, end - begin, marked=reader.marked
            )
            part.cut, part.dropped = cut, int((following - begin).sum()) - len(part)
            if not len(part):
                earliest = self._target_times(reader.bounds[:-1]).min()
                latest = points.time(reader.starts(reader.bounds[1:] - 1) + last).max()
                counts_back = reader.shift > 1 and self._align == "start"
                raise ValueError(
                    f"Part {len(parts) + 1} of {len(ends)} would hold no window. Targets lie from "
                    f"{earliest} to {latest}, and each spans {last - first + 1} points. "
                    f"Move the cuts{losses.OR_ALIGN * counts_back}."
                )
            parts.append(part)
        if cuts and reader.shift > 1 and self._align == "start":
            losses.warn_of_unaligned(grid, reader.shift, cuts[-1], reader.cut, parts[-1].holds())
        return tuple(map(self._with, parts))

    def _with(self, reader: WindowsReader) -> Windows:
        """Return a `Windows` of the same data, which has other samples."""
        other = copy.copy(self)
        Source.__init__(other, reader)
        return other

    def _check_divisible(self) -> None:
        if self._reader.is_latest:
            raise ValueError(
                "latest() has no targets to split by. Split first, and call latest() on a part."
            )
        if not len(self):
            raise ValueError("There is no window to split. The data is enough only for latest().")

    def _target_times(self, ids: Ids) -> Any:
        grid = self._grid
        return grid.points.time(grid.point(self._reader.starts(ids), grid.shape.targets.lead))


def _share(fraction: Any, count: Any) -> Any:
    """Return the index that has `fraction` of `count` items before it."""
    return np.minimum(np.rint(fraction * count).astype(np.int64), count - 1)
