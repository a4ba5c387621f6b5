"""Pads the windows that reach back past the start of their stretch, and masks the padding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.sources.memory.array import Array
from ladle.sources.reader import Gather, Reader
from ladle.sources.traits import Traits
from ladle.sources.windows.sliding import Comb, Slicer, Sliding, by_range


class Padding(NamedTuple):
    """Tells how much of a window is padding."""

    bounds: Ids  # the first point of each stretch, and then the number of all points
    window: Comb  # from the origin, so its lead is not above 0

    def count(self, origins: Any) -> Any:
        """Return how many points of each window lie before the start of its stretch."""
        begins = self.bounds[self.bounds.searchsorted(origins, "right") - 1]
        lead, _, stride = self.window
        return np.maximum(-lead // stride - (origins - begins) // stride, 0)


class Padded(Reader):
    """Reads one column of the window at each origin, with zeros before the start of its stretch.

    `whole` reads windows that need no padding, by their first points.
    """

    def __init__(self, whole: Sliding, padding: Padding) -> None:
        self._whole, self._padding, self.traits = whole, padding, whole.traits
        self._offsets = np.arange(whole.shape[0]) * padding.window.stride
        # For objects, `empty` gives None.
        self._blank: Callable[..., Any] = np.empty if whole.dtype == object else np.zeros

    def __len__(self) -> int:
        return len(self._whole)

    def read(self, index: int) -> Any:
        start, padded = index + self._padding.window.lead, int(self._padding.count(index))
        if not padded:
            return self._whole.read(start)
        window = self._blank(self._whole.shape, self._whole.dtype)
        window[padded:] = self._whole.take(start + self._offsets[padded:])
        return window

    def gatherer(self) -> Gather:
        whole, offsets, lead = self._whole, self._offsets, self._padding.window.lead
        # All the data may be shorter than one window. Then every window is padded.
        unpadded: Any = whole.gatherer() if len(whole) > offsets[-1] else None
        steps = np.arange(len(offsets))

        def gather(origins: Ids) -> Any:
            starts, padded = origins + lead, self._padding.count(origins)
            short = padded.nonzero()[0]
            if not len(short):
                return unpadded(starts)
            real = steps >= padded[short, None]
            windows = self._blank((len(short), *whole.shape), whole.dtype)
            windows[real] = whole.take((starts[short, None] + offsets)[real])
            if len(short) == len(starts):
                return windows
            # Gather any unpadded window in place of each padded one, and then overwrite it.
            batch = unpadded(np.where(padded, starts[padded.argmin()], starts))
            batch[short] = windows
            return batch

        return gather

    def range_gatherer(self) -> Slicer:
        return by_range(self.gatherer())

    def cache_identity(self) -> list[Any]:
        return [self._whole, self._padding.bounds, tuple(self._padding.window)]

    def probe(self, index: int) -> bytes:
        window, padded = Array(self.read(index)), int(self._padding.count(index))
        return b"%d:" % len(window) + window.probe(padded) + window.probe(len(window) - 1)

    def __repr__(self) -> str:
        return repr(self._whole)


class Mask(Reader):
    """Reads the mask of the window at each origin: True for real points, False for padding."""

    def __init__(self, padding: Padding) -> None:
        self._padding, self._steps = padding, np.arange(padding.window.size)
        self.traits = Traits(layout=(np.dtype(bool), self._steps.shape), in_memory=True)

    def __len__(self) -> int:
        return int(self._padding.bounds[-1])

    def read(self, index: int) -> Any:
        return self._steps >= self._padding.count(index)

    def gatherer(self) -> Gather:
        return lambda origins: self._steps >= self._padding.count(origins)[:, None]

    def range_gatherer(self) -> Slicer:
        return by_range(self.gatherer())

    def cache_identity(self) -> list[Any]:
        return [self._padding.bounds, tuple(self._padding.window)]

    def probe(self, index: int) -> bytes:
        return b"%d padded" % self._padding.count(index)

    def __repr__(self) -> str:
        return f"bool[{len(self._steps)}]"
