"""Lets an adapter inspect a batch, or run a validation, without moving the loader.

A loop that takes a single batch and asks for no second has only *looked*. The cursor remembers
where such a loop began, and an adapter goes back there before it begins its own loop.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from ladle._warnings import warn
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.plan.step import Step
from ladle.steering.loader_view import view_of

# So many looks in a row are surely a training loop that never moves on.
_SUSPICIOUS_LOOKS = 100
_looks_in_a_row: weakref.WeakKeyDictionary[Loader, int] = weakref.WeakKeyDictionary()


class AdapterLoop:
    """Iterates as `loader.batches()` does, but from before any look.

    Args:
        free: how many times it may be asked for a batch and still be only a look.
        repeat: go on from epoch to epoch without end.
    """

    def __init__(self, loader: Loader, *, free: float = 1, repeat: bool = False) -> None:
        self._loader, self._view = loader, view_of(loader)
        self._free, self._repeat, self._asked = free, repeat, 0
        self._batches: Iterator[Batch] | None = None
        self._step: Step | None = None  # the latest that the cursor planned for this loop

    def __iter__(self) -> Self:
        return self

    def begin(self) -> Iterator[Batch]:
        """Go back to before any look, unless this loop has begun already."""
        if self._batches is None:
            self._view.undo_look()
            self._batches = self._loader.batches()
        return self._batches

    def __next__(self) -> Batch:
        batch = next(self.begin(), None)
        self._asked += 1
        while batch is None and self._repeat:
            self._mark()
            self._batches = self._loader.batches()
            batch = next(self._batches, None)
            self._mark()
        if self._asked <= self._free + 1:
            self._mark()
            if self._asked <= 2:
                self._count_looks()
        if batch is None:
            raise StopIteration
        return batch

    def close(self) -> None:
        """If this loop has only looked, and no other has run since, put its batches back now."""
        if 0 < self._asked <= self._free and self._view.last_step is self._step:
            self._view.undo_look()

    def _mark(self) -> None:
        self._step = self._view.last_step
        self._view.mark_look(self._asked <= self._free)

    def _count_looks(self) -> None:
        count = _looks_in_a_row.pop(self._loader, 0) + 1
        if self._asked == self._free == 1:
            _looks_in_a_row[self._loader] = count
            if count == _SUSPICIOUS_LOOKS:
                warn(
                    f"{count} iterators in a row have each taken a single batch. That is only a "
                    "look, so each of them got the same batch. To move on, keep one iterator and "
                    "call next on that."
                )


def peek_batch(loader: Loader) -> Batch:
    """Return the batch that an adapter's next loop begins with, and move nothing."""
    view = view_of(loader)
    view.undo_look()
    delivered, before = view.collector.samples, view.checkpoint()
    batch = next(AdapterLoop(loader, free=0, repeat=True))
    view.rewind(before)
    view.collector.samples = delivered
    return batch


def rewind(loader: Loader) -> None:
    """Go to the start of epoch 0."""
    if view_of(loader).just_resumed and loader.epoch == 0:
        # `set_epoch` would keep the place of a state that was loaded in that epoch.
        loader.set_epoch(1)
    loader.set_epoch(0)


def at_the_start(loader: Loader) -> Loader:
    """Return a loader that stands before its first batch. If this one has moved on, a copy."""
    plan = view_of(loader).plan
    if plan.epoch == plan.place.step == 0:
        return loader
    rewind(copy := loader.copy())
    return copy


@contextmanager
def first_epoch(loader: Loader) -> Iterator[Loader]:
    """Lend a loader for a run through epoch 0, after which this one stands where it stood."""
    own = at_the_start(loader)
    try:
        yield own
    finally:
        if own is loader:
            loader.set_epoch(0)
        else:
            own.close()


def batches_of_a_copy(loader: Loader, *, from_the_start: bool = False) -> Iterator[Batch]:
    """Yield the rest of an epoch, or all of epoch 0, to someone who must not disturb a trainer."""
    with loader.copy() as copy:
        if from_the_start:
            rewind(copy)
        yield from copy.batches()
