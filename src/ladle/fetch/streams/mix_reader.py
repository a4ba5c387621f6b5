"""Reads the streams of a mix, each with a `StreamReader` of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ladle.fetch.streams.mix_state import MixState
from ladle.fetch.streams.stream_reader import StreamReader
from ladle.fetch.streams.stream_state import SingleStream
from ladle.plan.plan import Plan
from ladle.plan.timelines.mix.one_stream import as_seen_by
from ladle.sources.combine.mix import mix_spec


class MixReader:
    """Does for a mix what a `StreamReader` does for one stream.

    A stream's reader is started when the stream first has a weight, so a paused one is not opened.
    """

    def __init__(
        self, state: MixState, start: Callable[[SingleStream, Plan, int], StreamReader]
    ) -> None:
        """`start` opens a reader, given a stream, its view of the plan, and its source number."""
        self._streams, self._start = state.streams, start
        self._ids = mix_spec(state.stream).ids
        self._readers: dict[int, StreamReader] = {}

    def reach(self, plan: Plan, wait: bool) -> bool:
        behind = []
        # Ask all the streams before waiting for any, so that their threads read side by side.
        for source, stream in self._streams.items():
            own, paused = as_seen_by(plan, source)
            if paused:
                continue
            if source not in self._readers:
                self._readers[source] = self._start(stream, own, source)
            if not self._readers[source].reach(own, wait=False) or stream.notices.waiting:
                behind.append((self._readers[source], own))
        return all(reader.reach(own, wait) for reader, own in behind)

    def items(self, pass_index: int, ids: list[int]) -> list[Any]:
        """Return the items among some ids of the mix, in their order. Other ids are left out."""
        sources, numbers = self._ids.locate(np.array(ids, np.int64))
        return [
            self._readers[source].item(pass_index, number)
            for source, number in zip(sources.tolist(), numbers.tolist(), strict=True)
            if source in self._streams
        ]

    def release(self, plan: Plan) -> None:
        for source, reader in self._readers.items():
            reader.release(as_seen_by(plan, source)[0])

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
