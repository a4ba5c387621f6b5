"""Measures what a sample costs, and how much of that is waiting, computing, or holding the GIL."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_NAP_SECONDS = 1e-4
# A nap that ends later than this has waited for the GIL.
_LATE_SECONDS = 3e-4
# Watching the GIL takes a thread, which is not worth starting for less work than this.
_WATCHED_SECONDS = 3e-4
_FEWEST = 2
# A single task that takes this long is evidence enough: it cannot be a chance pause.
_TELLING_SECONDS = 0.5


class Cost(NamedTuple):
    """The seconds that some work took on one thread: in total, on a core, and holding the GIL."""

    seconds: float
    cpu: float
    gil: float

    def less(self, python_seconds: float) -> "Cost":
        """Subtract time spent in pure Python, which counts in all three fields."""
        return Cost(*(max(0.0, value - python_seconds) for value in self))


class CostMeter:
    """Times tasks on the calling thread, and estimates the cost of one row.

    Timings are kept by kind of task, such as reading or assembling. `AutoPool` and the profiler use
    the estimate to choose workers.
    """

    def __init__(self) -> None:
        self._pieces: dict[Hashable, list[tuple[int, Cost]]] = {}
        self._watches = True

    def run(self, work: Callable[[], T]) -> tuple[T, Cost]:
        """Do some work on this thread, and return its result and its cost."""
        sentinel = _GilProbe() if self._watches else None
        try:
            queued, cpu, started = _queued_seconds(), _cpu_seconds(), time.perf_counter()
            result = work()
            elapsed, cpu = time.perf_counter() - started, _cpu_seconds() - cpu
            # Leave out time spent waiting for a core. It would look like waiting for storage, and
            # so wrongly suggest more workers.
            seconds = max(cpu, elapsed - (_queued_seconds() - queued))
        finally:
            held = 1.0 if sentinel is None else sentinel.stop()
        self._watches = seconds > _WATCHED_SECONDS
        return result, Cost(seconds, cpu, min(cpu, held * seconds))

    def add(self, kind: Hashable, rows: int, cost: Cost) -> None:
        self._pieces.setdefault(kind, []).append((rows, cost))

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def has_seen(self, seconds: float) -> bool:
        """Tell whether `seconds` of typical work have been timed, in enough tasks to trust."""
        later = [pieces[1:] for pieces in self._pieces.values()]
        if any(cost.seconds >= max(seconds, _TELLING_SECONDS) for own in later for _, cost in own):
            return True
        typical = [piece for own in later if len(own) >= _FEWEST for piece in _typical(own)]
        return sum(cost.seconds for _, cost in typical) >= seconds

    def row_cost(self) -> Cost:
        """Return the cost of one row, added over the kinds of work."""
        total = [0.0, 0.0, 0.0]
        for pieces in self._pieces.values():
            # Skip the first task of each kind, which pays for imports and for opening files.
            pieces = _typical(pieces[1:] or pieces)
            rows = sum(own for own, _ in pieces)
            for field in range(len(total)):
                total[field] += sum(cost[field] for _, cost in pieces) / rows
        return Cost(*total)


def _typical(pieces: list[tuple[int, Cost]]) -> list[tuple[int, Cost]]:
    """Leave out the slowest of several timings, which may include a garbage collection."""
    ranked = sorted(pieces, key=lambda piece: piece[1].seconds / piece[0])
    return ranked[:-1] if len(ranked) >= _FEWEST else ranked


class _GilProbe:
    """A thread that measures GIL use by short sleeps. It wakes on time only if the GIL is free."""

    def __init__(self) -> None:
        self._held, self._stopped = 1.0, False
        self._thread = threading.Thread(target=self._watch, name="ladle-cost-meter", daemon=True)
        self._thread.start()

    def stop(self) -> float:
        """Return the share of the time for which the GIL was held."""
        self._stopped = True
        self._thread.join()
        return self._held

    def _watch(self) -> None:
        began = last = time.perf_counter()
        free = 0.0
        while True:
            time.sleep(_NAP_SECONDS)
            now = time.perf_counter()
            if self._stopped:
                break
            free, last = free + min(now - last, _LATE_SECONDS), now
        # Leave out the time in which this thread had no core, and so observed nothing. If that was
        # most of the time, the GIL counts as held: processes suit either kind of work, and threads
        # do not.
        watched = max(now - began - _queued_seconds(), (now - began) / 4)
        self._held = max(0.0, 1 - free / watched) if free else 1.0


def _cpu_seconds() -> float:
    """Return the CPU time of this thread, plus that of child programs such as ffmpeg."""
    if os.name != "posix":
        return time.thread_time()
    import resource

    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


def _queued_seconds() -> float:
    """Return how long this thread has waited for a core. Only Linux reports it: elsewhere, 0."""
    with (
        suppress(OSError, ValueError, IndexError),
        open("/proc/thread-self/schedstat", "rb") as file,
    ):
        return int(file.read().split()[1]) / 1e9
    return 0.0
