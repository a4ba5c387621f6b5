"""Runs jobs on threads. This is the pool behind `Threads`."""

import threading
from collections.abc import Sequence
from queue import SimpleQueue
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import LadleError, WorkerError
from ladle.fetch.pipeline.context import WorkerContext
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.read_threads import set_batch_scheduling
from ladle.fetch.pipeline.tasks import perform
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.transport.recycling import recycled
from ladle.fetch.workers.job_queue import JobQueue
from ladle.fetch.workers.pool import Worker, WorkerPool, closing_seconds
from ladle.sources.traffic import carried


class _Thread(Worker):
    """The pool's record of one worker thread. It is `abandoned` once it has timed out."""

    thread: threading.Thread
    abandoned = False


class ThreadPool(WorkerPool[_Thread]):
    """Worker threads that take jobs straight from the queue, each with its own `Pipeline`."""

    def __init__(
        self, queue: JobQueue, spec: PipelineSpec, count: int, timeout: float | None
    ) -> None:
        super().__init__(queue, timeout)
        self._spec, self.reader = spec, spec.source
        # Not a Condition, whose `notify` loses a later wake-up if Ctrl-C interrupts it.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._idle = 0  # threads that wait for a wake-up which has not been sent
        queue.on_work = self._wake
        try:
            for number in range(count):
                self._workers.append(self._start(number))
        except BaseException:
            self.close()
            raise

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        return recycled(shape, dtype)

    def close(self) -> None:
        with self.queue.lock:
            self._closed = True
            self._wake(self._idle)
        if any(worker.thread is threading.current_thread() for worker in self._workers):
            return
        deadline = monotonic() + closing_seconds()
        for worker in self._workers:
            worker.thread.join(max(0, deadline - monotonic()))

    def _wake(self, threads: int) -> None:
        """Wake idle threads. The queue's lock is held."""
        while self._idle and threads:
            # In this order, an interruption costs at most one needless wake-up.
            self._wakeups.put(None)
            self._idle, threads = self._idle - 1, threads - 1

    def _start(self, number: int) -> _Thread:
        worker = _Thread(number, [0, 0])
        worker.thread = threading.Thread(
            target=carried(self._serve), args=(worker,), name=f"ladle-{number}", daemon=True
        )
        worker.thread.start()
        return worker

    def _abandon(self, worker: _Thread, reason: str) -> None:
        # A thread cannot be stopped. It is left to end by itself, and its result is ignored.
        worker.abandoned = True
        self._recover(worker, reason, timed_out=True)
        self._workers.remove(worker)
        if worker.ready:
            self._workers.append(self._start(worker.number))

    def _serve(self, worker: _Thread) -> None:
        set_batch_scheduling()
        try:
            pipeline = Pipeline(self._spec, worker.number, WorkerContext(worker.heartbeat))
        except LadleError as error:
            self.queue.fail(Failure(error))
            return
        except Exception as error:
            message = f"Worker {worker.number} could not start: {describe(error)}."
            self.queue.fail(Failure(WorkerError(message), error))
            return
        worker.ready = True
        try:
            while self._run_one(worker, pipeline):
                pass
        finally:
            pipeline.close()

    def _run_one(self, worker: _Thread, pipeline: Pipeline) -> bool:
        with self.queue.lock:
            if self._closed:
                return False
            if (taken := self.queue.take()) is None:
                self._idle += 1
            else:
                worker.jobs.append(taken)
        if taken is None:
            self._wakeups.get()
            return True
        job, task = taken
        outcome = perform(task, pipeline)
        with self.queue.lock:
            if worker.abandoned:
                return False
            worker.jobs.clear()
            self.queue.finish(job, outcome)
        return True
