"""Gathers a table's rows from the current shuffle window, while the next one is decoded."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_store import BlockStore, budget, without_traceback
from ladle.sources.blocks.background import Background
from ladle.sources.blocks.block_ring import ABSENT, BlockRing
from ladle.sources.blocks.forecast import Forecast
from ladle.sources.blocks.thrashing import ThrashDetector
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.upcoming import Reply, Upcoming
from ladle.sources.waiting import error_of

# Decodes the block of that number, and returns its columns.
Decode = Callable[[int], Sequence[NDArray[Any]]]


class WindowCache(BlockStore):
    """Caches and prefetches the decoded blocks of a table, for `Tabular` and `NpyReader`.

    Threads share it, and it is pickled empty. `gather` runs under a lock on any thread that reads,
    and `expect` runs on the training thread.

    Without hints of the coming ids, its `BlockRing` holds one window. With them it holds two, and
    the coming blocks are decoded on background threads. Hints only save time: a missing block is
    decoded when it is needed.

    Attributes:
        runs: the ids of each block.
    """

    def __init__(
        self, blocks: Blocks, column_types: Sequence[ColumnType], threads: int, remote: bool = False
    ) -> None:
        super().__init__(blocks, remote=remote)
        self._column_types, self._threads = column_types, threads
        self._ring = BlockRing(blocks, column_types, budget(blocks))
        self.runs = Stretches(np.diff(blocks.starts))
        # For each column, its group in the ring and its place there.
        groups = enumerate(self._ring.groups)
        places = {own: (group, at) for group, members in groups for at, own in enumerate(members)}
        self._places = [places[column] for column in range(len(places))]
        self._forecast_for(blocks.window)
        self._gathers = 0
        self._reading_threads: set[int] = set()  # the threads that have gathered
        self._damage: dict[int, FormatError] = {}
        self._thrash_detector, self._lock = ThrashDetector(blocks), threading.Lock()
        self._forget_jobs()

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowCache, (self.blocks, self._column_types, self._threads, self.remote)

    def expect(self, upcoming: Upcoming) -> Reply:
        """Take a hint. It does not wait for a gather, which may be held up by a slow read."""
        return self._forecast.expect(upcoming, self._gathers, len(self._ring.places))

    def gather(self, ids: Ids, decode: Decode) -> list[NDArray[Any]]:
        """Return the columns of `ids` in new memory."""
        if self.supplied is not None and (columns := self.supplied.take(ids)) is not None:
            return columns
        with self._lock:
            self._thrash_detector.asked += len(ids)
            self._gathers += 1
            self._reading_threads.add(threading.get_ident())
            places = self.runs.shifted(ids, self._ring.shifts)
            absent = places.item(places.argmin()) < 0  # `min` is slower
            taken = self._fetch(ids, decode) if absent else self._ring.take(places)
            if self._gathers >= self._forecast.due_at:
                with suppress(MemoryError):  # from widening the ring, which the next miss repeats
                    self._prefetch(self._current_ring(), decode)
        # Indexing an array is faster than iterating over it, which ends in an exception.
        return [taken[group][place] for group, place in self._places]

    def _resize(self, window: int) -> None:
        with self._lock:
            self._forget_jobs()
            self._forecast_for(window)
            room = self._forecast.room
            if room < self._ring.room:
                self._ring = BlockRing(self.blocks, self._column_types, room)
            else:
                self._ring = self._ring.widened(room)

    def _forecast_for(self, window: int) -> None:
        self._window, self._forecast = window, Forecast(self.blocks, self.runs, window)
        self.lookahead, self._copy_budget = self._forecast.lookahead, self._forecast.room

    def _fetch(self, ids: Ids, decode: Decode) -> list[NDArray[Any]]:
        """Take the cached rows, and then decode the rest, as many blocks at a time as fit."""
        ring, owners = self._current_ring(), self.runs.find(ids)
        parts: list[tuple[Ids, list[NDArray[Any]]]] = []
        waiting, reported = np.ones(len(ids), bool), set[int]()
        while True:
            shifts = ring.shifts[owners]
            if (rows := np.flatnonzero(waiting & (shifts != ABSENT))).size:
                parts.append((rows, ring.take(ids[rows] + shifts[rows])))
                waiting[rows] = False
            if not waiting.any():
                break
            # In order of first use, so that those which the next gather needs are the newest.
            missing = np.array(list(dict.fromkeys(owners[waiting].tolist())))
            if damaged := [number for number in missing.tolist() if number in self._damage]:
                raise without_traceback(self._damage[min(damaged)])
            # Load reserved blocks first, before new reservations evict them.
            numbers = [number for number in missing.tolist() if number in ring.places]
            if not numbers:
                nbytes = self.blocks.nbytes[missing]
                numbers = missing[np.cumsum(nbytes) - nbytes < self._window].tolist()
                self._reserve(sorted(numbers, key=self._forecast.place))
            elif self.remote and (new := [one for one in numbers if one not in reported]):
                # The previous window is finished, so prefetch the next while waiting for this one.
                reported.update(new)
                self._forecast.used(new, self._gathers, len(self._reading_threads))
                if self._gathers >= self._forecast.due_at:
                    self._prefetch(ring, decode)
                continue
            self._load(numbers, decode, reported)
        if len(parts) == 1:
            return parts[0][1]
        order = np.argsort(np.concatenate([rows for rows, _ in parts]))
        groups = zip(*(taken for _, taken in parts), strict=True)
        return [np.concatenate(group, axis=1).take(order, axis=1) for group in groups]

    def _load(self, numbers: list[int], decode: Decode, reported: set[int]) -> None:
        """Decode or await reserved blocks, and publish them. `_fetch` retries failed prefetches."""
        ring, jobs = self._ring, self._jobs
        # A needed prefetch stays queued, unless it waits behind a block that is not needed yet.
        needed, queue = set(numbers), (number for number, job in jobs.items() if not job.done())
        unbegun, later = needed.difference(jobs), dropwhile(needed.__contains__, queue)
        unbegun.update([number for number in later if number in needed and jobs[number].cancel()])
        unbegun.update([number for number in needed - unbegun if jobs[number].cancelled()])
        if len(unbegun) == len(numbers) == 1:
            jobs.pop(numbers[0], None)
            self._write(ring, decode, numbers[0])
            self._publish(numbers, reported)
            return
        for number in sorted(unbegun):
            jobs[number] = self._urgent.submit(partial(self._write, ring, decode, number))
        errors = {number: error_of(jobs[number]) for number in numbers}
        for number in numbers:
            del jobs[number]
        self._publish([number for number, error in errors.items() if error is None], reported)
        for number, error in errors.items():
            if error is not None and number in unbegun:
                raise error

    def _publish(self, numbers: list[int], reported: set[int]) -> None:
        """Make blocks readable, and report their use to the forecast unless already `reported`."""
        new = [number for number in numbers if number not in reported]
        self._forecast.used(new, self._gathers, len(self._reading_threads))
        sound = [number for number in numbers if number not in self._damage]
        for number in sound:
            self._ring.publish(number)
        for number in sound:
            self._thrash_detector.count(number)

    def _prefetch(self, ring: BlockRing, decode: Decode) -> None:
        due = dict.fromkeys(self._forecast.due(self._gathers, ring.is_published))
        numbers = [one for one in due if one not in ring.places and one not in self._damage]
        # Ignore a failure here: it comes up again when the block is needed.
        with suppress(RuntimeError, MemoryError):
            self._reserve(numbers)
            for number in numbers:
                self._jobs[number] = self._ahead.submit(partial(self._write, ring, decode, number))

    def _reserve(self, numbers: list[int]) -> None:
        """Reserve room in the ring for some blocks, by evicting the oldest blocks.

        An old block from an earlier pass may be needed again soon. If the forecast wants it, it is
        copied to the head of the ring instead of evicted. `_copy_budget` ensures that, over time,
        no more bytes are copied than are decoded.
        """
        ring, (starts, sizes, _) = self._ring, self.blocks
        rows = sum(int(starts[number + 1] - starts[number]) for number in numbers)
        nbytes, renewed = int(sizes[numbers].sum()), set()
        self._copy_budget = min(self._copy_budget + nbytes, ring.room)
        while (oldest := ring.next_eviction(rows, nbytes)) is not None:
            keep = self._copy_budget > 0 and oldest not in renewed and self._forecast.wants(oldest)
            if oldest in self._jobs:
                # Wait for a job that has begun, since it is going to write to this place.
                begun = not self._jobs[oldest].cancel()
                if begun:
                    error_of(self._jobs[oldest])
                if not (begun and keep):
                    del self._jobs[oldest]
            if keep:
                renewed.add(oldest)
                self._copy_budget -= int(sizes[oldest])
                ring.renew(oldest)
            else:
                ring.drop(oldest)
        for number in numbers:
            ring.reserve(number)

    def _write(self, ring: BlockRing, decode: Decode, number: int) -> None:
        try:
            ring.write(number, decode(number))
        except FormatError as error:
            self._damage[number] = without_traceback(error)

    def _current_ring(self) -> BlockRing:
        """Return the ring, first dropping jobs after a fork and widening it after a hint."""
        if self._pid != os.getpid():
            self._forget_jobs()
        if self._forecast.sender is not None and self._ring.room < self._forecast.room:
            self._forget_jobs()
            self._ring = self._ring.widened(self._forecast.room)
        return self._ring

    def _forget_jobs(self) -> None:
        self._jobs: dict[int, Future[None]] = {}  # by block, until it is published or dropped
        # Blocks that a gather needs have their own threads, so they never queue behind a prefetch.
        self._urgent = Background(self._threads, "ladle-decode")
        self._ahead = Background(self._threads, "ladle-prefetch")
        self._pid = os.getpid()
