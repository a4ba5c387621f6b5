"""A child process and the socket to it, for `Processes` and for the drop-in `DataLoader`."""

import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from ladle.fetch.transport.channel import Channel


class WorkerProcess(ABC):
    """The training process's end of a worker. Sending to it and receiving from it never block.

    The channel raises `EOFError` once the worker has died, unless a child of the worker keeps the
    socket open. So whoever waits for an answer must also look at `alive` now and then.

    Attributes:
        process: a `subprocess.Popen`, or a `Process` of `multiprocessing`.
    """

    def __init__(self, start: Callable[[socket.socket], Any]) -> None:
        """`start` is given the worker's end of the socket, and returns the running process."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                ours.setblocking(False)
                self.channel = Channel(ours)
                self.process = start(theirs)
            except BaseException:
                ours.close()
                raise

    @abstractmethod
    def exit_code(self, seconds: float | None) -> int | None:
        """Wait for the process to end. Return None if it is still running after `seconds`."""

    @property
    def alive(self) -> bool:
        return self.exit_code(0) is None

    def send(self, message: bytes | None = None) -> None:
        """Queue a message, if one is given, and send as much as the socket takes."""
        try:
            self.channel.flush() if message is None else self.channel.send(message)
        except ConnectionError:
            return  # The worker has died, and reading from it will say so.

    def hang_up(self) -> None:
        """Tell the worker to end once it has finished what it is doing."""
        # Closing is not enough, since a process that was forked later holds this socket too.
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        self.channel.socket.close()

    def stop(self, seconds: float) -> int:
        """Hang up, kill the worker if it has not ended within `seconds`, and return its code."""
        self.hang_up()
        if (code := self.exit_code(seconds)) is None:
            self.process.kill()
            code = self.exit_code(None)
        return -signal.SIGKILL if code is None else code


def stop_all(workers: Sequence[WorkerProcess], seconds: float) -> None:
    """Stop all workers at once, giving them `seconds` in total to end before they are killed."""
    for worker in workers:
        worker.hang_up()
    deadline = monotonic() + seconds
    for worker in workers:
        worker.stop(max(0, deadline - monotonic()))
