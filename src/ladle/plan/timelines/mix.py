"""The timeline of a mix. A *turn* is a position, counted through all passes."""

import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from ladle._checks import whole
from ladle._keys import MIX, Ids, derive
from ladle.orders.mixture import (
    MOST_TURNS,
    SHUFFLED,
    Mixture,
    Proportions,
    deal,
    dealt,
    fork_at_random,
)
from ladle.plan.timelines.base import Timeline

# Echo may need the weights of the last pass, of this one and of the next.
_CHANGES_KEPT = 3


class WeightChange(NamedTuple):
    """Weights that hold from one turn on."""

    turn: int
    shares: Proportions
    before: tuple[int, ...]  # the earlier turns of each source, or of each stripe of each


class MixTimeline(Timeline):
    """Gives each turn to one of the sources, by weights that may change at any turn."""

    steady = False
    order: Mixture

    def __init__(self, order: Mixture, seed: int, changes: tuple[WeightChange, ...] = ()) -> None:
        super().__init__(order, sum(order.sizes), seed)
        self._changes = changes or (WeightChange(0, order.weights.shares, (0,) * self._counters),)
        self.version, self.remembers_past = self._changes, not self._changes[-1].turn
        self._uniform, self._length = False, order.length

    @property
    def stored_name(self) -> str:
        return "Mixture"

    @property
    def weights(self) -> object:
        return self._changes[-1].shares

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(repr((self.order, self.order.sizes, self._length)).encode())

    @property
    def shuffles_source(self) -> bool:
        return repr(self.order) == SHUFFLED

    @property
    def first_equal_pass(self) -> int:
        return 0

    def length(self, pass_index: int) -> int:
        return self._length

    def from_the_start(self) -> Timeline:
        return self._with(())

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        shares, turn = self.order.weights.shares, pass_index * self._length + position
        if shares == self._changes[-1].shares:
            return self
        kept = [change for change in self._changes if change.turn < turn]
        last = kept[-1] if kept else self._changes[0]
        since = self._dealt(last, turn - last.turn)
        change = WeightChange(turn, shares, tuple(map(sum, zip(last.before, since, strict=True))))
        changes = (change,) if position else (*kept, change)[-_CHANGES_KEPT:]
        return self._with(changes)

    def save_layout(self) -> dict[str, Any]:
        return {"stages": [[turn, [*shares], [*before]] for turn, shares, before in self._changes]}

    def with_layout(self, saved: Any) -> Timeline:
        changes = tuple(
            WeightChange(
                whole("a turn", turn, 0),
                _counts(shares, len(self.order.sizes)),
                _counts(before, self._counters),
            )
            for turn, shares, before in saved["stages"]
        )
        if not changes or not all(
            0 < sum(shares) <= MOST_TURNS and sum(before) == turn
            for turn, shares, before in changes
        ):
            raise ValueError("the turns of the mix do not add up.")
        return self._with(changes)

    def resume(self) -> None:
        self.order.weights.restore(self._changes[-1].shares)

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other = super().for_copy(lengths)
        other.order = self.order.for_copy()
        return other

    def at(self, pass_index: int, positions: Ids) -> Ids:
        # A change in mid-pass drops the earlier ones, so one change covers all these positions.
        end = (pass_index + 1) * self._length
        change = next((one for one in self._changes[::-1] if one.turn < end), self._changes[0])
        return self._ids(change, positions + (pass_index * self._length - change.turn))

    @property
    def _counters(self) -> int:
        return len(self.order.sizes)

    def _with(self, changes: tuple[WeightChange, ...]) -> "MixTimeline":
        return MixTimeline(self.order, self.seed, changes)

    def _ids(self, change: WeightChange, turns: Ids) -> Ids:
        """Return the ids of some turns, which are counted from a change."""
        ids = np.empty(len(turns), np.int64)
        for source, rows, counts in deal(change.shares, turns, fork_at_random(self._key(change))):
            ids[rows] = self.order.ids(source, counts + change.before[source], self.seed)
        return ids

    def _dealt(self, change: WeightChange, turns: int) -> list[int]:
        """Return what that many turns after a change add to its `before`."""
        counts = dealt(change.shares, np.array([turns]), fork_at_random(self._key(change)))
        return [int(count[0]) for count in counts]

    def _key(self, change: WeightChange) -> int:
        return derive(self.seed, MIX, 0, change.turn)


def _counts(saved: Any, wanted: int) -> tuple[int, ...]:
    if len(saved) != wanted:
        raise ValueError(f"it mixes {len(saved)} sources, not {wanted}.")
    return tuple(whole("a count of turns", count, 0) for count in saved)
