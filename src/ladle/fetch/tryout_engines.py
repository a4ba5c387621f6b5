"""The two ways of reading ahead, as they run over a tryout."""

from ladle.fetch.bookmarks import Bookmarks
from ladle.fetch.buffered import Buffered
from ladle.fetch.engine import Engine
from ladle.fetch.readahead import ReadAhead
from ladle.fetch.tryout import Tryout
from ladle.fetch.user_code import is_declared, stream_code
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline


class _OverATryout(Engine):
    _pool: Tryout

    @property
    def usable(self) -> bool:
        # If processes fail to start, the tryout finds another way.
        return super().usable or self._pool.starting


class TryoutReadAhead(_OverATryout, ReadAhead):
    @property
    def holds_samples(self) -> bool:
        return self._stock.rows > 0

    def _probe(self, timeline: Timeline, step: Step) -> None:
        """Read the first step bit by bit, so that workers can share what is left of a slow one."""
        if self._pace.reads_ahead:
            super()._probe(timeline, step)
        span = step.spans[0]
        while span.positions and not self._pace.reads_ahead:
            rows = self._pace.chunk_rows()
            (piece,) = self._read(timeline, span.part(0, rows), rows, [])
            self._stock.spare.append(piece)
            self._await(piece)
            self._pace.update(step.width)
            span = span.part(rows)


class TryoutBuffered(_OverATryout, Buffered):
    def read_stream(self, marks: Bookmarks, plan: Plan, moved: bool) -> None:
        if self._tape is not None:
            return super().read_stream(marks, plan, moved)
        # An iterator that has begun on one thread may not survive a move to another. So whether
        # it gets one of its own goes by its declaration, and not by the workers.
        pace, hired = self._pace, self._pace.reads_ahead
        pace.reads_ahead = all(map(is_declared, stream_code(marks.stream)))
        try:
            return super().read_stream(marks, plan, moved)
        finally:
            pace.reads_ahead = hired
