"""The turns of a mix, whose weights may change at any of them."""

import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from ladle._checks import whole
from ladle._keys import MIX, Ids, derive
from ladle.orders.mixture import MOST_TURNS, Mixture, Shares, deal, dealt
from ladle.plan.timeline import Timeline

# Echo looks back at the last pass, and may be waiting for the next.
_STAGES_KEPT = 3


class Stage(NamedTuple):
    """Shares that hold from one turn on. Turns count through all passes."""

    turn: int
    shares: Shares
    before: tuple[int, ...]  # the earlier turns of each source


class MixTimeline(Timeline):
    """Never changes. New weights make a new one."""

    steady = False
    order: Mixture

    def __init__(self, order: Mixture, seed: int, stages: tuple[Stage, ...] = ()) -> None:
        super().__init__(order, sum(order.sizes), seed)
        self._stages = stages or (Stage(0, order.mix._shares, (0,) * len(order.sizes)),)
        self.version, self.remembers_past = self._stages, not self._stages[-1].turn
        self._uniform, self._length = False, len(order.mix)

    @property
    def weights(self) -> object:
        return self._stages[-1].shares

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(repr((self.order, self.order.sizes, self._length)).encode())

    @property
    def first_equal_pass(self) -> int:
        return 0

    def length(self, pass_index: int) -> int:
        return self._length

    def from_the_start(self) -> Timeline:
        return MixTimeline(self.order, self.seed)

    def follow(self, epoch: int, pass_index: int, position: int) -> Timeline:
        shares, turn = self.order.mix._shares, pass_index * self._length + position
        if shares == self._stages[-1].shares:
            return self
        kept = [stage for stage in self._stages if stage.turn < turn]
        last = kept[-1] if kept else self._stages[0]
        since = dealt(last.shares, turn - last.turn, self._key(last))
        stage = Stage(turn, shares, tuple(map(sum, zip(last.before, since, strict=True))))
        stages = (stage,) if position else (*kept, stage)[-_STAGES_KEPT:]
        return MixTimeline(self.order, self.seed, stages)

    def save(self) -> dict[str, Any]:
        return {"stages": [[turn, [*shares], [*before]] for turn, shares, before in self._stages]}

    def restored(self, saved: Any) -> Timeline:
        stages = tuple(
            Stage(whole("a turn", turn, 0), self._counts(shares), self._counts(before))
            for turn, shares, before in saved["stages"]
        )
        if not stages or not all(
            0 < sum(shares) <= MOST_TURNS and sum(before) == turn for turn, shares, before in stages
        ):
            raise ValueError("the turns of the mix do not add up.")
        return MixTimeline(self.order, self.seed, stages)

    def resume(self) -> None:
        self.order.mix._restore(self._stages[-1].shares)

    def apart(self, lengths: dict[int, int]) -> Self:
        twin = super().apart(lengths)
        twin.order = self.order.apart()
        return twin

    def at(self, pass_index: int, positions: Ids) -> Ids:
        # Earlier stages end where a pass does, so one stage serves all that is asked at once.
        end = (pass_index + 1) * self._length
        stage = next((one for one in self._stages[::-1] if one.turn < end), self._stages[0])
        turns = positions + (pass_index * self._length - stage.turn)
        ids = np.empty(len(positions), np.int64)
        for source, rows, counts in deal(stage.shares, turns, self._key(stage)):
            ids[rows] = self.order.ids(source, counts + stage.before[source], self.seed)
        return ids

    def _key(self, stage: Stage) -> int:
        return derive(self.seed, MIX, 0, stage.turn)

    def _counts(self, saved: Any) -> tuple[int, ...]:
        if len(saved) != len(self.order.sizes):
            raise ValueError(f"it mixes {len(saved)} sources, not {len(self.order.sizes)}.")
        return tuple(whole("a count of turns", count, 0) for count in saved)
