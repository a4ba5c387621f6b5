"""The engine for echo and for streams, whose samples stay in a buffer until their last use."""

from __future__ import annotations

import math
from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._keys import Ids
from ladle.fetch.engines.chunks import first, last
from ladle.fetch.engines.holder import Holder, keeps_its_loads
from ladle.fetch.engines.load_tracker import LoadTracker
from ladle.fetch.engines.lookahead import Lookahead
from ladle.fetch.engines.pooled import STEPS_SCHEDULED_AT_ONCE, PooledEngine
from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
from ladle.fetch.engines.sent_ahead import Coming, assembled
from ladle.fetch.pipeline.tasks import AssembleFromBuffer
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.streams.stream_reader import StreamReader
from ladle.fetch.streams.stream_state import SingleStream, StreamState
from ladle.fetch.workers.job_queue import Job, Position
from ladle.fetch.workers.pool import Pool
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline

if TYPE_CHECKING:
    from ladle.fetch.streams.mix_reader import MixReader

_SWEEP_STEPS = 16
_RUN_STEPS = 16


class _Run:
    """A fast path for consecutive equal steps whose samples are all in the sample buffer.

    Their samples are looked up together and released together. For small samples, doing that at
    each step would cost more than gathering them.
    """

    def __init__(self, plan: Plan, step: Step, steps: int, loads: LoadTracker) -> None:
        self.timeline, self.step = plan.timeline, step
        self.ranks, self.span, self.taken = plan.shard.world_size, step.stretch(steps), 0
        self.uses = plan.timeline.uses(self.span)
        self.places = loads.places(self.span.pass_index, *self.uses[:2], step.number)

    def rows_of(self, plan: Plan, step: Step) -> slice | None:
        """Return the rows of `step`, if it is the next of this run."""
        start, stop = self.taken * self.step.rows, (self.taken + 1) * self.step.rows
        fits = plan.timeline is self.timeline and step.width == step.rows
        return slice(start, stop) if fits and step.spans == (self.span.part(start, stop),) else None


