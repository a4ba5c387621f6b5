"""The engine that prefetches the coming batches of an indexed source on workers."""

import math
from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

from ladle._keys import Ids
from ladle.fetch.engines.chunks import ChunkSlice, ChunkStore, first, last
from ladle.fetch.engines.lookahead import Lookahead
from ladle.fetch.engines.pooled import STEPS_SCHEDULED_AT_ONCE, PooledEngine
from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
from ladle.fetch.engines.sent_ahead import Coming, assembled
from ladle.fetch.pipeline.tasks import AssembleBatch, ReadSamples
from ladle.fetch.samples.columnar import ColumnarSamples, Layout, Part, Slab, join
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.transport.basics import LARGE_BYTES
from ladle.fetch.workers.job_queue import Job, Position
from ladle.fetch.workers.pool import Pool
from ladle.plan.plan import Plan
from ladle.plan.span import Span
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline


class _ScheduledStep(NamedTuple):
    """A predicted step, and the chunk slices that will hold its rows."""

    step: Step
    ids: Ids
    slices: list[ChunkSlice]
    slab: Slab  # set only if this memory takes all of the step's rows, and no others
    assembly: Job | None


class PrefetchEngine(PooledEngine):
    """Predicts the coming steps, splits their samples into chunks, and sends those to workers.

    A chunk is the samples of one read task. For each predicted step, the engine records which rows
    of which chunks it needs. After steering, the predictions are dropped, and the new steps claim
    the rows already read by position. Echo and streams use `BufferedEngine` instead.
    """

    def __init__(
        self, spec: PipelineSpec, pool: Pool, policy: PrefetchPolicy, collector: StatsCollector
    ) -> None:
        super().__init__(pool, policy, collector)
        self._needs_assembly, self._reads_by_column = spec.needs_assembly, spec.reads_by_column
        self._fetches_blocks = any(store.remote for store in spec.block_stores())
        self._layout: Layout | None = None
        self._reset()

    @property
    def usable(self) -> bool:
        # When "auto" chooses to read inline, this engine stays until it has delivered the rows that
        # it holds, because peeked samples must not be read again.
        return self._pool.usable and not (self._pool.prefers_inline and not self._store.rows)

    def position(self, step: Step) -> Position:
        return first(step.spans[0])

    def _read_lookahead(self, plan: Plan) -> Lookahead:
        """Return the steps to read ahead. With remote blocks they end with the epoch's last pass.

        The run may end there, and a few rows of a later pass would cost a whole window of blocks.
        """
        last_pass = plan.last_pass if self._fetches_blocks else math.inf
        if last_pass == math.inf:
            return self.lookahead(plan)
        return Lookahead(plan, lambda ahead: ahead.place.pass_index <= last_pass).skip()

    def _reset(self) -> None:
        self._lookahead: Lookahead | None = None
        self._store = ChunkStore(self._queue)
        self._scheduled_steps: deque[_ScheduledStep] = deque()
        self._version: object = None  # the timeline version that the spare rows belong to

    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        self._policy.update(step.width)
        self._queue.allow(self._policy.budget, last(step.spans[-1]))
        if not self._scheduled_steps or not self._scheduled_steps[0].step.has_rows_of(step):
            self._start_over(plan, step)
        self._top_up(plan, step)
        scheduled = self._scheduled_steps[0]
        # Wait for the last slice first: waking once is cheaper than waking for each.
        parts = [self._await(chunk_slice) for chunk_slice in reversed(scheduled.slices)][::-1]
        if scheduled.assembly is None:
            started = perf_counter()
            data = join(parts, scheduled.ids.tolist(), scheduled.slab, private=peek)
            self._collector.in_loop.seconds["collate"] += perf_counter() - started
        else:
            data = self._assembled(scheduled.assembly, step.width, peek)
        if not peek:
            self._scheduled_steps.popleft()
            for chunk_slice in scheduled.slices:
                self._store.discard(chunk_slice)
        return data, scheduled.ids

    def coming(self, plan: Plan) -> Coming | None:
        if not self._scheduled_steps:
            return None
        step, ids, slices, slab, assembly = self._scheduled_steps[0]
        if assembly is not None:
            return assembled(step, ids, assembly)
        parts = [
            Part(outcome.value, one.start, one.start + one.rows)
            for one in slices
            if (outcome := one.chunk.job.outcome) is not None
        ]
        if len(parts) < len(slices):
            return None
        return Coming(step, ids, lambda: join(parts, ids.tolist(), slab, private=False))

    def _start_over(self, plan: Plan, step: Step) -> None:
        """Discard the predicted steps, keep their samples as spare, and schedule `step`."""
        versions = {
            self._version,
            *(scheduled.step.timeline.version for scheduled in self._scheduled_steps),
        }
        if versions != {step.timeline.version}:
            # In the new timeline, the same position may hold another sample.
            self.forget()
        slices = [
            chunk_slice for scheduled in self._scheduled_steps for chunk_slice in scheduled.slices
        ]
        for scheduled in self._scheduled_steps:
            if scheduled.assembly is not None:
                self._queue.release(scheduled.assembly)
        self._scheduled_steps.clear()
        self._store.spare = deque(
            sorted([*slices, *self._store.spare], key=lambda chunk_slice: first(chunk_slice.span))
        )
        if self._store.spare and first(self._store.spare[-1].span) < (step.spans[0].pass_index, 0):
            self._policy.rows_since_jump = 0
        if not self._policy.measured:
            self._probe(plan.timeline, step)
        self._lookahead = self._read_lookahead(plan)
        self._schedule(step)

    def _probe(self, timeline: Timeline, step: Step) -> None:
        """Read the first few samples, to learn their size, shape and cost."""
        span = step.spans[0]
        while rows := self._policy.rows_to_probe(len(span.positions)):
            slices = self._read(timeline, span.part(0, rows), self._policy.chunk_rows(), [])
            self._store.spare.extend(slices)
            self._await(slices[0])
            self._policy.update(step.width)
            span = span.part(rows)

    def _top_up(self, plan: Plan, step: Step) -> None:
        """Schedule further predicted steps, for as long as the policy wants more."""
        store, scheduled_steps, wants_more = (
            self._store,
            self._scheduled_steps,
            self._policy.wants_more,
        )
        pass_rows = plan.timeline.samples // plan.shard.world_size
        for _ in range(STEPS_SCHEDULED_AT_ONCE):
            ahead = store.rows - (step.rows or 1), store.chunks - 1, len(scheduled_steps) - 1
            if not wants_more(scheduled_steps[-1].step.width, *ahead, pass_rows):
                return
            if self._lookahead is None or not self._lookahead.advance(self._schedule):
                return

    def _schedule(self, step: Step) -> None:
        """Claim spare rows for a step, post reads for the others, and post any assembly."""
        self._version = step.timeline.version
        ids, chunk_rows = step.ids(), self._policy.chunk_rows()
        slices: list[ChunkSlice] = []
        slab: Slab = []
        for span in step.spans:
            while span.positions:
                found = self._store.claim(span)
                if isinstance(found, ChunkSlice):
                    slices.append(found)
                    span = span.part(found.rows)
                    continue
                steps = 1
                if found == step.rows and not self._store.spare:
                    steps = min(step.repeats, chunk_rows // found)
                if steps > 1:
                    stretch = step.stretch(steps)
                    slabs = self._allocate(steps * found)
                    self._store.spare.extend(self._read(step.timeline, stretch, chunk_rows, slabs))
                    continue
                memory = self._allocate(found)
                slab = memory if found == step.rows else []
                slices += self._read(step.timeline, span.part(0, found), chunk_rows, memory)
                span = span.part(found)
        assembly = None
        if self._needs_assembly:
            parts = [
                Part(None, chunk_slice.start, chunk_slice.start + chunk_slice.rows)
                for chunk_slice in slices
            ]
            task = AssembleBatch(step.spans[0], ids.tolist(), parts)
            assembly = Job(
                task, self.position(step), [chunk_slice.chunk.job for chunk_slice in slices]
            )
            self._queue.post(assembly)
        self._scheduled_steps.append(_ScheduledStep(step, ids, slices, slab, assembly))

    def _allocate(self, rows: int) -> Slab:
        """Return a slab: memory into which workers write `rows` rows of each large column.

        Each column is allocated separately, so that holding one does not keep the others alive.
        """
        slab: Slab = []
        for leaf_type in self._layout.leaf_types if self._layout else ():
            large = (
                leaf_type and rows * math.prod(leaf_type[1]) * leaf_type[0].itemsize >= LARGE_BYTES
            )
            slab.append(
                self._pool.allocate((rows, *leaf_type[1]), leaf_type[0])
                if leaf_type and large
                else None
            )
        return slab

    def _read(
        self, timeline: Timeline, span: Span, chunk_rows: int, slab: Slab
    ) -> list[ChunkSlice]:
        """Post jobs that read a span, in chunks of nearly equal size."""
        ids = timeline.ids(span).tolist()
        self._policy.rows_since_jump += len(ids)
        chunks = -(-len(ids) // chunk_rows)
        slices = []
        for number in range(chunks):
            start, stop = len(ids) * number // chunks, len(ids) * (number + 1) // chunks
            memory = [None if column is None else column[start:stop] for column in slab]
            part = span.part(start, stop)
            task = ReadSamples(*part, ids[start:stop], self._layout, memory)
            slices.append(self._store.add(Job(task, first(part)), part))
        return slices

    def _await(self, chunk_slice: ChunkSlice) -> Part:
        chunk = chunk_slice.chunk
        outcome = self._pool.result(chunk.job)
        if not chunk.measured:
            chunk.measured = True
            self._policy.measure_read(outcome, chunk.rows)
            tabulated = isinstance(outcome.value, ColumnarSamples) and not self._reads_by_column
            self._layout = outcome.value.layout if tabulated else None
        return Part(outcome.value, chunk_slice.start, chunk_slice.start + chunk_slice.rows)
