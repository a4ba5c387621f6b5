"""Saves and restores the place in each stream of a mix."""

import copy
from typing import Any, Self

import numpy as np

from ladle.fetch.streams.parts_state import PartsState
from ladle.fetch.streams.pass_records import refusing_damage
from ladle.fetch.streams.stream_state import StreamState
from ladle.plan.plan import Plan
from ladle.plan.timelines.mix.one_stream import as_seen_by
from ladle.sources.combine.mix import Mix, mix_spec
from ladle.sources.stream import stream_spec


class MixedStream(PartsState):
    """One stream of a mix, which has no end. A stream without parts counts as a single part."""

    def __init__(self, mix: Mix, source: int, *, borrows: bool) -> None:
        spec = mix_spec(mix)
        stream = spec.streams[source]
        super().__init__(stream, stream_spec(stream).parts or 1, borrows=borrows)
        self._ids, self._source = spec.ids, source

    def name_of(self, number: int) -> str:
        in_parts = stream_spec(self.stream).parts is not None
        return f"{super().name_of(number) if in_parts else f'item {number}'} of {self.stream!r}"

    def id_of(self, number: int) -> int:
        return int(self._ids.of(self._source, np.array([number]))[0])


class MixState(StreamState):
    """The `StreamState` of a mix with streams. Each stream gets its own view of the plan.

    Attributes:
        streams: the state of each stream, by its source number in the mix.
    """

    stream: Mix

    def __init__(self, mix: Mix, *, borrows: bool) -> None:
        super().__init__(mix)
        self._borrows, self._names = borrows, mix_spec(mix).stored_names or ()
        self.streams = self._new_streams()
        self.differs_by_rank = any(stream_spec(one.stream).parts for one in self.streams.values())

    def apart(self) -> Self:
        other: Self = copy.copy(self)
        other.streams = {source: stream.apart() for source, stream in self.streams.items()}
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_borrows": True}

    def save(self, plan: Plan) -> Any:
        lap = {"lap": plan.place.pass_index}
        places = {
            self._names[source]: stream.save(as_seen_by(plan, source)[0]) | lap
            for source, stream in self.streams.items()
        }
        return {"streams": places}

    def load(self, plan: Plan, saved: Any) -> None:
        streams = self._new_streams()
        with refusing_damage(saved):
            places = {} if saved is None else dict(saved["streams"])
            for source, stream in streams.items():
                stream.notices = self.streams[source].notices
                # Without a place in this lap, a stream is read from the lap's start.
                place = places.get(self._names[source])
                if place is not None and place["lap"] == plan.place.pass_index:
                    stream.load(as_seen_by(plan, source)[0], place)
        self.streams = streams

    def _new_streams(self) -> dict[int, MixedStream]:
        sources = mix_spec(self.stream).streams
        return {one: MixedStream(self.stream, one, borrows=self._borrows) for one in sources}
