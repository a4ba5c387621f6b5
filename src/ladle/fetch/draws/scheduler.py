"""Turns the draws of each step into tasks, and prefetches them."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ladle._keys import Ids, derive, derive_many
from ladle.fetch.draws.draws import Draw
from ladle.fetch.draws.from_buffer import FromBuffer
from ladle.fetch.draws.partners import PartnerChooser
from ladle.fetch.draws.pending import PendingDraws
from ladle.fetch.engines.engine import Engine
from ladle.fetch.engines.lookahead import Lookahead
from ladle.fetch.pipeline.tasks import AssembleDraws, ReadSamples, Unreadable
from ladle.fetch.samples.columnar import Part
from ladle.fetch.samples.on_error import Repair
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.orders.spec import Weights
from ladle.plan.plan import Plan
from ladle.plan.span import RunPosition
from ladle.plan.step import Step

_LEAST_GATHERED = 64


class _ScheduledStep(NamedTuple):
    """A step whose draws have been chosen, and the jobs that build them."""

    step: Step
    rows: Ids
    ids: list[Ids]  # of each draw
    jobs: PendingDraws


class _InEpoch(NamedTuple):
    """One draw, with the sampling weights that its ledger gives for one epoch."""

    draw: Draw
    edges: Weights | None
    chooser: PartnerChooser | None  # if it draws from the echo buffer


class DrawScheduler:
    """Picks the ids of each step's draws, and prefetches them on the engine's pool.

    `Fetcher` calls it on the training thread, after it has fetched the step's own rows.
    """

    def __init__(self, draws: list[Draw], spec: PipelineSpec, collector: StatsCollector) -> None:
        self._names = [draw.name for draw in draws]
        self._draws = sorted(draws, key=lambda draw: draw.source_index)
        self._spec, self._collector = spec, collector
        self._by_loss = any(draw.drawing.ledger is not None for draw in draws)
        self._in_echo = any(draw.uses_buffer_of(spec) for draw in draws)
        self._epoch: tuple[int, list[_InEpoch]] | None = None
        self._unreadable: dict[int, set[int]] = {draw.source_index: set() for draw in draws}
        self._scheduled_steps: list[_ScheduledStep] = []

    def fetch(
        self, engine: Engine, plan: Plan, step: Step, ids: Ids, repair: Repair | None
    ) -> tuple[Any, Any]:
        """Return the draws for a step whose rows are `ids`, and the ids that were drawn."""
        scheduled = None if repair else self._take_scheduled(step)
        while True:
            scheduled = scheduled or self._schedule(engine, step, plan.place, ids, repair)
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
            alike = (own.number, own.epoch) == (step.number, step.epoch) and own.has_rows_of(step)
            # A new echo factor puts other samples at the same positions, and in the buffer.
            if alike and own.timeline is not step.timeline:
                alike = not self._in_echo and np.array_equal(scheduled.rows, step.ids())
            if alike and scheduled.jobs.valid:
                return self._scheduled_steps.pop(number)
        return None

    def _look_ahead(self, engine: Engine, plan: Plan, step: Step, depth: int) -> None:
        kept: list[_ScheduledStep] = []
        place = plan.place

        def note_place(ahead: Plan) -> bool:
            nonlocal place
            place = ahead.place
            return True

        def keep(coming: Step) -> None:
            # Draws by loss are not prefetched across epochs, since they depend on the ledger as it
            # will be when their epoch begins.
            if coming.epoch == step.epoch or not self._by_loss:
                kept.append(
                    self._take_scheduled(coming)
                    or self._schedule(engine, coming, place, coming.ids(), None)
                )

        if depth:
            # Only draws from the buffer need a step's place, and they have no stream to wait for.
            ahead = Lookahead(plan, note_place).skip() if self._in_echo else engine.lookahead(plan)
            for _ in range(depth):
                ahead.advance(keep)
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
            # By id, since their order may depend on which samples had arrived.
            for failure in sorted(result.failures, key=lambda failure: failure.id or 0)
        ]
        for source_index, failure in found:
            # An id that is known to fail is drawn again only when no other fits. Raise in that
            # case.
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

    def _in_epoch(self, epoch: int) -> list[_InEpoch]:
        if self._epoch is None or (self._by_loss and self._epoch[0] != epoch):
            draws = []
            for draw in self._draws:
                weights, chooser = draw.drawing.weights(epoch), None
                edges = draw.drawing.edges(weights)
                if draw.uses_buffer_of(self._spec):
                    chooser = PartnerChooser(draw, weights, edges)
                draws.append(_InEpoch(draw, edges, chooser))
            self._epoch = epoch, draws
        return self._epoch[1]

    def _schedule(
        self, engine: Engine, step: Step, place: RunPosition, ids: Ids, repair: Repair | None
    ) -> _ScheduledStep:
        drawn, jobs = [], PendingDraws(engine.pool, engine.position(step))
        by_source = groupby(self._in_epoch(step.epoch), lambda own: own.draw.source_index)
        for source_index, draws in by_source:
            assemblies, partners, unreadable = [], [], self._unreadable[source_index]
            for draw, edges, chooser in draws:
                keys = _keys(draw, step, repair)
                rows = ids[: len(keys)]
                if chooser is None:
                    own = draw.drawing.ids(keys, rows, edges, unreadable)
                else:
                    partners.append(chooser.choose(step, place, repair, keys, rows, unreadable))
                    own = partners[-1].ids
                drawn.append(own[0] if draw.shared else own)
                assemblies.append(AssembleDraws(source_index, own.flatten(), drawn[-1].shape, keys))
            # A read's global generators are seeded by the step and the id.
            key = derive(step.number, source_index, 2**63)
            if not partners:
                self._read_afresh(assemblies, jobs, key, engine.workers)
                continue
            assert engine.holder is not None
            engine.holder.request(step, step.spans)
            on_workers = self._spec.draw_specs[source_index - 1].needs_assembly
            FromBuffer(engine.holder.loads, jobs, key, engine.workers).schedule(
                list(zip(assemblies, partners, strict=True)),
                None if on_workers else self._collector.in_loop,
            )
        return _ScheduledStep(step, ids, drawn, jobs)

    def _read_afresh(
        self, assemblies: list[AssembleDraws], jobs: PendingDraws, key: int, workers: int
    ) -> None:
        """Post tasks that read each distinct id of one source once, and assemblies that use them.

        Columns in memory need no read tasks, since gathering an id twice is quicker.
        """
        source_index = assemblies[0].source_index
        spec = self._spec.draw_specs[source_index - 1]
        if spec.reads_by_column and spec.source.traits.in_memory:
            for assembly in assemblies:
                jobs.assemble(assembly, ())
            return
        distinct = np.unique(np.concatenate([assembly.ids for assembly in assemblies]))
        size = max(-(-len(distinct) // workers), _LEAST_GATHERED if spec.reads_by_column else 1)
        chunks = [distinct[at : at + size].tolist() for at in range(0, len(distinct), size)]
        reads = [
            jobs.read(ReadSamples(key, chunk, chunk, None, [], source_index=source_index))
            for chunk in chunks
        ]
        parts = [Part(None, 0, len(chunk)) for chunk in chunks]
        for assembly in assemblies:
            picks = distinct.searchsorted(assembly.ids)
            jobs.assemble(replace(assembly, parts=parts, picks=picks), reads)


def _keys(draw: Draw, step: Step, repair: Repair | None) -> Ids:
    """Return a random key for each row, from its position. A shared draw has one, from the step."""
    if draw.shared:
        return derive_many(derive(draw.key, 0), np.array([step.number])).view(np.int64)
    by_span = [derive_many(derive(draw.key, 1, span[0]), span.array()) for span in step.spans]
    keys = step.padded(by_span).view(np.int64)
    return keys if repair is None else keys[repair.rows]
