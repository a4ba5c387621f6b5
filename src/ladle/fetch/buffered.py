"""Reading ahead for echo and for streams, where samples wait in a buffer until their last use."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.fetch.board import Job, Position
from ladle.fetch.bookmarks import Bookmarks
from ladle.fetch.chunks import first, last
from ladle.fetch.engine import BOOKINGS_AT_ONCE, Engine
from ladle.fetch.loads import Loads
from ladle.fetch.pace import Pace
from ladle.fetch.pool import Pool
from ladle.fetch.recipe import Recipe
from ladle.fetch.stats import Meter
from ladle.fetch.tape import Tape
from ladle.fetch.tasks import Use
from ladle.plan.echo_timeline import EchoTimeline
from ladle.plan.plan import Plan, Step
from ladle.plan.timeline import Timeline

_SWEEP_STEPS = 16


class Buffered(Engine):
    """A scout runs ahead through the positions and asks for their loads, whatever the batch size.

    Only assemblies are booked by step, and thrown away when the guess was wrong.
    """

    def __init__(self, recipe: Recipe, pool: Pool[Any], pace: Pace, meter: Meter) -> None:
        super().__init__(pool, pace, meter)
        self._recipe, self._assembles = recipe, recipe.assembles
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
        self._reset_loads()

    def _reset_loads(self) -> None:
        self._loads = Loads(self._recipe, self._pool, self._pace)
        self._loads.tape = self._tape
        self._assemblies: deque[tuple[Step, Job]] = deque()
        self._scout: Iterator[Step | None] = iter(())
        self._scouted: Position = (-1, 0)
        self._timeline: Timeline | None = None
        self._pass = -1

    def _fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        self._pace.update(step.width)
        self._board.allow(self._pace.budget, (step.spans[-1].pass_index, step.number))
        self._catch_up(plan, step)
        uses = [plan.timeline.uses(span) for span in step.spans]
        places, ids = self._places(step, uses)
        if self._pace.reads_ahead:
            self._read_ahead(plan, step)
        if self._assembles:
            self._assemble_ahead(plan, step)
        self._loads.wait_for(places)
        if self._assembles:
            data = self._assembled(self._assemblies[0][1], step.width, peek)
            if not peek:
                self._assemblies.popleft()
        else:
            started = perf_counter()
            data = self._loads.shelf.batch(places, ids.tolist())
            self._meter.in_loop.seconds["collate"] += perf_counter() - started
        if step.rows and not peek:  # A rank's only row of padding is another rank's use.
            self._let_go(plan, step, uses)
        return data, ids

    def _catch_up(self, plan: Plan, step: Step) -> None:
        """Take note of steering, of a new pass, and of loads that have been passed over."""
        timeline, known = plan.timeline, self._timeline
        if timeline is not known:
            if getattr(timeline, "shape", None) != getattr(known, "shape", None):
                # The same load may be another sample now.
                self._board.clear()
                self._reset_loads()
            self._timeline, self._scouted = timeline, (-1, 0)
            self._drop_assemblies()
        if self._assemblies and self._assemblies[0][0][:3] != step[:3]:
            self._drop_assemblies()
        pass_index, position = plan.place[2:4]
        if pass_index != self._pass or step.number % _SWEEP_STEPS == 0:
            self._loads.sweep(pass_index, timeline.oldest_load(pass_index, position))
        if pass_index != self._pass:
            self._pass, self._scouted = pass_index, (-1, 0)

    def _drop_assemblies(self) -> None:
        while self._assemblies:
            self._board.release(self._assemblies.pop()[1])

    def _places(self, step: Step, uses: list[tuple[Ids, Ids, Ids]]) -> tuple[Ids, Ids]:
        """Return where a step's samples are or will be, and its ids, padding included."""
        places = [
            self._loads.places(span.pass_index, ids, loads, step.number)
            for span, (ids, loads, _) in zip(step.spans, uses, strict=True)
        ]
        ids = np.concatenate([own[0] for own in uses])
        return np.concatenate(places), ids if len(ids) == step.width else np.resize(ids, step.width)

    def _read_ahead(self, plan: Plan, step: Step) -> None:
        timeline, loads = plan.timeline, self._loads
        # A pass begins and ends with a run of fresh loads, which reading ahead evens out.
        rush = 2 * timeline.shape.lanes if isinstance(timeline, EchoTimeline) else 0
        for _ in range(BOOKINGS_AT_ONCE):
            if not self._pace.wants_loads(step.width, loads.ahead, rush // plan.shard.world_size):
                break
            if self._scouted < first(step.spans[0]):
                self._scout = plan.copy().upcoming(self._ready, self._stride)
            try:
                coming = next(self._scout)
                if coming is None:
                    break
                spans = [coming.stretch(coming.repeats)] if coming.repeats > 1 else coming.spans
                for span in spans:
                    loads.places(span.pass_index, *timeline.uses(span)[:2], coming.number)
                self._scouted = last(spans[-1])
            except Exception:
                # A fault in a user's schedule or order is raised when its step comes.
                self._scouted = (-1, 0)
                break
        loads.keep_busy()

    def _stride(self, step: Step) -> int:
        return 1 if self._tape else self._pace.steps_at_once(step.width)

    def _ready(self, plan: Plan) -> bool:
        return self._tape is None or self._tape.reach(plan, wait=False)

    def _assemble_ahead(self, plan: Plan, step: Step) -> None:
        if not self._assemblies:
            self._book(plan, step)
            if self._pace.reads_ahead:
                self._upcoming = plan.copy().upcoming(self._ready)
                next(self._upcoming)
        wanted = 1 + self._pace.assemblies_ahead(step.width)
        while len(self._assemblies) < wanted and self._book_next(plan):
            pass

    def _book(self, plan: Plan, step: Step) -> None:
        places, ids = self._places(step, [plan.timeline.uses(span) for span in step.spans])
        samples, inputs = self._loads.sources(places)
        task = Use(step.spans, ids.tolist(), samples)
        job = Job(task, (step.spans[0].pass_index, step.number), inputs)
        self._board.post(job)
        self._assemblies.append((step, job))

    def _let_go(self, plan: Plan, step: Step, uses: list[tuple[Ids, Ids, Ids]]) -> None:
        timeline, room = plan.timeline, 0.0
        if isinstance(timeline, EchoTimeline):
            samples, nbytes = timeline.buffer
            room = samples if nbytes is None else min(samples, self._loads.fitting(nbytes))
        for span, (_, loads, ends) in zip(step.spans, uses, strict=True):
            share = math.ceil(room / plan.shard.world_size)
            overflowed = self._loads.used(span.pass_index, loads, ends, share)
            if overflowed and isinstance(timeline, EchoTimeline) and room < 0.9 * samples:
                self._meter.in_loop.warnings["overflow"] = (
                    "Samples are larger than the few that were weighed, so the echo buffer of "
                    f"{timeline.buffer} overflows and some are read again. Give it in samples."
                )
