"""Clones a loader for profiling, so that the trials leave the user's loader unchanged."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from ladle import _arguments as arguments
from ladle.fetch.fetcher import Fetcher
from ladle.fetch.iterators import DataIterator, LoaderCore
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.streams.states import state_for
from ladle.fetch.streams.stream_objects import is_one_iterator
from ladle.fetch.streams.stream_state import StreamState
from ladle.fetch.workers.kinds import Workers
from ladle.loader import Loader
from ladle.plan.cursor import Cursor
from ladle.plan.epochs import Passes
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.stream import StreamTimeline
from ladle.sources.combine.mix import Mix, streams_in
from ladle.sources.stream import Stream, part_of, stream_spec
from ladle.steering.loader_view import view_of


class LoaderClone:
    """An endless loop over a loader's data, with its own cursor and workers."""

    def __init__(self, core: LoaderCore) -> None:
        self.cursor, self.fetcher = core.cursor, core.fetcher
        self._batches = _endless(core)
        self._stopped: Failure | None = None

    def next(self) -> Any:
        if self._stopped is not None:
            self._stopped.throw()
        return next(self._batches)

    def take(self) -> int:
        """Take a batch, and return its rows."""
        before = self.samples
        self.next()
        return self.samples - before

    def stop(self, failure: Failure) -> None:
        """From another thread, end the loop as soon as it can be."""
        self._stopped = failure
        self.fetcher.abort(failure)

    @property
    def samples(self) -> int:
        return self.fetcher.collector.samples + self.fetcher.collector.gathered_rows

    def resize(self, rows: int) -> None:
        self.cursor.resize(Sizing(rows, per_rank=True))


def _endless(core: LoaderCore) -> Iterator[Any]:
    while True:
        yield from DataIterator(core)


class LoaderClones:
    """Makes clones of one loader.

    A clone runs as a single rank and reads no ledger, so it makes no collective call. It has no
    cache and no echo, because a short trial would measure only their cold start.
    """

    def __init__(self, loader: Loader) -> None:
        view = view_of(loader)
        cursor = view.cursor_copy()
        self.size = cursor.size(per_rank=True)
        self.spec = view.spec._replace(echoes=False)
        self.stream = view.stream
        for stream in streams_in(self.stream):
            _refuse_one_iterator(part_of(stream, 0))
        self._destination = view.destination
        self._epochs = cursor.plan.epoch_length, cursor.plan.last
        self._draws = [
            draw._replace(drawing=draw.drawing._replace(ledger=None)) for draw in view.draws
        ]
        timeline = cursor.plan.timeline.without_echo()
        # A single rank would have to hold the blocks of all the stripes.
        self._timeline = timeline if timeline.foreseeable and not timeline.stripes else None
        self._latest: Cursor | None = None

    def whole(self, workers: Workers | None) -> LoaderClone:
        """Return a clone that makes the loader's own batches."""
        stream_state = None if self.stream is None else state_for(self.stream, borrows=True)
        if stream_state or self._latest is None:
            cursor = self._cursor(self._timeline, self.size, self._epochs, stream_state)
        else:
            # Continue where the last clone stopped, because the system has cached what it read.
            cursor = copy.copy(self._latest)
        self._latest = cursor
        fetcher = Fetcher(self.spec, workers, None, stream_state, self._draws)
        return LoaderClone(LoaderCore(cursor, fetcher, self._destination, None))

    def small(self, workers: Workers | None, rows: int) -> LoaderClone:
        """Return a clone that reads and augments `rows` at a time."""
        stream_state = None if self.stream is None else state_for(self.stream, borrows=True)
        fetcher = Fetcher(self.small_spec, workers, None, stream_state, [])
        cursor = self._cursor(None, rows, (Passes(1), "keep"), stream_state)
        return LoaderClone(LoaderCore(cursor, fetcher, None, None))

    @property
    def small_spec(self) -> PipelineSpec:
        """The pipeline without its per-batch callbacks, which may rely on the batch size."""
        collate = None if self.spec.collate is None else len
        return self.spec._replace(collate=collate, batch_transform=None, draw_specs=())

    def _cursor(
        self,
        timeline: Timeline | None,
        size: Any,
        epochs: tuple[Any, str],
        stream_state: StreamState | None,
    ) -> Cursor:
        source, seed = self.spec.source, self.spec.seed
        if isinstance(self.stream, Mix):
            timeline = arguments.timeline(self.stream, source, True, None, seed)
            epochs = Passes(math.inf), "keep"
        elif stream_state is not None:
            timeline = StreamTimeline(0, seed, stream_state.lengths)
        elif timeline is None:
            timeline = Timeline(source.shuffle_order(), len(source), seed)
        plan = arguments.plan(timeline, Sizing(size, per_rank=True), *epochs)
        return Cursor(plan, Shard(0, 1), "continue")


def _refuse_one_iterator(stream: Stream) -> None:
    if is_one_iterator(stream, stream_spec(stream).iterable()):
        raise ValueError(
            f"{stream!r} gives the same iterator each time, so a profile would use up its "
            "items. Pass Stream a function that starts a new one."
        )
