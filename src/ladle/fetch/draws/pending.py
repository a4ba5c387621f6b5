"""Tracks the jobs that read and build the draws of one step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ladle.fetch.pipeline.tasks import Task
from ladle.fetch.samples.failure import Failure
from ladle.fetch.workers.job_queue import Job, Position
from ladle.fetch.workers.pool import Pool


class PendingDraws:
    """Posts the jobs for one step's draws, and gives a result for each draw in the same order."""

    def __init__(self, pool: Pool, position: Position) -> None:
        self._pool, self._position = pool, position
        self._own: list[Job] = []
        self._borrowed: list[Job] = []
        self._results: list[Callable[[], Any]] = []

    def read(self, task: Task) -> Job:
        return self._post(Job(task, self._position))

    def borrow(self, job: Job) -> Job:
        """Record that a draw needs one of the engine's jobs. `release` leaves that job alone."""
        self._borrowed.append(job)
        return job

    def assemble(self, task: Task, inputs: Sequence[Job]) -> None:
        """Have a worker make the next draw."""
        job = self._post(Job(task, self._position, inputs))
        self._results.append(partial(_made, self._pool, _only, [job]))

    def assemble_here(self, make: Callable[[Sequence[Any]], Any], inputs: Sequence[Job]) -> None:
        """Have `results` make the next draw, from the results of `inputs`."""
        self._results.append(partial(_made, self._pool, make, inputs))

    @property
    def valid(self) -> bool:
        """False once the job queue has been cleared, which drops its jobs."""
        with self._pool.queue.lock:
            jobs = self._own + self._borrowed
            return all(job.task is not None or job.outcome is not None for job in jobs)

    def results(self) -> list[Any]:
        # Ask for the borrowed jobs first. They may have a later position, and a queue that is over
        # its budget runs such jobs only on request.
        for job in self._borrowed:
            self._pool.result(job)
        values = [result() for result in self._results]
        for value in values:
            if isinstance(value, Failure):
                value.throw()
        return values

    def release(self) -> None:
        for job in self._own:
            self._pool.queue.release(job)

    def _post(self, job: Job) -> Job:
        self._own.append(job)
        self._pool.queue.post(job)
        return job


def _made(pool: Pool, make: Callable[[Sequence[Any]], Any], jobs: Sequence[Job]) -> Any:
    return make([pool.result(job).value for job in jobs])


def _only(values: Sequence[Any]) -> Any:
    return values[0]
