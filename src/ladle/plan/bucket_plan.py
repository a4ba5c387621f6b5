"""The plan for `Buckets`, whose size, ranks and weights can all change in mid-pass."""

from typing import Any

from ladle._checks import whole
from ladle.orders.groups import GroupSize
from ladle.plan.group_plan import GroupPlan, saved_size
from ladle.plan.timelines.buckets import BucketTimeline


class BucketPlan(GroupPlan):
    """A `GroupPlan` that regroups the rest of the pass after a change. Group numbers continue."""

    timeline: BucketTimeline

    def save_layout(self) -> dict[str, Any]:
        # A size that no step has used yet is saved only as `given`. Loading then regroups for it.
        settled = self.timeline.settled(self.place.position)
        return {"given": self._given, **settled.save_at(*self.place.on_timeline)}

    def load_layout(self, saved: Any) -> None:
        self._given, size = whole("given", saved["given"]), saved["size"]
        group_size = saved_size(
            saved, size[0] if isinstance(size, (list, tuple)) and size else size
        )
        self.timeline = self.timeline.loaded(saved, group_size)

    def sync_timeline(self) -> None:
        before = self.timeline
        super().sync_timeline()
        if self.timeline is not before and self.place.position:
            self._leave_spent_pass()

    def check_size(self) -> None:
        if self.timeline.recut is None:
            super().check_size()
        elif self.last == "drop" or (self._passes or 1) < 1:
            # The size must suit whole passes, whatever is left of this one.
            self._check_count(self.timeline.groups(self.place.pass_index + 1).count)

    def is_consistent(self) -> bool:
        recut = self.timeline.recut
        in_pass = recut is None or recut.pass_index == self.place.pass_index
        return in_pass and super().is_consistent()

    def _cut_into(self, group_size: GroupSize) -> None:
        before = self.timeline
        self.timeline = before.resized_at(group_size, *self.place.on_timeline)
        if self.timeline is not before and self.place.position:
            self._leave_spent_pass()

    def _end_of_epoch(self, part: int) -> int:
        groups, stop = self._groups, super()._end_of_epoch(part)
        if (
            part
            and groups.first
            and self.start.on_timeline <= (self.place.pass_index, groups.first)
        ):
            # The epoch had a step to come when the pass was cut anew, and must still have one.
            return min(groups.count, max(stop, groups.first + self._groups_a_step))
        return stop

    def _start_is_lost(self) -> bool:
        return super()._start_is_lost() or not self.timeline.remembers(*self.start.on_timeline)
