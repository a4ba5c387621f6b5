"""Finds which stretch an id falls in, and where its window starts."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.reader import Gather, Reader
from ladle.sources.traits import Traits
from ladle.sources.windows.points import Points
from ladle.sources.windows.sliding import Slicer


class WindowsReader(Reader):
    """The reader behind `Windows`. It maps each id to the origin of a window, and reads it.

    A *point* is one row of a series, and a *stretch* is a run of points without a gap.

    Attributes:
        at: a reader whose sample `p` is the sample with its origin at point `p`. See `Shape`.
        firsts: the origin of the first window of each stretch.
        bounds: the first id of each stretch, followed by the number of windows.
        cut: for each series, the point at which a split ends it, or else its own end.
        is_latest: whether this is the reader of `Windows.latest`.
        dropped: the value of `Windows.dropped`. The reader's creator sets these last three.
    """

    is_latest, dropped = False, 0

    def __init__(
        self, at: Reader, points: Points, shift: int, firsts: Ids, counts: Ids, *, marked: bool
    ) -> None:
        """Keep the stretches that have windows. `firsts` and `counts` describe each stretch.

        If `marked`, the fingerprint in a saved state covers the position of every window, and not
        only the values of a few. Plain windows are not marked, so that older states still load.
        """
        self.at, self._points, self.shift = at, points, shift
        self.firsts, counts = firsts[counts > 0], counts[counts > 0]
        self.bounds = np.concatenate([[0], np.cumsum(counts)])
        self._offsets = self.firsts - self.bounds[:-1] * shift
        self._length = int(self.bounds[-1])
        self.traits = Traits(layout=at.traits.layout, in_memory=True)
        self.cut, self.marked, self._mark = points.bounds[1:], marked, b""
        if marked:
            places = np.concatenate([self.firsts, self.bounds, [shift]]).astype("<i8")
            self._mark = b"@%d" % zlib.crc32(places.tobytes())

    def __len__(self) -> int:
        return self._length

    def starts(self, ids: Any) -> Any:
        """Return the origin of each window."""
        offsets = self._offsets[self.bounds[1:].searchsorted(ids, "right")]
        return offsets + (ids if self.shift == 1 else ids * self.shift)

    def holds(self) -> NDArray[np.bool_]:
        """Tell, for each series, whether this reader has a window of it."""
        return np.bincount(self._points.series(self.firsts), minlength=len(self._points.names)) > 0

    def segments(self) -> Ids:
        """Return the first id of each unbroken stretch of windows, and then their number."""
        return self.bounds.copy()

    def read(self, index: int) -> Any:
        return self.at.read(int(self.starts(index)))

    def gatherer(self) -> Gather:
        gather, shift, first = self.at.gatherer(), self.shift, int(self.firsts[0])
        if len(self.firsts) > 1:
            return lambda ids: gather(self.starts(ids))
        return gather if (shift, first) == (1, 0) else lambda ids: gather(ids * shift + first)

    def range_gatherer(self) -> Slicer:
        """Return the gather for a range of consecutive ids, which needs no array of them."""
        within, gather, shift = self.at.range_gatherer(), self.gatherer(), self.shift
        assert within is not None
        if (shift, len(self.firsts), self.firsts[0]) == (1, 1, 0):
            return within

        def copy_out(ids: range) -> Any:
            following = self.bounds.searchsorted(ids.start, "right")
            if ids.stop > self.bounds[following]:
                return gather(np.arange(ids.start, ids.stop))
            first = int(self._offsets[following - 1])
            return within(range(first + ids.start * shift, first + ids.stop * shift, shift))

        return copy_out

    def cache_identity(self) -> list[Any]:
        return [self.at, self.shift, self.firsts, self.bounds]

    def probe(self, index: int) -> bytes:
        return self.at.probe(int(self.starts(index))) + self._mark

    def __repr__(self) -> str:
        series = np.count_nonzero(self.holds())
        return f"<{len(self)} windows {self.at!r} of {series} series, {self.dropped} dropped>"
