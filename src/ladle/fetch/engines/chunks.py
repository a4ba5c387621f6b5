"""Tracks prefetched chunks by position, so that any batch can claim their rows."""

from collections import deque
from typing import NamedTuple

from ladle.fetch.workers.job_queue import Job, JobQueue, Position
from ladle.plan.span import Span


class Chunk:
    """The samples that one read job covers. `wanted` counts the rows not yet discarded."""

    __slots__ = ("job", "measured", "rows", "wanted")

    def __init__(self, job: Job, rows: int) -> None:
        self.job = job
        self.rows = self.wanted = rows
        self.measured = False


class ChunkSlice(NamedTuple):
    """Consecutive rows of a chunk. They begin at row `start`, and hold the positions `span`."""

    chunk: Chunk
    start: int
    span: Span

    @property
    def rows(self) -> int:
        return len(self.span.positions)

    def part(self, start: int, stop: int | None = None) -> "ChunkSlice":
        return ChunkSlice(self.chunk, self.start + start, self.span.part(start, stop))


def first(span: Span) -> Position:
    return span.pass_index, span.positions[0]


def last(span: Span) -> Position:
    return span.pass_index, span.positions[-1]


class ChunkStore:
    """The chunks that a `PrefetchEngine` is reading or holding. Only the training thread uses it.

    Attributes:
        spare: the slices that no scheduled step has claimed.
        chunks: how many chunks still have wanted rows.
        rows: how many rows are still wanted, whether spare or claimed.
    """

    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self.spare: deque[ChunkSlice] = deque()  # in order of position
        self.chunks = self.rows = 0

    def add(self, job: Job, span: Span) -> ChunkSlice:
        """Post a read job, and return a slice of its whole chunk."""
        self.chunks += 1
        self.rows += len(span.positions)
        self._queue.post(job)
        return ChunkSlice(Chunk(job, len(span.positions)), 0, span)

    def discard(self, chunk_slice: ChunkSlice) -> None:
        """Drop rows that were delivered or skipped. The user may modify delivered rows."""
        chunk = chunk_slice.chunk
        chunk.wanted -= chunk_slice.rows
        self.rows -= chunk_slice.rows
        if not chunk.wanted:
            self.chunks -= 1
            self._queue.release(chunk.job)

    def claim(self, span: Span) -> ChunkSlice | int:
        """Take the spare slice with which `span` begins, discarding spare rows before it.

        If there is none, return how many rows of `span` must be read before the first spare one.
        """
        while self.spare:
            head = self.spare[0]
            if first(head.span) > last(span):
                break
            skipped = head.span.find(span)
            if skipped is None and (missing := span.find(head.span)) is not None:
                return missing
            self.spare.popleft()
            if skipped is None:
                self.discard(head)
                continue
            stop = skipped + len(span.positions)
            if skipped:
                self.discard(head.part(0, skipped))
            if stop < head.rows:
                self.spare.appendleft(head.part(stop))
            return head.part(skipped, stop)
        return len(span.positions)
