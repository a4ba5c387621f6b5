"""Maps a function over items on daemon threads, so that Ctrl-C does not wait for them."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from ladle.sources.waiting import wait_briefly

T = TypeVar("T")
R = TypeVar("R")


def map_on_threads(
    work: Callable[[T], R], items: Sequence[T], threads: int, stopped: threading.Event | None = None
) -> list[R]:
    """Return `work(item)` for each item, or raise the error of the first that fails.

    `stopped` is set once no more results are wanted. A `ThreadPoolExecutor` would hold up Ctrl-C,
    and then the interpreter's exit, for as long as a request stalls.
    """
    stop = stopped or threading.Event()
    waiting = enumerate(items)
    outcomes: dict[int, tuple[R] | BaseException] = {}
    changed = threading.Condition()

    def run() -> None:
        for number, item in waiting:
            if stop.is_set():
                return
            outcome: tuple[R] | BaseException
            try:
                outcome = (work(item),)
            except BaseException as error:
                outcome = error
            with changed:
                outcomes[number] = outcome
                changed.notify()

    count = min(threads, len(items))
    pool = [threading.Thread(target=run, name="ladle-index", daemon=True) for _ in range(count)]
    results: list[R] = []
    try:
        for thread in pool:
            thread.start()
        for number in range(len(items)):
            with changed:
                while number not in outcomes:
                    wait_briefly(changed)
                outcome = outcomes.pop(number)
            if isinstance(outcome, BaseException):
                raise outcome
            results += outcome
    finally:
        stop.set()
    for thread in pool:
        thread.join()
    return results
