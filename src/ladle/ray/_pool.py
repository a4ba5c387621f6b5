"""A pool of actors, fed by one thread of the training process.

That thread waits on a queue and never inside Ray, which may be shut down under it.
"""

import atexit
import pickle
import textwrap
import threading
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
from ladle.fetch.board import Board
from ladle.fetch.desk import ALL_ROWS
from ladle.fetch.failure import Failure, describe
from ladle.fetch.messages import Mailroom
from ladle.fetch.pool import CLOSING_SECONDS, TRIES, Worker, WorkerPool, closing_seconds
from ladle.fetch.recipe import Recipe
from ladle.ray._actor_main import ANSWER_SECONDS, Remote, Whereabouts
from ladle.ray._shipping import NoArena, Shipment

# An actor holds its next task while it runs one, and so never waits for the network.
_TASKS_IN_HAND = 2
_POLL_SECONDS = 0.5
# An actor that takes longer to answer is stuck with the GIL, or cut off.
_SILENT_AFTER = 4 * ANSWER_SECONDS
# Running in step costs a round trip for each row, so it is kept for a job's last try.
_IN_STEP_FROM = TRIES - 1


class _Actor(Worker):
    def __init__(self, number: int, handle: Any) -> None:
        super().__init__(number, [0, 0])
        self.handle = handle
        self.replies: deque[Future[Any]] = deque()  # to `open`, and then one for each job
        self._finished = 0
        self.asked = self.lost = False
        self.timed_out: str | None = None
        self.place, self._since, self._heard = Whereabouts(), 0.0, 0.0
        self._seen_stuck = False

    @property
    def has_room(self) -> bool:
        # Behind a job that has lost an actor, another could get it blamed for its own crash.
        suspect = any(job.losses for job, _ in self.jobs)
        return self.ready and len(self.jobs) < _TASKS_IN_HAND and not suspect

    def hear(self, place: Whereabouts) -> None:
        self._heard = perf_counter()
        if place != self.place or not place.task:
            self._since, self.reported = self._heard, False
        self.place = place

    def finish(self) -> None:
        self.jobs.popleft()
        self._finished += 1
        if self.place.turn <= self._finished:
            self.hear(Whereabouts())

    def stuck_for(self) -> float:
        if not self.ready:
            return super().stuck_for()
        if not self.jobs or self.timed_out:
            return 0.0
        seen, silent = self._heard - self._since, perf_counter() - self._heard - _SILENT_AFTER
        self._seen_stuck = seen > silent
        return max(seen, silent)

    def row(self) -> int:
        """Return a row only if it is certain: the actor may have moved on since it last told."""
        if not self.jobs or self.place.turn != self._finished + 1 or not self.place.task:
            return ALL_ROWS
        in_step = self.jobs[0][0].losses >= _IN_STEP_FROM
        died = self.lost and not self.timed_out
        return self.place.row if in_step or (self._seen_stuck and not died) else ALL_ROWS

    def activity(self) -> str:
        return super().activity() if self.ready else "starting, or waiting for Ray's resources"


