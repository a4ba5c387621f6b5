"""Decides which blocks to prefetch and when, from hints that announce the coming ids."""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_store import budget
from ladle.sources.upcoming import Reply, Upcoming

_UNLISTED = np.iinfo(np.int64).min
_LEAST_PIECE = 1024
_MOST_LOOKAHEAD = 2**24
# Keep at least this many bytes of used blocks. Workers read slightly out of order, and a window of
# a few small blocks would not cover that.
_LEAST_BEHIND = 2**24
# Prefetch waits until no thread can still be in the previous window: `_LAG` gathers for each thread
# beyond the first, and at most `_MOST_LAG`.
_LAG, _MOST_LAG = 8, 32


@dataclass(slots=True)
class _Entry:
    """One block in a forecast's list. Offsets in the list are counted in decoded bytes."""

    number: int
    end: int
    last_use: int  # the offset that reading has reached when the block's last row is read


class Forecast:
    """Lists the coming blocks in order of first use, and says when each is due for prefetch.

    Each `BlockStore` owns one. It is thread-safe, because the training thread adds hints while
    other threads gather. A read does not say which hint it belongs to. Instead the cache reports
    each block's first use, which shows how far along the list the reads have come.

    Attributes:
        sender: identifies the loader that sent the hints. It is None before the first hint.
        rows: the number of ids announced since the hints last restarted.
        due_at: the number of gathers after which the store should call `due`.
        room: the bytes that the store needs to hold the current window and the next.
        lookahead: how many rows ahead of the reads the hints should be.
    """

    def __init__(self, blocks: Blocks, runs: Stretches, window: int) -> None:
        """`window` is the bytes of blocks that are mixed at a time."""
        total, largest = int(blocks.nbytes.sum()), int(blocks.nbytes.max(initial=0))
        # A shuffle makes its windows equal, and each may exceed that size by part of a block.
        mixed = total // max(1, blocks.windows) if window == blocks.window else min(window, total)
        # Blocks are due up to `ahead` bytes early, and stay for `behind` bytes after first use.
        ahead = mixed + largest
        behind = max(window, min(blocks.window, _LEAST_BEHIND)) + 2 * largest
        self._nbytes, self._runs, self._ahead, self._behind = blocks.nbytes, runs, ahead, behind
        self.room = max(ahead + behind, budget(blocks._replace(window=window)))
        self._all_fit = total <= self.room
        rows = runs.total * (ahead + largest) // max(1, total)
        self.lookahead = min(rows, _MOST_LOOKAHEAD) if largest < total else 0
        # Process hints half a window at a time, so that a block's second use is not overlooked.
        self._piece = max(_LEAST_PIECE, runs.total * ahead // max(1, 2 * total))
        self._lock = threading.Lock()
        self.sender: object = None
        self._clear()

    def _clear(self) -> None:
        self.rows, self.due_at = 0, math.inf
        # A block has several entries only where the hints run on into another pass.
        self._entries: dict[int, list[_Entry]] = {}
        self._listed = self._reached = 0
        self._settled = -self._ahead  # the offset that all threads have reached
        self._not_due: deque[_Entry] = deque()
        # The blocks that were listed last. More rows of these add no entry.
        self._recent: deque[_Entry] = deque()
        self._marks = np.full(len(self._nbytes), _UNLISTED)
        # Scheduled updates: the gather count at which each applies, and the offset that the reads
        # had reached. An offset of None means that the hints have restarted.
        self._events: deque[tuple[int, int | None]] = deque()

    def expect(self, upcoming: Upcoming, gathers: int, held: int) -> Reply:
        """Add a hint. The store has served `gathers` gathers so far, and holds `held` blocks."""
        if not upcoming.anew and upcoming.sender is not self.sender:
            return Reply.AGAIN
        self._add(upcoming, gathers)
        if self._all_fit and (
            (self._marks[self._nbytes > 0] == 0).all()
            or self.rows >= self._runs.total
            or held == np.count_nonzero(self._nbytes)
        ):
            return Reply.ENOUGH
        return Reply.MORE

    def _add(self, upcoming: Upcoming, gathers: int) -> None:
        ids = upcoming.ids
        with self._lock:
            if upcoming.anew:
                self._clear()
                self.sender = upcoming.sender
                # Wait two gathers, so that a peek at one batch decodes only what it needs.
                self._schedule(gathers + 2, None)
            self.rows += len(ids)
            for start in range(0, len(ids), self._piece):
                piece = ids[start : start + self._piece]
                if self._runs.shifted(piece, self._marks).min() < 0:
                    self._list(piece)
                    if not self._events:
                        self._schedule(gathers, 0)

    def place(self, number: int) -> float:
        """Return the offset in the list of a block's next use, or infinity if it has none."""
        ends = (entry.end for entry in self._entries.get(number, ()))
        return next((end for end in ends if end > self._reached), math.inf)

    def used(self, numbers: list[int], gathers: int, threads: int) -> None:
        """Record the first use of some blocks. `gathers` and `threads` are the counts so far."""
        with self._lock:
            before = self._reached
            for end in sorted(map(self.place, numbers)):
                # Ignore a block far down the list: a read without hints has used it.
                if end <= self._reached + 2 * self._ahead:
                    self._reached = int(end)
            if self._reached > before:
                self._schedule(gathers + min(_LAG * (threads - 1), _MOST_LAG), self._reached)

    def due(self, gathers: int, in_use: Callable[[int], bool]) -> list[int]:
        """Return the blocks that are newly due for prefetch after `gathers` gathers, in order."""
        numbers = []
        with self._lock:
            while self._events and self._events[0][0] <= gathers:
                reached = self._events.popleft()[1]
                reached = self._pass_over(in_use) if reached is None else reached
                self._settled = max(self._settled, reached)
            self.due_at = self._events[0][0] if self._events else math.inf
            while self._not_due and self._not_due[0].end <= self._settled + self._ahead:
                entry = self._not_due.popleft()
                numbers += [entry.number] * (entry.end > self._reached)
        return numbers

    def wants(self, number: int) -> bool:
        """Tell whether a block is due, or is still being read."""
        # The fastest thread may be more than a window ahead of `_settled`.
        limit = max(max(self._settled, 0) + self._ahead, self._reached)
        entries = self._entries.get(number, ())
        return any(entry.end <= limit and entry.last_use >= self._settled for entry in entries)

    def _list(self, ids: Ids) -> None:
        numbers, rows = self._runs.find(ids), np.arange(len(ids))
        # If the source has more blocks than there are ids, work only on the blocks of these ids.
        if len(self._marks) > len(ids):
            blocks, numbers = np.unique(numbers, return_inverse=True)
        else:
            blocks = np.arange(len(self._marks))
        firsts, lasts = np.full(len(blocks), len(ids)), np.full(len(blocks), -1)
        np.minimum.at(firsts, numbers, rows)
        np.maximum.at(lasts, numbers, rows)
        touched = np.flatnonzero(lasts >= 0)
        new = touched[self._marks[blocks[touched]] < 0]
        new = new[np.argsort(firsts[new])]
        ends = np.cumsum(np.append(self._listed, self._nbytes[blocks[new]]))
        for number, end in zip(blocks[new].tolist(), ends[1:].tolist(), strict=True):
            entry = _Entry(number, end, end)
            earlier = [
                own for own in self._entries.get(number, [])[-2:] if own.last_use >= self._settled
            ]
            self._entries[number], self._marks[number], self._listed = [*earlier, entry], 0, end
            self._not_due.append(entry)
            self._recent.append(entry)
        last_uses = ends[firsts[new].searchsorted(lasts[touched], "right")]
        for number, last_use in zip(blocks[touched].tolist(), last_uses.tolist(), strict=True):
            entry = self._entries[number][-1]
            entry.last_use = min(last_use, entry.end + self._behind)
        while self._recent[0].end < self._listed - self._behind:
            self._marks[self._recent.popleft().number] = _UNLISTED

    def _pass_over(self, in_use: Callable[[int], bool]) -> int:
        """Skip the blocks already in use when the hints began, as `used` will not report them."""
        for entry in self._not_due:
            if entry.end > self._ahead or not in_use(entry.number):
                break
            self._reached = max(self._reached, entry.end)
        return self._reached

    def _schedule(self, gather: int, reached: int | None) -> None:
        self._events.append((gather, reached))
        self.due_at = self._events[0][0]
