"""Reading ahead for echo and for streams, where samples wait one by one until their last use."""

from __future__ import annotations

from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

from ladle._keys import Ids
from ladle.fetch.board import Job
from ladle.fetch.bookmarks import Bookmarks
from ladle.fetch.collate import collate, padded
from ladle.fetch.engine import BOOKINGS_AT_ONCE, Engine
from ladle.fetch.loads import Held, Loads
from ladle.fetch.pace import Pace
from ladle.fetch.pool import Pool
from ladle.fetch.recipe import Recipe
from ladle.fetch.stats import Meter
from ladle.fetch.tape import Tape
from ladle.fetch.tasks import Use
from ladle.plan.plan import Plan, Step
from ladle.plan.timeline import Timeline


class _Booking(NamedTuple):
    step: Step
    ids: Ids
    held: list[Held]  # for each row
    finished: list[Held]  # the loads whose last use this is


class Buffered(Engine):
    def __init__(self, recipe: Recipe, pool: Pool[Any], pace: Pace, meter: Meter) -> None:
        super().__init__(pool, pace, meter)
        self._recipe = recipe
        self._tape: Tape | None = None
        self._reset()

    def read_stream(self, marks: Bookmarks, plan: Plan, moved: bool) -> None:
        """Read a stream as far as the plan's next step needs. `moved` lets go of what is behind."""
        if self._tape is None:
            ahead, timeout = self._pace.reads_ahead, self._pool.timeout
            self._tape = Tape(marks, plan, self._meter.in_stream, ahead=ahead, timeout=timeout)
            self._loads.tape = self._tape
        try:
            if moved:
                self._tape.release(plan)
            self._tape.reach(plan, wait=True)
        except BaseException:
            self.forget()
            raise

    def _reset(self) -> None:
        if self._tape is not None:
            self._tape.close()
        self._tape = None
        self._loads = Loads(self._recipe, self._pool, self._pace, self._meter)
        self._bookings: deque[_Booking] = deque()
        self._assemblies: deque[Job] = deque()  # of the first few bookings
        self._upcoming = iter(())
        self._timeline: Timeline | None = None

    def _fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        self._pace.update(step.width)
        self._board.allow(self._pace.budget, (step.spans[-1].pass_index, step.number))
        expected = self._bookings and self._bookings[0].step[:3] == step[:3]
        if not expected or plan.timeline is not self._timeline:
            self._start_over(plan, step)
        if self._pace.reads_ahead:
            self._top_up(plan)
        booking = self._bookings[0]
        self._post_assemblies()
        samples = self._loads.samples(booking.held)
        if self._recipe.assembles:
            data = self._assembled(self._assemblies[0], step.width, peek)
        else:
            started = perf_counter()
            data = collate(padded(samples, step.width), booking.ids.tolist())
            self._meter.in_loop.seconds["collate"] += perf_counter() - started
        if not peek:
            self._bookings.popleft()
            if self._assemblies:
                self._assemblies.popleft()
            self._loads.let_go(booking.finished)
        return data, booking.ids

    def _start_over(self, plan: Plan, step: Step) -> None:
        """Throw away the batches that were foreseen, and keep their loads."""
        while self._assemblies:
            self._board.release(self._assemblies.pop())
        booked = [held for booking in self._bookings for held in booking.held]
        self._bookings.clear()
        self._loads.start_over(plan, booked)
        self._timeline = plan.timeline
        if self._pace.reads_ahead:
            self._upcoming = plan.copy().upcoming(self._ready)
            next(self._upcoming)
        self._book(plan, step)

    def _ready(self, plan: Plan) -> bool:
        return self._tape is None or self._tape.reach(plan, wait=False)

    def _top_up(self, plan: Plan) -> None:
        for _ in range(BOOKINGS_AT_ONCE):
            if not self._loads.wants_more(self._bookings[-1].step.width, len(self._bookings) - 1):
                break
            if not self._book_next(plan):
                break
        self._loads.keep_busy()

    def _book(self, plan: Plan, step: Step) -> None:
        held, finished, ids = self._loads.claim(plan, step)
        self._bookings.append(_Booking(step, ids, held, finished))

    def _post_assemblies(self) -> None:
        if not self._recipe.assembles:
            return
        width = self._bookings[0].step.width
        wanted = 1 + self._pace.assemblies_ahead(width)
        while len(self._assemblies) < min(wanted, len(self._bookings)):
            step, ids, held, _ = self._bookings[len(self._assemblies)]
            samples, inputs = self._loads.sources(held)
            task = Use(step.spans, ids.tolist(), samples)
            job = Job(task, (step.spans[0].pass_index, step.number), inputs)
            self._board.post(job)
            self._assemblies.append(job)
