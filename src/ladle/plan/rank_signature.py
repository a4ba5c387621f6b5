"""A few integers that the ranks compare, to detect that their loaders have drifted apart."""

import zlib
from typing import NamedTuple, Protocol

from ladle.plan.plan import Plan
from ladle.plan.timelines.base import Timeline


class RankSignature(NamedTuple):
    """The settings and the position that must be equal on all ranks.

    An error names the first field that differs, so causes come before their effects.
    """

    ranks: int
    seed: int
    samples: int
    contents: int
    order: int
    epoch_rules: int
    step: int
    epoch: int
    size: int
    echo: int
    position: int
    shares: int

    def after_step(self) -> "RankSignature":
        """Return the signature after one more full step, if no setting changes."""
        return self._replace(step=self.step + 1, position=self.position + self.size)


class _Data(Protocol):
    @property
    def checksum(self) -> int: ...


class RankSigner:
    """Makes the signature of a plan, and caches the checksums that are slow to compute."""

    def __init__(self, data: _Data) -> None:
        self._data = data
        self._timeline: Timeline | None = None
        self._order = self._rules = 0

    def __call__(self, plan: Plan) -> RankSignature:
        timeline, place = plan.timeline, plan.place
        if timeline is not self._timeline:
            self._timeline = timeline
            self._order = _crc(timeline.fingerprint, timeline.weights, timeline.stripes)
            self._rules = _crc(plan.epoch_length, plan.last)
        return RankSignature(
            plan.shard.world_size,
            timeline.seed,
            timeline.samples,
            self._data.checksum,
            self._order,
            self._rules,
            place.step,
            plan.epoch,
            plan.global_size(),
            timeline.factor,
            place.samples,
            0 if plan.shares is None else plan.shares.checksum,
        )


def _crc(*values: object) -> int:
    return zlib.crc32(repr(values).encode())
