"""Sampling in proportion to weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._checks import whole
from ladle._keys import Ids, derive
from ladle.orders import per_sample
from ladle.orders.permutation import permute
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import BuiltinOrder, OrderSpec

_OFFSET_BITS = 20
_SAMPLES_A_CELL = 2


class Weighted(BuiltinOrder):
    """Each pass holds each sample in proportion to its weight, in random order.

    A sample that is due 2.3 times comes twice, or with a chance of 0.3 three times.

    Args:
        weights: a number of 0 or more for each sample. Their scale does not matter.
        length: the number of samples in a pass. By default, that of the source.
        reshuffle: with False, every pass repeats the first.
    """

    def __init__(self, weights: Any, *, length: int | None = None, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)
        weights = per_sample.numbers("weights", weights, least=0)
        if not weights.any():
            raise ValueError("All the weights are 0. Give at least one sample a weight above 0.")
        self._cumulative = CumulativeWeights(weights)
        self._length = len(weights) if length is None else whole("length", length)

    def length(self, this_pass: PassInfo) -> int:
        """Return the number of samples in a pass."""
        return self._length

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        return self._cumulative.sample(positions, self._length, self._key(this_pass))

    def _describe(self) -> OrderSpec:
        return OrderSpec(self._check)

    def _check(self, samples: int) -> None:
        per_sample.check_count("Weighted's weights", len(self._cumulative.ends), samples)

    def _options(self) -> list[str]:
        return [f"length={self._length}"]


class CumulativeWeights:
    """The running sum of the weights, with an index for finding the sample at any point."""

    def __init__(self, weights: NDArray[Any]) -> None:
        # A running sum adds in one order on every platform, which a plain sum does not.
        self.ends: NDArray[np.float64] = np.divide(weights, weights.max(), dtype=np.float64)
        np.cumsum(self.ends, out=self.ends)
        self._last = int(self.ends.searchsorted(self.ends[-1]))
        self._scale = len(weights) / _SAMPLES_A_CELL / self.ends[-1]
        counts = np.bincount(self._cell(self.ends))
        self._before = (counts.cumsum() - counts).astype(np.min_scalar_type(len(weights)))

    def sample(self, positions: Ids, length: int, key: int) -> Ids:
        """Return the ids at `positions` of a pass of `length`, by systematic sampling.

        The pass holds the samples at `length` evenly spaced points, from a random offset.
        """
        offset = ((derive(key, 1) >> 64 - _OFFSET_BITS) + 0.5) / 2**_OFFSET_BITS
        points = (permute(positions, length, key) + offset) * (self.ends[-1] / length)
        return self.find(points).clip(max=self._last)

    def find(self, points: NDArray[np.float64]) -> Ids:
        """Return the sample at each point. A plain binary search would often miss the cache."""
        ids: Ids = self._before.take(self._cell(points), mode="clip").astype(np.int64)
        for step in (4, 2, 1):
            ids += step * (self.ends.take(ids + (step - 1), mode="clip") <= points)
        crowded = np.flatnonzero(self.ends.take(ids, mode="clip") <= points)
        ids[crowded] = self.ends.searchsorted(points[crowded], "right")
        return ids

    def _cell(self, points: NDArray[np.float64]) -> Ids:
        return np.asarray(points * self._scale, np.int64)
