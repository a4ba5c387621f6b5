"""The workers that make a `DataLoader`'s batches: processes, or the loop's own thread."""

import math
import os
import pickle
import select
import socket
import weakref
from collections import deque
from collections.abc import Sequence
from multiprocessing import reduction
from time import monotonic
from typing import Any

import torch.multiprocessing

from ladle._errors import WorkerError
from ladle.fetch.transport import pickling
from ladle.fetch.transport.arena import Arena, Bytes
from ladle.fetch.transport.worker_process import WorkerProcess, stop_all
from ladle.fetch.workers.messages import ResultBuffers
from ladle.fetch.workers.pool import closing_seconds
from ladle.torch.dataloader import worker_main
from ladle.torch.dataloader.reader import DatasetSpec, Reader
from ladle.torch.dataloader.snapshots import Snapshot
from ladle.torch.dataloader.worker_main import BATCH, BEGIN, RECALL, WorkerConfig

_LOOK_EVERY = 0.5


class Request:
    """One batch that has been asked for."""

    __slots__ = ("data", "done", "keys", "positions", "reached", "ready", "result_buffer", "staged")

    def __init__(
        self, keys: list[Any], positions: Sequence[int], ready: dict[int, Any] | None
    ) -> None:
        self.keys, self.positions, self.ready = keys, positions, ready
        self.done = False
        # The items that an iterable has given up to this batch, and the dataset's state after it.
        self.reached: tuple[int, Snapshot | None] = 0, None
        self.data: Any = None
        self.staged: Any = None
        self.result_buffer: Bytes | None = None


class Failed:
    """An error of the training process, kept until its batch is due."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def reraise(self) -> None:
        raise self._error


class InlineWorker:
    """Makes batches in the training process, with the methods of a `Worker`."""

    number = 0

    def __init__(self, spec: DatasetSpec) -> None:
        self._reader = Reader(spec)
        self.tracker = self._reader.tracker
        self._first: Snapshot | None = None
        self.requests: deque[Request] = deque()
        self.delivered = 0

    def begin(self, position: int, saved: Snapshot | None, answers: bool) -> None:
        self._first = self._reader.begin(position, saved)

    def first_snapshot(self) -> Snapshot | None:
        return self._first

    def ask(self, request: Request, index: Any) -> None:
        self._reader.release(self.delivered)
        try:
            request.data = self._reader.batch(index, request.ready)
        except Exception as error:
            request.data = Failed(error)
        request.done, request.reached = True, self._reader.reached()
        self.requests.append(request)

    def collect(self) -> None:
        pass

    def recall(self) -> None:
        pass

    def recalled(self) -> list[Any]:
        self.requests.clear()
        return self._reader.recall(self.delivered)


class Worker(WorkerProcess):
    """One worker process, and the batches that it has been asked for."""

    def __init__(
        self, config: WorkerConfig, context: Any, result_buffers: ResultBuffers, timeout: float
    ) -> None:
        self.number, self._result_buffers, self.timeout = config.number, result_buffers, timeout
        self.requests: deque[Request] = deque()
        self._unanswered: deque[Request] = deque()
        self._recalled: list[Any] | None = None
        self._begun: Request | None = None
        self.delivered = 0
        arena: Any = result_buffers.arena.descriptor
        arena = arena if context.get_start_method() == "fork" else _Handle(arena)

        def start(connection: socket.socket) -> Any:
            arguments = config, connection, arena
            process = context.Process(target=worker_main.main, args=arguments, daemon=True)
            process.start()
            return process

        super().__init__(start)

    def exit_code(self, seconds: float | None) -> int | None:
        self.process.join(seconds)
        code: int | None = self.process.exitcode
        return code

    def release(self) -> None:
        """Let go of the process, which has been stopped, and of the batches it was asked for."""
        self.process.close()
        self.requests.clear()
        self._unanswered.clear()

    def begin(self, position: int, saved: Snapshot | None, answers: bool) -> None:
        """Begin an epoch. With `answers`, the worker sends its dataset's first snapshot."""
        self.requests.clear()
        self.delivered, self._begun = 0, Request([], (), None) if answers else None
        self._command(BEGIN, position, saved, answers)
        if self._begun is not None:
            self._unanswered.append(self._begun)

    def first_snapshot(self) -> Snapshot | None:
        if (begun := self._begun) is None:
            return None
        wait([self], lambda _: begun.done)
        return begun.reached[1]

    def ask(self, request: Request, index: Any) -> None:
        request.result_buffer, address = self._result_buffers.take(None, len(request.keys))
        self._command(
            BATCH, index, request.ready, self.delivered, address, has_samples=bool(request.ready)
        )
        request.ready = None
        self.requests.append(request)
        self._unanswered.append(request)

    def collect(self) -> None:
        """Take in the answers that have come."""
        self.send()
        try:
            while (message := self.channel.receive()) is not None:
                self._accept(message)
                if self._recalled is not None:
                    return
        except EOFError:
            if not (self.requests and self.requests[0].done):
                raise self.death() from None

    def recall(self) -> None:
        self._command(RECALL, self.delivered)

    def recalled(self) -> list[Any]:
        """Wait for the answer to `recall`: for each request, its samples or None."""
        self.requests.clear()
        wait([self], lambda _: self._recalled is not None)
        kept, self._recalled = self._recalled or [], None
        return kept

    def death(self) -> RuntimeError:
        return RuntimeError(
            f"DataLoader worker (pid(s) {self.process.pid}) exited unexpectedly with code "
            f"{self.exit_code(1)}{self.activity()}. Run with num_workers=0 to see the crash."
        )

    def activity(self) -> str:
        keys = self._unanswered[0].keys if self._unanswered else []
        return f" while reading the keys {keys!r:.200}" if keys and keys[0] is not None else ""

    def _command(self, *message: Any, has_samples: bool = False) -> None:
        self.send(pickling.dumps(message) if has_samples else pickle.dumps(message, 5))

    def _accept(self, message: bytearray) -> None:
        if not self._unanswered:
            self._recalled = pickle.loads(message)
            return
        request = self._unanswered.popleft()
        frames, wanted, request.reached = pickle.loads(message)
        if frames is not None:
            self._result_buffers.note(None, len(request.keys), wanted)
            try:
                request.data = pickling.PickledResult(frames, request.result_buffer).open()
            except Exception as error:
                request.data = Failed(error)
        request.done, request.result_buffer = True, None


