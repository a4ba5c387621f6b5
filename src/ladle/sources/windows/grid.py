"""Computes where windows start: within each stretch, around a split, and at a series' end."""

from typing import Any, NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.sources.windows.points import Points
from ladle.sources.windows.sliding import Comb


class Shape(NamedTuple):
    """The points of a sample, counted from its *origin*: the first point that is never padding.

    Without `min_size`, the origin is the window's first point. With `min_size`, windows are placed
    as if they had only `min_size` points, and then extended backwards to `size`.
    """

    size: int
    least: int  # `min_size`, or `size` without it
    stride: int
    horizon: int

    @property
    def window(self) -> Comb:
        return Comb((self.least - self.size) * self.stride, self.size, self.stride)

    @property
    def whole(self) -> Comb:
        """The window and its horizon."""
        return self.window._replace(size=self.size + self.horizon)

    @property
    def targets(self) -> Comb:
        """The points that a split keeps apart: the horizon, or the window if there is none."""
        ahead = Comb(self.least * self.stride, self.horizon, self.stride)
        return ahead if self.horizon else self.window

    @property
    def reach(self) -> int:
        """How long a stretch must be to hold a sample."""
        return self.whole.reach


class Grid:
    """Places windows of one shape in the stretches (runs of points without a gap) of the data.

    A `Windows` shares its grid with its split parts and its `latest()`. A *cut* is an array that
    holds, for each series, the first point at or after some time.

    Attributes:
        bounds: the first point of each stretch, followed by the total number of points.
        ends: for each series, the point before which windows and their targets must end.
    """

    def __init__(self, points: Points, bounds: Ids, ends: Ids, shape: Shape) -> None:
        self.points, self.bounds, self.ends, self.shape = points, bounds, ends, shape

    def lengths(self, cut: Ids) -> Ids:
        """Count the points of each stretch that windows may use before a cut."""
        begins = self.bounds[:-1]
        stops = np.minimum(self.ends, cut)[self.points.series(begins)]
        lengths: Ids = np.maximum(np.minimum(self.bounds[1:], stops) - begins, 0)
        return lengths

    def windows(self, shift: int, align: str, cut: Ids) -> tuple[Ids, Ids]:
        """Return the origin of the first window in each stretch, and the number of its windows."""
        shifts, spare = np.divmod(self.lengths(cut) - self.shape.reach, shift)
        return self.bounds[:-1] + spare * (align == "end"), np.maximum(shifts + 1, 0)

    def point(self, origins: Any, offset: int) -> Any:
        """Return one point of some samples. Padding counts as the first point of its stretch."""
        if offset >= 0:
            return origins + offset
        return np.maximum(origins + offset, self.bounds[self._stretch(origins)])

    def count_before(self, firsts: Ids, counts: Ids, shift: int, cut: Ids, offset: int) -> Ids:
        """Count, in each run of windows, those whose point at `offset` comes before the cut."""
        stops = cut[self.points.series(firsts)]
        found = np.minimum(-((firsts + offset - stops) // shift), counts)
        return np.where(self.point(firsts, offset) < stops, found, 0)

    def latest(self, ends: Ids) -> tuple[Ids, Any, Any]:
        """Place a window just before `ends`, in each series that has a point there.

        Returns the origins, whether each window fits its stretch, and whether its horizon does.
        """
        lasts = ends[ends > self.points.bounds[:-1]] - 1
        origins, stretches = lasts - (self.shape.window.reach - 1), self._stretch(lasts)
        fits = origins >= self.bounds[stretches]
        return origins, fits, origins + self.shape.reach <= self.bounds[stretches + 1]

    def _stretch(self, points: Any) -> Any:
        return self.bounds.searchsorted(points, "right") - 1
