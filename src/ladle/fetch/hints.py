"""Tells a reader which ids this rank will ask for, so that it can prefetch them."""

from collections import deque

import numpy as np

from ladle.fetch.lookahead import Lookahead
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.plan.step_buffer import most_steps
from ladle.sources.reader import Reader
from ladle.sources.upcoming import Upcoming

# The hints gain on the loop by at most this many stretches a call, so that no call is slow.
_STRETCHES_AT_ONCE = 4


class Hints:
    """Keeps a reader told of the ids up to its lookahead, and starts again after any steering.

    Equal steps are announced together, as one stretch.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._told: deque[Step] = deque()
        self._lookahead: Lookahead | None = None
        self._last_pass = 0.0

    def update(self, plan: Plan, step: Step) -> None:
        """Send the hints that are due before `step`, the plan's next, is read."""
        self._last_pass, told = plan.last_pass, self._told
        while told and told[0].number + told[0].repeats <= step.number:
            told.popleft()
        if self._lookahead is None or not told or not _holds(told[0], step):
            told.clear()
            self._lookahead = Lookahead(plan, self._is_due, most_steps)
        # A `StepBuffer` may hand over a whole stretch before the next call.
        until = step.number + most_steps(step) + self.reader.traits.lookahead // step.width
        for _ in range(_STRETCHES_AT_ONCE):
            reached = told[-1].number + told[-1].repeats if told else step.number
            if reached > until or not self._lookahead.advance(self._tell):
                break

    def _is_due(self, plan: Plan) -> bool:
        # The run may end with this epoch, and a later pass would be fetched for nothing.
        return plan.place.pass_index <= self._last_pass

    def _tell(self, steps: Step) -> None:
        ids = (
            steps.ids() if steps.repeats == 1 else steps.timeline.ids(steps.stretch(steps.repeats))
        )
        ends = np.arange(1, steps.repeats + 1) * (len(ids) // steps.repeats)
        self.reader.expect(Upcoming(ids, ends, anew=not self._told))
        self._told.append(steps)


def _holds(steps: Step, step: Step) -> bool:
    """Tell whether `step` is one of a stretch of equal steps."""
    before = step.number - steps.number
    if before < 0 or steps.timeline.version != step.timeline.version:
        return False
    if steps.repeats == 1:
        return steps.spans == step.spans
    return (steps.stretch(before + 1).part(before * steps.rows),) == step.spans
