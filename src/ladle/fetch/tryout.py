"""`workers="auto"`: the training thread does the first jobs itself, and then hands the rest over.

The workers take over the same board, so nothing that has been read is read again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import WorkerError
from ladle.backends.generators import generators_kept
from ladle.fetch.board import Board, Job
from ladle.fetch.desk import Desk
from ladle.fetch.failure import describe
from ladle.fetch.gauge import Cost, Gauge
from ladle.fetch.lent_seeds import LentSeeds
from ladle.fetch.pace import Pace
from ladle.fetch.pipeline import Pipeline
from ladle.fetch.pool import Pool, Worker
from ladle.fetch.recipe import Recipe
from ladle.fetch.stats import Meter
from ladle.fetch.tasks import Outcome, Task, perform, perform_seeded
from ladle.fetch.user_code import Handles, user_code, why_unpicklable
from ladle.fetch.workers import Processes, Workers

# From the recipe, the cost of a row, the rows of a step, and whether the global generators were
# drawn from, to the workers to try, the best first. If none can start, reading stays inline.
Choose = Callable[[Recipe, Cost, int, bool], list[Workers]]

# The choice is made after this much work or this many steps, whichever comes first.
SECONDS, STEPS = 0.05, 8


class TryoutPace(Pace):
    """Reads nothing ahead until there are workers, and begins with single samples."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe, 1, None)
        self._recipe, self.reads_ahead, self.step_rows = recipe, False, 1

    def hire(self, workers: Workers) -> None:
        theirs = Pace(self._recipe, workers._count, None, workers._threads)
        self._chunk_seconds, self._fan_rows = theirs._chunk_seconds, theirs._fan_rows
        self.workers, self.whole_steps = theirs.workers, theirs.whole_steps
        self.reads_ahead, self.rows_since_jump = True, 0
        self.update(self.step_rows)

    def update(self, step_rows: int) -> None:
        self.step_rows = step_rows
        super().update(step_rows)

    def chunk_rows(self) -> int:
        if self.reads_ahead:
            return super().chunk_rows()
        if self.whole_steps:
            return self.step_rows
        # A buffer asks for all of a step before any is measured, and workers may have to share it.
        grown = min(self.rows_since_jump, self._most_rows) if self.measured else 0
        return min(self.step_rows, max(1, grown or self.rows_since_jump // 4))

    def wants_more(self, step_rows: int, rows: int, chunks: int, steps: int, limit: int) -> bool:
        return self.reads_ahead and super().wants_more(step_rows, rows, chunks, steps, limit)


class _Board(Board):
    """Gives workers no job before the handover, so that they can be dismissed until then."""

    handed_over = False

    def take(self) -> tuple[Job, Task] | None:
        return super().take() if self.handed_over else None

    def take_own(self) -> tuple[Job, Task]:
        taken = super().take()
        assert taken is not None
        return taken

    def hand_over(self) -> None:
        with self.lock:
            self.handed_over = True
            self.on_work(len(self._queue))

    def mend(self) -> str:
        """Forget that a pool could not start, and return why."""
        failure, self._fatal = self._fatal, None
        return str(failure and failure.error)


class Tryout(Pool[Worker]):
    """Runs each job when its result is asked for, and times it, until there are workers.

    Attributes:
        workers: those that have taken over, if any.
        starting: whether processes have been started, and none is ready yet.
        over: whether the choice is final.
    """

    board: _Board

    def __init__(self, recipe: Recipe, choose: Choose, meter: Meter) -> None:
        super().__init__(_Board(meter.in_workers), None)
        self.pace = TryoutPace(recipe)
        self.workers: Workers | None = None
        self.starting = self.over = False
        self._recipe, self._choose, self._meter = recipe, choose, meter
        code = user_code(recipe)
        self._gauge, self._handles, self._steps = Gauge(), Handles(code), 0
        self._seeds = LentSeeds(recipe.seed) if code else None
        self._pipeline = Pipeline(recipe, 0, Desk(None, self._seeds))
        self._chosen: list[Workers] = []
        self._pool: Pool[Any] | None = None
        self._latest: object = None  # a task and its result

    def result(self, job: Job) -> Outcome:
        while self.workers is None and job.outcome is None:
            self.board.need(job)
            own, task = self.board.take_own()
            self.board.finish(own, self._perform(task))
            self._go_on()
        if self.workers is not None and self._pool is not None:
            return self._pool.result(job)
        assert job.outcome is not None
        return job.outcome

    def count_step(self) -> None:
        self._steps += 1
        self._go_on()

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        hired = self.workers is not None
        return self._pool.allocate(shape, dtype) if hired and self._pool is not None else None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        if not self.over:
            self._handles.release()
        self._pipeline.close()

    def _abandon(self, worker: Worker, fate: str) -> None:
        raise NotImplementedError

    def _perform(self, task: Task) -> Outcome:
        if self.over or (seeds := self._seeds) is None:
            return self._run(task)
        with self._handles.watching(), generators_kept():
            seeds.start()
            return perform_seeded(task, self._pipeline, self._run(task))

    def _run(self, task: Task) -> Outcome:
        work = partial(perform, task, self._pipeline)
        if self.over or self.starting:
            return work()
        outcome, cost = self._gauge.run(work)
        if self._seeds is not None:
            cost = cost.less(self._seeds.seconds)
        # The cost of draws is put down to the rows of their step.
        lot = getattr(task, "lot", 0)
        rows = self.pace.step_rows if lot else len(task.ids)
        self._gauge.add((type(task).__name__, lot), rows, cost)
        self._latest = task, outcome.value
        return outcome

    def _go_on(self) -> None:
        if self.over:
            return
        if self._pool is None:
            if self._steps >= STEPS or self._gauge.has_seen(SECONDS):
                drawn = self._seeds is not None and self._seeds.drawn
                cost, rows = self._gauge.row_cost(), self.pace.step_rows
                self._chosen = self._choose(self._recipe, cost, rows, drawn)
                self._start()
        elif self.board.broken:
            self._pool.close()
            self._chosen.pop(0)
            self._start(self.board.mend())
        elif any(worker.ready for worker in list(self._pool._workers)):
            self._handles.release()
            self._finish(self._chosen[0])

    def _start(self, refusal: str | None = None) -> None:
        """Start the first of the chosen workers that can be started."""
        self._pool, self.starting = None, False
        for workers in list(self._chosen):
            # A process takes a while to start, so until one has, this thread carries on.
            self.starting = isinstance(workers, Processes)
            try:
                if self.starting:
                    self._prepare_for_processes()
                self._pool = workers._pool(self.board, self._recipe)
            except WorkerError as error:
                refusal = str(error)
                self._chosen.pop(0)
                continue
            if not self.starting:
                self._finish(workers)
            return
        if refusal is not None:
            self._meter.in_loop.warnings["auto"] = (
                f"workers='auto' reads inline, since processes cannot be used. {refusal}"
            )
        self._finish(None)

    def _prepare_for_processes(self) -> None:
        self._handles.release()
        if (error := why_unpicklable(self._latest)) is not None:
            raise WorkerError(
                f"A sample or a batch cannot be pickled: {describe(error)}. Return arrays."
            )

    def _finish(self, workers: Workers | None) -> None:
        self.workers, self.starting, self.over = workers, False, True
        self._latest = self._pipeline.desk.seeds = None
        if workers is not None:
            self._pipeline.close()
            self.pace.hire(workers)
            self.board.hand_over()
