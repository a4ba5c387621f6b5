"""Reads a rank's own parts of a stream in turn, and saves the place in each."""

from collections.abc import Container
from contextlib import ExitStack, closing
from itertools import cycle
from math import gcd
from typing import Any, Self

from ladle._errors import StateError
from ladle.fetch.streams.part import Part
from ladle.fetch.streams.pass_records import PassRecords, refusing_damage
from ladle.fetch.streams.stream_pass import SKIPPED, Skipping
from ladle.fetch.streams.stream_state import OwnIds, SingleStream
from ladle.plan.leaves import as_leaf, from_leaf
from ladle.plan.merging import listed
from ladle.plan.plan import Plan
from ladle.plan.timelines.echo import EchoTimeline
from ladle.sources.stream import SNAPSHOT_EVERY, Stream, part_of, stream_spec


class PartsState(SingleStream):
    """The state of a stream in `count` parts. Item `n` of part `k` has the id `n * count + k`.

    So the parts make one endless stream, of which a rank reads evenly spaced ids. Each `Part` is
    made when it is first needed, and a rank knows nothing of the other ranks' parts.
    """

    differs_by_rank = True

    def __init__(self, stream: Stream, count: int, *, borrows: bool) -> None:
        super().__init__(stream)
        self._count, self._borrows = count, borrows
        self._parts: dict[int, Part] = {}
        self._loaded = False  # `_parts` came from a state, and no others may be made
        self._released: tuple[int, int] | None = None

    def apart(self) -> Self:
        other: Self = super().apart()
        other._parts = {index: part.apart(other.notices) for index, part in other._parts.items()}
        return other

    def __getstate__(self) -> dict[str, Any]:
        # A copy shares the stream's function, and whatever that returns.
        return vars(self) | {"_parts": self._parts.copy(), "_borrows": True}

    def own_ids(self, plan: Plan) -> OwnIds:
        if self._loaded:
            self._require(plan, self._parts)
        own, ranks = self._own_parts(plan), plan.shard.world_size
        if own.step < ranks and stream_spec(self.stream).parts is not None:
            if self._count % ranks:
                remedy = f"Use a number of parts that is a multiple of {ranks}."
            elif (stripes := plan.timeline.stripes) % ranks:
                remedy = f"That is because the Mix deals its turns in {stripes} stripe(s)."
            else:
                remedy = "That is because the echo buffer was laid out for other ranks."
            self.notices.tell(
                "share",
                f"Each of the {ranks} ranks reads {len(own)} of the parts of {self.stream!r}, "
                f"which is {ranks // own.step} times its share. The batches are exact. {remedy}",
            )
        return OwnIds(own.start, own.step)

    def name_of(self, number: int) -> str:
        return "item {} of part {}".format(*divmod(number, self._count))

    def read(self, pass_index: int, number: int, stride: int, resumed: bool) -> Skipping[int]:
        with ExitStack() as stack:
            turns = []
            for first in range(number, number + self._count, stride):
                item, index = divmod(first, self._count)
                items = self._part(index).read(pass_index, item, resumed)
                turns.append(stack.enter_context(closing(items)))
            turn = cycle(turns)
            while True:
                items = next(turn)
                while (item := next(items)) is SKIPPED:
                    yield item
                yield item

    def release(self, plan: Plan, oldest: int) -> None:
        # A rank may have far more parts than a step has rows, so visit them only now and then.
        lap = plan.place.pass_index
        if (due := (lap, oldest // (self._count * SNAPSHOT_EVERY))) != self._released:
            self._released = due
            for index, numbers in self._places(plan).items():
                self._part(index).release(lap, *numbers)

    def save(self, plan: Plan) -> Any:
        if self._loaded:
            self._require(plan, self._parts)
        # A key for each part, since torch.distributed.checkpoint keeps one value of each key.
        parts = {
            str(index): as_leaf(self._part(index).save(plan.place.pass_index, *numbers))
            for index, numbers in self._places(plan).items()
        }
        return {"part_count": self._count, "parts": parts}

    def load(self, plan: Plan, saved: Any) -> None:
        # Take the other ranks' parts too, since a trainer may yet give the loader another shard.
        parts: dict[int, Part] = {}
        with refusing_damage(saved):
            for key, entry in dict(saved["parts"]).items():
                parts[int(key)] = part = self._new_part(int(key))
                # Without an entry a part is still exact, but is read from the start of its lap.
                if entry is not None:
                    part.load(plan.place.pass_index, from_leaf(entry))
        self._require(plan, parts)
        self._parts, self._loaded = parts, True

    def passes(self, lap: int, items: int) -> float | None:
        """Convert a count of items over all parts to passes, averaged over this rank's parts."""
        each = [part.passes(lap, items / self._count) for part in self._parts.copy().values()]
        known = [passes for passes in each if passes is not None]
        return sum(known) / len(known) if known else None if items else 0.0

    def _require(self, plan: Plan, parts: Container[int]) -> None:
        """Raise unless the loaded `parts` include all those of the plan's rank."""
        if missing := [index for index in self._own_parts(plan) if index not in parts]:
            raise StateError(
                f"Rank {plan.shard.rank} of {plan.shard.world_size} needs the place in "
                f"{listed(missing)} of {self.stream!r}, which the loaded state lacks. A rank saves "
                "only its own parts. Save the state of every rank, and load "
                "ladle.merge_states(states)."
            )

    def _own_parts(self, plan: Plan) -> range:
        """Return the parts that the positions of the plan's rank touch."""
        stride = gcd(self._count, plan.timeline.stripes, plan.shard.world_size)
        if isinstance(plan.timeline, EchoTimeline):
            # Echo serves a position with any load of the same queue.
            stride = gcd(stride, plan.timeline.shape.queues)
        return range(plan.shard.rank % stride, self._count, stride)

    def _places(self, plan: Plan) -> dict[int, tuple[int, int]]:
        """Return each own part's oldest item that is still needed, now and at the epoch's start."""
        count = self._count
        now, start = (plan.timeline.oldest_id(*one.on_timeline) for one in (plan.place, plan.start))
        return {
            index: (-((index - now) // count), -((index - start) // count))
            for index in self._own_parts(plan)
        }

    def _part(self, index: int) -> Part:
        return self._parts.get(index) or self._parts.setdefault(index, self._new_part(index))

    def _new_part(self, index: int) -> Part:
        return Part(PassRecords(part_of(self.stream, index), self.notices, borrows=self._borrows))
