"""The timeline of `Buckets`, which cuts the rest of a pass anew when the size changes.

The *items* of a pass are the source's ids, or for a mix the positions of its own pass. A `Recut`
holds the set of the items that had been given. So it needs no record of earlier sizes, and a resume
costs the same after any number of changes.
"""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, Self

import numpy as np

from ladle._checks import whole
from ladle._keys import Ids
from ladle.orders import per_sample
from ladle.orders.groups import Groups, GroupSize, Taken
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import Sorting
from ladle.plan.timelines.group import GroupTimeline


def save_taken(taken: Taken) -> list[Any]:
    """Return the least number that a set lacks, and a bit for each number from there on."""
    bits = np.zeros(taken.later.max(initial=taken.done) - taken.done + 1, bool)
    bits[taken.later - taken.done] = True
    return [taken.done, per_sample.packed(np.packbits(bits).tobytes())]


def load_taken(done: Any, text: Any, most_bits: int) -> Taken:
    done, data = whole("a count of samples", done, 0), per_sample.unpacked(text, most_bits // 8 + 1)
    return Taken(done, done + np.flatnonzero(np.unpackbits(np.frombuffer(data, np.uint8))))


class Recut:
    """The point in a pass from which the remaining items are sorted and cut again. Immutable.

    Attributes:
        group: how many groups came before it.
        position: where the next group begins, so that no two rows of a pass share an `rng`.
        taken: the items that came before it.
    """

    def __init__(self, pass_index: int, group: int, position: int, taken: Taken) -> None:
        self.pass_index, self.group, self.position, self.taken = pass_index, group, position, taken

    @cached_property
    def saved(self) -> tuple[Any, ...]:
        return self.pass_index, self.group, self.position, *save_taken(self.taken)

    @cached_property
    def version(self) -> Hashable:
        later = per_sample.checksum(self.taken.later)
        return self.pass_index, self.group, self.position, self.taken.done, later


class _Rest(Groups):
    """A pass from a `Recut` on. `ids` are the remaining samples, and `groups` indexes into them."""

    def __init__(self, recut: Recut, ids: Ids, groups: Groups) -> None:
        self._taken, self._ids, self._groups = recut.taken, ids, groups
        self.first, self.width = recut.group, groups.width
        self.count, self.rows = self.first + groups.count, recut.taken.count + groups.rows
        self.shift = recut.position - self.first * self.width

    def ids(self, groups: Ids) -> Ids:
        return self._ids[self._groups.ids(groups - self.first)]

    def taken(self, group: int) -> Taken:
        return self._taken.then(self._groups.taken(group - self.first))

    def at_share(self, part: int, whole: int) -> int:
        # Go by rows up to the recut, since the groups before it had another size.
        ahead = max(0, part * self.rows - whole * self._taken.count)
        return self.first + self._groups.count * ahead // (whole * self._groups.rows or 1)

    def rows_before(self, group: int) -> int:
        return self._taken.count + self._groups.rows_before(group - self.first)

    def next_short(self, group: int) -> int:
        return self.first + self._groups.next_short(group - self.first)


class BucketTimeline(GroupTimeline):
    """The passes of `Buckets` at one size. The cursor's pass may have been cut anew on the way."""

    recut: Recut | None = None
    # The timeline before `recut`. It counts only until a step has been taken from there, so that a
    # size which is changed and changed back leaves no trace.
    _previous: Self | None = None

    @property
    def sorting(self) -> Sorting:
        assert self.grouping.sorting is not None
        return self.grouping.sorting

    def replaced(self, **attributes: Any) -> Self:
        """Return a timeline that differs in some attributes."""
        other: Self = GroupTimeline.for_copy(self, {})
        vars(other).update({"_passes": {}, "_previous": None} | attributes)
        other._derive()
        return other

    def _derive(self) -> None:
        """Set the attributes that follow from the others."""
        self.version = self.group_size, self.recut and self.recut.version
        self.state_version = 3 if self.recut else 2

    def resized(self, group_size: GroupSize) -> Self:
        return self.replaced(group_size=group_size, recut=None)

    def resized_at(self, group_size: GroupSize, pass_index: int, group: int) -> Self:
        """Return the timeline whose groups have that size from one group of a pass on."""
        if group_size == self.group_size and (group or self.recut is None):
            return self
        if not group:
            return self.resized(group_size)
        settled = self.settled(group)
        if group_size == settled.group_size:
            return settled
        recut = settled.recut_at(pass_index, group)
        previous = settled.replaced(_passes=settled._passes)  # noqa: SLF001
        return settled.replaced(group_size=group_size, recut=recut, _previous=previous)

    def settled(self, group: int) -> Self:
        """Return the timeline from which the groups before `group` were taken."""
        untouched = self.recut is not None and self.recut.group == group
        return self._previous if untouched and self._previous is not None else self

    def recut_at(self, pass_index: int, group: int) -> Recut:
        groups = self.groups(pass_index)
        return Recut(pass_index, group, groups.shift + group * groups.width, groups.taken(group))

    def remembers(self, pass_index: int, position: int) -> bool:
        return not position or self.recut is None or position >= self.recut.group

    def save_at(self, pass_index: int, group: int) -> dict[str, Any]:
        """Return the layout of a plan that stands at that group."""
        size, recut = self.group_size, self.recut
        # A new key would keep torch.distributed.checkpoint from loading the state.
        return size._asdict() | ({} if recut is None else {"size": [size.size, *recut.saved]})

    def loaded(self, saved: Any, group_size: GroupSize) -> Self:
        """Return the timeline with a layout that `save_at` returned."""
        recut = None
        if isinstance(saved["size"], (list, tuple)):
            recut = self._checked_recut(*saved["size"][1:])
        return self.replaced(group_size=group_size, recut=recut)

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other._previous = self._previous and self._previous.for_copy(lengths)
        return other

    @property
    def weights(self) -> object:
        return self.recut and self.recut.version

    def _checked_recut(self, *saved: Any) -> Recut:
        pass_index, group, position = (whole("a place in a pass", one, 0) for one in saved[:3])
        items = self._items(pass_index)
        taken = load_taken(saved[3], saved[4], items)
        if taken.count >= items or taken.later.max(initial=0) >= items:
            raise ValueError("it has taken more samples than the pass holds.")
        return Recut(pass_index, group, position, taken)

    def _items(self, pass_index: int) -> int:
        return self.samples

    def _divided(self, this_pass: PassInfo) -> Groups:
        if self.recut is None or self.recut.pass_index != this_pass.index:
            return super()._divided(this_pass)
        return self._rest(this_pass, self.recut, None)

    def _rest(self, this_pass: PassInfo, recut: Recut, pool: int | None) -> Groups:
        left = np.arange(self._items(this_pass.index) - recut.taken.count)
        ids = self._ids_at(this_pass.index, recut.taken.left(left))
        groups = self.sorting.groups(this_pass, self.group_size, ids, recut.group, pool)
        return _Rest(recut, ids, groups)

    def _ids_at(self, pass_index: int, items: Ids) -> Ids:
        return items
