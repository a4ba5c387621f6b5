"""Reading ahead for echo and for streams, where samples wait in a buffer until their last use."""

from __future__ import annotations

import math
from collections import deque
from time import perf_counter
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.fetch.engines.chunks import first, last
from ladle.fetch.engines.load_tracker import Loads
from ladle.fetch.engines.lookahead import Lookahead
from ladle.fetch.engines.pooled import BOOKINGS_AT_ONCE, PooledEngine
from ladle.fetch.engines.prefetch_policy import Pace
from ladle.fetch.pipeline.tasks import Use
from ladle.fetch.samples.spec import Recipe
from ladle.fetch.samples.stats import Meter
from ladle.fetch.streams.stream_reader import Tape
from ladle.fetch.streams.stream_state import Bookmarks
from ladle.fetch.workers.job_queue import Job, Position
from ladle.fetch.workers.pool import Pool
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline

_SWEEP_STEPS = 16
_RUN_STEPS = 16


class _Run:
    """Equal steps whose samples are all on the shelf, looked up and let go of together.

    For small samples, doing so at each step would cost more than gathering them.
    """

    def __init__(self, plan: Plan, step: Step, steps: int, loads: Loads) -> None:
        self.timeline, self.step = plan.timeline, step
        self.ranks, self.span, self.taken = plan.shard.world_size, step.stretch(steps), 0
        self.uses = plan.timeline.uses(self.span)
        self.places = loads.places(self.span.pass_index, *self.uses[:2], step.number)

    def rows_of(self, plan: Plan, step: Step) -> slice | None:
        """Return the rows of `step`, if it is the next of this run."""
        start, stop = self.taken * self.step.rows, (self.taken + 1) * self.step.rows
        fits = plan.timeline is self.timeline and step.width == step.rows
        return slice(start, stop) if fits and step.spans == (self.span.part(start, stop),) else None


