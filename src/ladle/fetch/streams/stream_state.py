"""Defines `StreamState`, which saves a loader's place in a stream and reads on from any item."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from ladle._errors import StateError
from ladle.fetch.streams.pass_records import Notices, PassRecords, refusing_damage
from ladle.fetch.streams.stream_pass import Skipping, read_pass
from ladle.plan.leaves import as_leaf, from_leaf
from ladle.plan.plan import Plan
from ladle.sources.combine.mix import Mix
from ladle.sources.stream import Stream, has_state, stream_spec


class OwnIds(NamedTuple):
    """The ids that one rank reads: every `stride`-th, from `first` on."""

    first: int = 0
    stride: int = 1

    def first_from(self, number: int) -> int:
        return number + (self.first - number) % self.stride


class StreamState(ABC):
    """The pass lengths and saved iterator states of a loader's stream, or of a mix's streams.

    They survive `set_epoch`, which discards the `StreamReader`. `states.state_for` picks the
    subclass.

    Attributes:
        lengths: the number of items in each pass of the timeline that has been read to its end.
    """

    differs_by_rank = False  # whether `save` returns something else on each rank

    def __init__(self, stream: Stream | Mix) -> None:
        self.stream = stream
        self.lengths: dict[int, int] = {}

    @abstractmethod
    def apart(self) -> Self:
        """Return a copy for a copy of the loader, which borrows the stream."""

    @abstractmethod
    def save(self, plan: Plan) -> Any:
        """Return the stream's entry in a checkpoint at the plan's position."""

    @abstractmethod
    def load(self, plan: Plan, saved: Any) -> None:
        """Take over what `save` returned, or raise `StateError` and change nothing."""

    def check_way_back(self, pass_index: int) -> None:  # noqa: B027
        """Raise `StateError` if an earlier pass may not give the items that it gave then."""


class SingleStream(StreamState):
    """The state of one stream, which a `StreamReader` can read from any item on.

    The generator that `read` returns runs on the thread that reads the stream. All other methods
    run on the training thread.
    """

    stream: Stream

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.notices = Notices()

    def apart(self) -> Self:
        other = copy.copy(self)
        other.notices = copy.copy(self.notices)
        return other

    def own_ids(self, plan: Plan) -> OwnIds:
        """Return the ids that the plan's rank must read, as it begins to read."""
        return OwnIds()

    def name_of(self, number: int) -> str:
        """Name the item with an id, for a message."""
        return f"item {number}"

    def id_of(self, number: int) -> int:
        """Return the id that the loader's batches give an item."""
        return number

    @abstractmethod
    def read(self, pass_index: int, number: int, stride: int, resumed: bool) -> Skipping[int]:
        """Yield every `stride`-th item from `number` on, as `read_pass` yields them all."""

    @abstractmethod
    def release(self, plan: Plan, oldest: int) -> None:
        """Drop the records that serve only ids before `oldest`, the first id still needed."""


class WholeState(SingleStream):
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

    def read(self, pass_index: int, number: int, stride: int, resumed: bool) -> Skipping[int]:
        return read_pass(self.records, pass_index, number, resumed)

    def check_way_back(self, pass_index: int) -> None:
        made, records = stream_spec(self.stream).make, self.records
        may_count_passes = has_state(made) and not hasattr(made, "set_epoch")
        if may_count_passes and pass_index not in {0, *records.starts, *records.firsts}:
            raise StateError(
                f"{self.stream!r} has a state and no set_epoch, so it may count its passes by "
                f"itself, and this loader has not seen how pass {pass_index} began. Load a "
                "checkpoint from that pass, or give the stream a set_epoch method."
            )

    def release(self, plan: Plan, oldest: int) -> None:
        self.records.release(plan.place.pass_index, oldest)

    def save(self, plan: Plan) -> Any:
        pass_index, position = plan.place.on_timeline
        oldest = plan.timeline.oldest_id(pass_index, position)
        return as_leaf(self.records.save(pass_index, oldest, begun=position > 0))

    def load(self, plan: Plan, saved: Any) -> None:
        with refusing_damage(saved):
            self.records.load(plan.place.pass_index, from_leaf(saved))
