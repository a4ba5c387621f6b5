"""Lends a loader to a consumer that looks at a batch, drops its iterator, and begins again."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ladle._errors import StateError
from ladle.batch import Batch


class _Mark(NamedTuple):
    """A loader's state, and what its cursor knows of a `break` or a resume."""

    state: dict[str, Any]
    unfinished: bool
    resumed: bool


def steps_taken(loader: Any) -> int:
    """Return how many steps of its epoch come before the next batch."""
    plan = loader._cursor.next_plan()
    return int(plan.place.step - plan.start.step)


class RewindableLoader:
    """Hands out iterators, on any thread. One that took a single batch has only looked at it."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._lock = threading.Lock()
        self._turn = 0
        # The place before a look, and the place after it.
        self._look: tuple[_Mark, Any] | None = None

    def peek_batch(self) -> Batch:
        """Return the next batch, and move nothing."""
        mark = self._mark()
        batch = next(self._epochs(repeat=True))
        self._go_back(mark)
        return batch

    def batches(self, *, repeat: bool) -> Iterator[Batch]:
        """Yield one epoch, or one after another. Nothing is taken before it is asked for."""
        loader = self.loader
        with self._lock:
            self._put_back()
            turn = self._turn = self._turn + 1
            mark, at_start = self._mark(), steps_taken(loader) == 0
            batches = self._epochs(repeat)
            batch = next(batches, None)
            # Whoever takes all of an epoch may well have used it.
            if batch is not None and not (at_start and loader.epoch != batch.epoch):
                self._look = mark, loader._cursor.plan.place
        while batch is not None:
            yield batch
            with self._lock:
                if turn != self._turn:
                    raise StateError(
                        "A newer iterator over this data has begun, so this one cannot go on. "
                        "Use loader.copy() for a second loop with its own place."
                    )
                self._look = None
                batch = next(batches, None)

    def _epochs(self, repeat: bool) -> Iterator[Batch]:
        yield from self.loader.batches()
        while repeat:
            yield from self.loader.batches()

    def _mark(self) -> _Mark:
        cursor = self.loader._cursor
        return _Mark(self.loader.state_dict(), cursor._unfinished, cursor._resumed)

    def _put_back(self) -> None:
        look, self._look, cursor = self._look, None, self.loader._cursor
        if look is not None and not cursor._resumed and cursor.plan.place == look[1]:
            self._go_back(look[0])

    def _go_back(self, mark: _Mark) -> None:
        cursor = self.loader._cursor
        sizing, resized = cursor.plan.sizing, self.loader.state_dict()["size"] != mark.state["size"]
        self.loader.load_state_dict(mark.state)
        cursor._unfinished, cursor._resumed = mark.unfinished, mark.resumed
        if resized:
            cursor.resize(sizing)
