"""Records a loader's counters over a run, in bounded memory."""

from time import perf_counter
from typing import NamedTuple

from ladle.loader import Loader

MOST_POINTS = 1024


class Point(NamedTuple):
    """One reading of a loader.

    The first four fields are cumulative, so dropping points loses no totals. The other fields are
    the settings at that moment.
    """

    steps: int = 0
    seconds: float = 0.0
    samples: int = 0
    waited: float = 0.0
    batch_size: int | None = None  # over all ranks. None under a budget of tokens
    echo_factor: float = 1.0
    shares: tuple[int, ...] = ()


class History:
    """Evenly spaced readings of a loader. When there are too many, every other one is dropped."""

    def __init__(self, loader: Loader) -> None:
        # Read no setting yet. That would look up the rank, perhaps before a process group exists.
        self.loader, self.first_stats = loader, loader.stats
        self._points = [Point()]
        self._steps, self._stride = 0, 1
        self._started = self._latest = perf_counter()

    def step(self) -> None:
        self._latest = perf_counter()
        self._steps += 1
        if self._steps % self._stride == 0:
            self._points.append(self._now())
            if len(self._points) > MOST_POINTS:
                del self._points[1::2]
                self._stride *= 2

    def points(self) -> list[Point]:
        """Return the points from the start to the latest step."""
        return self._points + ([self._now()] if self._steps % self._stride else [])

    def _now(self) -> Point:
        loader, first = self.loader, self.first_stats
        stats, size = loader.stats, loader.global_batch_size
        return Point(
            self._steps,
            self._latest - self._started,
            stats.samples - first.samples,
            stats.waited - first.waited,
            size if isinstance(size, int) else None,
            loader.echo_factor,
            loader.shares,
        )
