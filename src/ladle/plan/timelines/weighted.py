"""The timeline of `Weighted`, whose weights may change at any step.

The id at a position follows from the present weights alone. So new weights need no record of where
they began, and hold at once under echo too.
"""

from typing import Any, Self

import numpy as np

from ladle._errors import StateError
from ladle.orders import per_sample
from ladle.orders.live_weights import LiveWeights
from ladle.orders.weighted import SampleWeights, Weighing
from ladle.plan.timelines.base import Timeline

# Comparing the user's array with its copy is costly, so wait for `samples / this` positions first.
_SAMPLES_A_POSITION = 64


class WeightedTimeline(Timeline):
    """The passes of `Weighted` under one set of weights."""

    def __init__(self, weighing: Weighing, seed: int, weights: SampleWeights | None = None) -> None:
        self._weighing, self._weights = weighing, weights or weighing.first
        super().__init__(weighing.fixed(self._weights), weighing.first.count, seed)
        per_sample.check_count("Weighted's weights", self._weights.count, self.samples)
        self.version = self._weights.checksum
        self._was_set = self.version != weighing.first.checksum
        self.state_version = 3 if self._was_set else 2
        self._checked: tuple[int, int, int] | None = None  # the epoch, the pass and the turn

    @property
    def weights(self) -> object:
        return self.version

    @property
    def live_weights(self) -> LiveWeights[Any]:
        return self._weighing.live

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        checked = self._checked
        if checked is None or checked[0] != epoch or checked[1] != pass_index:
            turn = pass_index * self.length(0) + position
            if checked is None or abs(turn - checked[2]) * _SAMPLES_A_POSITION >= self.samples:
                self._checked = epoch, pass_index, turn
                self._weighing.given.check()
        return self._under(self._weighing.live.shares)

    def resume(self) -> None:
        self._weighing.live.restore(self._weights if self._was_set else None)

    def overrides(self) -> dict[str, str]:
        if (self._weighing.live.chosen[1] or self._weighing.first).checksum == self.version:
            return {}
        return {
            "weights overridden": "The loaded state overrides the weights of Weighted with those "
            "that were in force when it was saved. To keep your own, set order.weights after "
            "load_state_dict."
        }

    def save_fingerprint(self) -> Any:
        # A new key would keep torch.distributed.checkpoint from loading the state.
        if self._was_set:
            return [self.fingerprint, self.version, self._weights.text]
        return self.fingerprint

    def recognising(self, saved: Any) -> Timeline | None:
        at_hand = [self._under(self._weighing.live.shares), self._under(None)]
        if saved is None:
            return at_hand[0]
        if not isinstance(saved, (list, tuple)):
            return next((one for one in at_hand[::-1] if one.fingerprint == saved), None)
        fingerprint, checksum, text = saved
        found = next((one for one in at_hand if one.version == checksum), None)
        if found is None:
            found = self._under(self._unpacked(text))
            if found.version != checksum:
                raise ValueError("its weights do not match their checksum.")
        return found if found.fingerprint == fingerprint else None

    def save_weights(self) -> Any:
        return [self.version, self._weights.text] if self._was_set else None

    def has_weights(self, saved: Any) -> bool:
        return saved is None or saved[1] is not None or self._at_hand(saved[0]) is not None

    def with_weights(self, saved: Any) -> Timeline:
        return self._under(saved and (self._at_hand(saved[0]) or self._unpacked(saved[1])))

    def _at_hand(self, checksum: int) -> SampleWeights | None:
        known = self._weights, self._weighing.live.chosen[1]
        return next((one for one in known if one and one.checksum == checksum), None)

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other._weighing = self._weighing._replace(live=self._weighing.live.for_copy())
        return other

    def _under(self, weights: SampleWeights | None) -> "WeightedTimeline":
        weights = weights or self._weighing.first
        if weights is self._weights:
            return self
        return WeightedTimeline(self._weighing, self.seed, weights)

    def _unpacked(self, text: Any) -> SampleWeights:
        if text is None:
            raise StateError(
                "The state was saved under other weights than this Weighted has, and they were too "
                "many for it to hold. Set order.weights to what they were, and then load it. To go "
                "on with the present ones, set state['order']['fingerprint'] = None."
            )
        return SampleWeights(np.frombuffer(per_sample.unpacked(text, 8 * self.samples), "<f8"))
