"""Turns the draws of a step into tasks, and has them run ahead of the loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ladle._keys import Ids, derive, derive_many
from ladle.fetch.draws.draws import Draw
from ladle.fetch.engines.engine import Engine
from ladle.fetch.pipeline.tasks import Deal, Read, Unreadable
from ladle.fetch.samples.columnar import Part
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.on_error import Repair
from ladle.fetch.samples.spec import Recipe
from ladle.fetch.samples.stats import Meter
from ladle.fetch.workers.job_queue import Job, Position
from ladle.fetch.workers.pool import Pool
from ladle.plan.plan import Plan
from ladle.plan.step import Step

_LEAST_GATHERED = 64


class Posted:
    """The jobs that read and build the draws of one step."""

    def __init__(
        self, pool: Pool, position: Position, lots: Sequence[tuple[list[Read], list[Deal]]]
    ) -> None:
        self._pool = pool
        self._reads: list[Job] = []
        self._deals: list[Job] = []
        for reads, deals in lots:
            inputs = [Job(read, position) for read in reads]
            self._reads += inputs
            self._deals += [Job(deal, position, inputs) for deal in deals]
        for job in self._reads + self._deals:
            pool.board.post(job)

    @property
    def valid(self) -> bool:
        """False once the board has been cleared."""
        with self._pool.board.lock:
            return all(job.task is not None or job.outcome is not None for job in self._deals)

    def results(self) -> list[Any]:
        values = [self._pool.result(job).value for job in self._deals]
        for value in values:
            if isinstance(value, Failure):
                value.throw()
        return values

    def release(self) -> None:
        for job in self._reads + self._deals:
            self._pool.board.release(job)


class _Booking(NamedTuple):
    step: Step
    ids: list[Ids]  # of each draw
    jobs: Posted


class Drawer:
    """Picks the ids of each step's draws, and has the engine's pool read them ahead of the loop."""

    def __init__(self, draws: list[Draw], recipe: Recipe, meter: Meter) -> None:
        self._names = [draw.name for draw in draws]
        self._draws = sorted(draws, key=lambda draw: draw.lot)
        self._recipe, self._meter = recipe, meter
        self._by_loss = any(draw.drawing.ledger is not None for draw in draws)
        self._edges: tuple[int, list[Any]] | None = None
        self._unreadable: dict[int, set[int]] = {draw.lot: set() for draw in draws}
        self._bookings: list[_Booking] = []

    def fetch(
        self, engine: Engine, plan: Plan, step: Step, ids: Ids, repair: Repair | None
    ) -> tuple[Any, Any]:
        """Return the draws for the rows `ids` of a step, and their ids."""
        booking = None if repair else self._booked(step)
        while True:
            booking = booking or self._book(engine, step, ids, repair)
            try:
                results = booking.jobs.results()
            finally:
                booking.jobs.release()
            if not self._note_unreadable(results):
                break
            # What was booked ahead may hold the same ids.
            booking = None
            self._keep([])
        self._look_ahead(engine, plan, step, engine.steps_ahead(results))
        return self._named(results), self._named(booking.ids)

    def _named(self, values: list[Any]) -> Any:
        by_name = {draw.name: value for draw, value in zip(self._draws, values, strict=True)}
        return by_name[None] if None in by_name else {name: by_name[name] for name in self._names}

    def _booked(self, step: Step) -> _Booking | None:
        for number, booking in enumerate(self._bookings):
            own = booking.step
            alike = own.has_rows_of(step) and (own.number, own.epoch) == (step.number, step.epoch)
            if alike and booking.jobs.valid:
                return self._bookings.pop(number)
        return None

    def _look_ahead(self, engine: Engine, plan: Plan, step: Step, depth: int) -> None:
        kept: list[_Booking] = []

        def keep(coming: Step) -> None:
            # Draws by loss follow the ledger as it will be when their epoch begins.
            if coming.epoch == step.epoch or not self._by_loss:
                kept.append(self._booked(coming) or self._book(engine, coming, coming.ids(), None))

        if depth:
            lookahead = engine.lookahead(plan)
            for _ in range(depth):
                lookahead.advance(keep)
        self._keep(kept)

    def _keep(self, kept: list[_Booking]) -> None:
        for stale in self._bookings:
            stale.jobs.release()
        self._bookings = kept

    def _note_unreadable(self, results: list[Any]) -> bool:
        """Learn which ids to draw again in their place, and tell whether there are any."""
        found = [
            (draw.lot, failure)
            for draw, result in zip(self._draws, results, strict=True)
            if isinstance(result, Unreadable)
            for failure in result.failures
        ]
        for lot, failure in found:
            # An id that is known to fail is drawn only where there is no other.
            if self._recipe.on_error == "raise" or failure.id in {None, *self._unreadable[lot]}:
                failure.throw()
        for lot, failure in found:
            own = self._recipe.lots[lot - 1].source is self._recipe.source
            self._meter.excuse(failure, self._recipe.max_errors, source=0 if own else lot)
            self._unreadable[lot].add(failure.id)
        return bool(found)

    def _book(self, engine: Engine, step: Step, ids: Ids, repair: Repair | None) -> _Booking:
        if self._edges is None or self._edges[0] != step.epoch:
            self._edges = step.epoch, [draw.drawing.edges(step.epoch) for draw in self._draws]
        drawn, deals = [], {lot: list[Deal]() for lot in self._unreadable}
        for draw, edges in zip(self._draws, self._edges[1], strict=True):
            keys = _keys(draw, step, repair)
            own = draw.drawing.ids(keys, ids[: len(keys)], edges, self._unreadable[draw.lot])
            drawn.append(own[0] if draw.shared else own)
            deals[draw.lot].append(Deal(draw.lot, own.flatten(), drawn[-1].shape, keys))
        lots = [self._with_reads(engine, step, own) for own in deals.values()]
        return _Booking(step, drawn, Posted(engine.pool, engine.position(step), lots))

    def _with_reads(
        self, engine: Engine, step: Step, deals: list[Deal]
    ) -> tuple[list[Read], list[Deal]]:
        """Read each id of a lot's deals once, unless gathering it twice is the quicker."""
        lot = deals[0].lot
        recipe = self._recipe.lots[lot - 1]
        if recipe.gathers and recipe.source.traits.in_memory:
            return [], deals
        distinct = np.unique(np.concatenate([deal.ids for deal in deals]))
        size = max(-(-len(distinct) // engine.workers), _LEAST_GATHERED if recipe.gathers else 1)
        chunks = [distinct[at : at + size].tolist() for at in range(0, len(distinct), size)]
        # A read's global generators are seeded by the step and the id.
        key = derive(step.number, lot, 2**63)
        reads = [Read(key, chunk, chunk, None, [], lot=lot) for chunk in chunks]
        parts = [Part(None, 0, len(chunk)) for chunk in chunks]
        return reads, [
            replace(deal, parts=parts, picks=distinct.searchsorted(deal.ids)) for deal in deals
        ]


def _keys(draw: Draw, step: Step, repair: Repair | None) -> Ids:
    """Return a key for each row, from its position, or one for a pool, from the step."""
    if draw.shared:
        return derive_many(derive(draw.key, 0), np.array([step.number])).view(np.int64)
    by_span = [derive_many(derive(draw.key, 1, span[0]), span.array()) for span in step.spans]
    keys = step.padded(by_span).view(np.int64)
    return keys if repair is None else keys[repair.rows]
