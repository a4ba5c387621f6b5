"""Counts the bytes that are fetched from remote storage, for the loader that asked for them.

Loaders can share a reader, so bytes are attributed by thread. A loader sets its `Meter` while it
reads. Work that is handed to another thread takes the meter along, through `carried`.
"""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Meter:
    """A count of bytes, to which any thread may add."""

    def __init__(self) -> None:
        self.nbytes = 0


# For the threads that no loader has claimed. In a worker process, that is all of them.
_unclaimed = Meter()
current: ContextVar[Meter] = ContextVar("ladle_meter", default=_unclaimed)
_lock = threading.Lock()


def count(nbytes: int) -> None:
    with _lock:
        current.get().nbytes += nbytes


def metered(meter: Meter, work: Callable[P, T]) -> Callable[P, T]:
    """Return `work` as a function whose fetches count on `meter`, on whichever thread it runs."""

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        token = current.set(meter)
        try:
            return work(*args, **kwargs)
        finally:
            current.reset(token)

    return run


def carried(work: Callable[P, T]) -> Callable[P, T]:
    """Wrap `work` for another thread, so that its fetches count on this thread's meter."""
    return metered(current.get(), work)


def take_unclaimed() -> int:
    """Return the bytes that a worker process has fetched since the last call. Elsewhere, 0."""
    if current.get() is not _unclaimed or not _unclaimed.nbytes:
        return 0
    with _lock:
        nbytes, _unclaimed.nbytes = _unclaimed.nbytes, 0
    return nbytes


def _after_fork() -> None:
    global _lock
    _lock, _unclaimed.nbytes = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
