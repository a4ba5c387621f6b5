"""A pool without workers: a job runs on the training thread, when its result is asked for."""

from collections.abc import Callable

from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.tasks import Outcome, Task, perform
from ladle.fetch.workers.job_queue import Board, Job
from ladle.fetch.workers.pool import Pool


class NoPool(Pool):
    """Runs the waiting jobs in their order, until the one that is wanted has finished."""

    def __init__(self, board: Board, pipeline: Pipeline) -> None:
        super().__init__(board, None)
        self._pipeline, self.reader = pipeline, pipeline.source

    def result(self, job: Job) -> Outcome:
        while job.outcome is None:
            self.run_towards(job, self.run)
        return job.outcome

    def run_towards(self, job: Job, run: Callable[[Task], Outcome]) -> None:
        """Do one job with `run`: `job` itself, or one that comes before it."""
        self.board.need(job)
        taken = self.board.take(inline=True)
        assert taken is not None
        self.board.finish(taken[0], run(taken[1]))

    def run(self, task: Task) -> Outcome:
        # A task has counters of its own, and the pipeline may also be used outside tasks.
        desk, tally = self._pipeline.desk, self._pipeline.desk.tally
        try:
            return perform(task, self._pipeline)
        finally:
            desk.tally = tally

    def close(self) -> None:
        self._pipeline.close()
