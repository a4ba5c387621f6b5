"""Starts a loader's engine on first use, and stops it when the loader closes."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.backends import Destination, Destinations
from ladle.fetch.auto.choice import Choose, WorkerChoice
from ladle.fetch.cache.options import Cache, cache_spec
from ladle.fetch.engines.engine import Engine, Gatherers
from ladle.fetch.samples.on_error import Repair, split_repair
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.starting import start_engine
from ladle.fetch.workers.kinds import Workers
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.sources import traffic
from ladle.sources.contents import Contents
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.fetch.draws.draws import Draw
    from ladle.fetch.draws.scheduler import DrawScheduler
    from ladle.fetch.engines.hints import Hints
    from ladle.fetch.engines.sent_ahead import SentAhead
    from ladle.fetch.samples.failure import Failure
    from ladle.fetch.samples.stats_snapshot import Stats
    from ladle.fetch.streams.stream_state import StreamState

_MOST_ROWS = 2**31


class Fetched(NamedTuple):
    """The data of one step, before it is converted for a framework.

    Attributes:
        repair: set if `on_error` skipped or substituted samples. `ids` takes that into account.
        draws: the extra samples for the rows, if the loader has `Draws`. Their ids are `draw_ids`.
    """

    data: Any
    ids: Ids
    repair: Repair | None = None
    draws: Any = None
    draw_ids: Any = None


class Fetcher:
    """The reading side of one loader: owns its engine, hints, draw scheduler and transfer.

    The iterators call it on the training thread. Other threads may use only `abort` and
    `all_started`. After `close`, or in a forked child, the next fetch starts a new engine.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        workers: Workers | None,
        cache: Cache | None,
        stream_state: StreamState | None,
        draws: list[Draw],
        choose: Choose | None = None,
        contents: Contents | None = None,
    ) -> None:
        """`choose` is set for `workers="auto"`. Reading then starts inline.

        `contents` is set for a source that is not recognised by its reader alone.
        """
        self.spec, self.cache, self.collector = spec, cache, StatsCollector()
        self.stream_state, self.draws, self.choose = stream_state, draws, choose
        self._given_contents = contents
        self.contents = contents or Contents(None if spec.streams else spec.source)
        self._choice = WorkerChoice(workers, choose)
        self._hints: Hints | None = None
        self._sent: SentAhead | None = None
        self.destinations = Destinations()
        self._start_afresh()
        self._cache_file: int | None = None
        self._engine: Engine | None = None
        self._stop: Any = None
        self._pid = 0
        self._room_for: object = None  # what the block stores were last sized for

    @property
    def workers(self) -> Workers | None:
        """The workers in use, or None while reading is inline."""
        return self._choice.workers

    def gatherers(self) -> Gatherers | None:
        """Return the engine's `Gatherers`, or None if a batch takes more than one inline gather."""
        engine = self._running()
        found = None if engine is None or self.draws else engine.gatherers()
        if found is None or not self._may_fetch:
            return found
        meter, (by_ids, by_range) = self.collector.meter, found
        return Gatherers(
            traffic.metered(meter, by_ids), by_range and traffic.metered(meter, by_range)
        )

    @cached_property
    def _may_fetch(self) -> bool:
        """Whether a gather can read remote files. Those from memory are too quick to meter."""
        return any(leaf.traits.blocks is not None for leaf in self.spec.source.leaves())

    def fetch(self, plan: Plan, step: Step, peek: bool = False) -> Fetched:
        """Fetch `step`, the plan's next step. With `peek`, keep its samples for the real fetch."""
        metering = traffic.current.set(self.collector.meter)
        try:
            return self._fetch(plan, step, peek)
        finally:
            traffic.current.reset(metering)

    def _fetch(self, plan: Plan, step: Step, peek: bool) -> Fetched:
        if step.width > _MOST_ROWS:
            raise ValueError(
                f"This step would take {step.width:,} rows, and the limit is {_MOST_ROWS:,} for "
                "each rank. Use a smaller batch."
            )
        if not peek:
            self.collector.record_progress()
            if running := self._running():
                running.begin_step()
        if self.spec.source.traits.blocks is not None:
            self._make_room(plan)
        engine = self._started()
        try:
            if (reader := engine.reader) is not None and reader.traits.lookahead:
                self._hints_for(reader).update(plan, step)
            data, ids = engine.fetch(plan, step, peek)
            data, repair = split_repair(data)
            if repair is not None:
                ids = np.array(repair.ids, np.int64)
                for failure in repair.failures:
                    self.collector.tolerate(failure, self.spec.max_errors)
            if self._draw_scheduler is None:
                return Fetched(data, ids, repair)
            return Fetched(
                data, ids, repair, *self._draw_scheduler.fetch(engine, plan, step, ids, repair)
            )
        except BaseException:
            self._sent = None
            engine.recover()
            if not engine.usable:
                self.close()
            raise

    def send_ahead(self, plan: Plan, step: Step, destination: Destination) -> None:
        """Start to copy the batch after `step` to a GPU, unless that needs a wait or user code."""
        from ladle.fetch.engines.sent_ahead import SentAhead, next_gather

        engine = self._running()
        if engine is None or not destination.transfer.overlaps(destination.to):
            return
        # Any error belongs to the next step, which will raise it.
        with suppress(Exception):
            coming = engine.coming(plan)
            traits = self.spec.source.traits
            # A reader that takes hints does its own work ahead, and expects each read once.
            plain = self.spec.reads_by_column and traits.in_memory and not traits.lookahead
            if plain and (gatherers := engine.gatherers()):
                coming = next_gather(step, gatherers.by_ids)
            self._sent = coming and SentAhead(coming, destination)

    def sent_data(self, step: Step, fetched: Fetched, destination: Destination) -> Any:
        """Return a step's data: on the device as far as it was sent ahead, else on the host."""
        sent, self._sent = self._sent, None
        if sent is None:
            return fetched.data
        return sent.instead_of(fetched.data, fetched.ids, step, destination)

    def read_stream_ahead(self, plan: Plan, moved: bool = True) -> None:
        """For a stream, read far enough that the plan can work out its next step."""
        if self.spec.streams:
            traffic.metered(self.collector.meter, lambda: self._started().prepare(plan, moved))()

    def stats(self, plan: Plan) -> Stats:
        """Return the counts so far. `plan` stands after the last batch handed over."""
        if plan.timeline.weights is None:
            return self.collector.snapshot()
        from ladle.fetch.samples.stats_of_mix import source_stats

        mix: Any = self.stream_state  # It is asked only about a mix's streams.
        lap = plan.place.pass_index
        sources = source_stats(plan, lambda source, items: mix.streams[source].passes(lap, items))
        return self.collector.snapshot(sources)

    def describe_workers(self) -> str:
        workers = str(self.workers or 0)
        return workers if self.choose is None else f"'auto' (now {workers})"

    def forget(self) -> None:
        """Drop everything that was prefetched. Call it after the cursor has jumped."""
        if engine := self._running():
            engine.forget()
        self._start_afresh()

    def pass_over(self) -> None:
        """Do as `forget` after a jump forward, except that streams go on from where they are."""
        if engine := self._running():
            engine.pass_over()
        self._start_afresh()

    def close(self) -> None:
        try:
            self.destinations.close()  # first, since its thread may be reading from the engine
        finally:
            if self._engine is not None:
                self._engine = None
                self._start_afresh()
                self._stop()

    def abort(self, failure: Failure) -> None:
        """From another thread, make the thread that waits for the workers raise `failure`."""
        if engine := self._running():
            engine.abort(failure)

    @property
    def all_started(self) -> bool:
        """Whether no worker is still starting."""
        engine = self._running()
        return engine is None or engine.all_started

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, self._arguments(self.stream_state, self.draws)

    def _arguments(self, stream_state: StreamState | None, draws: list[Draw]) -> tuple[Any, ...]:
        # Under "auto", a copy chooses its own workers, since it may be on another machine.
        workers = None if self.choose else self.workers
        return (
            self.spec,
            workers,
            self.cache,
            stream_state,
            draws,
            self.choose,
            self._given_contents,
        )

    def apart(self) -> Fetcher:
        """Return a fetcher for a copy of the loader. Using it does not affect this one."""
        draws = [
            draw._replace(drawing=draw.drawing._replace(ledger=ledger.for_copy()))
            if (ledger := draw.drawing.ledger) is not None
            else draw
            for draw in self.draws
        ]
        return Fetcher(*self._arguments(self.stream_state and self.stream_state.apart(), draws))

    def _started(self) -> Engine:
        engine = self._running()
        if engine is None:
            self.close()
            engine = start_engine(
                self._with_cache(),
                self._choice,
                self.stream_state,
                self.collector,
                holds_partners=any(draw.uses_buffer_of(self.spec) for draw in self.draws),
            )
            self._engine, self._pid = engine, os.getpid()
            self._stop = weakref.finalize(self, _stop, engine, self._pid)
        return engine

    def _make_room(self, plan: Plan) -> None:
        facts = plan.timeline.stripes, plan.shard.world_size, plan.shares is None
        if facts != self._room_for:
            from ladle.fetch.engines.windows import make_room

            self.collector.in_loop.warnings.update(make_room(self.spec.source, plan, self))
            self._room_for, self._hints = facts, None

    def _hints_for(self, reader: Reader) -> Hints:
        if self._hints is None or self._hints.reader is not reader:
            from ladle.fetch.engines.hints import Hints

            self._hints = Hints(reader)
        return self._hints

    def _start_afresh(self) -> None:
        """Discard the prefetch hints, the prefetched draws, and any batch that was sent ahead."""
        self._sent = None
        self._hints = None
        self._draw_scheduler: DrawScheduler | None = None
        if self.draws:
            from ladle.fetch.draws import scheduler

            self._draw_scheduler = scheduler.DrawScheduler(self.draws, self.spec, self.collector)

    def _running(self) -> Engine | None:
        # A forked child inherits the engine without its threads, and must not use its workers.
        engine = self._engine
        return engine if engine and engine.usable and self._pid == os.getpid() else None

    def _with_cache(self) -> PipelineSpec:
        if self.cache is None:
            return self.spec
        budget, folder = cache_spec(self.cache)
        if self._cache_file is None:
            from ladle.fetch.cache.store import close_file, open_file

            self._cache_file = open_file(folder, self.spec.source_to_read(), self.spec.prepare)
            weakref.finalize(self, close_file, self._cache_file)
        return self.spec._replace(cache=(self._cache_file, budget))


def _stop(engine: Engine, pid: int) -> None:
    if os.getpid() == pid:
        engine.close()
