"""Works out which loads an echo buffer holds for `Draws(within="echo")`, which keeps it full.

During a row, each queue holds the newest load that it has served so far, and its loads of the
`depth - 1` layers before. During the tail, the buffer holds the tail. That includes every load in
use, and never exceeds the buffer. `echo.py` explains these terms.
"""

from bisect import bisect_left
from math import gcd
from typing import NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.plan.span import Span
from ladle.plan.timelines.echo import EchoTimeline


class Phase(NamedTuple):
    """A row, or the tail, during which one rank's part of the buffer holds the same loads."""

    pass_index: int
    row: int  # the whole tail counts as the row after the last
    remainder: int  # of the rank's positions, modulo `ranks`
    ranks: int


def phase_at(timeline: EchoTimeline, span: Span, index: int) -> Phase:
    """Return the phase of one of the positions of a rank's span."""
    (pass_index, own), queues, body = span, timeline.shape.queues, timeline.body(span.pass_index)
    row = own[index] // queues if own[index] < body else -(-body // queues)
    return Phase(pass_index, row, own.start % own.step, own.step)


def phases_of(timeline: EchoTimeline, span: Span) -> list[tuple[Phase, int]]:
    """Return the phases that a rank's span passes through, each with its count of positions."""
    found, start, own, body = [], 0, span.positions, timeline.body(span.pass_index)
    while start < len(own):
        phase = phase_at(timeline, span, start)
        end = min(body, (phase.row + 1) * timeline.shape.queues) if own[start] < body else own.stop
        stop = bisect_left(own, end)
        found.append((phase, stop - start))
        start = stop
    return found


def held_in(timeline: EchoTimeline, phase: Phase) -> Ids:
    """Return the loads that a rank holds during a phase, in rising order."""
    pass_index, row, remainder, ranks = phase
    (width, depth), body = timeline.shape, timeline.body(pass_index)
    if row * width >= body:
        cycle = range(body, body + len(timeline.tail(pass_index)))
        own = cycle[(remainder - body) % ranks :: ranks]
        return np.sort(timeline.uses(Span(pass_index, own))[1]) if own else np.zeros(0, np.int64)
    # If the ranks do not divide the queues, a rank's positions fall in other queues in each row.
    # The rank still holds a fixed set of queues, or its loads would change with every row.
    in_row, queues = _rows(timeline, phase, row), np.arange(remainder, width, ranks)
    newest = timeline.newest_layers(in_row)
    layers = newest[queues // in_row.positions.step] - np.arange(depth)[:, None]
    return np.sort((layers * width + queues)[layers >= 0])


def entering(timeline: EchoTimeline, first_row: int, phase: Phase) -> Ids:
    """Return the loads that a rank begins to hold from a row on, up to and during `phase`."""
    width, body = timeline.shape.queues, timeline.body(phase.pass_index)
    rows, found = _rows(timeline, phase, first_row), [np.zeros(0, np.int64)]
    if (in_body := rows.part(0, bisect_left(rows.positions, body))).positions:
        loads = timeline.uses(in_body)[1][timeline.first_uses(in_body)]
        found.append(loads[loads % width % phase.ranks == phase.remainder])
    if phase.row * width >= body:
        found.append(held_in(timeline, phase))
    return np.concatenate(found)


def _rows(timeline: EchoTimeline, phase: Phase, first_row: int) -> Span:
    """Return the positions from `first_row` to the end of `phase`, in the rank's queues."""
    width, stride = timeline.shape.queues, gcd(phase.ranks, timeline.shape.queues)
    start = first_row * width + phase.remainder % stride
    return Span(phase.pass_index, range(start, (phase.row + 1) * width, stride))
