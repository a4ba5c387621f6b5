"""Chooses the partners of `Draws(within="echo")`, from the plan alone.

A row's position determines which samples its rank's buffer holds. So the choice never depends on
what has been read so far, or on when the run was resumed. `plan/timelines/echo_phases.py` divides a
pass into *phases*, within each of which the buffer holds the same samples.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.fetch.draws.draws import Draw
from ladle.fetch.engines.holder import as_echo
from ladle.fetch.samples.on_error import Repair
from ladle.orders.drawing import VACANT, Drawing
from ladle.orders.spec import Weights
from ladle.plan.span import RunPosition, Span
from ladle.plan.step import Step
from ladle.plan.timelines.echo import EchoTimeline
from ladle.plan.timelines.echo_phases import Phase, held_in, phase_at, phases_of

FRESH = -1  # stands for the pass of a partner that the buffer does not hold
# The present step and those that are prefetched each pass through about one phase.
_PHASES_KEPT = 6


class Partners(NamedTuple):
    """The ids of one draw, each with its pass and load. If the pass is `FRESH`, load equals id."""

    ids: Ids
    passes: Ids
    loads: Ids


class _Held(NamedTuple):
    """The distinct ids in the buffer during a phase, a load of each, and how to draw among them."""

    ids: Ids
    loads: Ids
    drawing: Drawing
    edges: Weights | None


class PartnerChooser:
    """Chooses the ids of one draw. It serves one epoch if its `weights` come from a ledger."""

    def __init__(self, draw: Draw, weights: Weights | None, edges: Weights | None) -> None:
        self._drawing, self._shared = draw.drawing, draw.shared
        self._weights, self._edges = weights, edges
        self._held: dict[tuple[EchoTimeline, Phase], _Held | None] = {}

    def choose(
        self,
        step: Step,
        place: RunPosition,
        repair: Repair | None,
        keys: Ids,
        rows: Ids,
        unreadable: Collection[int],
    ) -> Partners:
        """Return the partners of the `rows` of a step that begins at `place`."""
        timeline, drawing = as_echo(step.timeline), self._drawing
        ids, passes, loads = np.full((3, len(keys), drawing.each), VACANT)
        for phase, own in self._rows_by_phase(step, place, repair):
            if (held := self._held_in(timeline, phase)) is not None:
                found = ids[own]
                held.drawing.fill(found, keys[own], rows[own], held.edges, unreadable, 0)
                ids[own], passes[own] = found, phase.pass_index
                loads[own] = held.loads[held.ids.searchsorted(found)]
        if (fresh := ids == VACANT).any():
            drawing.fill(ids, keys, rows, self._edges, unreadable, 1)
            # If only unreadable samples fit, drawing one of them raises its error.
            drawing.fill(ids, keys, rows, self._edges, (), 1)
            passes[fresh], loads[fresh] = FRESH, ids[fresh]
        return Partners(ids.copy(), passes, loads)

    def _rows_by_phase(
        self, step: Step, place: RunPosition, repair: Repair | None
    ) -> list[tuple[Phase, Ids]]:
        timeline = as_echo(step.timeline)
        if self._shared:
            # All ranks get the same pool, so it comes from what they hold together.
            start = Span(place.pass_index, range(place.position, place.position + 1))
            return [(phase_at(timeline, start, 0), np.zeros(1, np.int64))]
        phases, counts = zip(
            *(one for span in step.spans for one in phases_of(timeline, span)), strict=True
        )
        numbers = step.padded([np.repeat(np.arange(len(phases)), counts)])
        numbers = numbers if repair is None else numbers[repair.rows]
        return [(phase, np.flatnonzero(numbers == number)) for number, phase in enumerate(phases)]

    def _held_in(self, timeline: EchoTimeline, phase: Phase) -> _Held | None:
        if (timeline, phase) not in self._held:
            held, loads = None, held_in(timeline, phase)
            if loads.size:
                # An order that samples with replacement may load an id twice. Count it once, so
                # that it is no more likely to be drawn.
                ids, firsts = np.unique(timeline.ids_of(phase.pass_index, loads), return_index=True)
                drawing = self._drawing.among(ids)
                held = _Held(ids, loads[firsts], drawing, drawing.edges(self._weights))
            self._held = dict(list(self._held.items())[1 - _PHASES_KEPT :])
            self._held[timeline, phase] = held
        return self._held[timeline, phase]
