"""Tells a reader which ids this rank will ask for, so that it can prefetch them."""

from collections import deque

import numpy as np

from ladle._keys import Ids
from ladle.fetch.engines.lookahead import Lookahead
from ladle.plan.echo import SCALE
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.plan.step_buffer import most_steps
from ladle.sources.reader import Reader
from ladle.sources.upcoming import Reply, Upcoming

# A stretch is a series of equal steps. A call announces at most this many, so that none is slow.
_STRETCHES_AT_FIRST, _STRETCHES_AT_ONCE = 2, 16
_MOST_STRETCHES = 2**14
_MOST_HELD = 64  # 32 MiB of ids
# If steering keeps coming within this many steps, stretches are cut to this length, since longer
# ones would be wasted.
_FEW_STEPS = 8


class _Reach:
    """Limits how far the lookahead of `Hints` goes.

    It is a separate object because a reference cycle through `Hints` would keep the reader's memory
    alive after the loader is gone.
    """

    last_pass, quick_starts = 0.0, 0

    def is_due(self, plan: Plan) -> bool:
        # Stop at the epoch's last pass. The run may end there, and later passes would be wasted.
        return plan.place.pass_index <= self.last_pass

    def stride(self, step: Step) -> int:
        return most_steps(step) if self.quick_starts < 3 else min(most_steps(step), _FEW_STEPS)


class Hints:
    """Announces the coming ids to a reader, as far ahead as its `traits.lookahead` asks.

    `Fetcher` calls `update` on the training thread before each fetch. Equal steps are announced
    together, as one stretch. After any steering, the hints start over from the current step.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._rows = max(
            [reader.traits.lookahead, *(own.lookahead for own in reader.block_stores())]
        )
        # The announced stretches. The first ones hold on to their ids, because a timeline does not
        # recompute ids that are still referenced.
        self._announced: deque[tuple[Step, Ids | None]] = deque()
        self._lookahead: Lookahead | None = None
        self._reply, self._sender = Reply.MORE, object()
        self._reach, self._began_at = _Reach(), 0

    def update(self, plan: Plan, step: Step) -> None:
        """Send the hints that are due before `step`, the plan's next step, is read."""
        if self._reply is Reply.ENOUGH:
            return
        self._reach.last_pass, announced = plan.last_pass, self._announced
        while announced and _end(announced[0][0]) <= step.number:
            announced.popleft()
        if step.number >= self._began_at + _FEW_STEPS:
            self._reach.quick_starts = 0
        if announced and _holds(announced[0][0], step):
            self._send(step, _STRETCHES_AT_ONCE)
            if self._reply is not Reply.AGAIN:
                return
        announced.clear()
        self._reply, self._began_at = Reply.MORE, step.number
        self._reach.quick_starts += 1
        self._lookahead = Lookahead(plan, self._reach.is_due, self._reach.stride)
        self._send(step, _STRETCHES_AT_FIRST)

    def _send(self, step: Step, stretches: int) -> None:
        announced, lookahead = self._announced, self._lookahead
        assert lookahead is not None
        # Go one stretch further, since a `StepBuffer` may deliver a whole one before the next call.
        uses = self._rows * (step.timeline.factor or SCALE) // SCALE
        until = step.number + most_steps(step) + uses // step.width
        for _ in range(min(stretches, _MOST_STRETCHES - len(announced))):
            reached = _end(announced[-1][0]) if announced else step.number
            if (
                reached > until
                or not lookahead.advance(self._announce)
                or self._reply != Reply.MORE
            ):
                break

    def _announce(self, steps: Step) -> None:
        timeline = steps.timeline
        spans = steps.spans if steps.repeats == 1 else (steps.stretch(steps.repeats),)
        ids = steps.ids() if steps.repeats == 1 else timeline.ids(spans[0])
        read, ends = ids, np.arange(1, steps.repeats + 1) * (len(ids) // steps.repeats)
        if firsts := [own for span in spans if (own := timeline.first_uses(span)) is not None]:
            rows = np.flatnonzero(np.concatenate(firsts))
            read, ends = ids[rows], rows.searchsorted(ends)
        self._reply = self.reader.expect(Upcoming(read, ends, not self._announced, self._sender))
        self._announced.append((steps, ids if len(self._announced) < _MOST_HELD else None))
        if self._reply is Reply.ENOUGH:
            self._announced.clear()


def _end(steps: Step) -> int:
    return steps.number + steps.repeats


def _holds(steps: Step, step: Step) -> bool:
    """Tell whether `step` is one of a stretch of equal steps."""
    before = step.number - steps.number
    if before < 0 or steps.timeline.version != step.timeline.version:
        return False
    if steps.repeats == 1:
        return steps.spans == step.spans
    return (steps.stretch(before + 1).part(before * steps.rows),) == step.spans
