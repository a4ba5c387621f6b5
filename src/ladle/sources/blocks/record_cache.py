"""Keeps the blocks of record files, and fetches the coming ones in the background."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_store import BlockStore, budget, without_traceback
from ladle.sources.blocks.background import Background
from ladle.sources.blocks.forecast import Forecast
from ladle.sources.blocks.thrashing import ThrashDetector
from ladle.sources.upcoming import Reply, Upcoming
from ladle.sources.waiting import error_of

T = TypeVar("T")

# For each of its threads, a loader has up to this many reads under way or waiting to be delivered.
# So the other threads can get that far ahead of one that is held up.
_READS_A_THREAD = 3


@dataclass(slots=True)
class _Kept(Generic[T]):
    """A cache entry: the job that decodes a block, and whether a read has used the block yet."""

    job: Future[T | FormatError]
    used: bool

    @property
    def failed(self) -> bool:
        return self.job.done() and (self.job.cancelled() or self.job.exception() is not None)


class RecordCache(BlockStore, Generic[T]):
    """A least-recently-used cache of decoded blocks, which `RecordFiles` reads through.

    It is thread-safe, and is pickled empty. `decode(number)` runs on background threads, several at
    a time. If it raises `FormatError`, the error is cached like a block, so asking again is cheap.

    Without hints of the coming ids, the cache holds one window. With hints it holds two, and
    prefetches. It also counts each block's announced rows that are still unread. Threads read out
    of order, and this count keeps a block in the cache for a thread that lags.
    """

    def __init__(self, blocks: Blocks, threads: int, remote: bool = False) -> None:
        super().__init__(blocks, remote=remote)
        self._threads, self._runs = threads, Stretches(np.diff(blocks.starts))
        self._kept: OrderedDict[int, _Kept[T]] = OrderedDict()
        self._kept_bytes = self._gathers = self._pid = self._largest_read = 0
        self._unread = np.zeros(len(blocks.nbytes), np.int64)
        self._row_bytes = int(blocks.nbytes.sum()) // max(1, self._runs.total)
        self._reading_threads: set[int] = set()
        self._thrash_detector, self._lock = ThrashDetector(blocks), threading.Lock()
        self._resize(blocks.window)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordCache, (self.blocks, self._threads, self.remote)

    def expect(self, upcoming: Upcoming) -> Reply:
        reply = self._forecast.expect(upcoming, self._gathers, len(self._kept))
        if reply is not Reply.AGAIN:
            numbers = self._runs.find(upcoming.ids)
            with self._lock:
                if upcoming.anew:
                    self._unread[:] = 0
                np.add.at(self._unread, numbers, 1)
        return reply

    def divide(self, ids: Ids, decode: Callable[[int], T]) -> Iterator[tuple[T, Ids, Ids]]:
        """Yield each block that `ids` touch, with those ids' indexes in `ids` and in the block."""
        with self._lock:
            self._begin(len(ids))
            # Cached blocks come first, before new ones evict them. The rest come in order of use.
            wanted = sorted(
                self._runs.divide(ids), key=lambda one: (one[0] not in self._kept, one[1][0])
            )
        while wanted:
            jobs = self._jobs_for({number: len(rows) for number, rows, _ in wanted}, decode)
            for job, (_, rows, own) in zip(jobs, wanted, strict=False):
                if not job.done():
                    error_of(job)
                if isinstance(block := job.result(), FormatError):
                    raise without_traceback(block)
                yield block, rows, own
            del wanted[: len(jobs)]

    def _begin(self, rows: int) -> None:
        """Count a read. After a fork, drop the jobs whose threads are gone."""
        self._thrash_detector.asked += rows
        self._gathers += 1
        self._largest_read = max(self._largest_read, rows * self._row_bytes)
        self._reading_threads.add(threading.get_ident())
        if self._pid != os.getpid():
            self._pid = os.getpid()
            # Blocks that a read needs have their own threads, so they never wait for a prefetch.
            self._urgent = Background(self._threads, "ladle-decode")
            self._ahead = Background(self._threads, "ladle-prefetch")
            for number in [number for number, kept in self._kept.items() if not kept.job.done()]:
                self._drop(number)

    def _jobs_for(
        self, wanted: dict[int, int], decode: Callable[[int], T]
    ) -> list[Future[T | FormatError]]:
        """Return decoding jobs for the first blocks of `wanted`, as many as fit in one window.

        `wanted` maps each block to the number of rows that will be read from it.
        """
        jobs, first_used, room = [], [], self._window
        with self._lock:
            for number, rows in wanted.items():
                kept = self._kept.get(number)
                if kept is None and room <= 0:
                    break
                if kept is None or not kept.used:
                    first_used.append(number)
                if kept is None or kept.failed or (not kept.used and kept.job.cancel()):
                    kept = self._start(number, decode, self._urgent)
                kept.used = True
                self._unread[number] -= rows
                self._kept.move_to_end(number)
                jobs.append(kept.job)
                room -= self.blocks.nbytes.item(number)
            if first_used:
                self._forecast.used(first_used, self._gathers, len(self._reading_threads))
            if self._gathers >= self._forecast.due_at:
                # Ignore a failure here: it comes up again when the block is needed.
                with suppress(RuntimeError):
                    self._prefetch(decode)
            self._evict(list(wanted)[: len(jobs)])
            for number in first_used:
                self._thrash_detector.count(number)
        return jobs

    def _prefetch(self, decode: Callable[[int], T]) -> None:
        kept = self._kept
        for number in self._forecast.due(self._gathers, lambda one: one in kept and kept[one].used):
            if number not in kept and self.blocks.nbytes[number]:
                self._start(number, decode, self._ahead)

    def _start(self, number: int, decode: Callable[[int], T], threads: Background) -> _Kept[T]:
        kept = _Kept(threads.submit(partial(_decoded, decode, number)), used=False)
        if number not in self._kept:
            self._kept_bytes += self.blocks.nbytes.item(number)
        self._kept[number] = kept
        return kept

    def _evict(self, in_use: list[int]) -> None:
        """Evict blocks until the rest fit, least recently used first.

        Blocks with no unread announced rows go first, and blocks that the forecast wants go last.
        """
        forecast = self._forecast
        room = self._unhinted_room if forecast.sender is None else forecast.room
        if self._kept_bytes <= room:
            return
        # A read that crosses into the next window is the last to use some blocks. The next read
        # drops those, so they must not push out the blocks that have been prefetched.
        if forecast.sender is not None:
            room += sum(self.blocks.nbytes.item(one) for one in in_use if not forecast.wants(one))
        threads = min(len(self._reading_threads), threading.active_count())
        lag = _READS_A_THREAD * threads * self._largest_read if threads > 1 else 0
        needed, unread = set(in_use), self._unread
        others = (one for one in self._kept if one not in needed)
        for number in sorted(others, key=lambda one: (unread.item(one) != 0, forecast.wants(one))):
            if self._kept_bytes <= room + (lag if unread.item(number) > 0 else 0):
                return
            if not self._kept[number].used:
                self._kept[number].job.cancel()
            self._drop(number)

    def _drop(self, number: int) -> None:
        del self._kept[number]
        self._kept_bytes -= self.blocks.nbytes.item(number)

    def _resize(self, window: int) -> None:
        with self._lock:
            self._window, self._forecast = window, Forecast(self.blocks, self._runs, window)
            self._unhinted_room = budget(self.blocks._replace(window=window))
            self.lookahead = self._forecast.lookahead


def _decoded(decode: Callable[[int], T], number: int) -> T | FormatError:
    try:
        return decode(number)
    except FormatError as error:
        return without_traceback(error)
