"""What a loader knows of its stream, and how it reads that stream from any item on."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from ladle.fetch.streams.pass_records import Notices, PassRecords, refusing_damage
from ladle.fetch.streams.stream_pass import Skipping, read_pass
from ladle.plan.leaves import as_leaf, from_leaf
from ladle.plan.plan import Plan
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.stream import StreamTimeline
from ladle.sources.stream import Stream, stream_spec


class OwnIds(NamedTuple):
    """The ids that one rank reads: every `stride`-th, from `first` on."""

    first: int = 0
    stride: int = 1

    def first_from(self, number: int) -> int:
        return number + (self.first - number) % self.stride


class StreamState(ABC):
    """One loader's knowledge of its stream. `states.state_for` picks the subclass.

    It survives `set_epoch`, which discards the `StreamReader`. What `read` returns runs on the
    thread that reads the stream, and all else on the training thread.

    Attributes:
        lengths: the number of items in each pass of the timeline that has been read to its end.
    """

    differs_by_rank = False  # whether `save` returns something else on each rank

    def __init__(self, stream: Stream) -> None:
        self.stream, self.notices = stream, Notices()
        self.lengths: dict[int, int] = {}

    def apart(self) -> Self:
        """Return a copy for a copy of the loader, which borrows the stream."""
        other = copy.copy(self)
        other.notices = copy.copy(self.notices)
        return other

    def own_ids(self, plan: Plan) -> OwnIds:
        """Return the ids that the plan's rank must read, as it begins to read."""
        return OwnIds()

    def name_of(self, number: int) -> str:
        """Name the item with an id, for a message."""
        return f"item {number}"

    @abstractmethod
    def timeline(self, seed: int) -> Timeline: ...

    @abstractmethod
    def read(self, pass_index: int, number: int, stride: int, resumed: bool) -> Skipping[int]:
        """Yield every `stride`-th item from `number` on, as `read_pass` yields them all."""

    @abstractmethod
    def release(self, plan: Plan, oldest: int) -> None:
        """Forget what leads only to ids before `oldest`, the first that the plan still needs."""

    @abstractmethod
    def save(self, plan: Plan) -> Any:
        """Return the stream's entry in a checkpoint at the plan's position."""

    @abstractmethod
    def load(self, plan: Plan, saved: Any) -> None:
        """Take over what `save` returned, or raise `StateError` and change nothing."""


class WholeState(StreamState):
    """The state of a stream that every rank reads whole. Its passes are those of the timeline."""

    def __init__(self, stream: Stream, *, borrows: bool) -> None:
        super().__init__(stream)
        self.records = PassRecords(stream, self.notices, borrows=borrows)
        self.lengths = self.records.lengths

    def apart(self) -> Self:
        other = super().apart()
        other.records = self.records.apart(other.notices)
        other.lengths = other.records.lengths
        return other

    def timeline(self, seed: int) -> Timeline:
        return StreamTimeline(stream_spec(self.stream).shuffle_buffer, seed, self.lengths)

    def read(self, pass_index: int, number: int, stride: int, resumed: bool) -> Skipping[int]:
        return read_pass(self.records, pass_index, number, resumed)

    def release(self, plan: Plan, oldest: int) -> None:
        self.records.release(plan.place.pass_index, oldest)

    def save(self, plan: Plan) -> Any:
        pass_index, position = plan.place.on_timeline
        oldest = plan.timeline.oldest_id(pass_index, position)
        return as_leaf(self.records.save(pass_index, oldest, begun=position > 0))

    def load(self, plan: Plan, saved: Any) -> None:
        with refusing_damage(saved):
            self.records.load(plan.place.pass_index, from_leaf(saved))
