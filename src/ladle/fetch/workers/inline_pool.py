"""A pool without workers: a job runs on the training thread, when its result is asked for."""

from collections.abc import Callable

from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.tasks import Outcome, Task, perform
from ladle.fetch.workers.job_queue import Job, JobQueue
from ladle.fetch.workers.pool import Pool


class InlinePool(Pool):
    """Runs queued jobs in order on the calling thread, until the wanted one has finished."""

    def __init__(self, queue: JobQueue, pipeline: Pipeline) -> None:
        super().__init__(queue, None)
        self._pipeline, self.reader = pipeline, pipeline.source

    def result(self, job: Job) -> Outcome:
        while job.outcome is None:
            self.run_towards(job, self.run)
        return job.outcome

    def run_towards(self, job: Job, run: Callable[[Task], Outcome]) -> None:
        """Run the earliest queued job with `run`. That is `job`, or one that comes before it."""
        self.queue.need(job)
        taken = self.queue.take(inline=True)
        assert taken is not None
        self.queue.finish(taken[0], run(taken[1]))

    def run(self, task: Task) -> Outcome:
        # A task has counters of its own, and the pipeline may also be used outside tasks.
        context, counters = self._pipeline.context, self._pipeline.context.counters
        try:
            return perform(task, self._pipeline)
        finally:
            context.counters = counters

    def close(self) -> None:
        self._pipeline.close()
