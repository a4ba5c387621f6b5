"""The priority queue of jobs between an engine and its pool, with a budget for results."""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence

from ladle.fetch.pipeline.tasks import Outcome, Task
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.stats import Counters

Position = tuple[int, int]  # the pass, and how far into it the job is needed


class Job:
    """A task with its place in the queue and, once it has run, its outcome.

    A job with `inputs` starts only when those jobs have finished, and receives their results.
    """

    __slots__ = ("dependents", "inputs", "losses", "outcome", "position", "posted", "task")

    def __init__(self, task: Task, position: Position, inputs: Sequence["Job"] = ()) -> None:
        self.task: Task | None = task  # None once finished or released
        self.position = position
        self.posted = False
        self.inputs = inputs
        self.dependents: list[Job] = []
        self.outcome: Outcome | None = None
        self.losses = 0  # workers lost while running it, since a row of it last failed


class JobQueue:
    """Hands out jobs, earliest position first, and holds their outcomes until they are released.

    The training thread posts jobs and waits for them. Worker threads, or a pool's feeder thread,
    take and finish them. Once the outcomes fill the byte budget, only needed jobs are handed out.
    The pool sets `on_work`, which is called under `lock` with the number of jobs to wake up for.
    """

    def __init__(self, counters: Counters, *, open_to_workers: bool = True) -> None:
        self._open = open_to_workers
        # Re-entrant, because the garbage collector may close a loader on any thread.
        self.lock = threading.RLock()
        self.on_work: Callable[[int], object] = lambda jobs: None
        # Released to wake the training thread. A queue would time out by raising Empty, and a
        # Ctrl-C that arrived meanwhile would be reported as a second error on top of that one.
        self._finished = threading.Lock()
        self._finished.acquire()
        self._counters = counters
        self._queue: list[tuple[Position, int, Job]] = []
        self._jobs: set[Job] = set()  # posted, and not yet released
        self._sequence = itertools.count()
        self._awaited: Job | None = None
        self._fatal: Failure | None = None
        self._held = self._budget = 0
        self._needed: Position = (0, 0)
        self._stalled = False

    def post(self, job: Job) -> None:
        """Queue a job, or defer it until its inputs have finished. A retry posts it again."""
        with self.lock:
            if not job.posted:
                job.posted = True
                self._jobs.add(job)
            unfinished = next((needed for needed in job.inputs if needed.outcome is None), None)
            if unfinished is not None:
                unfinished.dependents.append(job)
                return
            if job.inputs and job.task is not None:
                results = [one.outcome.value for one in job.inputs if one.outcome]
                job.task, job.inputs = job.task.with_inputs(results), ()
            heapq.heappush(self._queue, (job.position, next(self._sequence), job))
            self.on_work(1)

    def take(self, *, inline: bool = False) -> tuple[Job, Task] | None:
        """Return the most urgent job that may run now. `inline` is for the training thread."""
        with self.lock:
            while self._queue and (inline or self._open):
                position, _, job = self._queue[0]
                # Samples may be larger than predicted. Over budget, only the next batch is read.
                if job.task is not None and self._held >= self._budget and position > self._needed:
                    self._stalled = True
                    return None
                heapq.heappop(self._queue)
                if job.task is not None:
                    return job, job.task
            return None

    def finish(self, job: Job, outcome: Outcome) -> None:
        """Record a job's outcome, post the jobs that waited for it, and wake its waiter."""
        with self.lock:
            self._counters.add(outcome.counters)
            if job.task is None:
                return
            job.task, job.outcome = None, outcome
            if job in self._jobs:
                self._held += outcome.nbytes
            dependents, job.dependents = job.dependents, []
            for dependent in dependents:
                if dependent.task is not None:
                    self.post(dependent)
            if job is self._awaited:
                self._wake()

    def count(self, counters: Counters) -> None:
        """Record work that was done for the workers, and is in no job's outcome."""
        with self.lock:
            self._counters.add(counters)

    def release(self, job: Job) -> None:
        """Cancel a job if it has not run, and drop its outcome if it has."""
        with self.lock:
            self.disown(job)
            job.task, job.outcome, job.inputs, job.dependents = None, None, (), []

    def disown(self, job: Job) -> None:
        """Stop counting a job's outcome against the prefetch budget."""
        with self.lock:
            if job in self._jobs:
                self._jobs.remove(job)
                self._held -= 0 if job.outcome is None else job.outcome.nbytes
                self._resume()

    def clear(self) -> None:
        with self.lock:
            for job in list(self._jobs):
                self.release(job)
            self._queue.clear()
            self._held = 0  # Ctrl-C may have cut the counting short.

    def allow(self, budget: int, needed: Position) -> None:
        """Let results pile up to `budget` bytes, and run all jobs up to `needed` regardless."""
        with self.lock:
            self._budget, self._needed = budget, needed
            self._resume()

    def need(self, job: Job) -> None:
        """Let a job and all earlier ones run, even if the budget is spent."""
        if job.position > self._needed:
            self.allow(self._budget, job.position)

    def fail(self, failure: Failure) -> None:
        """Report that the pool cannot work at all."""
        with self.lock:
            self._fatal = self._fatal or failure
            self._wake()

    def clear_failure(self) -> str:
        """Clear the failure of a pool that could not start, and return its message."""
        failure, self._fatal = self._fatal, None
        return str(failure and failure.error)

    def open_to_workers(self) -> None:
        """Let workers take jobs from a queue that only the training thread could take from."""
        with self.lock:
            self._open = True
            self.on_work(len(self._queue))

    def wait(self, job: Job, seconds: float) -> Outcome | None:
        """Return the job's outcome, or None if it has not come within about `seconds`."""
        # Set before looking, so that a job which finishes in between still wakes this thread.
        self._awaited = job
        if job.outcome is None and self._fatal is None:
            self._finished.acquire(timeout=seconds)
        self._awaited = None
        if self._fatal is not None:
            self._fatal.throw()
        return job.outcome

    @property
    def broken(self) -> bool:
        return self._fatal is not None

    def _wake(self) -> None:
        if self._finished.locked():
            self._finished.release()

    def _resume(self) -> None:
        if self._stalled:
            self._stalled = False
            self.on_work(len(self._queue))
