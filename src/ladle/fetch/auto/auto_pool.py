"""The pool for `workers="auto"`, which times the first jobs inline and then starts workers.

The workers take over the same job queue, so no sample is read twice.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import WorkerError
from ladle.backends.generators import generators_kept
from ladle.fetch.auto.choice import WorkerChoice
from ladle.fetch.auto.cost_meter import CostMeter
from ladle.fetch.auto.inline_seeds import InlineSeeds
from ladle.fetch.auto.user_code import Handles, is_declared, stream_code, user_code, why_unpicklable
from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
from ladle.fetch.pipeline.context import WorkerContext
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.tasks import Outcome, Task, perform_seeded
from ladle.fetch.samples.failure import describe
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.workers.inline_pool import InlinePool
from ladle.fetch.workers.job_queue import Job, JobQueue
from ladle.fetch.workers.kinds import Workers, pool_spec
from ladle.fetch.workers.pool import Pool
from ladle.sources.stream import Stream

# The choice is made after this much work or this many steps, whichever comes first.
SECONDS, STEPS = 0.05, 8


class AutoPolicy(PrefetchPolicy):
    """The prefetch policy of an `AutoPool`.

    Until there are workers, it prefetches nothing, and its chunks start at a single sample.
    """

    def __init__(self, spec: PipelineSpec) -> None:
        super().__init__(spec, 1, None)
        self.reads_ahead, self.step_rows = False, 1

    def use_workers(self, workers: Workers) -> None:
        """Switch to normal prefetching, with limits that suit `workers`."""
        asked = pool_spec(workers)
        self._fit_to(asked.size, asked.threads)
        self.rows_since_jump = 0
        self.update(self.step_rows)

    def update(self, step_rows: int) -> None:
        self.step_rows = step_rows
        super().update(step_rows)

    def chunk_rows(self) -> int:
        if self.reads_ahead:
            return super().chunk_rows()
        if self.whole_steps:
            return self.step_rows
        # Keep chunks small: `BufferedEngine` requests a whole step before any of it is measured,
        # and workers may have to share the rest.
        grown = min(self.rows_since_jump, self._most_rows) if self.measured else 0
        return min(self.step_rows, max(1, grown or self.rows_since_jump // 4))

    def rows_to_probe(self, left: int) -> int:
        # Probe a chunk at a time, so that workers can share what is left of a slow first step.
        return super().rows_to_probe(left) if self.reads_ahead else min(left, self.chunk_rows())

    def gives_stream_a_thread(self, stream: Stream) -> bool:
        # Decide by the stream's `thread_safe` declaration, and not by the workers chosen later. An
        # iterator that has begun on one thread may not survive a move to another.
        return all(map(is_declared, stream_code(stream)))

    def wants_more(self, step_rows: int, rows: int, chunks: int, steps: int, limit: int) -> bool:
        return self.reads_ahead and super().wants_more(step_rows, rows, chunks, steps, limit)


class AutoPool(Pool):
    """Runs and times jobs on the training thread, until it has chosen and started workers.

    It then hands the job queue over, and forwards all calls to the workers' pool. The workers get
    no job before that handover, so stopping them loses no work. `start_engine` creates this pool.
    """

    def __init__(self, spec: PipelineSpec, choice: WorkerChoice, collector: StatsCollector) -> None:
        super().__init__(JobQueue(collector.in_workers, open_to_workers=False), None)
        self.policy, choice.workers = AutoPolicy(spec), None
        self._starting = False  # processes have been started, and none is ready yet
        self._over = False  # the choice is final
        self._spec, self._choice, self._collector = spec, choice, collector
        code = user_code(spec)
        self._cost_meter, self._handles, self._steps = CostMeter(), Handles(code), 0
        self._seeds = InlineSeeds(spec.seed) if code else None
        self._pipeline = Pipeline(spec, 0, WorkerContext(None, self._seeds))
        self._inline = InlinePool(self.queue, self._pipeline)
        self._runner: Pool = self._inline
        self.reader = self._inline.reader
        self._chosen: list[Workers] = []
        self._pool: Pool | None = None  # the pool of `_chosen[0]`
        self._latest: object = None  # the last timed task and its result, to test pickling

    @property
    def usable(self) -> bool:
        # Processes that fail to start break the queue, but `_go_on` then tries the next choice.
        return super().usable or self._starting

    @property
    def prefers_inline(self) -> bool:
        return not self._choice.times_samples

    def started(self) -> list[bool]:
        return self._runner.started()

    def result(self, job: Job) -> Outcome:
        while not self._over and job.outcome is None:
            self._inline.run_towards(job, self._perform)
            self._go_on()
        return self._runner.result(job)

    def begin_step(self) -> None:
        self._steps += 1
        self._go_on()

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        return self._runner.allocate(shape, dtype)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        if not self._over:
            self._handles.release()
        self._inline.close()

    def _perform(self, task: Task) -> Outcome:
        if (seeds := self._seeds) is None:
            return self._run(task)
        with self._handles.watching(), generators_kept():
            seeds.start()
            return perform_seeded(task, self._pipeline, self._run(task))

    def _run(self, task: Task) -> Outcome:
        work = partial(self._inline.run, task)
        if self._starting:
            return work()
        outcome, cost = self._cost_meter.run(work)
        if self._seeds is not None:
            cost = cost.less(self._seeds.seconds)
        # The cost of draws is charged to the rows of their step.
        rows = self.policy.step_rows if task.source_index else len(task.ids)
        self._cost_meter.add((type(task).__name__, task.source_index), rows, cost)
        self._latest = task, outcome.value
        return outcome

    def _go_on(self) -> None:
        """Advance the choice: pick workers, hand over to them once ready, or try the next kind."""
        if self._over:
            return
        if self._pool is None:
            if self._steps >= STEPS or self._cost_meter.has_seen(SECONDS):
                drawn = self._seeds is not None and self._seeds.drawn
                cost, rows = self._cost_meter.row_cost(), self.policy.step_rows
                assert self._choice.choose is not None
                self._chosen = self._choice.choose(self._spec, cost, rows, drawn)
                self._start()
        elif self.queue.broken:
            self._pool.close()
            self._chosen.pop(0)
            self._start(self.queue.clear_failure())
        elif any(self._pool.started()):
            self._handles.release()
            self._finish(self._chosen[0])

    def _start(self, refusal: str | None = None) -> None:
        """Start the first of the chosen workers that can start. `refusal` is the last error."""
        self._pool, self._starting = None, False
        for workers in list(self._chosen):
            # Processes are slow to start, so this thread keeps running jobs until one is ready.
            self._starting = pool_spec(workers).in_processes
            try:
                if self._starting:
                    self._prepare_for_processes()
                self._pool = pool_spec(workers).start(self.queue, self._spec)
            except WorkerError as error:
                refusal = str(error)
                self._chosen.pop(0)
                continue
            if not self._starting:
                self._finish(workers)
            return
        if refusal is not None:
            self._collector.in_loop.warnings["auto"] = (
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
        """Make the choice final, and hand the queue over to `workers`. None stays inline."""
        self._choice.workers, self._starting, self._over = workers, False, True
        self._latest = self._pipeline.context.seeds = None
        if workers is None or self._pool is None:
            # Let the fetcher switch to `InlineEngine`, unless a sample buffer still needs this
            # pool.
            self._choice.times_samples = self._spec.uses_sample_buffer
            return
        self._inline.close()
        self._runner, self.reader = self._pool, self._pool.reader
        self.policy.use_workers(workers)
        self.queue.open_to_workers()
