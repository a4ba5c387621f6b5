"""Ids worked out ahead, since an order costs far less for each of many."""

from collections.abc import Callable

import numpy as np

from ladle._keys import Ids
from ladle.plan.span import Span

# Blocks start small, for the first batch's sake, and grow.
_FIRST_BLOCK, _BLOCK = 512, 65_536
_BLOCKS_KEPT = 4  # for the cursor and for read-ahead, on either side of the end of a pass
_TEETH, _SPARSE = 64, 8


class SpanCache:
    """Values for long spans, each of which goes on from a span that was asked for."""

    def __init__(self) -> None:
        self._size = _FIRST_BLOCK
        self._blocks: list[tuple[Span, int, Ids]] = []

    def get(self, span: Span, length: int, compute: Callable[[Span], Ids]) -> Ids:
        count = len(span.positions)
        for block, length_then, values in self._blocks:
            row = block.find(span)
            if row is not None and row + count <= values.shape[-1] and length == length_then:
                return values[..., row : row + count]
        rest = range(span.positions.start, length, span.positions.step)
        block = Span(span.pass_index, rest[: max(count, self._size - self._size % count)])
        self._size = min(4 * self._size, _BLOCK)
        values = compute(block)
        self._blocks = [(block, length, values), *self._blocks[: _BLOCKS_KEPT - 1]]
        return values[..., :count]


class RunCache:
    """Ids for short runs at equal, long distances: what one of many ranks takes of each step."""

    def __init__(self) -> None:
        self._pass = self._last = self._start = -1
        self._pitch = 1
        self._teeth: Ids = np.empty((0, 0), np.int64)

    def get(self, span: Span, length: int, at: Callable[[int, Ids], Ids]) -> Ids | None:
        """Return the ids of consecutive positions, or None if they lie near the last ones."""
        start, count = span.positions.start, len(span.positions)
        pitch, self._last = start - self._last, start
        if span.pass_index != self._pass:
            self._pass, self._teeth = span.pass_index, self._teeth[:0]
            return None
        tooth, row = divmod(start - self._start, self._pitch)
        if 0 <= tooth < len(self._teeth) and row + count <= self._teeth.shape[1]:
            return self._teeth[tooth, row : row + count]
        if pitch < _SPARSE * count:
            return None
        teeth = max(1, min(_TEETH, _BLOCK // count, (length - start - count) // pitch + 1))
        positions = start + np.arange(teeth)[:, None] * pitch + np.arange(count)
        self._teeth = at(span.pass_index, positions.ravel()).reshape(teeth, count)
        self._start, self._pitch = start, pitch
        return self._teeth[0, :]
