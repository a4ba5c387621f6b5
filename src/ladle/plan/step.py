"""One rank's part of one step: which positions it reads, and how many rows it has."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.plan.span import Span
from ladle.plan.timelines.base import Timeline


class Step(NamedTuple):
    """One rank's part of one step."""

    spans: tuple[Span, ...]  # what to read
    rows: int  # counts real rows and idle lanes. If it is 0, the spans hold one row to pad with
    width: int  # rows with padding
    global_rows: int  # real rows over all ranks
    number: int
    epoch: int
    # How many equal steps begin here, with this one. Each takes the next `rows` positions of the
    # same pass, and is otherwise the same. If there are several, none of them ends the epoch.
    repeats: int
    timeline: Timeline

    def has_rows_of(self, other: "Step") -> bool:
        return (
            self.spans == other.spans
            and self.rows == other.rows
            and self.width == other.width
            and self.timeline.version == other.timeline.version
        )

    def ids(self) -> Ids:
        """Return the ids of the rows, padding included, as a new array."""
        return self.padded([self.timeline.ids(span) for span in self.spans])

    def padded(self, by_span: list[NDArray[Any]]) -> NDArray[Any]:
        """Join one array for each span, and repeat its rows to the width of the step."""
        joined = by_span[0].copy() if len(by_span) == 1 else np.concatenate(by_span)
        return joined if len(joined) == self.width else np.resize(joined, self.width)

    def stretch(self, steps: int) -> Span:
        """Return the positions of this step and of its repeats, `steps` in all."""
        pass_index, positions = self.spans[0]
        start, stride = positions.start, positions.step
        return Span(pass_index, range(start, start + steps * self.rows * stride, stride))
