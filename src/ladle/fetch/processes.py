"""A pool of fresh interpreters, fed by one thread of the training process.

They are not forked, since a child forked after torch, JAX or TensorFlow has run may hang. Nor
do they come from `multiprocessing`, which would run the user's script again in each.
"""

import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import WorkerError
from ladle.fetch import shipping
from ladle.fetch.arena import Arena, Bytes
from ladle.fetch.board import Board
from ladle.fetch.channel import Channel
from ladle.fetch.failure import Failure, describe
from ladle.fetch.messages import Mailroom
from ladle.fetch.pool import CLOSING_SECONDS, Worker, WorkerPool, closing_seconds
from ladle.fetch.process_main import BEACON_BYTES, IN_WORKER, as_beacon
from ladle.fetch.recipe import Recipe
from ladle.fetch.spawn import spawn

# A worker holds its next task while it runs one, and so never waits for the feeder to wake.
_TASKS_IN_HAND = 2
_POLL_SECONDS = 0.5


class _Process(Worker):
    def __init__(self, number: int, arena: Arena, files: list[int]) -> None:
        memory = arena.allocate(BEACON_BYTES)
        if memory is not None:
            memory[:] = 0
        super().__init__(number, as_beacon(memory))
        self.beacon_address = None if memory is None else arena.locate(memory)
        self.envelopes: deque[Bytes | None] = deque()
        self.timed_out: str | None = None
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self.process, self.settings = spawn(
                    number, theirs.fileno(), arena.descriptor, files
                )
            except BaseException:
                ours.close()
                raise
        ours.setblocking(False)
        self.channel = Channel(ours)

    def stop(self, seconds: float) -> int:
        self.channel.socket.close()
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()


class ProcessPool(WorkerPool[_Process]):
    def __init__(self, board: Board, recipe: Recipe, count: int, timeout: float | None) -> None:
        super().__init__(board, timeout)
        if os.name != "posix":
            raise WorkerError("Processes need Linux or macOS. Use Threads, or WSL.")
        if IN_WORKER in os.environ:
            raise WorkerError(
                "A worker process tried to start workers of its own, probably while importing "
                "the module that defines the dataset. Put that module's training loop under "
                "`if __name__ == '__main__':`."
            )
        self._arena = Arena()
        self._files = [] if recipe.cache is None else [recipe.cache[0]]
        self._mailroom = Mailroom(self._arena, recipe)
        self._selector = selectors.DefaultSelector()
        self._bell, self._clapper = socket.socketpair()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._hungry, self._patience = False, CLOSING_SECONDS
        self._feeder = threading.Thread(target=self._feed, name="ladle-feeder", daemon=True)
        try:
            shipment, self._shipped = shipping.pack(recipe, self._arena)
            self._shipment = pickle.dumps(shipment, 5)
            for number in range(count):
                self._start(number)
        except BaseException:
            self._shut_down()
            raise
        board.on_work = self._ring
        try:
            self._feeder.start()
        except BaseException:
            # Ctrl-C may land before or after the feeder has started. A feeder shuts down by itself.
            self._closed = True
            if self._feeder not in threading.enumerate():
                self._shut_down()
            raise

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        memory = self._arena.allocate(math.prod(shape) * dtype.itemsize)
        return None if memory is None else memory.view(dtype).reshape(shape)

    def close(self) -> None:
        with self.board.lock:
            self._closed = self._hungry = True
            self._patience = closing_seconds()
            self._ring(1)
        if threading.current_thread() is not self._feeder:
            self._feeder.join(2 * CLOSING_SECONDS)

    def _abandon(self, worker: _Process, fate: str) -> None:
        worker.timed_out = fate
        worker.process.kill()

    def _ring(self, jobs: int) -> None:
        if self._hungry:
            self._hungry = False
            with suppress(OSError):
                self._clapper.send(b"\0")

    def _start(self, number: int) -> None:
        worker = _Process(number, self._arena, self._files)
        with self.board.lock:
            self._workers.append(worker)
        self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
        self._send(worker, worker.settings)
        self._send(worker, pickle.dumps(worker.beacon_address))
        self._send(worker, self._shipment)

    def _feed(self) -> None:
        try:
            polled = monotonic()
            while not self._closed and not self.board.broken:
                while self._dispatch_one():
                    pass
                for key, _ in self._selector.select(_POLL_SECONDS):
                    if key.data is None:
                        self._bell.recv(64)
                    else:
                        self._attend(key.data)
                if monotonic() - polled >= _POLL_SECONDS:
                    polled = monotonic()
                    # A worker's own child may keep its socket open after it has died.
                    for worker in list(self._workers):
                        if worker.process.poll() is not None:
                            self._attend(worker, dead=True)
        except BaseException as error:
            message = f"The worker processes could not be fed: {describe(error)}."
            self.board.fail(Failure(WorkerError(message), error))
        finally:
            self._shut_down()

    def _dispatch_one(self) -> bool:
        with self.board.lock:
            worker = min(self._workers, key=lambda one: (not one.ready, len(one.jobs)))
            if self._closed or not worker.ready or len(worker.jobs) >= _TASKS_IN_HAND:
                return False
            taken = self.board.take()
            self._hungry = taken is None
            if taken is None:
                return False
            worker.jobs.append(taken)
        message, envelope = self._mailroom.write(taken[1])
        worker.envelopes.append(envelope)
        self._send(worker, message)
        return True

    def _send(self, worker: _Process, message: bytes | None) -> None:
        channel = worker.channel
        # If the worker has died, reading from it will say so.
        with suppress(ConnectionError):
            channel.flush() if message is None else channel.send(message)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backed_up else 0)
        self._selector.modify(channel.socket, events, worker)

    def _attend(self, worker: _Process, dead: bool = False) -> None:
        if worker.channel.backed_up:
            self._send(worker, None)
        try:
            while (message := worker.channel.receive()) is not None:
                self._accept(worker, message)
        except EOFError:
            dead = True
        if dead:
            self._replace(worker)

    def _accept(self, worker: _Process, message: bytearray) -> None:
        if worker.ready:
            job, task = worker.jobs[0]
            outcome = self._mailroom.read(message, task, worker.envelopes.popleft())
            with self.board.lock:
                worker.jobs.popleft()
                self.board.finish(job, outcome)
        elif (failure := pickle.loads(message)) is None:
            worker.ready = True
        else:
            self.board.fail(failure)

    def _replace(self, worker: _Process) -> None:
        self._selector.unregister(worker.channel.socket)
        code = worker.stop(1)
        fate = f"exited with code {code}"
        if code < 0:
            fate = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        with self.board.lock:
            self._recover(worker, worker.timed_out or fate, worker.timed_out is not None)
            self._workers.remove(worker)
        if not self.board.broken:
            self._start(worker.number)

    def _shut_down(self) -> None:
        for worker in self._workers:
            # Not just closed: a child forked by the user may hold this socket too.
            with suppress(OSError):
                worker.channel.socket.shutdown(socket.SHUT_RDWR)
            if worker.jobs or not worker.ready:
                worker.process.terminate()
        deadline = monotonic() + self._patience
        for worker in self._workers:
            worker.stop(max(0, deadline - monotonic()))
        with self.board.lock:
            self._workers, self._shipped, self._hungry = [], None, False
            for resource in (self._selector, self._bell, self._clapper, self._arena):
                resource.close()
