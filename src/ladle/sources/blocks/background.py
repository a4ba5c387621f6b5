"""Runs work on daemon threads, so that a stalled request delays neither Ctrl-C nor exit."""

import atexit
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeVar

from ladle.sources.traffic import carried

T = TypeVar("T")

# A thread that returns from Arrow while Python shuts down can abort the process. So exit waits this
# long for running work, which is enough for a block unless a request has stalled.
_EXIT_SECONDS = 2

_threads: set[threading.Thread] = set()
_exiting = threading.Event()


class Background:
    """A small thread pool on which blocks are decoded.

    Functions start in the order submitted, on daemon threads that end when the queue is empty. A
    `ThreadPoolExecutor` would hold up the interpreter's exit for as long as a request stalls.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._unstarted, self._name = threads, name
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue `work`. Raise `RuntimeError` if no thread can be started for it."""
        if _exiting.is_set():
            raise RuntimeError("Python is shutting down, so nothing more can be decoded.")
        future: Future[T] = Future()
        with self._lock:
            if self._unstarted > 0:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._unstarted -= 1
            self._waiting.append((carried(work), future))
        return future

    def _run(self) -> None:
        _threads.add(threading.current_thread())
        while True:
            with self._lock:
                if not self._waiting:
                    self._unstarted += 1
                    break
                work, future = self._waiting.popleft()
            if _exiting.is_set():
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            del work, future  # or an evicted block would stay alive
        _threads.discard(threading.current_thread())


@atexit.register
def _finish() -> None:
    _exiting.set()
    deadline = monotonic() + _EXIT_SECONDS
    for thread in _threads.copy():
        thread.join(max(0, deadline - monotonic()))
