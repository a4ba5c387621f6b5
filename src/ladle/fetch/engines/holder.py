"""Keeps echoed samples in the sample buffer for as long as partners can be drawn from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.fetch.engines.load_index import NONE
from ladle.fetch.engines.load_tracker import LoadTracker
from ladle.plan.span import Span
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.echo import EchoTimeline
from ladle.plan.timelines.echo_phases import Phase, entering, held_in, phase_at, phases_of


class Holder:
    """Keeps the loads that `held_in` lists in the sample buffer, for `Draws(within="echo")`.

    A *phase* is a stretch of a pass in which the buffer holds the same loads. The holder requests
    each load in time for its first phase, and frees it after its last. This only saves reads, and
    never affects which partner is drawn: a partner that is missing from the buffer is read again.
    `BufferedEngine` and `DrawScheduler` call it on the training thread.

    Attributes:
        rows: the row count of the current step. A step may span two phases, and the buffer then
            holds up to this many extra loads.
    """

    def __init__(self, loads: LoadTracker) -> None:
        self.loads, self.rows = loads, 0
        self._held: dict[Phase, Ids] = {}  # for the present step
        self._timeline: Timeline | None = None  # on which those were worked out
        self._awaited: list[Phase] = []
        self._requested_to = -1, 0  # the pass and the row of the last phase requested

    def move_to(self, step: Step) -> None:
        """Free the loads that have left the buffer before `step`, and request those it needs."""
        before, timeline = self._held, as_echo(step.timeline)
        if timeline is not self._timeline:
            # A new factor or new weights change the coming phases, and any that a peek has seen.
            self._requested_to = -1, 0
        # A step of only padding borrows another rank's position. This rank does not need its loads.
        if not step.rows:
            return
        known = before if timeline is self._timeline else {}
        phases = [phase for span in step.spans for phase, _ in phases_of(timeline, span)]
        self._held = {own: known[own] if own in known else held_in(timeline, own) for own in phases}
        self._awaited = [phase for phase in phases if phase not in known]
        self._timeline, self.rows, first = timeline, step.rows, phases[0]
        self._requested_to = max(self._requested_to, phases[-1][:2])
        for phase, loads in before.items():
            # `LoadTracker.sweep` frees earlier passes. A phase that lies ahead is from a peek.
            if phase.pass_index == first.pass_index and phase.row < first.row:
                stays = _among(loads, first.pass_index, self._held)
                self.loads.drop(phase.pass_index, loads[~stays])
        for phase in self._awaited:
            held = self._held[phase]
            absent = held[self.loads.find(phase.pass_index, held) == NONE]
            # Do not request loads again that were evicted to keep the buffer within its bytes.
            self._ask(step, phase, absent[~_among(absent, phase.pass_index, known)])

    def request(self, step: Step, spans: Sequence[Span]) -> None:
        """Request the loads that enter the buffer during `spans`, which begin with `step`."""
        timeline = as_echo(step.timeline)
        for span in spans if step.rows else ():
            phase, (pass_index, row) = phase_at(timeline, span, -1), self._requested_to
            if phase[:2] > self._requested_to:
                row = row + 1 if span.pass_index == pass_index else phase_at(timeline, span, 0).row
                self._ask(step, phase, entering(timeline, row, phase))
                self._requested_to = phase[:2]

    def wait(self) -> None:
        """Block until the held loads are in the buffer, where they no longer count as prefetch."""
        while self._awaited:
            phase = self._awaited.pop()
            places = self.loads.find(phase.pass_index, self._held[phase])
            if (places := places[places != NONE]).size:
                self.loads.wait_for(places)

    def holds(self, pass_index: int, loads: Ids) -> NDArray[np.bool_]:
        """Tell which of some loads the present step can draw."""
        return _among(loads, pass_index, self._held)

    def _ask(self, step: Step, phase: Phase, loads: Ids) -> None:
        if loads.size:
            ids = as_echo(step.timeline).ids_of(phase.pass_index, loads)
            self.loads.places(phase.pass_index, ids, loads, step.number)


def _among(loads: Ids, pass_index: int, held: dict[Phase, Ids]) -> NDArray[np.bool_]:
    found = np.zeros(len(loads), bool)
    for phase, own in held.items():
        if phase.pass_index == pass_index and own.size:
            found |= own.take(own.searchsorted(loads), mode="clip") == loads
    return found


def as_echo(timeline: Timeline) -> EchoTimeline:
    assert isinstance(timeline, EchoTimeline)
    return timeline


def keeps_its_loads(
    old: Timeline | None, new: Timeline, pass_index: int, loads: LoadTracker
) -> bool:
    """Tell whether the loads of one pass are still the same samples in a new echo timeline.

    That is so when a mix gets new weights that apply only from the next pass.
    """
    known = loads.known(pass_index)
    if not (isinstance(old, EchoTimeline) and new.sized and known.size):
        return False
    return np.array_equal(old.ids_of(pass_index, known), as_echo(new).ids_of(pass_index, known))
