"""Sampling in proportion to weights."""

import copy
import weakref
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ladle import _warnings, backends
from ladle._checks import whole
from ladle._keys import Ids, derive
from ladle.orders import per_sample
from ladle.orders.live_weights import LiveWeights
from ladle.orders.permutation import permute
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import OrderSpec, PerSampleOrder

_OFFSET_BITS = 20
_SAMPLES_A_CELL = 2
_MOST_SAVED_BYTES = 2**21


class SampleWeights:
    """One checked weight for each sample. They are kept as `bytes`, so nobody can change them."""

    def __init__(self, given: Any) -> None:
        weights = per_sample.numbers("weights", given, least=0)
        if not weights.any():
            raise ValueError("All the weights are 0. Give at least one sample a weight above 0.")
        self._data = weights.astype("<f8", copy=False).tobytes()
        self.count, self.checksum = len(weights), zlib.crc32(self._data)

    @property
    def values(self) -> NDArray[np.float64]:
        return np.frombuffer(self._data, "<f8")

    @cached_property
    def cumulative(self) -> "CumulativeWeights":
        return CumulativeWeights(self.values)

    @cached_property
    def text(self) -> str | None:
        """The weights as a state holds them, or None if they are too many."""
        return per_sample.packed(self._data, _MOST_SAVED_BYTES)


class GivenArray:
    """Warns if the user writes to the array from which the weights were copied."""

    def __init__(self) -> None:
        self._copied: tuple[Callable[[], Any], SampleWeights] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenArray, ()

    def note(self, given: Any, weights: SampleWeights) -> None:
        is_array = isinstance(given, np.ndarray) or backends.is_tensor(given)
        self._copied = (weakref.ref(given), weights) if is_array else None

    def check(self) -> None:
        if self._copied is None or (given := self._copied[0]()) is None:
            return
        if not np.array_equal(per_sample.as_array("weights", given), self._copied[1].values):
            self._copied = None
            _warnings.warn(
                "The array that Weighted was given has been changed in place, and the order goes "
                "on with its own copy. To use the new values, assign them: order.weights = weights."
            )


class Weighing(NamedTuple):
    """The traits of `Weighted`, whose weights can be set while a loader runs."""

    first: SampleWeights  # those that the order was built with
    live: LiveWeights[SampleWeights | None]  # None stands for the first
    given: GivenArray
    fixed: Callable[[SampleWeights], "Weighted"]  # returns the order with weights that stay


class Weighted(PerSampleOrder):
    """Gives each sample in proportion to its weight, in random order.

    A sample's count in a pass is its expected count, rounded up or down at random: a sample that is
    due 2.3 times comes twice, or with a chance of 0.3 three times. `batch.loss_weights` does not
    undo the bias.

    - `weights`: a number of 0 or more for each sample, or the name of the source's column that
      holds it. Only their proportions matter.
    - `length`: the number of samples in a pass. The default is the length of the source.
    - `reshuffle`: with `False`, every pass repeats the first.
    """

    # With a column's name, these are the weights in the source of the latest loader.
    _first: SampleWeights | None = None

    def __init__(self, weights: Any, *, length: int | None = None, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)
        self._length = 0 if length is None else whole("length", length)
        self._take(weights)

    @cached_property
    def _live(self) -> LiveWeights[SampleWeights | None]:
        return LiveWeights(None, None)

    @cached_property
    def _given(self) -> GivenArray:
        return GivenArray()

    @property
    def weights(self) -> NDArray[np.float64]:
        """Each sample's weight, as a read-only array. You can assign new weights at any step.

        Assign them on every rank. They hold for the very next batch, and the loader discards what
        it had prefetched.
        """
        return self._present().values

    @weights.setter
    def weights(self, weights: Any) -> None:
        checked = SampleWeights(weights)
        if self._first is not None:
            per_sample.check_count("weights", checked.count, self._first.count)
        self._given.note(weights, checked)
        self._live.choose(checked)

    def length(self, this_pass: PassInfo) -> int:
        """Return the number of samples in a pass. A loader calls this for you.

        - `this_pass`: the `PassInfo` of that pass.
        """
        self._refuse_unfilled()
        return self._length

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at some positions of a pass. A loader calls this for you.

        - `positions`: an int64 array of positions in the pass.
        - `this_pass`: the `PassInfo` of that pass.
        """
        self._refuse_unfilled()
        return self._present().cumulative.sample(positions, self._length, self._key(this_pass))

    def _present(self) -> SampleWeights:
        if (weights := self._live.shares or self._first) is None:
            self._refuse_unfilled()
        assert weights is not None
        return weights

    def _fill(self, values: Any) -> None:
        self._first = SampleWeights(values)
        self._length = self._length or self._first.count
        if self._column is None:
            self._given.note(values, self._first)

    def _filled(self, values: Any) -> Self:
        other: Self = self._but(_wanted=None, _live=self._live, _given=self._given)
        other._fill(values)
        self._first = other._first
        return other

    def _fixed(self, weights: SampleWeights) -> Self:
        return self._but(_live=LiveWeights(weights, None))

    def _describe(self) -> OrderSpec:
        weighing = self._first and Weighing(self._first, self._live, self._given, self._fixed)
        return OrderSpec(self._check, lookup=self._lookup(), weighing=weighing)

    def _check(self, samples: int) -> None:
        per_sample.check_count("Weighted's weights", self._present().count, samples)

    def _options(self) -> list[str]:
        return [f"length={self._length}"] * (self._length > 0)

    def __copy__(self) -> Self:
        return self._but(_live=copy.copy(self._live), _given=GivenArray())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (cumulative := vars(self).pop("_cumulative", None)) is not None:
            # An earlier release pickled only the running sum.
            self._first = SampleWeights(np.diff(cumulative.ends, prepend=0))
            self._first.cumulative = cumulative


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
