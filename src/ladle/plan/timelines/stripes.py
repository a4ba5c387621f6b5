"""The timeline of `Stripes` over one source. The timelines of a mix take stripes themselves."""

from types import SimpleNamespace
from typing import Any

from ladle._keys import Ids
from ladle.orders.protocol import PassInfo
from ladle.orders.stripes import StripedSources
from ladle.plan.timelines.base import Timeline

StripedMixTimeline = SimpleNamespace  # for `steering/old_pickles.py`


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
