"""The base classes of pools, which detect stuck or lost workers and retry their jobs."""

import sys
import warnings
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ladle._errors import WorkerError
from ladle.fetch.pipeline.context import ALL_ROWS, ROW, TASK, Heartbeat
from ladle.fetch.pipeline.tasks import Outcome, Task
from ladle.fetch.samples.failure import Failure, name_samples
from ladle.fetch.workers.job_queue import Job, JobQueue
from ladle.sources.reader import Reader

# With no timeout, the seconds after which a sample is named in a warning. Starting a worker,
# which may import a framework, is always given this long.
PATIENCE = 60.0
CLOSING_SECONDS, _HURRIED_SECONDS = 5.0, 0.2
TRIES = 3
_LOOK_EVERY = 0.1


def closing_seconds() -> float:
    """Return how long a busy worker is waited for, so that it can run its close hook."""
    # At exit, the exception that ended the program is the last one.
    endings = sys.exception(), getattr(sys, "last_value", None)
    hurried = any(isinstance(ending, KeyboardInterrupt) for ending in endings)
    return _HURRIED_SECONDS if hurried else CLOSING_SECONDS


class Worker:
    """A pool's record of one thread, process or actor: its jobs and its progress."""

    def __init__(self, number: int, heartbeat: Heartbeat) -> None:
        self.number, self.heartbeat = number, heartbeat
        self.jobs: deque[tuple[Job, Task]] = deque()  # the first is the one being run
        self.ready = False
        self.reported = False
        self._seen: tuple[int, int] | None = None
        self._seen_at = 0.0

    def stuck_for(self) -> float:
        """Return the seconds since this worker was first seen at its current task and row."""
        progress = (self.heartbeat[TASK], self.heartbeat[ROW])
        if progress != self._seen or (self.ready and not progress[0]):
            self._seen, self._seen_at, self.reported = progress, perf_counter(), False
        return perf_counter() - self._seen_at

    def row(self) -> int:
        """Return the row of its task that the worker is at, or `ALL_ROWS` if there is none."""
        return self.heartbeat[ROW] if self.heartbeat[TASK] else ALL_ROWS

    def activity(self) -> str:
        """Describe what the worker is doing, for an error or a warning."""
        if not self.ready:
            return "starting"
        if not self.jobs:
            return "idle"
        task, row = self.jobs[0][1], self.row()
        ids = task.ids if row == ALL_ROWS else task.ids[row : row + 1]
        return f"{task.verb} {name_samples(ids)}"


W = TypeVar("W", bound=Worker)


class Pool(ABC):
    """Runs the jobs of a `JobQueue`, on workers or on the training thread.

    An engine posts jobs to `queue`, and calls `result` on the training thread to wait for one.

    Attributes:
        reader: the source that the jobs read, if they run in this process. The engine can send it
            hints about coming reads.
    """

    reader: Reader | None = None

    def __init__(self, queue: JobQueue, timeout: float | None) -> None:
        self.queue, self.timeout = queue, timeout

    @property
    def usable(self) -> bool:
        return not self.queue.broken

    @property
    def prefers_inline(self) -> bool:
        """Whether the loader should drop this pool and read inline. See `AutoPool`."""
        return False

    def started(self) -> list[bool]:
        """Tell, for each worker, whether it is ready for work."""
        return []

    def begin_step(self) -> None:  # noqa: B027
        """Called each time that the training loop asks for a batch."""

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """Return memory that the workers can write to, or None if there is none."""
        return None

    @abstractmethod
    def result(self, job: Job) -> Outcome:
        """Wait for a job that has been posted, and return its outcome."""

    @abstractmethod
    def close(self) -> None: ...


class WorkerPool(Pool, Generic[W]):
    """The base of the pools of threads, processes and actors.

    There is no watchdog thread. The training thread checks the workers' heartbeats while it waits
    in `result`. The jobs of a lost worker are queued again, and each gets `TRIES` tries.
    """

    def __init__(self, queue: JobQueue, timeout: float | None) -> None:
        super().__init__(queue, timeout)
        self._workers: list[W] = []
        self._closed = False
        self._failed_starts: Counter[int] = Counter()  # in a row, by the worker's number
        # Raised on the training thread, where the user's warning filters expect them.
        self._warnings: deque[str] = deque()

    def started(self) -> list[bool]:
        return [worker.ready for worker in list(self._workers)]

    @abstractmethod
    def _abandon(self, worker: W, reason: str) -> None:
        """Replace a worker that has timed out. The queue's lock is held."""

    def result(self, job: Job) -> Outcome:
        """Wait for a job, and check for stuck workers meanwhile."""
        outcome = None if self.queue.broken else job.outcome
        while outcome is None:
            self.queue.need(job)
            outcome = self.queue.wait(job, _LOOK_EVERY)
            if outcome is None:
                self._look_for_stuck_workers()
                self._warn()
        self._warn()
        return outcome

    def _warn(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.popleft(), RuntimeWarning, stacklevel=2)

    def _look_for_stuck_workers(self) -> None:
        with self.queue.lock:
            for worker in list(self._workers):
                limit = self.timeout or PATIENCE
                if not worker.ready:
                    limit = max(limit, PATIENCE)
                if worker.stuck_for() < limit or worker.reported:
                    continue
                worker.reported = True
                if self.timeout is not None:
                    self._abandon(worker, f"timed out after {limit:g} s")
                else:
                    self._warnings.append(
                        f"Worker {worker.number} has spent over {limit:g} s {worker.activity()}. "
                        "Pass timeout= to the workers to make this an error."
                    )

    def _recover(self, worker: W, reason: str, timed_out: bool) -> None:
        """Queue a lost worker's jobs again, or record a failure where a retry cannot help.

        `reason` says how the worker ended, as in "exited with code 1".
        """
        with self.queue.lock:
            message = f"Worker {worker.number} {reason} while {worker.activity()}."
            remedy = (
                "Find what it waits for, or raise the timeout."
                if timed_out
                else "Run it with workers=0 to see the crash, and check the memory in use."
            )
            starts = 0 if worker.ready else self._failed_starts[worker.number] + 1
            self._failed_starts[worker.number] = starts
            if starts:
                if timed_out or starts >= TRIES:
                    self.queue.fail(Failure(WorkerError(f"{message} {remedy}")))
                return
            jobs, row = list(worker.jobs), worker.row()
            worker.jobs.clear()
            first = jobs[0][0] if jobs else None
            failed = first and self._blame(first, row, timed_out, f"{message} {remedy}")
            if first is None or (not failed and first.losses <= 1):
                self._warnings.append(f"{message} A new worker takes over.")
            for job, _ in jobs:
                if job.task is not None:
                    self.queue.post(job)

    def _blame(self, job: Job, row: int, timed_out: bool, message: str) -> bool:
        """Count a lost worker against a job. Return whether the job or one of its rows failed."""
        task = job.task
        if task is None:
            return False
        job.losses += 1
        hopeless = timed_out or job.losses >= TRIES
        again = task.after_worker_lost(row, message if hopeless else None)
        if again is None:
            self.queue.finish(job, Outcome.of(Failure(WorkerError(message))))
            return True
        job.task = again
        if hopeless and row != ALL_ROWS:
            # That row alone has failed, and the others get all their tries.
            job.losses = 0
            return True
        return False
