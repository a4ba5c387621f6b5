"""Times loops, and abandons any that run past the deadline."""

import threading
from collections.abc import Callable
from contextlib import closing
from time import perf_counter
from typing import Any, TypeVar

from ladle._errors import LadleError
from ladle.fetch.auto.cost_meter import CostMeter
from ladle.fetch.samples.failure import Failure
from ladle.profiling.clones import LoaderClone

T = TypeVar("T")

_WARM_UP = 0.4  # of a trial's time
MEASURED_BATCHES = 32
_GRACE_SECONDS = 0.5
# The seconds to wait for an essential measurement, even if the profile's time limit is shorter.
PATIENCE = 10.0


class OutOfTime(LadleError):
    """A trial did not finish before the profile's deadline."""


class TimeLimit:
    """Runs work on a thread, and abandons the thread if it has not ended by the deadline."""

    def __init__(self, seconds: float) -> None:
        self.deadline = perf_counter() + seconds
        self.on_a_thread = True
        self._patient_until = perf_counter() + PATIENCE

    @property
    def left(self) -> float:
        return self.deadline - perf_counter()

    def run(
        self,
        work: Callable[[], T],
        clone: LoaderClone | None = None,
        *,
        needed: Callable[[], bool] = bool,
    ) -> T:
        """Return the result of `work`, or raise `OutOfTime`. The clone is closed in either case.

        While `needed()` is true, the work may overrun the deadline, until `PATIENCE` runs out.
        """
        results: list[T] = []
        errors: list[BaseException] = []

        def attempt() -> None:
            try:
                if clone is None:
                    results.append(work())
                else:
                    with closing(clone.fetcher):
                        results.append(work())
            except BaseException as error:
                errors.append(error)

        if self.on_a_thread:
            thread = threading.Thread(target=attempt, name="ladle-profile", daemon=True)
            thread.start()
            try:
                thread.join(max(self.left, 0))
                while thread.is_alive() and needed() and perf_counter() < self._patient_until:
                    thread.join(0.05)
            finally:
                if thread.is_alive() and clone is not None:
                    clone.stop(Failure(OutOfTime("out of time")))
                thread.join(_GRACE_SECONDS)
        else:
            attempt()
        if results:
            return results[0]
        raise errors[0] if errors else OutOfTime("out of time")


def measured(clone: LoaderClone, cost_meter: CostMeter) -> Any:
    """Take a batch, and add its cost to the cost meter."""
    before = clone.samples
    data, cost = cost_meter.run(clone.next)
    cost_meter.add("batch", max(1, clone.samples - before), cost)
    return data


def probe(clone: LoaderClone, cost_meter: CostMeter, most_rows: int, seconds: float) -> None:
    """Take ever larger batches, from one row up, for about `seconds`."""
    measured(clone, cost_meter)
    ends, rows = perf_counter() + seconds, 1
    while True:
        measured(clone, cost_meter)
        rows *= 2
        if rows > most_rows or perf_counter() + rows * cost_meter.row_cost().seconds > ends:
            return
        clone.resize(rows)


def steady_rate(
    take: Callable[[], int], seconds: float, ready: Callable[[], bool] = lambda: True
) -> tuple[float, float]:
    """Return the samples a second once a loop is `ready`, and the seconds to its first batch.

    `take` takes a batch, and returns its rows.
    """
    began = perf_counter()
    total = take()
    first = perf_counter() - began
    while not ready():
        total += take()
    warm = perf_counter() + _WARM_UP * seconds
    while (started := perf_counter()) < warm:
        total += take()
    samples = take()
    while (now := perf_counter()) - started < (1 - _WARM_UP) * seconds:
        samples += take()
    # Many workers deliver in waves, and the timed part may have fallen between two of them.
    return max(samples / (now - started), (total + samples) / (now - began)), first


def clone_rate(clone: LoaderClone, seconds: float, patience: float) -> tuple[float, float, str]:
    """Return a clone's `steady_rate` and a note. Its workers get `patience` seconds to start."""
    ends, started = perf_counter() + patience, False

    def ready() -> bool:
        nonlocal started
        started = clone.fetcher.all_started
        return started or perf_counter() > ends

    figures = steady_rate(clone.take, seconds, ready)
    return *figures, "" if started else "timed before all had started."


def warm_up(clone: LoaderClone, cost_meter: CostMeter, seconds: float) -> tuple[Any, float]:
    """Measure some batches. Return the first, and the seconds that it took."""
    began = perf_counter()
    data = measured(clone, cost_meter)
    first = perf_counter() - began
    for _ in range(MEASURED_BATCHES):
        measured(clone, cost_meter)
        if perf_counter() - began > seconds:
            break
    return data, first
