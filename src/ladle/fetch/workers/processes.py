"""The pool behind `Processes`: fresh interpreters, fed by one thread of the training process.

Workers are not forked, since a child forked after torch, JAX or TensorFlow has run may hang. Nor do
they come from `multiprocessing`, which would run the user's script again in each.
"""

import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import WorkerError
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.transport.arena import Arena, Bytes
from ladle.fetch.transport.worker_process import WorkerProcess, stop_all
from ladle.fetch.workers import spec_pickling
from ladle.fetch.workers.feeder import POLL_SECONDS, FedPool, FedWorker
from ladle.fetch.workers.job_queue import Job, JobQueue
from ladle.fetch.workers.process_main import HEARTBEAT_BYTES, IN_WORKER, as_heartbeat
from ladle.fetch.workers.spawn import spawn


class _Process(FedWorker, WorkerProcess):
    """The pool's record of one worker process, with its socket and its result buffers."""

    def __init__(self, number: int, arena: Arena, files: list[int]) -> None:
        memory = arena.allocate(HEARTBEAT_BYTES)
        if memory is not None:
            memory[:] = 0
        FedWorker.__init__(self, number, as_heartbeat(memory))
        self.heartbeat_address = None if memory is None else arena.locate(memory)
        self.result_buffers: deque[Bytes | None] = deque()  # one for each job
        self.events = selectors.EVENT_READ  # what its socket is watched for

        def start(connection: socket.socket) -> "subprocess.Popen[bytes]":
            process, self.settings = spawn(number, connection.fileno(), arena.descriptor, files)
            return process

        WorkerProcess.__init__(self, start)

    def exit_code(self, seconds: float | None) -> int | None:
        try:
            return int(self.process.wait(seconds))
        except subprocess.TimeoutExpired:
            return None


class ProcessPool(FedPool[_Process]):
    """Talks to each worker over a socket. Large arrays come back through shared memory.

    Once the pool has started, the feeder thread (see `FedPool`) does all the sending and receiving.
    """

    _noun = "worker processes"

    def __init__(
        self, queue: JobQueue, spec: PipelineSpec, count: int, timeout: float | None
    ) -> None:
        if os.name != "posix":
            raise WorkerError("Processes need Linux or macOS. Use Threads, or WSL.")
        if IN_WORKER in os.environ:
            raise WorkerError(
                "A worker process tried to start workers of its own, probably while importing "
                "the module that defines the dataset. Put that module's training loop under "
                "`if __name__ == '__main__':`."
            )
        super().__init__(queue, spec, timeout, Arena())
        self._files = [] if spec.cache is None else [spec.cache[0]]
        self._selector, self._polled = selectors.DefaultSelector(), monotonic()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        try:
            pickled_spec, self._spec_memory = spec_pickling.pack(spec, self._arena)
            self._pickled_spec = pickle.dumps(pickled_spec, 5)
        except BaseException:
            self._shut_down()
            raise
        self._launch(count)

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        memory = self._arena.allocate(math.prod(shape) * dtype.itemsize)
        return None if memory is None else memory.view(dtype).reshape(shape)

    def _abandon(self, worker: _Process, reason: str) -> None:
        worker.timed_out = reason
        worker.process.kill()

    def _wake_feeder(self) -> None:
        with suppress(OSError):
            self._wake_writer.send(b"\0")

    def _start(self, number: int) -> None:
        worker = _Process(number, self._arena, self._files)
        with self.queue.lock:
            self._workers.append(worker)
        self._selector.register(worker.channel.socket, worker.events, worker)
        self._send(worker, worker.settings)
        self._send(worker, pickle.dumps(worker.heartbeat_address))
        self._send(worker, self._pickled_spec)

    def _send_task(
        self, worker: _Process, job: Job, message: bytes, result_buffer: Bytes | None
    ) -> None:
        worker.result_buffers.append(result_buffer)
        self._send(worker, message)

    def _send(self, worker: _Process, message: bytes | None) -> None:
        worker.send(message)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if worker.channel.backed_up else 0)
        if events != worker.events:
            worker.events = events
            self._selector.modify(worker.channel.socket, events, worker)

    def _listen(self) -> None:
        for key, _ in self._selector.select(POLL_SECONDS):
            if key.data is None:
                self._wake_reader.recv(64)
            else:
                self._attend(key.data)
        if monotonic() - self._polled >= POLL_SECONDS:
            self._polled = monotonic()
            for worker in list(self._workers):
                if not worker.alive:
                    self._attend(worker, dead=True)

    def _attend(self, worker: _Process, dead: bool = False) -> None:
        """Flush what is unsent to a worker, accept its replies, and replace it if it has died."""
        if worker.channel.backed_up:
            self._send(worker, None)
        try:
            while (message := worker.channel.receive()) is not None:
                self._accept(
                    worker, message, worker.result_buffers.popleft() if worker.ready else None
                )
        except EOFError:
            dead = True
        if dead:
            self._selector.unregister(worker.channel.socket)
            self._replace(worker, _fate(worker.stop(1)))

    def _shut_down(self) -> None:
        for worker in self._workers:
            worker.hang_up()
            if worker.jobs or not worker.ready:
                worker.process.terminate()
        stop_all(self._workers, self._patience)
        with self.queue.lock:
            self._workers, self._spec_memory, self._waiting_for_jobs = [], None, False
            for resource in (self._selector, self._wake_reader, self._wake_writer, self._arena):
                resource.close()


def _fate(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
