"""Keeps workers busy with the steps to come, and saves their samples when the guess was wrong."""

import math
from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

from ladle._keys import Ids
from ladle.fetch.engines.chunks import Piece, Stock, first, last
from ladle.fetch.engines.lookahead import Lookahead
from ladle.fetch.engines.pooled import BOOKINGS_AT_ONCE, PooledEngine
from ladle.fetch.engines.prefetch_policy import Pace
from ladle.fetch.pipeline.tasks import Assemble, Read
from ladle.fetch.samples.columnar import Layout, Part, Slab, Table, join
from ladle.fetch.samples.spec import Recipe
from ladle.fetch.samples.stats import Meter
from ladle.fetch.transport.basics import LARGE_BYTES
from ladle.fetch.workers.job_queue import Job, Position
from ladle.fetch.workers.pool import Pool
from ladle.plan.plan import Plan
from ladle.plan.span import Span
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline


class _Booking(NamedTuple):
    """A step that is expected, and where its rows will be."""

    step: Step
    ids: Ids
    pieces: list[Piece]
    slab: Slab  # set if all the rows, and no others, go to this memory
    assembly: Job | None


class ReadAhead(PooledEngine):
    """Predicts the coming steps, splits their samples into chunks, and sends those to workers.

    For each predicted step it records which rows of which chunks that needs. After steering,
    the predictions are dropped, and the new steps claim the same rows by position.
    """

    def __init__(self, recipe: Recipe, pool: Pool, pace: Pace, meter: Meter) -> None:
        super().__init__(pool, pace, meter)
        self._assembles, self._gathers = recipe.assembles, recipe.gathers
        self._layout: Layout | None = None
        self._reset()

    @property
    def usable(self) -> bool:
        # Samples that were peeked at must not be read again, so they are handed over first.
        return self._pool.usable and not (self._pool.gives_way and not self._stock.rows)

    def position(self, step: Step) -> Position:
        return first(step.spans[0])

    def _reset(self) -> None:
        self._lookahead: Lookahead | None = None
        self._stock = Stock(self._board)
        self._bookings: deque[_Booking] = deque()
        self._version: object = None  # of the timeline by which the spare samples were read

    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        self._pace.update(step.width)
        self._board.allow(self._pace.budget, last(step.spans[-1]))
        if not self._bookings or not self._bookings[0].step.has_rows_of(step):
            self._start_over(plan, step)
        self._top_up(plan, step)
        booking = self._bookings[0]
        # The last piece first: waking once is cheaper than waking for each.
        parts = [self._await(piece) for piece in reversed(booking.pieces)][::-1]
        if booking.assembly is None:
            started = perf_counter()
            data = join(parts, booking.ids.tolist(), booking.slab, private=peek)
            self._meter.in_loop.seconds["collate"] += perf_counter() - started
        else:
            data = self._assembled(booking.assembly, step.width, peek)
        if not peek:
            self._bookings.popleft()
            for piece in booking.pieces:
                self._stock.discard(piece)
        return data, booking.ids

    def _start_over(self, plan: Plan, step: Step) -> None:
        """Throw away the batches that were foreseen, and keep their samples."""
        versions = {self._version, *(booking.step.timeline.version for booking in self._bookings)}
        if versions != {step.timeline.version}:
            # The same position may hold another sample now.
            self.forget()
        pieces = [piece for booking in self._bookings for piece in booking.pieces]
        for booking in self._bookings:
            if booking.assembly is not None:
                self._board.release(booking.assembly)
        self._bookings.clear()
        self._stock.spare = deque(
            sorted([*pieces, *self._stock.spare], key=lambda piece: first(piece.span))
        )
        if self._stock.spare and first(self._stock.spare[-1].span) < (step.spans[0].pass_index, 0):
            self._pace.rows_since_jump = 0
        if not self._pace.measured:
            self._probe(plan.timeline, step)
        self._lookahead = self.lookahead(plan)
        self._book(step)

    def _probe(self, timeline: Timeline, step: Step) -> None:
        """Read the first few samples, to learn their size, shape and cost."""
        span = step.spans[0]
        while rows := self._pace.rows_to_probe(len(span.positions)):
            pieces = self._read(timeline, span.part(0, rows), self._pace.chunk_rows(), [])
            self._stock.spare.extend(pieces)
            self._await(pieces[0])
            self._pace.update(step.width)
            span = span.part(rows)

    def _top_up(self, plan: Plan, step: Step) -> None:
        stock, bookings, wants_more = self._stock, self._bookings, self._pace.wants_more
        pass_rows = plan.timeline.samples // plan.shard.world_size
        for _ in range(BOOKINGS_AT_ONCE):
            ahead = stock.rows - (step.rows or 1), stock.chunks - 1, len(bookings) - 1
            if not wants_more(bookings[-1].step.width, *ahead, pass_rows):
                return
            if self._lookahead is None or not self._lookahead.advance(self._book):
                return

    def _book(self, step: Step) -> None:
        self._version = step.timeline.version
        ids, chunk_rows = step.ids(), self._pace.chunk_rows()
        pieces: list[Piece] = []
        slab: Slab = []
        for span in step.spans:
            while span.positions:
                found = self._stock.claim(span)
                if isinstance(found, Piece):
                    pieces.append(found)
                    span = span.part(found.rows)
                    continue
                steps = 1
                if found == step.rows and not self._stock.spare:
                    steps = min(step.repeats, chunk_rows // found)
                if steps > 1:
                    stretch = step.stretch(steps)
                    slabs = self._allocate(steps * found)
                    self._stock.spare.extend(self._read(step.timeline, stretch, chunk_rows, slabs))
                    continue
                memory = self._allocate(found)
                slab = memory if found == step.rows else []
                pieces += self._read(step.timeline, span.part(0, found), chunk_rows, memory)
                span = span.part(found)
        assembly = None
        if self._assembles:
            parts = [Part(None, piece.start, piece.start + piece.rows) for piece in pieces]
            task = Assemble(step.spans[0], ids.tolist(), parts)
            assembly = Job(task, self.position(step), [piece.chunk.job for piece in pieces])
            self._board.post(assembly)
        self._bookings.append(_Booking(step, ids, pieces, slab, assembly))

    def _allocate(self, rows: int) -> Slab:
        """Return memory for the large columns, each its own, so that none pins another."""
        slab: Slab = []
        for cell in self._layout.cells if self._layout else ():
            large = cell and rows * math.prod(cell[1]) * cell[0].itemsize >= LARGE_BYTES
            slab.append(self._pool.allocate((rows, *cell[1]), cell[0]) if cell and large else None)
        return slab

    def _read(self, timeline: Timeline, span: Span, chunk_rows: int, slab: Slab) -> list[Piece]:
        """Post the reading of a span, in chunks of near equal size."""
        ids = timeline.ids(span).tolist()
        self._pace.rows_since_jump += len(ids)
        chunks = -(-len(ids) // chunk_rows)
        pieces = []
        for number in range(chunks):
            start, stop = len(ids) * number // chunks, len(ids) * (number + 1) // chunks
            memory = [None if column is None else column[start:stop] for column in slab]
            part = span.part(start, stop)
            task = Read(*part, ids[start:stop], self._layout, memory)
            pieces.append(self._stock.add(Job(task, first(part)), part))
        return pieces

    def _await(self, piece: Piece) -> Part:
        chunk = piece.chunk
        outcome = self._pool.result(chunk.job)
        if not chunk.measured:
            chunk.measured = True
            self._pace.measure_read(outcome, chunk.rows)
            tabulated = isinstance(outcome.value, Table) and not self._gathers
            self._layout = outcome.value.layout if tabulated else None
        return Part(outcome.value, piece.start, piece.start + piece.rows)
