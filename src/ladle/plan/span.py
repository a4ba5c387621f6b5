"""Positions on a timeline: where a run stands, and which positions a rank takes."""

from typing import NamedTuple

import numpy as np

from ladle._keys import Ids


class RunPosition(NamedTuple):
    """A point between two steps. It is the same on every rank.

    The names of the fields are keys in saved states, so they must not change.
    """

    step: int = 0
    samples: int = 0
    pass_index: int = 0
    position: int = 0  # within the pass. Under a grouped order it counts groups
    # Position p goes to rank (lead + p) % ranks. `lead` is the number of positions in the earlier
    # passes that batches have run on from, so that the ranks keep taking turns across passes.
    lead: int = 0

    @property
    def on_timeline(self) -> tuple[int, int]:
        """The pass, and the position in it."""
        return self.pass_index, self.position


class Span(NamedTuple):
    """Evenly spaced positions within one pass."""

    pass_index: int
    positions: range

    def part(self, start: int, stop: int | None = None) -> "Span":
        return Span(self.pass_index, self.positions[start:stop])

    def find(self, other: "Span") -> int | None:
        """Return the row of this span at which `other` begins, if both have the same stride."""
        mine, theirs = self.positions, other.positions
        if self.pass_index == other.pass_index and mine.step == theirs.step and theirs[0] in mine:
            return mine.index(theirs[0])
        return None

    def array(self) -> Ids:
        stride = self.positions.step
        positions = np.arange(0, len(self.positions) * stride, stride, dtype=np.int64)
        positions += self.positions.start
        return positions
