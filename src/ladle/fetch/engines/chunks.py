"""Samples on their way, found again by position, whichever batch they end up in."""

from collections import deque
from typing import NamedTuple

from ladle.fetch.workers.job_queue import Job, JobQueue, Position
from ladle.plan.span import Span


class Chunk:
    """One read job, and how many of its rows somebody may still want."""

    __slots__ = ("job", "measured", "rows", "wanted")

    def __init__(self, job: Job, rows: int) -> None:
        self.job = job
        self.rows = self.wanted = rows
        self.measured = False


class ChunkSlice(NamedTuple):
    """The rows of a chunk from `start` on, which hold the positions `span`."""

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
    """Counts the rows being read or held, and keeps those that no batch has claimed."""

    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self.spare: deque[ChunkSlice] = deque()  # in order of position
        self.chunks = self.rows = 0

    def add(self, job: Job, span: Span) -> ChunkSlice:
        self.chunks += 1
        self.rows += len(span.positions)
        self._queue.post(job)
        return ChunkSlice(Chunk(job, len(span.positions)), 0, span)

    def discard(self, chunk_slice: ChunkSlice) -> None:
        """Forget rows that were delivered or passed over. Once delivered they may be changed."""
        chunk = chunk_slice.chunk
        chunk.wanted -= chunk_slice.rows
        self.rows -= chunk_slice.rows
        if not chunk.wanted:
            self.chunks -= 1
            self._queue.release(chunk.job)

    def claim(self, span: Span) -> ChunkSlice | int:
        """Take the spare rows with which `span` begins, or count the rows to read before any."""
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
