"""Orders that follow the losses in a ledger, as they stood at the start of the epoch."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle import _checks
from ladle._keys import Ids, derive
from ladle.orders import per_sample
from ladle.orders.permutation import permute, sorted_at_random
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import (
    Arrangement,
    BuiltinOrder,
    Feedback,
    Losses,
    OrderSpec,
    Weights,
    snapshots_of,
)
from ladle.orders.weighted import CumulativeWeights

FLOOR = 0.2


def chances(losses: Losses, floor: float = FLOOR, power: float = 1) -> Weights:
    """Return each sample's expected count in a pass. It grows with the loss, from `floor` up."""
    seen = np.isfinite(losses)
    if not seen.any():
        return np.ones(len(losses))
    lowest, highest = min(float(losses[seen].min()), 0), float(losses[seen].max())
    if highest == lowest:
        return np.ones(len(losses))
    hardness = (np.where(seen, losses, highest).astype(np.float64) - lowest) / (highest - lowest)
    hardness = hardness if power == 1 else hardness**power
    due: Weights = floor + (1 - floor) * len(losses) / np.cumsum(hardness)[-1] * hardness
    return due


class _FeedbackOrder(BuiltinOrder, ABC):
    """The parent of the orders that follow a ledger."""

    _refreshes_in_mid_pass = False

    def __init__(self, ledger: Any, reshuffle: bool) -> None:
        super().__init__(reshuffle)
        self._snapshots = snapshots_of("ledger", ledger)

    def _describe(self) -> OrderSpec:
        feedback = Feedback(
            self._snapshots, self._arranged, self._length, self._refreshes_in_mid_pass
        )
        return OrderSpec(self._check, feedback=feedback)

    def _check(self, samples: int) -> None:
        per_sample.check_count("The ledger", len(self._snapshots), samples)

    def _length(self, pass_index: int) -> int:
        return len(self._snapshots)

    @abstractmethod
    def _arranged(self, losses: Losses) -> Arrangement: ...


class Hardest(_FeedbackOrder):
    """Gives samples with a high loss more often, with loss weights that undo the bias.

    A pass is as long as the source. Each epoch follows the smoothed losses that the ledger had at
    its start, and a sample with no loss yet counts as the hardest. Multiply each row's loss by
    `batch.loss_weights` to keep the gradient unbiased.

    - `ledger`: the `Ledger` in which your loop records the losses.
    - `floor`: the share of a pass that is spread evenly over all samples. Each sample comes at
      least this often a pass on average, and no row is upweighted by more than `1 / floor`.
    - `power`: the rest of the pass is shared out in proportion to this power of the loss.
    - `reshuffle`: with `False`, passes differ only because the losses do.
    """

    _refreshes_in_mid_pass = True

    def __init__(
        self, ledger: Any, *, floor: float = FLOOR, power: float = 1, reshuffle: bool = True
    ) -> None:
        super().__init__(ledger, reshuffle)
        self._floor = _checks.share("floor", floor)
        if isinstance(power, bool) or not isinstance(power, numbers.Real):
            raise TypeError(f"power is {power!r}. Give a number above 0.")
        if not 0 < float(power) < np.inf:
            raise ValueError(f"power is {power}. Use a finite number above 0.")
        self._power: float = float(power)

    def _arranged(self, losses: Losses) -> Arrangement:
        return _ByLoss(chances(losses, self._floor, self._power), self._key)

    def _options(self) -> list[str]:
        return [f"floor={self._floor!r}", f"power={self._power!r}"]


class _ByLoss:
    """The passes of `Hardest`. `due` is how often each sample is expected in a pass."""

    def __init__(self, due: Weights, key: Callable[[PassInfo], int]) -> None:
        self._key, self._due, self._cumulative = key, due, CumulativeWeights(due)

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        return self._cumulative.sample(positions, len(self._due), self._key(this_pass))

    def importance(self, ids: Ids, this_pass: PassInfo) -> Weights:
        return 1 / self._due[ids]


class Prune(_FeedbackOrder):
    """Shortens each pass by skipping a random part of the samples with the lowest losses.

    The low-loss samples that stay are upweighted to stand for the skipped ones. Multiply each row's
    loss by `batch.loss_weights` to keep the gradient unbiased. The first pass holds every sample.

    - `ledger`: the `Ledger` in which your loop records the losses.
    - `share`: the fraction of the well-learnt samples that each pass skips.
    - `quantile`: the fraction of all samples that count as well learnt, by lowest smoothed loss.
    - `until`: the number of the pass from which nothing is skipped any more. End a run with a few
      such full passes.
    - `reshuffle`: with `False`, passes differ only because the losses do.
    """

    def __init__(
        self,
        ledger: Any,
        share: float = 0.5,
        *,
        quantile: float = 0.7,
        until: int | None = None,
        reshuffle: bool = True,
    ) -> None:
        super().__init__(ledger, reshuffle)
        self._share = _checks.share("share", share, zero=True, one=False)
        self._quantile = _checks.share("quantile", quantile)
        self._until = None if until is None else _checks.whole("until", until, 0)
        self._learnt = round(self._quantile * len(self._snapshots))

    def _length(self, pass_index: int) -> int:
        prunes = pass_index > 0 and (self._until is None or pass_index < self._until)
        # At least one well-learnt sample must stay, to carry the weight of the skipped ones.
        skipped = min(round(self._share * self._learnt), max(0, self._learnt - 1))
        return len(self._snapshots) - prunes * skipped

    def _arranged(self, losses: Losses) -> Arrangement:
        return _Pruned(sorted_at_random(losses, 0), self._learnt, self._length, self._key)

    def _options(self) -> list[str]:
        return [f"share={self._share!r}", f"quantile={self._quantile!r}", f"until={self._until}"]


class _Pruned:
    """The passes of `Prune`. `ranked` has the ids by rising loss. Its first `learnt` are easy."""

    def __init__(
        self, ranked: Ids, learnt: int, length: Callable[[int], int], key: Callable[[PassInfo], int]
    ) -> None:
        self._ranked, self._learnt, self._length, self._key = ranked, learnt, length, key
        self._is_learnt = np.zeros(len(ranked), bool)
        self._is_learnt[ranked[: self._learnt]] = True

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        key = self._key(this_pass)
        length, samples = self._length(this_pass.index), len(self._ranked)
        places = permute(positions, length, key)
        if length == samples:
            return places
        places += samples - length
        learnt = places < self._learnt
        places[learnt] = permute(places[learnt], self._learnt, derive(key, 1))
        return self._ranked[places]

    def importance(self, ids: Ids, this_pass: PassInfo) -> Weights:
        learnt, samples = self._learnt, len(self._ranked)
        length = self._length(this_pass.index)
        stands_for = learnt / (learnt - (samples - length)) if learnt else 1.0
        return np.where(self._is_learnt[ids], stands_for, 1.0) * (length / samples)