class BufferedEngine(PooledEngine):
    """Prefetches loads into a sample buffer, and builds each batch from that buffer.

    A load is one read of a sample, which echo may use in several batches. One lookahead requests
    the loads of the coming positions, and those stay valid if the batch size changes. A second one
    schedules the assembly of each coming batch. Only assemblies are discarded when a predicted step
    turns out wrong. For a stream, the engine also owns the `StreamReader`, or a mix's `MixReader`.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        pool: Pool,
        policy: PrefetchPolicy,
        collector: StatsCollector,
        stream_state: StreamState | None,
        *,
        holds_partners: bool,
    ) -> None:
        super().__init__(pool, policy, collector)
        self._holds_partners = holds_partners
        self._spec, self._needs_assembly, self._stream_state = (
            spec,
            spec.needs_assembly,
            stream_state,
        )
        self._stream_reader: StreamReader | MixReader | None = None
        self._reset()

    def prepare(self, plan: Plan, moved: bool) -> None:
        if (stream_state := self._stream_state) is None:
            return
        if self._stream_reader is None:
            self._loads.stream_reader = self._stream_reader = self._reader_for(stream_state, plan)
        try:
            if moved:
                self._stream_reader.release(plan)
            self._stream_reader.reach(plan, wait=True)
        except BaseException:
            self.forget()
            raise

    def _reader_for(self, state: StreamState, plan: Plan) -> StreamReader | MixReader:
        policy, collector, timeout = self._policy, self._collector, self._pool.timeout

        def start(stream: SingleStream, plan: Plan, source: int) -> StreamReader:
            ahead, counters = (
                policy.gives_stream_a_thread(stream.stream),
                collector.in_streams[source],
            )
            return StreamReader(stream, plan, counters, ahead=ahead, timeout=timeout)

        if isinstance(state, SingleStream):
            return start(state, plan, 0)
        from ladle.fetch.streams.mix_reader import MixReader
        from ladle.fetch.streams.mix_state import MixState

        assert isinstance(state, MixState)
        return MixReader(state, start)

    def pass_over(self) -> None:
        self._queue.clear()
        self._policy.rows_since_jump = 0
        self._reset_loads()

    def _reset(self) -> None:
        if self._stream_reader is not None:
            self._stream_reader.close()
        self._stream_reader = None
        self._reset_loads()

    def _reset_loads(self) -> None:
        self._loads = LoadTracker(self._spec, self._pool, self._policy, early=self._holds_partners)
        self.holder = Holder(self._loads) if self._holds_partners else None
        self._loads.stream_reader = self._stream_reader
        self._assemblies: deque[tuple[Step, Job]] = deque()
        self._load_lookahead: Lookahead | None = None  # predicts steps to request their loads
        self._lookahead: Lookahead | None = None  # predicts steps to schedule their assemblies
        self._requested_to: Position = (-1, 0)
        self._timeline: Timeline | None = None
        self._cuts: object = None
        self._pass = self._sweep_at = -1
        self._run: _Run | None = None

    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        run = self._run
        rows = None if run is None else run.rows_of(plan, step)
        if run is None or rows is None:
            self._end_run()
            self._policy.update(step.width)
            self._queue.allow(self._policy.budget, (step.spans[-1].pass_index, step.number))
            self._catch_up(plan, step)
            if (run := self._begin_run(plan, step)) is None:
                return self._fetch_alone(plan, step, peek)
            rows = slice(step.rows)
        ids = run.uses[0][rows].copy()
        data = self._collate(run.places[rows], ids)
        run.taken += not peek
        return data, ids

    def coming(self, plan: Plan) -> Coming | None:
        if self._assemblies:
            step, job = self._assemblies[0]
            ids = step.padded([step.timeline.uses(span)[0] for span in step.spans])
            return assembled(step, ids, job)
        steps: list[Step] = []
        if self._policy.reads_ahead and not (self._needs_assembly or self.holder):
            self.lookahead(plan).advance(steps.append)
        if not steps or last(steps[0].spans[-1]) > self._requested_to:
            return None
        step = steps[0]
        places, ids = self._places(step, [step.timeline.uses(span) for span in step.spans])
        if not self._loads.have_arrived(places):
            return None
        data = self._collate(places, ids)  # now, since the next fetch changes the buffer
        return Coming(step, ids, lambda: data)

    def _begin_run(self, plan: Plan, step: Step) -> _Run | None:
        if self.holder or not (self._policy.reads_ahead and self._loads.buffer.by_column):
            return None
        if (steps := min(step.repeats, self._stride(step), _RUN_STEPS)) < 2:
            return None
        run = _Run(plan, step, steps, self._loads)
        self._read_ahead(plan, step)
        # Use the run only if all its loads have arrived. Waiting for them would delay this step.
        self._run = run if self._loads.have_arrived(run.places) else None
        return self._run

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None and run.taken:
            rows = run.taken * run.step.rows
            _, loads, ends = (values[:rows] for values in run.uses)
            # A load may occur several times in the run. Its latest use decides whether it is kept.
            latest = rows - 1 - np.unique(loads[::-1], return_index=True)[1]
            self._release_loads(
                run.timeline, run.ranks, run.span.pass_index, loads[latest], ends[latest]
            )

    def _collate(self, places: Ids, ids: Ids) -> Any:
        started = perf_counter()
        data = self._loads.buffer.batch(places, ids)
        self._collector.in_loop.seconds["collate"] += perf_counter() - started
        return data

    def _fetch_alone(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        """Fetch a step that is not part of a `_Run`."""
        if holder := self.holder:
            holder.move_to(step)
        uses = [plan.timeline.uses(span) for span in step.spans]
        places, ids = self._places(step, uses)
        if self._policy.reads_ahead:
            self._read_ahead(plan, step)
        if self._needs_assembly:
            self._assemble_ahead(plan, step)
        self._loads.wait_for(places)
        if holder:
            holder.wait()
        if self._needs_assembly:
            data = self._assembled(self._assemblies[0][1], step.width, peek)
            if not peek:
                self._assemblies.popleft()
        else:
            data = self._collate(places, ids)
        if step.rows and not peek:  # A step of pure padding borrows another rank's use.
            for span, (_, loads, ends) in zip(step.spans, uses, strict=True):
                self._release_loads(
                    plan.timeline, plan.shard.world_size, span.pass_index, loads, ends
                )
        return data, ids

    def _catch_up(self, plan: Plan, step: Step) -> None:
        """Adjust to steering or a new pass, and drop the loads that the cursor has passed."""
        timeline, known = plan.timeline, self._timeline
        pass_index, position = plan.place.on_timeline
        if timeline is not known:
            if timeline.version != (known and known.version):
                # In the new timeline, the same load number may mean another sample.
                if position and keeps_its_loads(known, timeline, pass_index, self._loads):
                    self._loads.drop_after(pass_index)
                else:
                    self._queue.clear()
                    self._reset_loads()
            self._timeline, self._requested_to = timeline, (-1, 0)
            self._drop_assemblies()
        cuts = plan.shares and (plan.shares, plan.global_size())
        if cuts != self._cuts:
            # With unequal shares, the shares and batch size decide which positions are this rank's.
            self._cuts, self._requested_to = cuts, (-1, 0)
        if self._assemblies and not self._assemblies[0][0].has_rows_of(step):
            self._drop_assemblies()
        if pass_index != self._pass or step.number >= self._sweep_at:
            self._sweep_at = step.number + _SWEEP_STEPS
            self._loads.sweep(pass_index, timeline.oldest_load(pass_index, position))
        if pass_index != self._pass:
            self._pass, self._requested_to = pass_index, (-1, 0)

    def _drop_assemblies(self) -> None:
        while self._assemblies:
            self._queue.release(self._assemblies.pop()[1])

    def _places(self, step: Step, uses: list[tuple[Ids, Ids, Ids]]) -> tuple[Ids, Ids]:
        """Return the buffer places of a step's samples, and its ids with padding."""
        places = [
            self._loads.places(span.pass_index, ids, loads, step.number)
            for span, (ids, loads, _) in zip(step.spans, uses, strict=True)
        ]
        return np.concatenate(places), step.padded([own[0] for own in uses])

    def _read_ahead(self, plan: Plan, step: Step) -> None:
        timeline, loads = plan.timeline, self._loads
        extra_loads = timeline.extra_loads(plan.auto_echo)
        for _ in range(STEPS_SCHEDULED_AT_ONCE):
            if not self._policy.wants_loads(
                step.width, loads.ahead, extra_loads // plan.shard.world_size
            ):
                break
            if (
                self._load_lookahead is None
                or self._load_lookahead.ended
                or self._requested_to < first(step.spans[0])
            ):
                self._load_lookahead = Lookahead(plan, self._ready, self._stride)
            if not self._load_lookahead.advance(self._ask_for_loads):
                break
        loads.keep_busy()

    def _ask_for_loads(self, steps: Step) -> None:
        spans = [steps.stretch(steps.repeats)] if steps.repeats > 1 else steps.spans
        if self.holder:
            self.holder.request(steps, spans)
        for span in spans:
            ids, loads, _ = steps.timeline.uses(span)
            self._loads.places(span.pass_index, ids, loads, steps.number)
        self._requested_to = last(spans[-1])

    def _stride(self, step: Step) -> int:
        return 1 if self._stream_reader else self._policy.steps_at_once(step.width)

    def _ready(self, plan: Plan) -> bool:
        return self._stream_reader is None or self._stream_reader.reach(plan, wait=False)

    def _assemble_ahead(self, plan: Plan, step: Step) -> None:
        if not self._assemblies:
            self._schedule(step)
            self._lookahead = self.lookahead(plan) if self._policy.reads_ahead else None
        wanted, lookahead = 1 + self._policy.assemblies_ahead(step.width), self._lookahead
        while lookahead and len(self._assemblies) < wanted and lookahead.advance(self._schedule):
            pass

    def lookahead(self, plan: Plan) -> Lookahead:
        return Lookahead(plan, self._ready).skip()

    def _schedule(self, step: Step) -> None:
        if self.holder:
            self.holder.request(step, step.spans)
        places, ids = self._places(step, [step.timeline.uses(span) for span in step.spans])
        samples, inputs = self._loads.sources(places)
        task = AssembleFromBuffer(step.spans, ids.tolist(), samples)
        job = Job(task, self.position(step), inputs)
        self._queue.post(job)
        self._assemblies.append((step, job))

    def _release_loads(
        self, timeline: Timeline, ranks: int, pass_index: int, loads: Ids, ends: Ids
    ) -> None:
        """Release the loads that are finished with, and warn if the echo buffer overflows."""
        samples, nbytes = timeline.buffer
        room = samples if nbytes is None else min(samples, self._loads.fitting(nbytes))
        own_room, held = math.ceil(room / ranks), None
        if self.holder:
            own_room, held = own_room + self.holder.rows, self.holder.holds(pass_index, loads)
        overflowed = self._loads.used(pass_index, loads, ends, own_room, held)
        if overflowed and room < 0.9 * samples:
            self._collector.in_loop.warnings["overflow"] = (
                "Samples are larger than the few that were weighed, so the echo buffer of "
                f"{nbytes} bytes overflows and some are read again. Give it in samples."
            )
