"""The passes of an order, laid end to end."""

import zlib
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ladle._checks import whole
from ladle._keys import Ids
from ladle.orders.protocol import Order, PassInfo

# An order costs far less per id in bulk. Blocks start small, for the first batch's sake, and grow.
_FIRST_BLOCK, _BLOCK = 512, 65_536
_PASSES_KEPT = 4


class Span(NamedTuple):
    """Evenly spaced positions within one pass."""

    pass_index: int
    positions: range

    def part(self, start: int, stop: int | None = None) -> "Span":
        return Span(self.pass_index, self.positions[start:stop])

    def find(self, other: "Span") -> int | None:
        """Return the row of this span at which `other` begins, if they run together from there."""
        mine, theirs = self.positions, other.positions
        if self.pass_index == other.pass_index and mine.step == theirs.step and theirs[0] in mine:
            return mine.index(theirs[0])
        return None


class Timeline:
    """Does arithmetic across passes, and turns spans into ids."""

    def __init__(self, order: Order, samples: int, seed: int) -> None:
        self.order, self.samples, self.seed = order, samples, seed
        self._measure = getattr(order, "length", None)
        self._lengths: dict[int, int] = {}
        self._block = _FIRST_BLOCK
        self._blocks: dict[int, tuple[Span, Ids]] = {}

    def length(self, pass_index: int) -> int:
        if self._measure is None:
            return self.samples
        if pass_index not in self._lengths:
            length = self._measure(PassInfo(self.samples, self.seed, pass_index))
            name = f"The length of pass {pass_index} of {type(self.order).__name__}"
            self._lengths[pass_index] = whole(name, length)
        return self._lengths[pass_index]

    def between(self, first: int, last: int) -> int:
        """Return the number of positions from the start of one pass to the start of another."""
        if self._measure is None:
            return (last - first) * self.samples
        return sum(map(self.length, range(first, last)))

    def locate(self, pass_index: int, position: int) -> tuple[int, int]:
        """Carry a position beyond the end of its pass into the pass where it falls."""
        if self._measure is None:
            return pass_index + position // self.samples, position % self.samples
        while position >= self.length(pass_index):
            position -= self.length(pass_index)
            pass_index += 1
        return pass_index, position

    def ids(self, span: Span) -> Ids:
        """Return the ids of a span, as a view that the caller must not write to."""
        count = len(span.positions)
        if span.pass_index in self._blocks:
            block, ids = self._blocks[span.pass_index]
            row = block.find(span)
            if row is not None and row + count <= len(ids):
                return ids[row : row + count]
        rest = range(span.positions.start, self.length(span.pass_index), span.positions.step)
        block = Span(span.pass_index, rest[: max(count, self._block - self._block % count)])
        self._block = min(4 * self._block, _BLOCK)
        ids = self._ask(block)
        kept = [item for item in self._blocks.items() if item[0] != span.pass_index]
        self._blocks = dict([*kept[1 - _PASSES_KEPT :], (span.pass_index, (block, ids))])
        return ids[:count]

    @cached_property
    def fingerprint(self) -> int:
        """Identify the order by how its first two passes begin, and by their lengths."""
        words = []
        for pass_index in (0, 1):
            length = self.length(pass_index)
            words += [length, *self._ask(Span(pass_index, range(min(length, 16))))]
        return zlib.crc32(np.array(words, "<i8").tobytes())

    def _ask(self, span: Span) -> Ids:
        wanted = span.positions
        positions = np.arange(0, len(wanted) * wanted.step, wanted.step, dtype=np.int64)
        positions += wanted.start
        this_pass = PassInfo(self.samples, self.seed, span.pass_index)
        ids = np.asarray(self.order.ids(positions, this_pass))
        name = type(self.order).__name__
        if ids.shape != (len(wanted),) or ids.dtype.kind not in "iu":
            raise ValueError(
                f"{name}.ids returned {ids.dtype} of shape {ids.shape} for {len(wanted)} "
                "positions. Return one integer for each position."
            )
        low, high = ids.min(), ids.max()
        if low < 0 or high >= self.samples:
            raise ValueError(
                f"{name}.ids returned the id {low if low < 0 else high}. "
                f"Return ids from 0 to {self.samples - 1}."
            )
        return ids.astype(np.int64, copy=False)
