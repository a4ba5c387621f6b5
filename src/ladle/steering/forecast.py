"""Predicts a rank's step time for `RankBalancer`, as `row_seconds * (fixed_rows + rows)`.

`fixed_rows` is the cost that does not depend on the batch size, expressed in rows. Another program
that slows the rank down slows both parts, so it changes only `row_seconds`.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

# This many steps in a row count as a change of speed. Fewer are a spike.
_RUN = 3
_REMEMBERED = 24
_LEAST_CHANGE = 0.1
# At least this fraction of a step's time is attributed to its rows, so that rows are never free.
_LEAST_ELASTIC = 0.02


class Estimate(NamedTuple):
    """The fitted model of one rank's step time, and how reliable the fit is."""

    row_seconds: float  # 0 while there are too few steps to go by
    fixed_rows: float
    rows: int  # of the last step
    noise: float  # the relative standard deviation of one step's time
    steps: int


class Forecast:
    """Fits the model to a rank's recent steps. It ignores spikes, and follows lasting changes."""

    def __init__(self) -> None:
        # Steps of about one size and speed, as (rows, seconds).
        self._steps: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)
        self._before: tuple[int, float] | None = None  # the same, before the size last moved
        self._fits: deque[float] = deque(maxlen=3)
        self._fixed = self._noise = 0.0

    def add(self, rows: int, seconds: float) -> None:
        if self._steps:
            last = self._steps[-1][0]
            if abs(rows - last) > max(1, _LEAST_CHANGE * last):
                row_seconds = self.estimate().row_seconds
                self._before = (last, row_seconds * (self._fixed + last)) if row_seconds else None
                self._steps.clear()
        self._steps.append((rows, seconds))

    def estimate(self) -> Estimate:
        if len(self._steps) < _RUN:
            return Estimate(0.0, self._fixed, 0, self._noise, 1)
        if self._before is not None:
            self._fit(*self._before)
            self._before = None
        paces = [seconds / (self._fixed + rows) for rows, seconds in self._steps]
        paces = paces[self._last_change(paces) :]
        while len(self._steps) > len(paces):
            self._steps.popleft()
        pace = _middle(paces)
        if len(paces) > 2 * _RUN or not self._noise:
            # The median deviation, scaled to stand for a standard deviation.
            self._noise = 1.5 * sorted([abs(one - pace) for one in paces])[len(paces) // 2] / pace
        return Estimate(pace, self._fixed, self._steps[-1][0], self._noise, len(paces))

    def _last_change(self, paces: list[float]) -> int:
        """Return the index in `paces` at which the rank's speed changed, or 0 if it has not."""
        if len(paces) <= _RUN:
            return 0
        usual, margin = _middle(paces[:-_RUN]), 1 + max(_LEAST_CHANGE, 2 * self._noise)
        recent = paces[-_RUN:]
        changed = min(recent) > usual * margin or max(recent) < usual / margin
        return len(paces) - _RUN if changed else 0

    def _fit(self, rows_then: int, seconds_then: float) -> None:
        """Estimate the fixed cost from the step times just before and after a change of size."""
        rows = _middle(rows for rows, _ in self._steps)
        seconds = _middle(seconds for _, seconds in self._steps)
        if rows == rows_then:
            return
        slope = (seconds - seconds_then) / (rows - rows_then)
        slope = max(slope, _LEAST_ELASTIC * seconds / rows)
        self._fits.append(max(0.0, seconds / slope - rows))
        # Err on the low side: a low fixed cost only needs more adjustments, a high one overshoots.
        self._fixed = _middle(self._fits)


def _middle(values: Iterable[float]) -> float:
    """Return the lower median, since chance events slow a step down and never speed it up."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]
