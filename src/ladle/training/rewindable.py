"""A loader for a consumer that looks at a batch, drops its iterator, and begins again."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ladle._errors import StateError
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.loader_view import view_of

if TYPE_CHECKING:
    from ladle.steering.loader_view import LoaderCheckpoint


class RewindableLoader:
    """Hands out iterators, on any thread. One that took a single batch has only looked at it."""

    def __init__(self, loader: Loader) -> None:
        self.loader, self._view = loader, view_of(loader)
        self._lock = threading.Lock()
        self._turn = 0
        # The checkpoint before a single batch was taken, and the place after that batch.
        self._peek: tuple[LoaderCheckpoint, Any] | None = None

    def peek_batch(self) -> Batch:
        """Return the next batch, and move nothing."""
        before = self._view.checkpoint()
        batch = next(self._epochs(repeat=True))
        self._view.rewind(before)
        return batch

    def batches(self, *, repeat: bool) -> Iterator[Batch]:
        """Yield one epoch, or one after another. Nothing is taken before it is asked for."""
        loader = self.loader
        with self._lock:
            self._undo_peek()
            turn = self._turn = self._turn + 1
            before, at_start = self._view.checkpoint(), self._view.steps_taken() == 0
            batches = self._epochs(repeat)
            batch = next(batches, None)
            # Whoever takes all of an epoch may well have used it.
            if batch is not None and not (at_start and loader.epoch != batch.epoch):
                self._peek = before, self._view.plan.place
        while batch is not None:
            yield batch
            with self._lock:
                if turn != self._turn:
                    raise StateError(
                        "A newer iterator over this data has begun, so this one cannot go on. "
                        "Use loader.copy() for a second loop with its own place."
                    )
                self._peek = None
                batch = next(batches, None)

    def _epochs(self, repeat: bool) -> Iterator[Batch]:
        yield from self.loader.batches()
        while repeat:
            yield from self.loader.batches()

    def _undo_peek(self) -> None:
        peek, self._peek, view = self._peek, None, self._view
        if peek is not None:
            before, after = peek
            if not view.just_resumed and view.plan.place == after:
                view.rewind(before)
