"""Where the cuts fall in the stream of positions, and which rank takes what."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.plan.echo_timeline import EchoTimeline
from ladle.plan.epochs import Passes, Steps
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.timeline import Span, Timeline


class Place(NamedTuple):
    """A point between two steps. It is the same on every rank."""

    step: int = 0
    samples: int = 0
    pass_index: int = 0
    position: int = 0
    # Position p goes to rank (lead + p) % ranks. Where batches run on from one pass into
    # the next, `lead` counts the passes behind, so that the ranks keep taking turns.
    lead: int = 0


class Step(NamedTuple):
    """One rank's part of one step."""

    spans: tuple[Span, ...]  # what to read
    rows: int  # real rows: 0 where the spans hold only a row to pad with
    width: int  # rows with padding
    global_rows: int  # real rows over all ranks
    number: int
    epoch: int
    # This many steps, counting this one, differ only in taking the next `rows` positions
    # of the same pass. When it is above 1, none of them ends the epoch.
    repeats: int

    def stretch(self, steps: int) -> Span:
        """Return the positions of this step and of its repeats, `steps` in all."""
        pass_index, positions = self.spans[0]
        start, stride = positions.start, positions.step
        return Span(pass_index, range(start, start + steps * self.rows * stride, stride))


class Plan:
    """A cursor over the steps of a run. Its values never change in place, so a copy is cheap."""

    epoch: int
    mark: int
    start: Place
    place: Place

    def __init__(
        self, timeline: Timeline, sizing: Sizing, epoch_length: Passes | Steps, last: str
    ) -> None:
        self.timeline, self.sizing = timeline, sizing
        self.epoch_length, self.last = epoch_length, last
        self.shard = Shard(0, 1)
        self.auto_echo = False
        self._ratio = epoch_length._ratio if isinstance(epoch_length, Passes) else None
        self._steps = epoch_length._count if isinstance(epoch_length, Steps) else None
        if not timeline.sized and self._marks_per_pass > 1:
            raise ValueError(
                f"{epoch_length!r} cannot be measured on a stream, whose length is unknown. "
                "Use whole passes, or Steps(n)."
            )
        if (
            self._ratio is not None
            and self._ratio < 1
            and not self._at_mark(self._ratio.numerator)[1]
        ):
            raise ValueError(
                f"{epoch_length!r} of {timeline.samples} samples is less than one sample. "
                "Use a longer epoch."
            )
        self.seek(0, 0, Place(), Place())

    def copy(self) -> "Plan":
        return copy.copy(self)

    @property
    def endless(self) -> bool:
        return self._ratio is None and self._steps is None

    @property
    def one_pass_epochs(self) -> bool:
        return self._ratio == 1

    @property
    def last_pass(self) -> float:
        """The pass in which this epoch ends."""
        if self._ratio is None:
            return math.inf
        return (self.mark + self._ratio.numerator - 1) // self._ratio.denominator

    @property
    def countable(self) -> bool:
        return self._steps is not None or (self._ratio is not None and self.timeline.sized)

    def global_size(self) -> int:
        return self.sizing.global_size(self.place.samples, self.shard.world_size)

    def check_size(self) -> None:
        """Refuse a size that cannot be served, or at which this epoch would have no step."""
        size = self.global_size()
        self.timeline.check_batch(self.place.pass_index, size)
        if self.last == "drop" and size > self._epoch_positions:
            raise ValueError(
                f"last='drop' would drop the whole epoch: a step takes {size} samples and the "
                f"epoch has {self._epoch_positions}. Use a smaller batch, or last='keep'."
            )

    def fit_echo(self) -> None:
        """At the start of a pass, lay an echo's buffer out anew if the sizes call for it."""
        timeline, ranks = self.timeline, self.shard.world_size
        step, samples, pass_index, position, _ = self.place
        if not isinstance(timeline, EchoTimeline) or position:
            return
        largest, lanes = self.sizing.largest(samples, ranks), timeline.shape.lanes
        if step == 0 or largest > lanes or lanes % ranks:
            timeline = timeline.fitted(self.global_size(), largest, ranks, pass_index)
        crosses_passes = self._ratio is None or self._ratio.numerator > 1
        if crosses_passes and timeline.sized and not timeline.keeps_passes_apart(pass_index + 1):
            raise ValueError(
                f"Under {self.epoch_length!r} a batch may run from one pass into the next, and "
                f"echo needs {5 * timeline.shape.lanes} samples to keep it free of repeats. Use "
                "Passes(1), or a smaller batch."
            )
        self.timeline = timeline

    def set_echo(self, factor: int) -> None:
        """Give the loads that have not been used yet another scaled factor."""
        assert isinstance(self.timeline, EchoTimeline)
        if factor != self.timeline.factor:
            self.timeline = self.timeline.with_factor(factor, *self.place[2:4])
            self.refresh()

    def refresh(self) -> None:
        """Measure the epoch again, after the length of a pass has changed or become known."""
        self.seek(self.epoch, self.mark, self.start, self.place)

    def next_step(self) -> Step | None:
        """Return the coming step without moving, or None if the epoch has no room for one."""
        size = self.global_size()
        count = self._count(size)
        if count == 0:
            return None
        self.timeline.check_batch(self.place.pass_index, size)
        rank, ranks = self.shard.rank, self.shard.world_size
        number, _, pass_index, position, lead = self.place
        repeats = 1
        if size % ranks == 0:
            in_pass = (self.timeline.length(pass_index) - position) // size
            unchanged = self.sizing.steps_unchanged(self.place.samples, size)
            has_tail = self._ratio and self.last != "drop" and self._positions_left() % size
            before_end = self._full_steps_left(size) - (0 if has_tail else 1)
            repeats = int(max(1, min(in_pass, unchanged, before_end)))
        spans, rows, wanted = [], 0, count
        while wanted:
            length = self.timeline.length(pass_index)
            stop = min(length, position + wanted)
            mine = range(position + (rank - lead - position) % ranks, stop, ranks)
            if mine:
                spans.append(Span(pass_index, mine))
                rows += len(mine)
            wanted -= stop - position
            pass_index, position, lead = pass_index + 1, 0, lead + length
        if not spans:
            first = self.place.position
            spans.append(Span(self.place.pass_index, range(first, first + 1, ranks)))
        width = -(-size // ranks) if self.last == "pad" else max(rows, 1)
        return Step(tuple(spans), rows, width, count, number, self.epoch, repeats)

    def upcoming(
        self,
        ready: Callable[["Plan"], bool] | None = None,
        stride: Callable[[Step], int] | None = None,
    ) -> Iterator[Step | None]:
        """Yield the steps from here on, across epochs, supposing that nobody steers.

        For as long as `ready` says that the next one cannot be known, yield None. With `stride`,
        a step stands for up to that many of its repeats as well.
        """
        plan = self.copy()
        while True:
            while ready is not None and not ready(plan):
                yield None
            step = plan.next_step()
            if step is None:
                plan.end_epoch()
            elif stride is None:
                yield step
                plan.advance(step.global_rows)
            else:
                yield (step := step._replace(repeats=min(step.repeats, stride(step))))
                plan.advance(step.global_rows, step.repeats)

    def ids(self, step: Step) -> Ids:
        """Return the ids of a step's rows, padding included, as a new array."""
        ids = np.concatenate([self.timeline.ids(span) for span in step.spans])
        return ids if len(ids) == step.width else np.resize(ids, step.width)

    def advance(self, global_rows: int, steps: int = 1) -> None:
        """Move past `steps` steps of `global_rows`, and into the next epoch after its last."""
        number, samples, pass_index, position, lead = self.place
        moved = global_rows * steps
        new_pass, position = self.timeline.locate(pass_index, position + moved)
        lead += self.timeline.between(pass_index, new_pass)
        before = self.place
        try:
            self.place = Place(number + steps, samples + moved, new_pass, position, lead)
            if self._count(self.global_size() if self.last == "drop" else 1) == 0:
                self.end_epoch()
        except Exception:
            # A user's schedule or order failed, so the batch is not handed over.
            self.place = before
            raise

    def end_epoch(self) -> None:
        """Begin the next epoch, passing over whatever is left of a share of `Passes`."""
        if self._ratio is not None:
            self._begin(self.mark + self._ratio.numerator)
        elif self._steps is not None:
            self.seek(self.epoch + 1, 0, self.place, self.place)
        else:
            self.restart()

    def restart(self) -> None:
        """Begin the next epoch at the start of a pass."""
        pass_index = self.place.pass_index + (self.place.position > 0)
        self._begin(pass_index * self._marks_per_pass)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, as if the epochs skipped had run at the present size."""
        # After a change of echo factor, the epoch's start is no longer where it was.
        lost = self.timeline.sized and not self.timeline.remembers_past and self.place != self.start
        if epoch < self.epoch or (epoch == self.epoch and lost):
            self.timeline = self.timeline.from_the_start()
            self.seek(0, 0, Place(), Place())
        elif epoch == self.epoch:
            self.seek(epoch, self.mark, self.start, self.start)
        elif self.place != self.start:
            self.end_epoch()
        while self.epoch < epoch:
            if self.endless or not self.timeline.sized:
                # With no count to go by, each epoch skipped takes its passes, or else one.
                self._begin(self.place.pass_index + int(self._ratio or 1))
            else:
                self._finish_epoch()

    def steps_in_epoch(self) -> int:
        """Count the steps of this epoch: those taken, and the rest at the present size."""
        return self.steps_before(self.epoch + 1) - self.start.step

    def steps_before(self, epoch: int) -> int:
        """Count the steps from the start of the run to the start of `epoch`."""
        if not self.countable:
            kind = "Passes(inf)" if self.endless else "a stream"
            raise TypeError(f"An epoch of {kind} has no length. Give it one with Steps(n).")
        if self._steps is not None and not self.timeline.sized:
            return max(0, self.start.step + (epoch - self.epoch) * self._steps)
        plan = self.copy()
        if epoch <= self.epoch:
            plan.set_epoch(epoch)
        while plan.epoch < epoch:
            plan._finish_epoch()
        return plan.place.step

    def seek(self, epoch: int, mark: int, start: Place, place: Place) -> None:
        """Stand at `place`, in an epoch that began at `start`.

        `mark` is the same start as an exact fraction: for `Passes(a / b)`, in `b`-ths of a
        pass. Epochs are cut there, so that rounding never builds up.
        """
        positions: int | float = math.inf
        if self._ratio is not None:
            pass_index, position = self._at_mark(mark + self._ratio.numerator)
            left = self.timeline.between(place.pass_index, pass_index) + position - place.position
            positions = place.samples - start.samples + left
        self.epoch, self.mark, self.start, self.place = epoch, mark, start, place
        self._epoch_positions = positions

    def is_consistent(self) -> bool:
        """Tell whether a run could have led to this place, as damage to a state rarely could."""
        start, place = self.start, self.place
        steps, moved = place.step - start.step, place.samples - start.samples
        if not self.timeline.remembers_past:
            return 0 <= steps <= moved and place.position < self.timeline.length(place.pass_index)
        located = self.timeline.locate(start.pass_index, start.position + moved)
        return (
            0 <= steps <= moved
            and located == (place.pass_index, place.position)
            and place.lead - start.lead == self.timeline.between(start.pass_index, located[0])
            and self._full_steps_left(1) >= (place != start)
            and (self._steps is not None or self._at_mark(self.mark) == start[2:4])
        )

    @property
    def _marks_per_pass(self) -> int:
        return 1 if self._ratio is None else self._ratio.denominator

    def _at_mark(self, mark: int) -> tuple[int, int]:
        pass_index, part = divmod(mark, self._marks_per_pass)
        return pass_index, self.timeline.position_at(pass_index, part, self._marks_per_pass)

    def _begin(self, mark: int) -> None:
        place = Place(self.place.step, self.place.samples, *self._at_mark(mark))
        self.seek(self.epoch + 1, mark, place, place)

    def _positions_left(self) -> int | float:
        return self._epoch_positions - (self.place.samples - self.start.samples)

    def _full_steps_left(self, size: int) -> int | float:
        if self._steps is not None:
            return self._steps - (self.place.step - self.start.step)
        return math.inf if self._ratio is None else self._positions_left() // size

    def _count(self, size: int) -> int:
        """Return the positions that the next step takes: 0 once the epoch is over."""
        if self._full_steps_left(size) > 0:
            return size
        if self._steps is None and self.last != "drop":
            return int(self._positions_left())
        if self.place == self.start:
            self.check_size()
        return 0

    def _finish_epoch(self) -> None:
        """Move to the end of the epoch, in one stride for each size."""
        epoch = self.epoch
        while self.epoch == epoch:
            size = self.global_size()
            unchanged = self.sizing.steps_unchanged(self.place.samples, size)
            steps = int(max(1, min(unchanged, self._full_steps_left(size))))
            if count := self._count(size):
                self.advance(count, steps)
            else:
                self.end_epoch()
