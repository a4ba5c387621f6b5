"""The code that runs in a Ray actor: it runs tasks, and reports its progress when asked.

Actors share no memory with the loader, so the loader polls them. Polling cannot tell at which row
an actor died. So a job's last retry runs "in step": the actor reports each row to the loader before
it reads that row. If the actor dies again, the error can name the sample.
"""

import threading
from typing import Any, NamedTuple, cast

import numpy as np
import ray

from ladle._errors import LadleError, WorkerError
from ladle.fetch.pipeline.context import ALL_ROWS, Heartbeat, WorkerContext
from ladle.fetch.pipeline.global_seeds import GlobalSeeds
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.transport import pickling
from ladle.fetch.transport.arena import Bytes, Mappings
from ladle.fetch.workers import messages, spec_pickling
from ladle.ray._shipping import ActorSpec

ANSWER_SECONDS = 0.5


class ActorProgress(NamedTuple):
    """An actor's progress, as it reports it to the pool."""

    turn: int = 0  # counts the calls of `run`
    row: int = ALL_ROWS
    task: int = 0  # as in a heartbeat: 0 while idle


class _InStep:
    """A heartbeat whose every change blocks the task until the loader has acknowledged it."""

    def __init__(self, values: list[int]) -> None:
        self.values, self.turn = values, 0
        self._moved = threading.Condition()
        self._unheard = False

    def __setitem__(self, index: int, value: int) -> None:
        with self._moved:
            if self.values[index] != value:
                self.values[index], self._unheard = value, True
                self._moved.notify_all()
                self._moved.wait_for(lambda: not self._unheard)

    def tell(self, heard: ActorProgress) -> ActorProgress:
        with self._moved:
            if self._unheard and heard == ActorProgress(self.turn, *self.values):
                self._unheard = False
                self._moved.notify_all()
            self._moved.wait_for(lambda: self._unheard, ANSWER_SECONDS)
            return ActorProgress(self.turn, *self.values)


class LadleWorker:
    """The actor. All methods but `where` run on one thread, in the order of the calls."""

    def open(self, number: int, actor_spec: ActorSpec) -> bytes:
        """Open the pipeline. Return a pickled None, or the pickled failure if it cannot start."""
        self._heartbeat = [ALL_ROWS, 0]
        self._in_step = _InStep(self._heartbeat)
        try:
            spec, self._classes = spec_pickling.load(*actor_spec)
            seeds = GlobalSeeds(spec.seed)
            self._pipeline = Pipeline(spec, number, WorkerContext(self._heartbeat, seeds))
        except LadleError as error:
            return pickling.dumps(Failure(error))
        except Exception as error:
            message = (
                f"Worker {number} could not load the source and the callbacks: {describe(error)}. "
                "The modules and files that they refer to must be on the actor's machine too: "
                "see Ray's runtime_env."
            )
            return pickling.dumps(Failure(WorkerError(message), error))
        seeds.start()
        return pickling.dumps(None)

    def run(self, message: Bytes, in_step: bool) -> Bytes:
        pipeline = self._pipeline
        self._in_step.turn += 1
        pipeline.context.heartbeat = cast(Heartbeat, self._in_step) if in_step else self._heartbeat
        # With no arena, a message holds no address to look up.
        reply = messages.answer(cast(bytearray, message), pipeline, cast(Mappings, None))
        # Ray hands over an array without the copy that it makes of bytes.
        return np.frombuffer(reply, np.uint8)

    @ray.method(concurrency_group="watch")  # type: ignore[untyped-decorator]
    def where(self, heard: ActorProgress) -> ActorProgress:
        """Report progress after `ANSWER_SECONDS`, or as soon as a task that runs in step moves.

        `heard` is the last report that the loader received. Passing it back acknowledges it.
        """
        return self._in_step.tell(heard)

    def close(self) -> None:
        self._pipeline.close()


# Task events would give Ray's dashboard a record of every chunk.
Remote: Any = ray.remote(concurrency_groups={"watch": 1}, enable_task_events=False)(LadleWorker)