class _Handle:
    """A descriptor that reaches a process which is not forked."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (reduction.DupFd(self._descriptor),)


def _same(handle: Any) -> Any:
    return handle


def wait(workers: Any, wanted: Any) -> Any:
    """Return the first of some workers for which `wanted(worker)` holds, once there is one."""
    started, stirred = None, workers
    while True:
        for worker in stirred:
            if not wanted(worker):
                worker.collect()
            if wanted(worker):
                return worker
        started = started or monotonic()
        timeout, poll = workers[0].timeout, select.poll()
        left = (timeout or math.inf) - (monotonic() - started)
        if left <= 0:
            raise RuntimeError(
                f"DataLoader timed out after {timeout} seconds{workers[0].activity()}."
            )
        by_descriptor = {worker.channel.socket.fileno(): worker for worker in workers}
        for descriptor, worker in by_descriptor.items():
            poll.register(descriptor, select.POLLIN | select.POLLOUT * worker.channel.backed_up)
        events = poll.poll(1000 * min(left, _LOOK_EVERY))
        stirred = [by_descriptor[descriptor] for descriptor, _ in events]
        for worker in () if events else workers:
            if not worker.alive:
                raise worker.death()


class WorkerGroup:
    """The workers of one loop or, if they are persistent, of all of a loader's."""

    def __init__(
        self, loader: Any, spec: DatasetSpec, seed: int, row_bytes: dict[object, Any]
    ) -> None:
        if os.name != "posix":
            raise WorkerError("num_workers above 0 needs Linux or macOS. Use WSL, or torch's own.")
        context = loader.multiprocessing_context or torch.multiprocessing
        self.seed = seed
        self.epoch: object = None  # the progress of the loop that they work for
        self.workers: list[Worker] = []
        result_buffers = ResultBuffers(Arena(), row_bytes)
        self.close = weakref.finalize(
            self, _dismiss, self.workers, result_buffers.arena, os.getpid()
        )
        for number in range(loader.num_workers):
            config = WorkerConfig(spec, number, loader.num_workers, seed, loader.worker_init_fn)
            self.workers.append(Worker(config, context, result_buffers, loader.timeout))


def _dismiss(workers: list[Worker], arena: Arena, pid: int) -> None:
    if os.getpid() != pid:
        return
    stop_all(workers, closing_seconds())
    for worker in workers:
        worker.release()
    arena.close()
