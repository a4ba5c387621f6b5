"""The loads of an echo or a stream: asked for at their first use, and let go after their last."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.fetch.board import Job
from ladle.fetch.failure import Failure
from ladle.fetch.pace import Pace
from ladle.fetch.pool import Pool
from ladle.fetch.recipe import Recipe
from ladle.fetch.stats import Meter
from ladle.fetch.tape import Tape
from ladle.fetch.tasks import Outcome, Pick, Read
from ladle.plan.echo_timeline import EchoTimeline
from ladle.plan.plan import Plan, Step
from ladle.plan.timeline import Span, Timeline


class _Chunk:
    """Loads that one task reads. It is open to more until it has a job."""

    __slots__ = ("ids", "job", "loads", "pass_index", "samples", "step")

    def __init__(self, pass_index: int, step: int) -> None:
        self.pass_index, self.step = pass_index, step
        self.loads: list[int] = []
        self.ids: list[int] = []
        self.job: Job | None = None
        self.samples: list[Any] | None = None


Held = tuple[_Chunk, int]  # a chunk, and a row of it


class Loads:
    def __init__(self, recipe: Recipe, pool: Pool[Any], pace: Pace, meter: Meter) -> None:
        self._pool, self._board, self._pace, self._meter = pool, pool.board, pace, meter
        self.tape: Tape | None = None
        # Then there is nothing for a worker to do with an item.
        self._as_read = recipe.streams and recipe.prepare is None
        self._as_read &= recipe.echoes or recipe.augment is None
        # The buffer, as the last step booked leaves it, and the loads that wait to be claimed.
        self._pass = -1
        self._kept: dict[int, Held] = {}
        self._spare: dict[int, dict[int, Held]] = {}
        self._sweep_at = 0
        self._ahead: deque[_Chunk] = deque()  # not yet used by any batch
        self._rows_ahead = self._lanes = 0
        self._open: _Chunk | None = None
        self._shape: object = None
        self._weighed_rows = self._weighed_bytes = 0

    def start_over(self, plan: Plan, booked: list[Held]) -> None:
        """Make the loads of the steps that were booked available again."""
        timeline, pass_index = plan.timeline, plan.place.pass_index
        if booked:
            for chunk, row in [*booked, *self._kept.values()]:
                self._spare.setdefault(chunk.pass_index, {})[chunk.loads[row]] = chunk, row
            self._pass, self._kept = -1, {}
        shape = timeline.shape if isinstance(timeline, EchoTimeline) else None
        if shape != self._shape:
            # The same load may be another sample now.
            self._shape, self._pass, self._spare, pass_index = shape, -1, {}, 2**63
        self._lanes = 0 if shape is None else shape.lanes // plan.shard.world_size
        while self._ahead and self._ahead[0].pass_index < pass_index:
            chunk = self._ahead.popleft()
            self._rows_ahead -= len(chunk.ids)
            if chunk.job is not None:
                self._board.release(chunk.job)
        if not self._ahead:
            self._open, self._pace.rows_since_jump = None, 0

    def claim(self, plan: Plan, step: Step) -> tuple[list[Held], list[Held], Ids]:
        """Return the load of each row, those used for the last time, and the step's ids."""
        rows: list[Held] = []
        finished: list[Held] = []
        all_ids: list[int] = []
        room, chunk_rows = self._room(plan), self._pace.chunk_rows()
        for span in step.spans:
            ids, loads, lasts = (values.tolist() for values in plan.timeline.uses(span))
            all_ids += ids
            self._sweep(plan.timeline, span)
            kept, spare = self._kept, self._spare.get(span.pass_index, {})
            for index, load, last in zip(ids, loads, lasts, strict=True):
                held = kept.get(load) or spare.get(load)
                if held is None:
                    held = self._ask(span.pass_index, load, index, step, chunk_rows)
                rows.append(held)
                if not step.rows:  # padding, which is another rank's use
                    continue
                if spare:
                    spare.pop(load, None)
                if last:
                    kept.pop(load, None)
                    finished.append(held)
                elif len(kept) < room:
                    kept[load] = held
                elif load not in kept:
                    finished.append(held)
                    self._overflow(plan)
        return rows, finished, np.resize(np.array(all_ids, np.int64), step.width)

    def wants_more(self, step_rows: int, steps: int) -> bool:
        # A pass begins and ends with a run of fresh loads, which reading ahead evens out.
        return self._pace.wants_loads(step_rows, self._rows_ahead, steps, 2 * self._lanes)

    def keep_busy(self) -> None:
        """Send off the chunk that is being filled, if a worker would otherwise go idle."""
        if self._open is not None and len(self._ahead) <= 2 * self._pace.workers:
            self._post(self._open)

    def samples(self, rows: list[Held]) -> list[Any]:
        """Wait for some loads."""
        return [(chunk.samples or self._await(chunk))[row] for chunk, row in rows]

    def sources(self, rows: list[Held]) -> tuple[list[Any], list[Job]]:
        """Return each sample, or where it will be among the results of some jobs."""
        numbers: dict[Job, int] = {}
        samples = []
        for chunk, row in rows:
            if chunk is self._open:
                self._post(chunk)
            if chunk.samples is not None:
                samples.append(chunk.samples[row])
            else:
                assert chunk.job is not None
                samples.append(Pick(numbers.setdefault(chunk.job, len(numbers)), row))
        return samples, list(numbers)

    def let_go(self, finished: list[Held]) -> None:
        for chunk, row in finished:
            if chunk.samples is not None:
                chunk.samples[row] = None

    def _room(self, plan: Plan) -> float:
        """Return the most loads that this rank may keep for later."""
        if not isinstance(plan.timeline, EchoTimeline):
            return 0
        samples, nbytes = plan.timeline.buffer
        if nbytes is not None and self._weighed_bytes:
            samples = min(samples, nbytes * self._weighed_rows // self._weighed_bytes)
        return math.ceil(samples / plan.shard.world_size)

    def _overflow(self, plan: Plan) -> None:
        timeline = plan.timeline
        assert isinstance(timeline, EchoTimeline)
        if self._room(plan) * plan.shard.world_size < 0.9 * timeline.buffer.samples:
            self._meter.in_loop.warnings["overflow"] = (
                "Samples are larger than the few that were weighed, so the echo buffer of "
                f"{timeline.buffer} overflows and some are read again. Give it in samples."
            )

    def _sweep(self, timeline: Timeline, span: Span) -> None:
        """Now and then, drop the loads whose last use fell to another rank or was skipped."""
        pass_index, position = span.pass_index, span.positions[0]
        if pass_index != self._pass:
            self._pass, self._kept, self._sweep_at = pass_index, {}, 0
            self._spare = {key: held for key, held in self._spare.items() if key >= pass_index}
        if position >= self._sweep_at:
            oldest = timeline.oldest_load(pass_index, position)
            for loads in (self._kept, self._spare.get(pass_index, {})):
                for load in [load for load in loads if load < oldest]:
                    del loads[load]
            self._sweep_at = position + max(len(self._kept), 64) * span.positions.step

    def _ask(self, pass_index: int, load: int, index: int, step: Step, most: int) -> Held:
        chunk = self._open
        if chunk is not None and chunk.pass_index != pass_index:
            self._post(chunk)
        if (chunk := self._open) is None:
            chunk = self._open = _Chunk(pass_index, step.number)
            self._ahead.append(chunk)
        chunk.loads.append(load)
        chunk.ids.append(index)
        self._rows_ahead += 1
        if len(chunk.ids) >= most:
            self._post(chunk)
        return chunk, len(chunk.ids) - 1

    def _post(self, chunk: _Chunk) -> None:
        self._open = None
        self._pace.rows_since_jump += len(chunk.ids)
        items = [] if self.tape is None else self.tape.items(chunk.pass_index, chunk.ids)
        task = Read(chunk.pass_index, chunk.loads, chunk.ids, None, [], items)
        chunk.job = Job(task, (chunk.pass_index, chunk.step))
        if self._as_read:
            self._board.finish(chunk.job, Outcome.of(items))
        else:
            self._board.post(chunk.job)

    def _await(self, chunk: _Chunk) -> list[Any]:
        if chunk is self._open:
            self._post(chunk)
        assert chunk.job is not None
        outcome = self._pool.result(chunk.job)
        if isinstance(outcome.value, Failure):
            outcome.value.throw()
        self._pace.measure_read(outcome, len(chunk.ids))
        self._weighed_rows += len(chunk.ids)
        self._weighed_bytes += outcome.nbytes
        # From here on it is part of the buffer. So is any earlier chunk that was passed over.
        while chunk in self._ahead:
            passed = self._ahead.popleft()
            self._rows_ahead -= len(passed.ids)
            if passed.job is not None:
                self._board.disown(passed.job)
        samples: list[Any] = outcome.value
        chunk.samples = samples
        return samples