class Buffered(PooledEngine):
    """A scout runs ahead through the positions and asks for their loads, whatever the batch size.

    Only assemblies are booked by step, and thrown away when the guess was wrong.
    """

    def __init__(
        self, recipe: Recipe, pool: Pool, pace: Pace, meter: Meter, marks: Bookmarks | None
    ) -> None:
        super().__init__(pool, pace, meter)
        self._recipe, self._assembles, self._marks = recipe, recipe.assembles, marks
        self._tape: Tape | None = None
        self._reset()

    def prepare(self, plan: Plan, moved: bool) -> None:
        if (marks := self._marks) is None:
            return
        if self._tape is None:
            ahead, timeout = self._pace.gives_stream_a_thread(marks.stream), self._pool.timeout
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
        self._scout: Lookahead | None = None  # runs ahead for the loads
        self._lookahead: Lookahead | None = None  # and this one for the assemblies
        self._scouted: Position = (-1, 0)
        self._timeline: Timeline | None = None
        self._cuts: object = None
        self._pass = self._sweep_at = -1
        self._run: _Run | None = None

    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        run = self._run
        rows = None if run is None else run.rows_of(plan, step)
        if run is None or rows is None:
            self._end_run()
            self._pace.update(step.width)
            self._board.allow(self._pace.budget, (step.spans[-1].pass_index, step.number))
            self._catch_up(plan, step)
            if (run := self._begin_run(plan, step)) is None:
                return self._fetch_alone(plan, step, peek)
            rows = slice(step.rows)
        ids = run.uses[0][rows].copy()
        data = self._collate(run.places[rows], ids)
        run.taken += not peek
        return data, ids

    def _begin_run(self, plan: Plan, step: Step) -> _Run | None:
        if not (self._pace.reads_ahead and self._loads.shelf.by_column):
            return None
        if (steps := min(step.repeats, self._stride(step), _RUN_STEPS)) < 2:
            return None
        run = _Run(plan, step, steps, self._loads)
        self._read_ahead(plan, step)
        # Waiting now for the later steps would hold up this one.
        self._run = run if self._loads.have_come(run.places) else None
        return self._run

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None and run.taken:
            rows = run.taken * run.step.rows
            _, loads, ends = (values[:rows] for values in run.uses)
            # The last use of each load says what becomes of it.
            latest = rows - 1 - np.unique(loads[::-1], return_index=True)[1]
            self._let_go(run.timeline, run.ranks, run.span.pass_index, loads[latest], ends[latest])

    def _collate(self, places: Ids, ids: Ids) -> Any:
        started = perf_counter()
        data = self._loads.shelf.batch(places, ids)
        self._meter.in_loop.seconds["collate"] += perf_counter() - started
        return data

    def _fetch_alone(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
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
            data = self._collate(places, ids)
        if step.rows and not peek:  # A rank's only row of padding is another rank's use.
            for span, (_, loads, ends) in zip(step.spans, uses, strict=True):
                self._let_go(plan.timeline, plan.shard.world_size, span.pass_index, loads, ends)
        return data, ids

    def _catch_up(self, plan: Plan, step: Step) -> None:
        """Take note of steering, of a new pass, and of loads that have been passed over."""
        timeline, known = plan.timeline, self._timeline
        if timeline is not known:
            if timeline.version != (known and known.version):
                # The same load may be another sample now.
                self._board.clear()
                self._reset_loads()
            self._timeline, self._scouted = timeline, (-1, 0)
            self._drop_assemblies()
        cuts = plan.shares and (plan.shares, plan.global_size())
        if cuts != self._cuts:
            # With unequal shares, these decide which positions are this rank's.
            self._cuts, self._scouted = cuts, (-1, 0)
        if self._assemblies and not self._assemblies[0][0].has_rows_of(step):
            self._drop_assemblies()
        pass_index, position = plan.place.on_timeline
        if pass_index != self._pass or step.number >= self._sweep_at:
            self._sweep_at = step.number + _SWEEP_STEPS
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
        return np.concatenate(places), step.padded([own[0] for own in uses])

    def _read_ahead(self, plan: Plan, step: Step) -> None:
        timeline, loads = plan.timeline, self._loads
        rush = timeline.extra_loads(plan.auto_echo)
        for _ in range(BOOKINGS_AT_ONCE):
            if not self._pace.wants_loads(step.width, loads.ahead, rush // plan.shard.world_size):
                break
            if self._scout is None or self._scout.ended or self._scouted < first(step.spans[0]):
                self._scout = Lookahead(plan, self._ready, self._stride)
            if not self._scout.advance(self._ask_for_loads):
                break
        loads.keep_busy()

    def _ask_for_loads(self, steps: Step) -> None:
        spans = [steps.stretch(steps.repeats)] if steps.repeats > 1 else steps.spans
        for span in spans:
            ids, loads, _ = steps.timeline.uses(span)
            self._loads.places(span.pass_index, ids, loads, steps.number)
        self._scouted = last(spans[-1])

    def _stride(self, step: Step) -> int:
        return 1 if self._tape else self._pace.steps_at_once(step.width)

    def _ready(self, plan: Plan) -> bool:
        return self._tape is None or self._tape.reach(plan, wait=False)

    def _assemble_ahead(self, plan: Plan, step: Step) -> None:
        if not self._assemblies:
            self._book(step)
            self._lookahead = self.lookahead(plan) if self._pace.reads_ahead else None
        wanted, lookahead = 1 + self._pace.assemblies_ahead(step.width), self._lookahead
        while lookahead and len(self._assemblies) < wanted and lookahead.advance(self._book):
            pass

    def lookahead(self, plan: Plan) -> Lookahead:
        return Lookahead(plan, self._ready).skip()

    def _book(self, step: Step) -> None:
        places, ids = self._places(step, [step.timeline.uses(span) for span in step.spans])
        samples, inputs = self._loads.sources(places)
        task = Use(step.spans, ids.tolist(), samples)
        job = Job(task, self.position(step), inputs)
        self._board.post(job)
        self._assemblies.append((step, job))

    def _let_go(
        self, timeline: Timeline, ranks: int, pass_index: int, loads: Ids, ends: Ids
    ) -> None:
        samples, nbytes = timeline.buffer
        room = samples if nbytes is None else min(samples, self._loads.fitting(nbytes))
        overflowed = self._loads.used(pass_index, loads, ends, math.ceil(room / ranks))
        if overflowed and room < 0.9 * samples:
            self._meter.in_loop.warnings["overflow"] = (
                "Samples are larger than the few that were weighed, so the echo buffer of "
                f"{nbytes} bytes overflows and some are read again. Give it in samples."
            )
