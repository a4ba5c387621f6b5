"""A pool of actors, fed by one thread of the training process.

The feeder thread waits on a queue and never inside Ray, since Ray may be shut down at any time.
"""

import atexit
import textwrap
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
import ray

from ladle._errors import WorkerError
from ladle.fetch.pipeline.context import ALL_ROWS
from ladle.fetch.pipeline.tasks import Task
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.transport.arena import Bytes
from ladle.fetch.workers.feeder import POLL_SECONDS, TASKS_PER_WORKER, FedPool, FedWorker
from ladle.fetch.workers.job_queue import Job, JobQueue
from ladle.fetch.workers.pool import TRIES
from ladle.ray._actor_main import ANSWER_SECONDS, ActorProgress, Remote
from ladle.ray._shipping import ActorSpec, NoArena

# An actor that takes longer to answer is blocked by code that holds the GIL, or is unreachable.
_SILENT_AFTER = 4 * ANSWER_SECONDS
# Running in step costs a round trip for each row, so it is kept for a job's last try.
_IN_STEP_FROM = TRIES - 1


class _Actor(FedWorker):
    """The pool's record of one actor: its handle, its pending replies and its last progress."""

    def __init__(self, number: int, handle: Any) -> None:
        super().__init__(number, [0, 0])
        self.handle = handle
        self.replies: deque[Future[Any]] = deque()  # to `open`, and then one for each job
        self._finished = 0
        self.asked = self.lost = False
        self.place, self._since, self._heard = ActorProgress(), 0.0, 0.0
        self._seen_stuck = False

    def assign(self, taken: tuple[Job, Task]) -> None:
        if not self.jobs:
            self.hear(ActorProgress())
        self.jobs.append(taken)

    def hear(self, place: ActorProgress) -> None:
        self._heard = perf_counter()
        if place != self.place or not place.task:
            self._since, self.reported = self._heard, False
        self.place = place

    def finish(self) -> None:
        if self.timed_out:
            return  # The timeout must not be blamed on its next job.
        self.jobs.popleft()
        self._finished += 1
        if self.place.turn <= self._finished:
            self.hear(ActorProgress())

    def stuck_for(self) -> float:
        if not self.ready:
            return super().stuck_for()
        if not self.jobs or self.timed_out:
            return 0.0
        seen, silent = self._heard - self._since, perf_counter() - self._heard - _SILENT_AFTER
        self._seen_stuck = seen > silent
        return max(seen, silent)

    def row(self) -> int:
        """Return the row being read, or `ALL_ROWS` if the last report may be out of date."""
        if not self.jobs or self.place.turn != self._finished + 1 or not self.place.task:
            return ALL_ROWS
        in_step = self.jobs[0][0].losses >= _IN_STEP_FROM
        died = self.lost and not self.timed_out
        return self.place.row if in_step or (self._seen_stuck and not died) else ALL_ROWS

    def activity(self) -> str:
        return super().activity() if self.ready else "starting, or waiting for Ray's resources"


