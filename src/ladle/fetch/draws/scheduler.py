"""Turns the draws of each step into tasks, and prefetches them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ladle._keys import Ids, derive, derive_many
from ladle.fetch.draws.draws import Draw
from ladle.fetch.engines.engine import Engine
from ladle.fetch.pipeline.tasks import AssembleDraws, ReadSamples, Unreadable
from ladle.fetch.samples.columnar import Part
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.on_error import Repair
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.workers.job_queue import Job, Position
from ladle.fetch.workers.pool import Pool
from ladle.plan.plan import Plan
from ladle.plan.step import Step

_LEAST_GATHERED = 64


class PendingDraws:
    """The jobs that read and build the draws of one step."""

    def __init__(
        self,
        pool: Pool,
        position: Position,
        by_source: Sequence[tuple[list[ReadSamples], list[AssembleDraws]]],
    ) -> None:
        self._pool = pool
        self._reads: list[Job] = []
        self._assemblies: list[Job] = []
        for reads, assemblies in by_source:
            inputs = [Job(read, position) for read in reads]
            self._reads += inputs
            self._assemblies += [Job(assembly, position, inputs) for assembly in assemblies]
        for job in self._reads + self._assemblies:
            pool.queue.post(job)

    @property
    def valid(self) -> bool:
        """False once the job queue has been cleared, which drops unfinished jobs."""
        with self._pool.queue.lock:
            return all(job.task is not None or job.outcome is not None for job in self._assemblies)

    def results(self) -> list[Any]:
        values = [self._pool.result(job).value for job in self._assemblies]
        for value in values:
            if isinstance(value, Failure):
                value.throw()
        return values

    def release(self) -> None:
        for job in self._reads + self._assemblies:
            self._pool.queue.release(job)


class _ScheduledStep(NamedTuple):
    step: Step
    ids: list[Ids]  # of each draw
    jobs: PendingDraws


class DrawScheduler:
    """Picks the ids of each step's draws, and prefetches them on the engine's pool.

    `Fetcher` calls it on the training thread, after it has fetched the step's own rows.
    """

    def __init__(self, draws: list[Draw], spec: PipelineSpec, collector: StatsCollector) -> None:
        self._names = [draw.name for draw in draws]
        self._draws = sorted(draws, key=lambda draw: draw.source_index)
        self._spec, self._collector = spec, collector
        self._by_loss = any(draw.drawing.ledger is not None for draw in draws)
        self._edges: tuple[int, list[Any]] | None = None
        self._unreadable: dict[int, set[int]] = {draw.source_index: set() for draw in draws}
        self._scheduled_steps: list[_ScheduledStep] = []

    def fetch(
        self, engine: Engine, plan: Plan, step: Step, ids: Ids, repair: Repair | None
    ) -> tuple[Any, Any]:
        """Return the draws for a step whose rows are `ids`, and the ids that were drawn."""
        scheduled = None if repair else self._take_scheduled(step)
        while True:
            scheduled = scheduled or self._schedule(engine, step, ids, repair)
            try:
                results = scheduled.jobs.results()
            finally:
                scheduled.jobs.release()
            if not self._note_unreadable(results):
                break
            # Draw again, and drop the prefetched steps, which may hold the same unreadable ids.
            scheduled = None
            self._keep([])
        self._look_ahead(engine, plan, step, engine.steps_ahead(results))
        return self._named(results), self._named(scheduled.ids)

    def _named(self, values: list[Any]) -> Any:
        by_name = {draw.name: value for draw, value in zip(self._draws, values, strict=True)}
        return by_name[None] if None in by_name else {name: by_name[name] for name in self._names}

    def _take_scheduled(self, step: Step) -> _ScheduledStep | None:
        """Remove and return the prefetched draws of `step`, if there are valid ones."""
        for number, scheduled in enumerate(self._scheduled_steps):
            own = scheduled.step
            alike = own.has_rows_of(step) and (own.number, own.epoch) == (step.number, step.epoch)
            if alike and scheduled.jobs.valid:
                return self._scheduled_steps.pop(number)
        return None

    def _look_ahead(self, engine: Engine, plan: Plan, step: Step, depth: int) -> None:
        kept: list[_ScheduledStep] = []

        def keep(coming: Step) -> None:
            # Draws by loss are not prefetched across epochs, since they depend on the ledger as it
            # will be when their epoch begins.
            if coming.epoch == step.epoch or not self._by_loss:
                kept.append(
                    self._take_scheduled(coming)
                    or self._schedule(engine, coming, coming.ids(), None)
                )

        if depth:
            lookahead = engine.lookahead(plan)
            for _ in range(depth):
                lookahead.advance(keep)
        self._keep(kept)

    def _keep(self, kept: list[_ScheduledStep]) -> None:
        """Release the steps that are still scheduled, and replace them with `kept`."""
        for stale in self._scheduled_steps:
            stale.jobs.release()
        self._scheduled_steps = kept

    def _note_unreadable(self, results: list[Any]) -> bool:
        """Record the ids that failed, so that others are drawn. Return whether there were any."""
        found = [
            (draw.source_index, failure)
            for draw, result in zip(self._draws, results, strict=True)
            if isinstance(result, Unreadable)
            for failure in result.failures
        ]
        for source_index, failure in found:
            # An id that is known to fail is drawn again only if there is no other, so give up.
            if self._spec.on_error == "raise" or failure.id in {
                None,
                *self._unreadable[source_index],
            }:
                failure.throw()
        for source_index, failure in found:
            own = self._spec.draw_specs[source_index - 1].source is self._spec.source
            self._collector.tolerate(
                failure, self._spec.max_errors, source=0 if own else source_index
            )
            self._unreadable[source_index].add(failure.id)
        return bool(found)

    def _schedule(
        self, engine: Engine, step: Step, ids: Ids, repair: Repair | None
    ) -> _ScheduledStep:
        if self._edges is None or self._edges[0] != step.epoch:
            self._edges = step.epoch, [draw.drawing.edges(step.epoch) for draw in self._draws]
        drawn, assemblies = (
            [],
            {source_index: list[AssembleDraws]() for source_index in self._unreadable},
        )
        for draw, edges in zip(self._draws, self._edges[1], strict=True):
            keys = _keys(draw, step, repair)
            own = draw.drawing.ids(
                keys, ids[: len(keys)], edges, self._unreadable[draw.source_index]
            )
            drawn.append(own[0] if draw.shared else own)
            assemblies[draw.source_index].append(
                AssembleDraws(draw.source_index, own.flatten(), drawn[-1].shape, keys)
            )
        by_source = [self._with_reads(engine, step, own) for own in assemblies.values()]
        return _ScheduledStep(
            step, drawn, PendingDraws(engine.pool, engine.position(step), by_source)
        )

    def _with_reads(
        self, engine: Engine, step: Step, assemblies: list[AssembleDraws]
    ) -> tuple[list[ReadSamples], list[AssembleDraws]]:
        """Return tasks that read each distinct id of one source once, and assemblies that use them.

        Columns in memory need no read tasks, since gathering an id twice is quicker.
        """
        source_index = assemblies[0].source_index
        spec = self._spec.draw_specs[source_index - 1]
        if spec.reads_by_column and spec.source.traits.in_memory:
            return [], assemblies
        distinct = np.unique(np.concatenate([assembly.ids for assembly in assemblies]))
        size = max(
            -(-len(distinct) // engine.workers), _LEAST_GATHERED if spec.reads_by_column else 1
        )
        chunks = [distinct[at : at + size].tolist() for at in range(0, len(distinct), size)]
        # A read's global generators are seeded by the step and the id.
        key = derive(step.number, source_index, 2**63)
        reads = [
            ReadSamples(key, chunk, chunk, None, [], source_index=source_index) for chunk in chunks
        ]
        parts = [Part(None, 0, len(chunk)) for chunk in chunks]
        return reads, [
            replace(assembly, parts=parts, picks=distinct.searchsorted(assembly.ids))
            for assembly in assemblies
        ]


def _keys(draw: Draw, step: Step, repair: Repair | None) -> Ids:
    """Return a random key for each row, from its position. A shared draw has one, from the step."""
    if draw.shared:
        return derive_many(derive(draw.key, 0), np.array([step.number])).view(np.int64)
    by_span = [derive_many(derive(draw.key, 1, span[0]), span.array()) for span in step.spans]
    keys = step.padded(by_span).view(np.int64)
    return keys if repair is None else keys[repair.rows]