class ActorPool(WorkerPool[_Actor]):
    def __init__(
        self,
        board: Board,
        recipe: Recipe,
        count: int,
        timeout: float | None,
        options: dict[str, Any],
    ) -> None:
        super().__init__(board, timeout)
        self._options, self._mailroom = options, Mailroom(NoArena(), recipe)
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._hungry, self._patience = False, CLOSING_SECONDS
        self._feeder = threading.Thread(target=self._feed, name="ladle-feeder", daemon=True)
        self._shipment = ray.put(Shipment.of(recipe))
        try:
            for number in range(count):
                self._start(number)
        except BaseException:
            self._shut_down()
            raise
        board.on_work = self._ring
        self._feeder.start()
        # Registered after Ray's own shutdown, and so run before it.
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._patience = closing_seconds()
        self._closed = True
        self._errands.put(lambda: None)
        if threading.current_thread() is not self._feeder:
            self._feeder.join(2 * CLOSING_SECONDS)

    def _abandon(self, worker: _Actor, fate: str) -> None:
        if not worker.ready and any(other.ready for other in self._workers):
            # On a cluster that is full or still growing, the others can do the work.
            self._warnings.append(f"Worker {worker.number} is still {worker.activity()}.")
            return
        worker.timed_out = fate
        self._errands.put(partial(self._replace, worker, fate))

    def _ring(self, jobs: int) -> None:
        if self._hungry:
            self._hungry = False
            self._errands.put(lambda: None)

    def _call(self, reference: Any, then: Callable[[Future[Any]], None]) -> Future[Any]:
        """Have the feeder run `then` once an actor has replied."""
        reply: Future[Any] = reference.future()
        reply.add_done_callback(lambda done: self._errands.put(partial(then, done)))
        return reply

    def _create(self) -> Any:
        return Remote.options(**self._options).remote()

    def _destroy(self, handle: Any) -> None:
        if ray.is_initialized():
            ray.kill(handle)

    def _start(self, number: int) -> None:
        worker = _Actor(number, self._create())
        with self.board.lock:
            self._workers.append(worker)
        self._expect(worker, worker.handle.open.remote(number, self._shipment))

    def _expect(self, worker: _Actor, reference: Any) -> None:
        worker.replies.append(self._call(reference, lambda _: self._attend(worker)))

    def _feed(self) -> None:
        try:
            while not self._closed and not self.board.broken:
                with suppress(Empty):
                    errand = self._errands.get(timeout=_POLL_SECONDS)
                    _check_connection()
                    errand()
                    del errand
                _check_connection()
                while self._dispatch_one():
                    pass
        except BaseException as error:
            message = f"The actors could not be fed: {describe(error)}."
            self.board.fail(Failure(WorkerError(message), error))
        finally:
            self._shut_down()

    def _dispatch_one(self) -> bool:
        with self.board.lock:
            free = (worker for worker in self._workers if worker.has_room)
            worker = min(free, key=lambda one: len(one.jobs), default=None)
            if self._closed or worker is None:
                return False
            taken = self.board.take()
            self._hungry = taken is None
            if taken is None:
                return False
            if not worker.jobs:
                worker.hear(Whereabouts())
            worker.jobs.append(taken)
        job, task = taken
        message = np.frombuffer(self._mailroom.write(task)[0], np.uint8)
        self._expect(worker, worker.handle.run.remote(message, job.losses >= _IN_STEP_FROM))
        self._ask(worker)
        return True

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
        with self.board.lock:
            worker.hear(reply.result())
        self._ask(worker)

    def _attend(self, worker: _Actor) -> None:
        # In the order of the calls, which a small reply may not keep after a large one.
        while worker.replies and worker.replies[0].done() and not worker.timed_out:
            reply = worker.replies.popleft()
            if (error := reply.exception()) is not None:
                self._lose(worker, error)
            elif worker.ready:
                job, task = worker.jobs[0]
                outcome = self._mailroom.read(reply.result(), task, None)
                with self.board.lock:
                    if not worker.timed_out:
                        worker.finish()
                    self.board.finish(job, outcome)
            elif (failure := pickle.loads(reply.result())) is None:
                worker.ready = True
            else:
                self.board.fail(failure)

    def _lose(self, worker: _Actor, error: BaseException) -> None:
        died = isinstance(error, ray.exceptions.RayActorError)
        # Such as an environment that cannot be built, or a machine without Ladle.
        if not worker.ready and (not died or getattr(error, "actor_init_failed", False)):
            message = f"Worker {worker.number} could not start. Ray says: {error}"
            self.board.fail(Failure(WorkerError(message), error))
            return
        # Ray's account of a death is many lines of ids, and is in its logs.
        reason = getattr(error, "cause", None) or error
        told = type(error).__name__ if died else textwrap.shorten(describe(reason), 300)
        self._replace(worker, f"was lost ({told})")

    def _replace(self, worker: _Actor, fate: str) -> None:
        if worker.lost:
            return
        self._destroy(worker.handle)
        worker.replies.clear()
        with self.board.lock:
            worker.lost, timed_out = True, worker.timed_out is not None
            first = worker.jobs[0][0] if worker.jobs else None
            self._recover(worker, worker.timed_out or fate, timed_out)
            if timed_out and first is not None and first.losses:
                # It did not tell at which row, and the next timeout is the last.
                first.losses = _IN_STEP_FROM
            self._workers.remove(worker)
        if not self.board.broken:
            self._start(worker.number)

    def _shut_down(self) -> None:
        with self.board.lock:
            workers, self._workers, self._shipment, self._hungry = self._workers, [], None, False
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
