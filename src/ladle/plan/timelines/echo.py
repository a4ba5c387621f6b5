"""Works out which load each position uses under echo. It is pure arithmetic, and holds no sample.

Loads are dealt to the buffer's queues in turn. One load for each queue makes a *layer*. Every use
of a load in layer `i` gets a random time between `i` and `i + depth`, and its first use a time
before `i + 1`. Each queue serves its uses in order of time, and one use from each queue makes a
*row*. So loads enter at a steady rate, a queue never holds more than `depth` of them, and any
position can be worked out from the few layers around it.

The last whole layer and the loads after it make the *tail*, which is repeated in a cycle.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from math import gcd
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ladle._checks import whole
from ladle._keys import ECHO, Ids, derive
from ladle.plan.echo import SCALE, Buffer, BufferShape
from ladle.plan.epochs import Passes, Steps, epoch_spec
from ladle.plan.schedules import Sizing
from ladle.plan.span import RunPosition, Span
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.echo_uses import SortedUses, cycled, delayed
from ladle.plan.timelines.id_cache import SpanCache


class FactorChange(NamedTuple):
    """An echo factor that holds from one layer of one pass on. States store it as a list."""

    pass_index: int
    layer: int
    before: int  # scaled uses in each queue, of the pass's earlier layers
    factor: int  # scaled

    @property
    def start(self) -> tuple[int, int]:
        return self.pass_index, self.layer


def echoed(loads: Timeline, buffer: Buffer, factor: int) -> "EchoTimeline":
    """Return a timeline whose shape is yet to be fitted to the plan."""
    return EchoTimeline(loads, buffer, BufferShape(1, 1), (FactorChange(0, 0, 0, factor),))


class EchoTimeline(Timeline):
    """Uses each position of another timeline, `loads`, several times."""

    def __init__(
        self, loads: Timeline, buffer: Buffer, shape: BufferShape, changes: tuple[FactorChange, ...]
    ) -> None:
        super().__init__(loads.order, loads.samples, loads.seed)
        self.loads, self.buffer, self.shape, self.changes = loads, buffer, shape, changes
        self.sized, self._uniform = loads.sized, False
        self.steady, self.version = loads.steady, (shape, loads.version)
        self.factor, self.stripes, self.in_parts = changes[-1].factor, loads.stripes, loads.in_parts
        # A load's uses keep its position modulo this where possible, so they stay in its stripe.
        self._stride = gcd(shape.queues, loads.stripes or 1)
        unchanged = changes == (FactorChange(0, 0, 0, self.factor),)
        self.remembers_past = loads.remembers_past and unchanged
        self._newest = SpanCache()

    @property
    def stored_name(self) -> str:
        return self.loads.stored_name

    @property
    def weights(self) -> object:
        return self.loads.weights

    @property
    def fingerprint(self) -> int:
        return self.loads.fingerprint

    @property
    def shuffles_source(self) -> bool:
        return self.loads.shuffles_source

    @property
    def first_equal_pass(self) -> int | None:
        # Beyond the last change of factor, passes of equal loads have equal uses.
        of_loads = self.loads.first_equal_pass
        return None if of_loads is None else max(of_loads, self.changes[-1].pass_index + 1)

    def length(self, pass_index: int) -> int:
        return self._uses_before(pass_index, self.loads.length(pass_index))

    def position_at(self, pass_index: int, numerator: int, denominator: int) -> int:
        # Measure in loads, so that a new factor never moves the end of an epoch behind the cursor.
        load = self.loads.position_at(pass_index, numerator, denominator)
        return self._uses_before(pass_index, load)

    def check_epoch_length(self, length: Passes | Steps) -> None:
        self.loads.check_epoch_length(length)

    def check_batch(self, pass_index: int, size: int) -> None:
        queues, samples = self.shape.queues, self.loads.length(pass_index)
        if size > samples:
            raise ValueError(
                f"Echo cannot fill a global batch of {size} from {samples} samples without "
                f"repeating one. Use a batch of at most {samples}."
            )
        if size > queues:
            needed = self.buffer.spell(-(-size // queues) * queues * (4 if self.sized else 11))
            raise ValueError(
                f"In this pass, echo can keep a sample from standing twice only in global batches "
                f"of up to {queues}, not {size}. Change the size between passes, plan it with Ramp "
                f"or Milestones, or use a buffer of {needed}."
            )

    def keeps_passes_apart(self, pass_index: int) -> bool:
        """Tell whether a batch that runs into this pass from the last one is free of repeats."""
        tails = [self.tail(index) for index in (max(pass_index - 1, 0), pass_index)]
        return self.shape.queues + sum(map(len, tails)) <= tails[1].stop

    def ids(self, span: Span) -> Ids:
        return self.uses(span)[0]

    def uses(self, span: Span) -> tuple[Ids, Ids, Ids]:
        ids, loads, last, _ = self._cached(span)
        return ids, loads, last

    def first_uses(self, span: Span) -> NDArray[np.bool_]:
        return np.asarray(self._cached(span)[3], bool)

    def newest_layers(self, span: Span) -> Ids:
        """Return the highest layer that each position's queue has served so far, before the tail.

        The span may run on to the end of the row in which the tail begins.
        """
        queues = self.shape.queues
        end = -(-self.body(span.pass_index) // queues) * queues
        return self._newest.get(span, end, self._newest_layers)

    def oldest_load(self, pass_index: int, position: int) -> int:
        queues, depth = self.shape
        tail = self.tail(pass_index).start
        if position >= self._uses_before(pass_index, tail):
            return tail
        return max(0, self._layers_served(pass_index, position // queues) - depth + 1) * queues

    def oldest_id(self, pass_index: int, position: int) -> int:
        return self.loads.oldest_id(pass_index, self.oldest_load(pass_index, position))

    def horizon(self, pass_index: int, position: int) -> int:
        return self.loads.horizon(pass_index, self._unused_load(pass_index, position))

    def remembers(self, pass_index: int, position: int) -> bool:
        if self.sized:
            return self.remembers_past
        return self.loads.remembers(pass_index, self.oldest_load(pass_index, position))

    def with_factor(self, factor: int, pass_index: int, position: int) -> "EchoTimeline":
        queues, depth = self.shape
        layers = self.tail(pass_index).start // queues
        layer = 0
        if position > self._uses_before(pass_index, layers * queues):
            pass_index += 1
        elif position:
            row = (position - 1) // queues
            layer = min(layers, self._sorted(pass_index, row, row, np.arange(queues)).time(row) + 1)
        # Keep the changes that the uses still to come depend on, and no others.
        current = pass_index - (position > 0 and layer == 0)
        oldest = max(0, self.oldest_load(current, position) // queues - 2 * depth)
        kept = [self._change(current, oldest)]
        kept += [change for change in self.changes if change.start > kept[0].start]
        kept = [change for change in kept if change.start < (pass_index, layer)]
        change = self._change(pass_index, layer)
        before = change.before + change.factor * (layer - change.layer)
        changes = (*kept, FactorChange(pass_index, layer, before, factor))
        return EchoTimeline(self.loads, self.buffer, self.shape, changes)

    def from_the_start(self) -> "EchoTimeline":
        changes = (FactorChange(0, 0, 0, self.factor),)
        return EchoTimeline(self.loads.from_the_start(), self.buffer, self.shape, changes)

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        if not (self.sized or self.steady):
            # A mix with streams has no next pass, so new weights wait for the buffer instead.
            stop = position and self._unused_load(pass_index, position)
            fixed = range(self.oldest_load(pass_index, position), stop)
            return self.with_loads(self.loads.synced_after(pass_index, fixed))
        # The loads of a pass that has begun may be in the buffer, and must stay what they are.
        return self.with_loads(self.loads.synced(epoch, pass_index + (position > 0), 0))

    def for_ranks(self, ranks: int) -> Timeline:
        return self.with_loads(self.loads.for_ranks(ranks))

    def stripe_windows(self) -> list[int]:
        return self.loads.stripe_windows()

    def save_layout(self) -> dict[str, Any] | None:
        return self.loads.save_layout()

    def with_layout(self, saved: Any) -> Timeline:
        return self.with_loads(self.loads.with_layout(saved))

    def resume(self) -> None:
        self.loads.resume()

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other.loads = self.loads.for_copy(lengths)
        other.order, other._newest = other.loads.order, SpanCache()
        return other

    def without_echo(self) -> Timeline:
        return self.loads

    def with_loads(self, loads: Timeline) -> "EchoTimeline":
        same = loads is self.loads
        return self if same else EchoTimeline(loads, self.buffer, self.shape, self.changes)

    def fitted(
        self, place: RunPosition, sizing: Sizing, ranks: int, epoch_length: Passes | Steps
    ) -> Timeline:
        if place.position:
            return self  # The shape can change only between passes.
        fitted: EchoTimeline = self
        largest = sizing.largest(place.samples, ranks)
        if place.step == 0 or not self.suits(largest, ranks):
            size = sizing.over_ranks(sizing.given(place.samples), ranks)
            samples = self.loads.length(place.pass_index) if self.sized else None
            shape = self.buffer.shape(size, largest, ranks, samples)
            fitted = self._reshaped(shape, place.pass_index)
        passes = epoch_spec(epoch_length).passes
        crosses_passes = passes is None or passes.numerator > 1
        if crosses_passes and self.sized and not fitted.keeps_passes_apart(place.pass_index + 1):
            raise ValueError(
                f"Under {epoch_length!r} a batch may run from one pass into the next, and "
                f"echo needs {5 * fitted.shape.queues} samples to keep it free of repeats. Use "
                "Passes(1), or a smaller batch."
            )
        return fitted

    def suits(self, size: int, ranks: int) -> bool:
        return size <= self.shape.queues and not self.shape.queues % ranks

    def save_echo(self) -> dict[str, Any]:
        return {
            "buffer": self.buffer._asdict(),
            "lanes": self.shape.queues,
            "depth": self.shape.depth,
            "stages": list(map(list, self.changes)),
        }

    def with_echo(self, saved: Mapping[str, Any]) -> Timeline:
        buffer = Buffer(whole("buffer", saved["buffer"]["samples"]), self.buffer.nbytes)
        shape = BufferShape(whole("lanes", saved["lanes"]), whole("depth", saved["depth"]))
        changes = tuple(
            FactorChange(*(whole("a stage", part, 0) for part in row)) for row in saved["stages"]
        )
        whole("the least scaled factor", min(change.factor for change in changes), SCALE)
        return EchoTimeline(self.loads, buffer, shape, changes)

    def extra_loads(self, factor_may_rise: bool) -> int:
        # A pass begins and ends with a run of fresh loads. When the factor rises, a longer run
        # is needed to fill the buffer.
        return self.shape.queues * (max(2, self.shape.depth + 1) if factor_may_rise else 2)

    def _unused_load(self, pass_index: int, position: int) -> int:
        """Return a load such that neither it nor a later one is used up to `position`."""
        queues, depth = self.shape
        return (self._layers_served(pass_index, position // queues + 1) + depth + 2) * queues

    def _reshaped(self, shape: BufferShape, pass_index: int) -> "EchoTimeline":
        if shape == self.shape:
            return self
        return EchoTimeline(self.loads, self.buffer, shape, (self._change(pass_index, 0),))

    def _change(self, pass_index: int, layer: int) -> FactorChange:
        change = self.changes[0]
        for later in self.changes[1:]:
            if later.start <= (pass_index, layer):
                change = later
        return (
            change
            if change.pass_index == pass_index
            else FactorChange(pass_index, 0, 0, change.factor)
        )

    def tail(self, pass_index: int) -> range:
        """Return the loads that are repeated in a cycle at the end of a pass."""
        samples, queues = self.loads.length(pass_index), self.shape.queues
        return range(max(0, samples // queues - 1) * queues, samples)

    def body(self, pass_index: int) -> int:
        """Count the positions of a pass that come before its tail."""
        return self._uses_before(pass_index, self.tail(pass_index).start)

    def _uses_before(self, pass_index: int, load: int) -> int:
        queues = self.shape.queues
        change = self._change(pass_index, load // queues)
        return (change.before * queues + change.factor * (load - change.layer * queues)) // SCALE

    def _layers_served(self, pass_index: int, rows: int) -> int:
        """Return the most layers whose uses would fit in `rows` rows of every queue."""
        queues = self.shape.queues
        layers = range(min(rows, self.tail(pass_index).start // queues) + 1)
        fitting = bisect_right(
            layers, rows * queues, key=lambda layer: self._uses_before(pass_index, layer * queues)
        )
        return max(0, fitting - 1)

    def _sorted(self, pass_index: int, first_row: int, last_row: int, queues: Ids) -> SortedUses:
        """Return the uses of all the layers that some rows of some queues can serve."""
        width, depth = self.shape
        first = max(0, self._layers_served(pass_index, first_row) - depth + 1)
        end = self._layers_served(pass_index, last_row + 1) + depth
        end = min(end, self.tail(pass_index).start // width)
        totals = [self._uses_before(pass_index, layer * width) for layer in range(first, end + 1)]
        return SortedUses(derive(self.seed, ECHO, pass_index), self.shape, first, totals, queues)

    def _around(self, span: Span) -> tuple[SortedUses, Ids, Ids]:
        """Return the uses around a span before the tail, and each position's queue and row."""
        width, positions = self.shape.queues, span.positions
        stride = gcd(positions.step, width)
        rows, queues = np.divmod(span.array(), width)
        own = np.arange(positions.start % stride, width, stride)
        uses = self._sorted(span.pass_index, int(rows[0]), int(rows[-1]), own)
        return uses, queues // stride, rows

    def _newest_layers(self, span: Span) -> Ids:
        uses, queues, rows = self._around(span)
        return uses.newest(queues, rows)

    def _compute(self, span: Span) -> Ids:
        pass_index, wanted = span
        width, tail = self.shape.queues, self.tail(pass_index)
        positions = span.array()
        body = self.body(pass_index)
        in_body = positions[: bisect_left(wanted, body)]
        in_tail = positions[len(in_body) :]
        in_cycle, again = cycled(
            in_tail, body, len(tail), self._stride if len(tail) >= width else 1
        )
        loads, last = [tail.start + in_cycle], [(again >= self.length(pass_index)).astype(np.int64)]
        firsts = [in_tail < body + len(tail)]
        if len(in_body):
            uses, queues, rows = self._around(span.part(0, len(in_body)))
            layers, ends, starts = uses.served(queues, rows)
            loads.insert(0, layers * width + in_body % width)
            last.insert(0, ends)
            firsts.insert(0, starts)
        all_loads = np.concatenate(loads)
        ids = self.ids_of(pass_index, all_loads)
        return np.stack([ids, all_loads, np.concatenate(last), np.concatenate(firsts)])

    def ids_of(self, pass_index: int, loads: Ids) -> Ids:
        """Return the sample that each of some loads reads."""
        ids = self.loads.at(pass_index, loads)
        if pass_index == 0 or not self.sized or not self.keeps_passes_apart(pass_index):
            return ids
        # Delay the samples that ended the last pass, so that no batch holds a sample twice.
        tail = self.tail(pass_index - 1)
        early = np.flatnonzero(loads < self.shape.queues + len(tail))
        if early.size:
            head = self.loads.at(pass_index, np.arange(self.shape.queues + len(tail)))
            recent = np.isin(head, self.loads.at(pass_index - 1, np.arange(tail.start, tail.stop)))
            turn = delayed(recent, self._stride)
            if recent[turn[: self.shape.queues]].any():
                turn = delayed(recent, 1)
            ids = ids.copy()
            ids[early] = head[turn][loads[early]]
        return ids
