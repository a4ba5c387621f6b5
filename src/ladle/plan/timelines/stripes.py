"""The timelines of `Stripes`, over one source and over a mix."""

import zlib
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.orders.mixture import Mixture, deal, dealt, fork_in_stripes
from ladle.orders.protocol import PassInfo
from ladle.orders.stripes import StripedSources
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.mix import MixTimeline, WeightChange


class StripedTimeline(Timeline):
    """The passes of one source in stripes."""

    order: StripedSources

    def __init__(self, order: StripedSources, samples: int, seed: int) -> None:
        super().__init__(order, samples, seed)
        self.version = self.stripes = order.count or 1

    @property
    def stored_name(self) -> str:
        return "Stripes"

    @property
    def fingerprint(self) -> int:
        return self.order.fingerprint

    def at(self, pass_index: int, positions: Ids) -> Ids:
        return self.order.orders[0].ids(positions, PassInfo(self.samples, self.seed, pass_index))

    def for_ranks(self, ranks: int) -> Timeline:
        return self if self.order.count else self._over(self.order.with_count(ranks))

    def stripe_windows(self) -> list[int]:
        return self.order.windows(self.seed)

    def save_layout(self) -> dict[str, Any]:
        return {"stripes": self.order.count}

    def with_layout(self, saved: Any) -> Timeline:
        return self._over(self.order.loaded(saved["stripes"]))

    def _over(self, order: StripedSources) -> Timeline:
        return StripedTimeline(order, self.samples, self.seed)


class StripedMixTimeline(MixTimeline):
    """A mix of striped sources. Turn `t` belongs to stripe `t % stripes`.

    Each stripe deals its own turns to the sources, and reads only its own stripe of each.
    """

    def __init__(
        self,
        order: Mixture,
        sources: StripedSources,
        seed: int,
        changes: tuple[WeightChange, ...] = (),
    ) -> None:
        self._sources, self.stripes = sources, sources.count or 1
        super().__init__(order.with_orders(sources.orders, repr(sources)), seed, changes)

    @property
    def fingerprint(self) -> int:
        facts = "Stripes", self._sources.fingerprint, self.order.sizes, self._length
        return zlib.crc32(repr(facts).encode())

    def for_ranks(self, ranks: int) -> Timeline:
        if self._sources.count:
            return self
        return StripedMixTimeline(self.order, self._sources.with_count(ranks), self.seed)

    def stripe_windows(self) -> list[int]:
        return self._sources.windows(self.seed)

    def save_layout(self) -> dict[str, Any]:
        return super().save_layout() | {"stripes": self._sources.count}

    def with_layout(self, saved: Any) -> Timeline:
        fresh = StripedMixTimeline(self.order, self._sources.loaded(saved["stripes"]), self.seed)
        if saved["stripes"] is None:
            # No step has been taken, so only the weights count.
            zeros = [0] * fresh._counters
            saved = {"stages": [[turn, shares, zeros] for turn, shares, _ in saved["stages"]]}
        return MixTimeline.with_layout(fresh, saved)

    @property
    def _counters(self) -> int:
        return len(self.order.sizes) * self.stripes

    def _with(self, changes: tuple[WeightChange, ...]) -> MixTimeline:
        return StripedMixTimeline(self.order, self._sources, self.seed, changes)

    def _ids(self, change: WeightChange, turns: Ids) -> Ids:
        count, ids = self.stripes, np.empty(len(turns), np.int64)
        stripes, before = (turns + change.turn) % count, np.reshape(change.before, (-1, count))
        fork = fork_in_stripes(self._key(change), stripes, count)
        for source, rows, counts in deal(change.shares, turns // count, fork):
            own = stripes[rows]
            ids[rows] = self.order.ids(
                source, (counts + before[source, own]) * count + own, self.seed
            )
        return ids

    def _dealt(self, change: WeightChange, turns: int) -> list[int]:
        count, stripes = self.stripes, np.arange(self.stripes)
        each = turns // count + ((stripes - change.turn) % count < turns % count)
        counts = dealt(change.shares, each, fork_in_stripes(self._key(change), stripes, count))
        found: list[int] = np.concatenate(counts).tolist()
        return found
