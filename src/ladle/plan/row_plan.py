"""The plan for an order of single samples."""

import math

import numpy as np

from ladle._keys import Ids
from ladle.plan.epochs import Passes, Steps
from ladle.plan.plan import Plan
from ladle.plan.schedules import TOKENS_NEED_BUCKETS, Sizing
from ladle.plan.shares import Shares
from ladle.plan.span import RunPosition, Span
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline

_LONGEST_CYCLE = 10_000  # in epochs
_MOST_PASSES_A_STEP = 100_000


class RowPlan(Plan):
    """Each step takes the next positions of the timeline, and may run on into the next pass.

    The ranks take those positions in turn. Under unequal shares each takes one consecutive run.
    """

    def __init__(
        self, timeline: Timeline, sizing: Sizing, epoch_length: Passes | Steps, last: str
    ) -> None:
        super().__init__(timeline, sizing, epoch_length, last)
        if (
            self._passes is not None
            and timeline.sized
            and self._passes < 1
            and not self._at_tick(self._passes.numerator)[1]
        ):
            raise ValueError(
                f"{epoch_length!r} of {timeline.samples} samples is less than one sample. "
                "Use a longer epoch."
            )
        timeline.check_epoch_length(epoch_length)
        self.seek(0, 0, RunPosition(), RunPosition())

    def check_size(self) -> None:
        if self.sizing.tokens:
            raise ValueError(TOKENS_NEED_BUCKETS)
        size = self.global_size()
        self.timeline.check_batch(self.place.pass_index, size)
        if self.shares is not None:
            self.shares.check_size(size)
        rows = size if self.last == "pad" else min(size, self._epoch_positions)
        passes = rows > _MOST_PASSES_A_STEP and rows / self.timeline.length(self.place.pass_index)
        if passes > _MOST_PASSES_A_STEP:
            raise ValueError(
                f"A step would take {rows:,} rows, and the limit is {_MOST_PASSES_A_STEP:,} times "
                "the whole source. Use a smaller batch."
            )
        if self.last == "drop" and size > self._epoch_positions:
            raise ValueError(
                f"last='drop' would drop the whole epoch: a step takes {size} samples and the "
                f"epoch has {self._epoch_positions}. Use a smaller batch, or last='keep'."
            )

    def fit_to_batch_size(self) -> None:
        if self.history.is_replaying(self):
            return  # The marks say how echo's buffer was laid out.
        ranks = self.shard.world_size
        self.timeline = self.timeline.fitted(self.place, self.sizing, ranks, self.epoch_length)

    def rows_by_rank(self) -> Ids:
        size, ranks = self.global_size(), self.shard.world_size
        if self.shares is not None:
            cuts = self.shares.cuts(size)
            return cuts[1:] - cuts[:-1]
        turns = (np.arange(ranks) - (self.place.lead + self.place.position) % ranks) % ranks
        return size // ranks + (turns < size % ranks).astype(np.int64)

    def next_step(self) -> Step | None:
        size = self.global_size()
        count = self._count(size)
        if count == 0:
            return None
        self.timeline.check_batch(self.place.pass_index, size)
        if self.shares is not None:
            return self._share_of_step(self.shares, size, count)
        rank, ranks = self.shard.rank, self.shard.world_size
        number, _, pass_index, position, lead = self.place
        repeats = 1
        if size % ranks == 0:
            in_pass = (self.timeline.length(pass_index) - position) // size
            unchanged = self.sizing.steps_unchanged(self.place.samples, size)
            has_tail = self._passes and self.last != "drop" and self.positions_left() % size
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
        return Step(tuple(spans), rows, width, count, number, self.epoch, repeats, self.timeline)

    def _share_of_step(self, shares: Shares, size: int, count: int) -> Step:
        rank, timeline, cuts = self.shard.rank, self.timeline, shares.cuts(size, count)
        start, stop = cuts.item(rank), cuts.item(rank + 1)
        rows, spans = stop - start, []
        pass_index, position = self.place.pass_index, self.place.position
        position, wanted = (position + start, rows) if rows else (position, 1)
        while (room := timeline.length(pass_index) - position) < wanted:
            if room > 0:
                spans.append(Span(pass_index, range(position, position + room)))
                wanted -= room
            pass_index, position = pass_index + 1, max(0, -room)
        spans.append(Span(pass_index, range(position, position + wanted)))
        width = rows or 1
        if self.last == "pad" and count < size:
            width = int(self.rows_by_rank()[rank])
        return Step(tuple(spans), rows, width, count, self.place.step, self.epoch, 1, timeline)

    def advance(self, global_rows: int, steps: int = 1) -> None:
        number, samples, pass_index, position, lead = self.place
        moved = global_rows * steps
        new_pass, position = self.timeline.locate(pass_index, position + moved)
        lead += self.timeline.between(pass_index, new_pass)
        before = self.place
        try:
            self.place = RunPosition(number + steps, samples + moved, new_pass, position, lead)
            if self._count(self.global_size() if self.last == "drop" else 1) == 0:
                self.end_epoch()
        except Exception:
            # A user's schedule or order failed, so the batch is not handed over.
            self.place = before
            raise

    def seek(self, epoch: int, tick: int, start: RunPosition, place: RunPosition) -> None:
        positions: int | float = math.inf
        if self._passes is not None:
            pass_index, position = self._at_tick(tick + self._passes.numerator)
            left = self.timeline.between(place.pass_index, pass_index) + position - place.position
            positions = place.samples - start.samples + left
        super().seek(epoch, tick, start, place)
        self._epoch_positions = positions

    def is_consistent(self) -> bool:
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
            and (self._steps is not None or self._at_tick(self.start_tick) == start.on_timeline)
        )

    def _at_tick(self, tick: int) -> tuple[int, int]:
        pass_index, part = divmod(tick, self.ticks_per_pass)
        return pass_index, self.timeline.position_at(pass_index, part, self.ticks_per_pass)

    def _begin(self, tick: int) -> None:
        place = RunPosition(self.place.step, self.place.samples, *self._at_tick(tick))
        self.seek(self.epoch + 1, tick, place, place)

    def positions_left(self) -> int | float:
        """Return the positions that remain in an epoch of `Passes`, or else infinity."""
        return self._epoch_positions - (self.place.samples - self.start.samples)

    def _full_steps_left(self, size: int) -> int | float:
        return self._steps_left() if self._passes is None else self.positions_left() // size

    def _count(self, size: int) -> int:
        """Return the positions that the next step takes: 0 once the epoch is over."""
        if self._full_steps_left(size) > 0:
            return size
        if self._steps is None and self.last != "drop":
            return int(self.positions_left())
        if self.place == self.start:
            self.check_size()
        return 0

    def _epochs_repeat(self) -> bool:
        return (
            self.timeline.first_equal_pass is not None
            and self.sizing.tells_changes
            and self.ticks_per_pass <= _LONGEST_CYCLE
        )

    def _skip_repeats(self, most: int) -> None:
        size, before, first_epoch = self.global_size(), self.place, self.epoch
        settled = self.sizing.steps_unchanged(before.samples, size) == math.inf
        if not settled or before.pass_index < (self.timeline.first_equal_pass or 0):
            return
        if self._steps is not None:
            self.advance(size, most * self._steps)
            self.epoch = first_epoch + most
            return
        # Under `Passes(a / b)` epochs end at the same places in a pass every `b` epochs.
        cycle, first_tick = self.ticks_per_pass, self.start_tick
        if (cycles := most // cycle) < 2:
            return
        for _ in range(cycle):
            self.finish_epoch()
        pairs = zip(before, self.place, strict=True)
        place = RunPosition(*(old + cycles * (new - old) for old, new in pairs))
        tick = first_tick + cycles * (self.start_tick - first_tick)
        self.seek(first_epoch + cycles * cycle, tick, place, place)

    def _take_alike(self, most: float) -> None:
        size = self.global_size()
        unchanged = self.sizing.steps_unchanged(self.place.samples, size)
        steps = int(max(1, min(most, unchanged, self._full_steps_left(size))))
        if count := self._count(size):
            self.advance(count, steps)
        else:
            self.end_epoch()
