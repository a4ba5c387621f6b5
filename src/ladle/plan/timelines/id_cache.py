"""Caches of ids computed ahead. An order costs far less per id when asked for many at once."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ladle._keys import Ids
from ladle.plan.span import Span

# Blocks start small, for the first batch's sake, and grow.
_FIRST_BLOCK, _BLOCK = 512, 65_536
_BLOCKS_KEPT = 4  # for the cursor and for read-ahead, on either side of the end of a pass
_MOST_RUNS = 64
_SPARSE = 8  # runs are cached if they begin at least this many of their lengths apart


class SpanCache:
    """Computes a long block that begins at a requested span, and serves later spans from it."""

    def __init__(self) -> None:
        self._size = _FIRST_BLOCK
        self._blocks: list[tuple[Span, int, Ids]] = []
        # Older blocks that somebody still holds, as the hints do with those far ahead.
        self._held: WeakValueDictionary[tuple[int, int, range], Ids] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return SpanCache, ()

    def get(self, span: Span, length: int, compute: Callable[[Span], Ids]) -> Ids:
        count = len(span.positions)
        for block, length_then, values in self._blocks:
            row = block.find(span)
            if row is not None and row + count <= values.shape[-1] and length == length_then:
                return values[..., row : row + count]
        rest = range(span.positions.start, length, span.positions.step)
        held = self._held.get((span.pass_index, length, rest))
        if held is not None and count <= held.shape[-1] <= len(rest):
            block, values = Span(span.pass_index, rest[: held.shape[-1]]), held
        else:
            block = Span(span.pass_index, rest[: max(count, self._size - self._size % count)])
            self._size = min(4 * self._size, _BLOCK)
            values = self._held[span.pass_index, length, rest] = compute(block)
        self._blocks = [(block, length, values), *self._blocks[: _BLOCKS_KEPT - 1]]
        return values[..., :count]


class RunCache:
    """Computes ids for short, evenly spaced runs of positions, and skips the gaps between them.

    One of many ranks takes such a run of each step, when the ranks have unequal shares.
    """

    def __init__(self) -> None:
        self._pass = self._last = self._start = -1
        self._spacing = 1
        self._runs: Ids = np.empty((0, 0), np.int64)

    def get(self, span: Span, length: int, at: Callable[[int, Ids], Ids]) -> Ids | None:
        """Return the ids of consecutive positions, or None if a `SpanCache` would serve better."""
        start, count = span.positions.start, len(span.positions)
        if 2 * count > _BLOCK:
            return None  # A run this long is a block by itself.
        spacing, self._last = start - self._last, start
        if span.pass_index != self._pass:
            self._pass, self._runs = span.pass_index, self._runs[:0]
            return None
        run, row = divmod(start - self._start, self._spacing)
        if 0 <= run < len(self._runs) and row + count <= self._runs.shape[1]:
            return self._runs[run, row : row + count]
        if spacing < _SPARSE * count:
            return None
        runs = max(1, min(_MOST_RUNS, _BLOCK // count, (length - start - count) // spacing + 1))
        positions = start + np.arange(runs)[:, None] * spacing + np.arange(count)
        self._runs = at(span.pass_index, positions.ravel()).reshape(runs, count)
        self._start, self._spacing = start, spacing
        return self._runs[0, :]
