"""The positions that a rank takes."""

from typing import NamedTuple

import numpy as np

from ladle._keys import Ids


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

    def array(self) -> Ids:
        stride = self.positions.step
        positions = np.arange(0, len(self.positions) * stride, stride, dtype=np.int64)
        positions += self.positions.start
        return positions
