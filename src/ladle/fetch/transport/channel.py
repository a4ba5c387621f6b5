"""Sends and receives length-prefixed messages over a socket."""

import socket
from collections import deque

_HEADER = 8
_READ_BYTES = 256 * 1024


class Channel:
    """One end of the connection between a loader and a worker. It is not thread-safe.

    The worker's socket blocks, and the loader's does not. On the loader's end, `send` keeps what
    the socket does not take, and the caller must `flush` while the channel is `backed_up`.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unsent: deque[memoryview] = deque()
        self._drained = False
        self._received = bytearray()
        self._scratch = memoryview(bytearray(_READ_BYTES))

    def send(self, message: bytes) -> None:
        header = len(message).to_bytes(_HEADER, "little")
        small = len(message) < _READ_BYTES
        self._unsent.extend(map(memoryview, [header + message] if small else [header, message]))
        self.flush()

    def flush(self) -> None:
        """Send as much as the socket takes."""
        while self._unsent:
            try:
                sent = self.socket.send(self._unsent[0])
            except BlockingIOError:
                return
            rest = self._unsent.popleft()[sent:]
            if rest:
                self._unsent.appendleft(rest)

    @property
    def backed_up(self) -> bool:
        return bool(self._unsent)

    def receive(self) -> bytearray | None:
        """Return the next message, or None if it has not all come. Raise EOFError at the end."""
        received = self._received
        while True:
            if len(received) >= _HEADER:
                end = _HEADER + int.from_bytes(received[:_HEADER], "little")
                if len(received) >= end:
                    message = received[_HEADER:end]
                    del received[:end]
                    return message
            if self._drained:
                # A short read emptied the socket. Asking again would only cost a system call.
                self._drained = False
                return None
            try:
                count = self.socket.recv_into(self._scratch)
            except BlockingIOError:
                return None
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            received += self._scratch[:count]
            self._drained = count < _READ_BYTES and not self.socket.getblocking()