class ActorPool(FedPool[_Actor]):
    """Sends each task as a remote call. Replies are queued as callbacks for the feeder thread."""

    _noun = "actors"

    def __init__(
        self,
        queue: JobQueue,
        spec: PipelineSpec,
        count: int,
        timeout: float | None,
        options: dict[str, Any],
    ) -> None:
        super().__init__(queue, spec, timeout, NoArena())
        self._options = options
        self._callbacks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._actor_spec = ray.put(ActorSpec.of(spec))
        self._launch(count)
        # Registered after Ray's own shutdown, and so run before it.
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        super().close()

    @staticmethod
    def _backlog(worker: _Actor) -> int:
        # Send nothing behind a job that has lost an actor. If the later job crashed, the
        # earlier one could be blamed.
        suspect = any(job.losses for job, _ in worker.jobs)
        return len(worker.jobs) if worker.ready and not suspect else TASKS_PER_WORKER

    def _abandon(self, worker: _Actor, reason: str) -> None:
        if not worker.ready and any(other.ready for other in self._workers):
            # On a cluster that is full or still growing, the others can do the work.
            self._warnings.append(f"Worker {worker.number} is still {worker.activity()}.")
            return
        worker.timed_out = reason
        self._callbacks.put(partial(self._replace, worker, reason))

    def _wake_feeder(self) -> None:
        self._callbacks.put(lambda: None)

    def _call(self, reference: Any, then: Callable[[Future[Any]], None]) -> Future[Any]:
        """Have the feeder run `then` once an actor has replied."""
        reply: Future[Any] = reference.future()
        reply.add_done_callback(lambda done: self._callbacks.put(partial(then, done)))
        return reply

    def _create(self) -> Any:
        return Remote.options(**self._options).remote()

    def _destroy(self, handle: Any) -> None:
        if ray.is_initialized():
            ray.kill(handle)

    def _start(self, number: int) -> None:
        worker = _Actor(number, self._create())
        with self.queue.lock:
            self._workers.append(worker)
        self._expect(worker, worker.handle.open.remote(number, self._actor_spec))

    def _expect(self, worker: _Actor, reference: Any) -> None:
        worker.replies.append(self._call(reference, lambda _: self._attend(worker)))

    def _listen(self) -> None:
        with suppress(Empty):
            errand = self._callbacks.get(timeout=POLL_SECONDS)
            _check_connection()
            errand()
        _check_connection()

    def _send_task(
        self, worker: _Actor, job: Job, message: bytes, result_buffer: Bytes | None
    ) -> None:
        in_step = job.losses >= _IN_STEP_FROM
        self._expect(worker, worker.handle.run.remote(np.frombuffer(message, np.uint8), in_step))
        self._ask(worker)

    def _ask(self, worker: _Actor) -> None:
        if worker.jobs and not worker.asked:
            worker.asked = True
            self._call(worker.handle.where.remote(worker.place), partial(self._hear, worker))

    def _hear(self, worker: _Actor, reply: Future[Any]) -> None:
        worker.asked = False
        if worker.lost or worker.timed_out:
            return
        if (error := reply.exception()) is not None:
            self._lose(worker, error)
            return
        with self.queue.lock:
            worker.hear(reply.result())
        self._ask(worker)

    def _attend(self, worker: _Actor) -> None:
        # Handle replies in the order of the calls. A small reply can overtake a large one.
        while worker.replies and worker.replies[0].done() and not worker.timed_out:
            reply = worker.replies.popleft()
            if (error := reply.exception()) is not None:
                self._lose(worker, error)
            else:
                self._accept(worker, reply.result(), None)

    def _lose(self, worker: _Actor, error: BaseException) -> None:
        died = isinstance(error, ray.exceptions.RayActorError)
        # Such as an environment that cannot be built, or a machine without Ladle.
        if not worker.ready and (not died or getattr(error, "actor_init_failed", False)):
            message = f"Worker {worker.number} could not start. Ray says: {error}"
            self.queue.fail(Failure(WorkerError(message), error))
            return
        # Leave out Ray's message for a dead actor. It is many lines of ids, and is in Ray's logs.
        reason = getattr(error, "cause", None) or error
        told = type(error).__name__ if died else textwrap.shorten(describe(reason), 300)
        self._replace(worker, f"was lost ({told})")

    def _replace(self, worker: _Actor, reason: str) -> None:
        if worker.lost:
            return
        self._destroy(worker.handle)
        worker.replies.clear()
        worker.lost = True
        first = worker.jobs[0][0] if worker.jobs else None
        super()._replace(worker, reason)
        if worker.timed_out and first is not None and first.losses:
            # The row is unknown, and the next timeout fails the job. So run the next try in step.
            first.losses = _IN_STEP_FROM

    def _shut_down(self) -> None:
        with self.queue.lock:
            workers, self._workers = self._workers, []
            self._actor_spec, self._waiting_for_jobs = None, False
        # Actors end with the connection to Ray, and a call without one would start a cluster.
        if not ray.is_initialized():
            return
        try:
            if closing := [worker.handle.close.remote() for worker in workers if worker.ready]:
                ray.wait(closing, num_returns=len(closing), timeout=self._patience)
        finally:
            for worker in workers:
                self._destroy(worker.handle)


def _check_connection() -> None:
    if not ray.is_initialized():
        raise ConnectionError("Ray has been shut down. Close the loader first")
