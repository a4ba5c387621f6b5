"""The plan for an order that decides whole batches, which are called groups."""

from typing import Any

import numpy as np

from ladle._checks import flag, whole
from ladle._errors import StateError
from ladle._keys import Ids
from ladle.orders.groups import Groups, GroupSize
from ladle.plan.epochs import Passes, Steps
from ladle.plan.plan import Plan
from ladle.plan.schedules import TOKENS_NEED_BUCKETS, Sizing
from ladle.plan.span import RunPosition, Span
from ladle.plan.step import Step
from ladle.plan.timelines.group import GroupTimeline


class _MidPassError(StateError, ValueError):
    """A change that cannot be made in mid-pass.

    Callers of a setter expect a `ValueError`, and callers of `load_state_dict` a `StateError`.
    """


def saved_size(layout: Any, size: Any) -> GroupSize:
    """Return the size of the groups of a saved layout."""
    tokens, full_only = (flag(name, layout[name]) for name in ("tokens", "full_only"))
    return GroupSize(whole("size", size), tokens, full_only)


class GroupPlan(Plan):
    """Each step gives the next group to each rank, and never runs into the next pass.

    Under `Lanes` a step is a single group, whose rows are divided among the ranks.
    """

    grouped = True
    timeline: GroupTimeline
    _longest = 0  # the length of the longest sample, under `Buckets`

    def __init__(
        self, timeline: GroupTimeline, sizing: Sizing, epoch_length: Passes | Steps, last: str
    ) -> None:
        super().__init__(timeline, sizing, epoch_length, last)
        self._grouping = timeline.grouping
        sorting = self._grouping.sorting
        self._longest = 0 if sorting is None else int(sorting.lengths.max())
        # A schedule is read as each pass begins, and holds until it ends.
        self._given = sizing.given(0)

    def given_size(self) -> int:
        return self._given

    def resize(self, sizing: Sizing) -> None:
        self.sizing, self._given = sizing, sizing.given(self.place.samples)

    def save_layout(self) -> dict[str, Any]:
        return {"given": self._given, **self.timeline.group_size._asdict()}

    def load_layout(self, saved: Any) -> None:
        self._given = whole("given", saved["given"])
        self.timeline = self.timeline.resized(saved_size(saved, saved["size"]))

    def fit_to_batch_size(self) -> None:
        if not self.place.position or self._grouping.resizes_in_mid_pass:
            self._given = self.sizing.given(self.place.samples)
        self._cut_into(self._group_size())

    def _cut_into(self, group_size: GroupSize) -> None:
        before, (pass_index, position) = self.timeline, self.place.on_timeline
        if group_size == before.group_size:
            return
        if position and not self._grouping.resizes_in_mid_pass:
            argument = "global_batch_size" if self._grouping.spans_ranks else "batch_size"
            raise _MidPassError(
                f"{before.order!r} has cut this pass into {before.group_size}, which cannot become "
                f"{group_size} in mid-pass. Make the change between passes. To resume in mid-pass "
                f"with another number of ranks, build the loader with a {argument}."
            )
        self.timeline = before.resized(group_size)
        if position:
            position = before.groups(pass_index).carry(position, self._groups)
            self.place = self.place._replace(position=position)
            self._leave_spent_pass()

    def check_size(self) -> None:
        self._check_count(self._groups.count)

    def _check_count(self, count: int) -> None:
        """Raise if an epoch would have no step when a pass has `count` groups."""
        if count * min(self._passes or 1, 1) < self._fewest_groups:
            remedy = ", or last='keep'" if self.last == "drop" else ""
            raise ValueError(
                f"An epoch would have no step: a pass of {self.timeline.order!r} has "
                f"{count} {self.timeline.group_size}, a step takes "
                f"{self._fewest_groups}, and an epoch is {self.epoch_length!r}. Use a smaller "
                f"batch{remedy}."
            )

    def rows_by_rank(self) -> Ids:
        ranks = self.shard.world_size
        return np.diff(self.global_size() * np.arange(ranks + 1) // ranks)

    def next_step(self) -> Step | None:
        left = self._groups_left()
        if not left:
            return None
        groups, group, width = self._groups, self.place.position, self._groups.width
        rank, ranks = self.shard.rank, self.shard.world_size
        taken = min(left, self._groups_a_step)
        global_rows = groups.rows_before(group + taken) - groups.rows_before(group)
        if self._grouping.spans_ranks:
            start = group * width + width * rank // ranks
            rows, full = (group * width + width * (rank + 1) // ranks) - start, -(-width // ranks)
        elif rank < taken:
            start, full = (group + rank) * width, width
            rows = groups.rows_before(group + rank + 1) - groups.rows_before(group + rank)
        else:
            start, rows, full = group * width, 0, width
        repeats = 1
        if ranks == 1:
            before_end = min(left, self._steps_left()) - 1
            alike = min(groups.next_short(group) - group, self._steps_unchanged())
            repeats = int(max(1, min(before_end, alike)))
        start += groups.shift
        span = Span(self.place.pass_index, range(start, start + max(rows, 1)))
        padded = full if self.last == "pad" else max(rows, 1)
        number = self.place.step
        return Step((span,), rows, padded, global_rows, number, self.epoch, repeats, self.timeline)

    def advance(self, global_rows: int, steps: int = 1) -> None:
        before = dict(vars(self))
        try:
            self._move(steps)
        except Exception:
            # A user's schedule failed, or gave a size that the order refuses.
            vars(self).update(before)
            raise

    def is_consistent(self) -> bool:
        start, place = self.start, self.place
        return (
            0 <= place.step - start.step <= place.samples - start.samples
            and start.pass_index <= place.pass_index <= self.last_pass + 1
            and self._groups.first <= place.position < self._groups.count
            and self._steps_left() >= 0
        )

    @property
    def _groups(self) -> Groups:
        return self.timeline.groups(self.place.pass_index)

    @property
    def _groups_a_step(self) -> int:
        return 1 if self._grouping.spans_ranks else self.shard.world_size

    @property
    def _fewest_groups(self) -> int:
        return self._groups_a_step if self.last == "drop" else 1

    def _group_size(self) -> GroupSize:
        order, tokens, size = self.timeline.order, self.sizing.tokens, self.global_size()
        if tokens and self._grouping.sorting is None:
            raise ValueError(TOKENS_NEED_BUCKETS)
        # Compare with the whole budget, not a rank's share, so that a run can resume on more ranks.
        if tokens and self._longest > self._given and (sorting := self._grouping.sorting):
            over = np.flatnonzero(sorting.lengths > self._given)
            raise ValueError(
                f"Sample {over[0]} has a length of {sorting.lengths[over[0]]}, and a batch holds "
                f"{self._given} tokens ({over.size} too long in all). Shorten such samples, leave "
                f"them out, or give each rank {self._longest} tokens or more."
            )
        if tokens and self.last == "pad":
            raise ValueError("Under Tokens there is no count of rows to pad to. Use last='keep'.")
        if size % self._groups_a_step and not tokens:
            raise ValueError(
                f"{order!r} gives each rank a whole batch, so a global_batch_size of {size} "
                f"cannot feed {self.shard.world_size} ranks. Use a multiple, or a batch_size."
            )
        return GroupSize(size // self._groups_a_step, tokens, self.last == "drop")

    def _groups_left(self) -> int:
        """Return the groups that remain in both this pass and this epoch, or 0 for too few."""
        stop = self._groups.count
        if self._passes is not None:
            last_pass, part = divmod(self.start_tick + self._passes.numerator, self.ticks_per_pass)
            if self.place.pass_index >= last_pass:
                stop = self._end_of_epoch(part) * (self.place.pass_index == last_pass)
        left = stop - self.place.position
        return left if left >= self._fewest_groups and self._steps_left() else 0

    def _end_of_epoch(self, part: int) -> int:
        """Return the group at which this epoch ends, `part` ticks into the cursor's pass."""
        return self._groups.at_share(part, self.ticks_per_pass)

    def _steps_unchanged(self) -> int | float:
        if not self._grouping.resizes_in_mid_pass:
            return self._groups.count
        return self.sizing.steps_unchanged(self.place.samples, self.global_size())

    def _move(self, steps: int) -> None:
        groups, (number, samples, pass_index, group, _) = self._groups, self.place
        stop = group + min(steps * self._groups_a_step, self._groups_left())
        samples += groups.rows_before(stop) - groups.rows_before(group)
        self.place = RunPosition(number + steps, samples, pass_index, stop)
        self._leave_spent_pass()
        if not isinstance(self.sizing.size, int):
            self.fit_to_batch_size()
        if not self._groups_left():
            self.end_epoch()

    def _leave_spent_pass(self) -> None:
        if self._groups.count - self.place.position < self._fewest_groups:
            self._enter(self.place.pass_index + 1)

    def _enter(self, pass_index: int) -> None:
        self.place = self.place._replace(pass_index=pass_index, position=0)
        self.fit_to_batch_size()
        self.check_size()

    def _begin(self, tick: int) -> None:
        pass_index, part = divmod(tick, self.ticks_per_pass)
        if pass_index > self.place.pass_index:
            self._enter(pass_index)
        # After a change of size the plan may already be past the tick. It never moves back.
        group = self._groups.at_share(part, self.ticks_per_pass)
        if (pass_index, group) > self.place.on_timeline:
            self.place = self.place._replace(position=group)
            self._leave_spent_pass()
        self.seek(self.epoch + 1, tick, self.place, self.place)

    def _take_alike(self, most: float) -> None:
        if left := self._groups_left():
            steps = (left - self._fewest_groups) // self._groups_a_step + 1
            self._move(int(min(most, steps, self._steps_left(), self._steps_unchanged())))
        else:
            self.end_epoch()

    def _start_is_lost(self) -> bool:
        recut = self._grouping.resizes_in_mid_pass or self.place.pass_index != self.start.pass_index
        return self.start.position > 0 and recut

    def _go_back(self, epoch: int, tick: int, start: RunPosition) -> None:
        super()._go_back(epoch, tick, start)
        self.fit_to_batch_size()
