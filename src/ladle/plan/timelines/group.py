"""The passes of a grouped order, at one size. Each group has the positions of a full one."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.orders.groups import Groups, GroupSize
from ladle.orders.per_sample import checksum
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import Grouping
from ladle.plan.span import Span
from ladle.plan.timelines.base import Timeline

_NO_SIZE = GroupSize(0, False, False)
_PASSES_KEPT = 3  # the cursor's pass, and those that prefetching or step counting has reached


class GroupTimeline(Timeline):
    """The timeline of a grouped order. `segments` are the bounds of the source's series."""

    def __init__(
        self,
        order: Any,
        grouping: Grouping,
        segments: Ids,
        seed: int,
        group_size: GroupSize = _NO_SIZE,
    ) -> None:
        super().__init__(order, int(segments[-1]), seed)
        self.grouping, self._segments, self._uniform = grouping, segments, False
        self.group_size = self.version = group_size
        self._passes: dict[int, Groups] = {}

    def resized(self, group_size: GroupSize) -> "GroupTimeline":
        return GroupTimeline(self.order, self.grouping, self._segments, self.seed, group_size)

    def groups(self, pass_index: int) -> Groups:
        groups = self._passes.get(pass_index)
        if groups is None:
            groups = self._divided(PassInfo(self.samples, self.seed, pass_index))
            self._passes = dict([*self._passes.items(), (pass_index, groups)][-_PASSES_KEPT:])
        return groups

    def _divided(self, this_pass: PassInfo) -> Groups:
        return self.grouping.groups(this_pass, self.group_size, self._segments)

    @property
    def fingerprint(self) -> int:
        # It leaves out the size, which may change. Saved states hold it, so it must stay as it is.
        arrays = self.grouping.checksum ^ checksum(self._segments)
        return zlib.crc32(repr(self.order).encode(), arrays)

    def length(self, pass_index: int) -> int:
        groups = self.groups(pass_index)
        return groups.shift + groups.count * groups.width

    def lane_flags(self, span: Span) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
        groups = self.groups(span.pass_index)
        group, start = divmod(span.positions.start, groups.width)
        flags, rows = groups.lane_flags(group), slice(start, start + len(span.positions))
        return flags and (flags[0][rows], flags[1][rows])

    def run_starts(self, span: Span) -> Ids | None:
        groups, positions = self.groups(span.pass_index), span.positions
        first, stop = positions.start // groups.width, positions.stop // groups.width
        return groups.starts(np.arange(first, stop, dtype=np.int64))

    def ids(self, span: Span) -> Ids:
        return self._cached(span)

    def _compute(self, span: Span) -> Ids:
        groups = self.groups(span.pass_index)
        first, start = divmod(span.positions.start - groups.shift, groups.width)
        stop = -((groups.shift - span.positions.stop) // groups.width)
        wanted = np.arange(first, stop, dtype=np.int64)
        return groups.ids(wanted).reshape(-1)[start : start + len(span.positions)]
