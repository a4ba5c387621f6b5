"""Copies the next batch to a GPU while the loop trains on the present one.

The copy is only a guess, and moves nothing: the engine keeps its samples, and the cursor stays.
When the step is due, the loader fetches it as it always does, so errors, counts and steering are
as without a device. The copy then stands in for the fetched data if it is of the same batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.backends import Destination
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.on_error import split_repair
from ladle.fetch.workers.job_queue import Job
from ladle.plan.step import Step


class Coming(NamedTuple):
    """A predicted step whose data can be had without waiting, and without running a user's code."""

    step: Step
    ids: Ids
    make: Callable[[], Any]  # returns the data, only to be read. Another thread calls it
    may_change: bool = False  # it is gathered from arrays that the user may yet write to


def next_gather(step: Step, gather: Callable[[Ids], Any]) -> Coming | None:
    """Return the step after `step` for arrays in memory, if it is known to be a repeat."""
    if step.repeats < 2 or not step.timeline.steady:
        return None
    step = step._replace(spans=(step.stretch(2).part(step.rows),), number=step.number + 1)
    ids = step.ids()
    return Coming(step, ids, lambda: gather(ids), may_change=True)


def assembled(step: Step, ids: Ids, assembly: Job) -> Coming | None:
    """Return a step that a worker builds whole, if the worker has succeeded."""
    outcome = assembly.outcome
    if outcome is None or isinstance(outcome.value, Failure):
        return None
    return Coming(step, ids, lambda: outcome.value)


class SentAhead:
    """One batch that the transfer's thread is copying to a device."""

    def __init__(self, coming: Coming, destination: Destination) -> None:
        self._step, self._ids, self._may_change = coming.step, coming.ids, coming.may_change
        self._device = device = destination.device()

        def send() -> tuple[Any, Any]:
            data = split_repair(coming.make())[0]
            return data if coming.may_change else None, destination.start(data, device)

        self._sent = destination.transfer.in_background(send)

    def instead_of(self, data: Any, ids: Ids, step: Step, destination: Destination) -> Any:
        """Return the copy if it is of this batch, and otherwise `data`, which is on the host."""
        if not (
            step.number == self._step.number
            and step.has_rows_of(self._step)
            and np.array_equal(ids, self._ids)
            and destination.device() == self._device
        ):
            self._sent.cancel()
            return data
        if self._sent.exception() is not None:
            return data  # The caller copies it now, and raises the error if that comes again.
        early, moving = self._sent.result()
        moved = moving.finish()
        if not self._may_change:
            return moved
        pairs = zip(_trees.leaves(early), _trees.leaves(moved), strict=True)

        def newest(column: Any) -> Any:
            before, copy = next(pairs)
            return copy if _same_bytes(before, column) else column

        return _trees.map_leaves(newest, data)


def _same_bytes(left: Any, right: Any) -> bool:
    """Compare numeric arrays bit by bit, so that a NaN equals itself. Nothing else is equal."""
    if type(left) is not np.ndarray or type(right) is not np.ndarray:
        return False
    if left.dtype != right.dtype or left.shape != right.shape or left.dtype.kind not in "biufcV":
        return False
    if left.dtype.names or not left.size:
        return False
    word = np.uint8 if left.nbytes % 8 else np.uint64
    one, other = (each.ravel().view(np.uint8).view(word) for each in (left, right))
    return np.array_equal(one, other)
