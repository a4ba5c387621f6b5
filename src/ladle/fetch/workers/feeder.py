"""The base of pools whose workers run outside the training process: processes and actors."""

import pickle
import threading
from abc import abstractmethod
from typing import Any, TypeVar

from ladle._errors import WorkerError
from ladle.fetch.pipeline.tasks import Task
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.transport.arena import Arena, Bytes
from ladle.fetch.workers import pool
from ladle.fetch.workers.job_queue import Job, JobQueue
from ladle.fetch.workers.messages import TaskCodec
from ladle.fetch.workers.pool import CLOSING_SECONDS, Worker, WorkerPool, closing_seconds
from ladle.fetch.workers.supplier import Supplier, Supplies
from ladle.sources.traffic import carried

# A worker holds its next task while it runs one, and so never waits for the feeder.
TASKS_PER_WORKER = 2
POLL_SECONDS = 0.5


class FedWorker(Worker):
    """A worker that the feeder sends tasks to. The queue's lock is held while its jobs change."""

    timed_out: str | None = None  # the reason, once the training thread has given up on it

    def assign(self, taken: tuple[Job, Task]) -> None:
        self.jobs.append(taken)

    def finish(self) -> None:
        """Drop the oldest job, which the worker has answered."""
        self.jobs.popleft()


W = TypeVar("W", bound=FedWorker)


class FedPool(WorkerPool[W]):
    """Runs the feeder: a thread that sends tasks, takes in answers and replaces lost workers.

    A subclass supplies the transport, and calls `_launch` once it is set up. A worker's first
    message is a pickled None when it is ready, or else the failure that kept it from starting.
    Each later message answers its oldest job.
    """

    _noun: str  # what errors call the workers

    def __init__(
        self, queue: JobQueue, spec: PipelineSpec, timeout: float | None, arena: Arena
    ) -> None:
        super().__init__(queue, timeout)
        self._arena, self._codec = arena, TaskCodec(arena, spec)
        self._waiting_for_jobs = False  # a worker has room, and the queue had no job for it
        self._patience = CLOSING_SECONDS
        self._supplier, self._warned_of_supplier = Supplier(spec, queue, self._wake_feeder), False
        if spec.source.traits.blocks:
            self.reader = spec.source
        self._feeder = threading.Thread(
            target=carried(self._feed), name="ladle-feeder", daemon=True
        )

    def close(self) -> None:
        with self.queue.lock:
            self._patience = closing_seconds()
            self._closed = True
            self._wake_feeder()
        if threading.current_thread() is not self._feeder:
            self._feeder.join(2 * CLOSING_SECONDS)

    @abstractmethod
    def _start(self, number: int) -> None:
        """Start a worker, and add it to `_workers`."""

    @abstractmethod
    def _send_task(
        self, worker: W, job: Job, message: bytes, result_buffer: Bytes | None
    ) -> None: ...

    @abstractmethod
    def _listen(self) -> None:
        """Wait up to `POLL_SECONDS`. Pass answers to `_accept`, and lost workers to `_replace`."""

    @abstractmethod
    def _wake_feeder(self) -> None:
        """From any thread, make `_listen` return."""

    @abstractmethod
    def _shut_down(self) -> None:
        """End the workers, giving them `_patience` seconds to run their close hooks."""

    @staticmethod
    def _backlog(worker: Any) -> int:
        """Return how many tasks a worker holds, or `TASKS_PER_WORKER` if it is to get no more."""
        return len(worker.jobs) if worker.ready else TASKS_PER_WORKER

    def _launch(self, count: int) -> None:
        """Start the workers and the feeder, or else shut down."""
        try:
            for number in range(count):
                self._start(number)
            self.queue.on_work = self._on_work
            self._feeder.start()
        except BaseException:
            # Ctrl-C may land before or after the feeder has started. A feeder shuts down by itself.
            self._closed = True
            if self._feeder not in threading.enumerate():
                self._shut_down()
            raise

    def _on_work(self, jobs: int) -> None:
        if self._waiting_for_jobs:
            self._waiting_for_jobs = False
            self._wake_feeder()

    def _feed(self) -> None:
        try:
            while not self._closed and not self.queue.broken:
                while self._dispatch_one():
                    pass
                self._listen()
        except BaseException as error:
            message = f"The {self._noun} could not be fed: {describe(error)}."
            self.queue.fail(Failure(WorkerError(message), error))
        finally:
            self._supplier.close()
            self._shut_down()

    def _dispatch_one(self) -> bool:
        with self.queue.lock:
            if self._closed:
                return False
            worker = min(self._workers, key=self._backlog)
            if self._backlog(worker) >= TASKS_PER_WORKER:
                return False
            supplies: Supplies = []
            if (ready := self._supplier.ready(self.timeout)) is not None:
                job, task, supplies = ready
            else:
                room = sum(TASKS_PER_WORKER - self._backlog(one) for one in self._workers)
                if len(self._supplier) >= room:
                    return False
                taken = self.queue.take()
                self._waiting_for_jobs = taken is None
                if taken is None:
                    return False
                job, task = taken
                if self._supplier.takes(job, task):
                    return True
            if job.task is None:
                return True  # It was released while its rows were being read.
            worker.assign((job, task))
        self._send_task(worker, job, *self._codec.write(task, supplies))
        return True

    def _look_for_stuck_workers(self) -> None:
        super()._look_for_stuck_workers()
        if self._supplier.busy_for() > pool.PATIENCE and not self._warned_of_supplier:
            self._warned_of_supplier = True
            self._warnings.append(
                f"Reading blocks for the {self._noun} has taken over {pool.PATIENCE:g} s. "
                "Pass timeout= to the workers to make this an error."
            )

    def _accept(self, worker: W, message: bytearray, result_buffer: Bytes | None) -> None:
        if worker.ready:
            job, task = worker.jobs[0]
            outcome = self._codec.read(message, task, result_buffer)
            with self.queue.lock:
                worker.finish()
                self.queue.finish(job, outcome)
        elif (failure := pickle.loads(message)) is None:
            worker.ready = True
        else:
            self.queue.fail(failure)

    def _replace(self, worker: W, reason: str) -> None:
        """Queue the jobs of a worker that has ended again, and start another worker."""
        with self.queue.lock:
            self._recover(worker, worker.timed_out or reason, worker.timed_out is not None)
            self._workers.remove(worker)
        if not self.queue.broken:
            self._start(worker.number)
