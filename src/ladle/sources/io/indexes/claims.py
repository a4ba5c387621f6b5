"""Lets processes on several machines divide work through a shared store.

Each piece of work has one object in the store. The object holds a claim at first, and later the
result. The claimant keeps rewriting its claim, and another process takes over a claim that has not
changed for `LEASE` seconds. So no clocks are compared. A failure here can cause repeated work, but
never a wrong result.
"""

import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from time import monotonic
from typing import Protocol

# Seconds after which a claim that has not been renewed is taken over.
LEASE = 30.0

_RENEWALS_A_LEASE = 6
_CLAIM, _NO_ROOM = b"claim ", b"no room"
# If more claimants than this have tried some work, it probably fails for everyone. Each process
# then does the work itself instead of waiting for a turn.
_MOST_CLAIMANTS = 2
_CLOSING_SECONDS = 2.0
# A file system that does not know a method or an option raises one of the last three.
FAILURES = (OSError, NotImplementedError, TypeError, ValueError)


class Store(Protocol):
    """A key-value store of bytes. Any method may raise `OSError`."""

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, data: bytes) -> None:
        """Write an object. This raises `MemoryError` if the store has no room for it."""

    def create(self, name: str, data: bytes) -> bool:
        """Write an object unless it exists, and tell whether it was written."""

    def remove(self, name: str) -> None: ...


class Turn(Enum):
    """Whether this process or another one holds the claim on a piece of work."""

    OURS = "do the work"
    THEIRS = "ask again later"


@dataclass
class _Watch:
    """The claims that this process has seen other processes make on one piece of work."""

    value: bytes | None = None
    since: float = 0.0
    takeovers: int = 0
    claimants: set[bytes] = field(default_factory=set)


class Claims:
    """One process's claims in a store. Threads may share it, if each claims different work.

    Attributes:
        problem: the error that made the store unusable, if any. `take` then grants every claim.
        published: the names of the results that this process has written.
        overflowed: whether a result was too large for the store.
    """

    def __init__(self, store: Store, claimant: str | None = None) -> None:
        """`claimant` is this process's id in the store: 16 digits, and random by default.

        A process that reuses an id takes over that id's earlier claims at once.
        """
        self.problem: Exception | None = None
        self.published: list[str] = []
        self.overflowed = False
        self._store, self._token = store, (claimant or os.urandom(8).hex()).encode()
        self._held: dict[str, threading.Lock] = {}  # each lock stops a renewal overwriting a result
        self._watches: dict[str, _Watch] = {}
        self._markers: list[str] = []
        self._closed = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="ladle-claims", daemon=True)
        self._renewer.start()

    def take(
        self, name: str, is_result: Callable[[bytes], bool] = lambda data: False
    ) -> Turn | None:
        """Try to claim some work. Return None if `is_result` finds its result in the store."""
        if self.problem is None:
            try:
                return self._take(name, is_result)
            except FAILURES as error:
                self.problem = error
        return Turn.OURS

    def finish(self, name: str, result: Callable[[], bytes] | None) -> None:
        """Replace our claim, if we hold one, with a result. With None, give the work up."""
        if (lock := self._held.pop(name, None)) is None:
            return
        with lock:
            try:
                if result is None:
                    self._store.remove(name)
                else:
                    self._publish(name, result())
            except FAILURES as error:
                self.problem = self.problem or error

    def close(self) -> None:
        """Give up all claims. Ctrl-C waits only briefly for that, as they run out anyway."""
        self._closed.set()
        self._renewer.join(_CLOSING_SECONDS)

    def _take(self, name: str, is_result: Callable[[bytes], bool]) -> Turn | None:
        value = self._store.get(name)
        if value is None and self._store.create(name, self._claim()):
            return self._hold(name)
        if value == _NO_ROOM:
            return Turn.OURS
        # Anything else, such as half a result, is treated as a claim that will run out.
        value, watch = value or b"", self._watches.setdefault(name, _Watch())
        if value.startswith(_CLAIM):
            # The claim may be our own, if writing it succeeded but the response was lost.
            if (claimant := value[len(_CLAIM) :][: len(self._token)]) == self._token:
                return self._hold(name)
            watch.claimants.add(claimant)
        elif is_result(value):
            return None
        if len(watch.claimants) > _MOST_CLAIMANTS:
            return Turn.OURS
        if (mark := b"%08x" % zlib.crc32(value)) != watch.value:
            watch.value, watch.since, watch.takeovers = mark, monotonic(), 0
        if monotonic() - watch.since < LEASE:
            return Turn.THEIRS
        # The first waiting process to create this marker takes over. Markers are numbered, because
        # that process may be killed too.
        watch.since, watch.takeovers = monotonic(), watch.takeovers + 1
        if not self._store.create(
            marker := f"{name}.{mark.decode()}-{watch.takeovers}", self._claim()
        ):
            return Turn.THEIRS
        self._markers.append(marker)
        self._store.put(name, self._claim())
        return self._hold(name)

    def _claim(self) -> bytes:
        return _CLAIM + self._token + b" " + os.urandom(4).hex().encode()

    def _hold(self, name: str) -> Turn:
        self._held[name] = threading.Lock()
        return Turn.OURS

    def _publish(self, name: str, result: bytes) -> None:
        try:
            self._store.put(name, result)
        except MemoryError:
            self.overflowed = True
            self._store.put(name, _NO_ROOM)
        self.published.append(name)

    def _renew(self) -> None:
        while not self._closed.wait(LEASE / _RENEWALS_A_LEASE):
            for name, lock in list(self._held.items()):
                with lock, suppress(*FAILURES, MemoryError):
                    if name in self._held:
                        self._store.put(name, self._claim())
        for name in list(self._held):
            self.finish(name, None)
        with suppress(*FAILURES):
            for marker in self._markers:
                self._store.remove(marker)
