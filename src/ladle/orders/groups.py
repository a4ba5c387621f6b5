"""A pass divided into whole batches, which are called groups, and helpers to build one."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids

_NONE: Ids = np.zeros(0, np.int64)


class GroupSize(NamedTuple):
    """The size of the groups of a pass. The names of the fields are keys in saved states."""

    size: int  # rows of a full group, or its padded tokens
    tokens: bool  # `size` counts tokens
    full_only: bool  # short groups are left out

    def __str__(self) -> str:
        kind = "full batches" if self.full_only else "batches"
        return f"{kind} of {self.size} {'tokens' if self.tokens else 'rows'}"


class Taken:
    """An immutable set of numbers from 0, such as the samples that a pass has delivered.

    Attributes:
        done: the least number that is not in the set.
        later: the members above `done`, in rising order.
        count: the number of members.
    """

    def __init__(self, done: int = 0, later: Ids = _NONE) -> None:
        lead = int(np.count_nonzero(later - done == np.arange(len(later))))
        self.done, self.later, self.count = done + lead, later[lead:], done + len(later)

    def left(self, indices: Ids) -> Ids:
        """Index into the sorted numbers that the set lacks: index 0 gives the least of them."""
        gaps = self.later - self.done - np.arange(len(self.later))
        return self.done + indices + gaps.searchsorted(indices, "right")

    def then(self, more: "Taken") -> "Taken":
        """Return this set with more members. `more` holds their indices, as `left` takes them."""
        if not self.count:
            return more
        done = self.left(np.array([more.done])).item()
        later = np.concatenate([self.later[self.later > done], self.left(more.later)])
        return Taken(done, np.sort(later, kind="stable"))


class Groups(ABC):
    """One pass as `count` batches of up to `width` rows, which hold `rows` rows in all.

    Group `g` begins at position `shift + g * width`. If the size changed in mid-pass, the groups
    before `first` had another size. They are included in `count`, but their ids are not known.
    """

    count: int
    width: int
    rows: int
    first = shift = 0

    @abstractmethod
    def ids(self, groups: Ids) -> Ids:
        """Return `width` ids for each group. Those beyond a group's rows mean nothing."""

    def _short(self) -> tuple[Ids, Ids]:
        """Return the groups that have fewer than `width` rows, in any order, and their rows."""
        return _NONE, _NONE

    def starts(self, groups: Ids) -> Ids | None:
        """Return the first id of each group, if a group's ids are always consecutive."""
        return None

    def lane_flags(self, group: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
        """Under `Lanes`, return which rows of a group are real, and which begin a series."""
        return None

    def carry(self, group: int, into: "Groups") -> int:
        """Translate a count of groups taken into `into`, the same pass at another size."""
        raise NotImplementedError

    def taken(self, group: int) -> Taken:
        """Return the samples in the groups before `group`. Only `Buckets` implements this."""
        raise NotImplementedError

    def at_share(self, part: int, whole: int) -> int:
        """Return the group that lies a fraction of the way through the pass."""
        return self.count * part // whole

    def rows_before(self, group: int) -> int:
        if group in (0, self.count):
            return group and self.rows
        short, lacking = self._shortfall
        return group * self.width - int(lacking[short.searchsorted(group)])

    def next_short(self, group: int) -> int:
        """Return the first group from `group` on that is not full, or else `count`."""
        short, _ = self._shortfall
        return int(short[short.searchsorted(group)])

    @cached_property
    def _shortfall(self) -> tuple[Ids, Ids]:
        groups, rows = self._short()
        order = np.argsort(groups)
        lacking = np.concatenate([[0], np.cumsum(self.width - rows[order])])
        return np.append(groups[order], self.count), lacking


def consecutive(starts: Ids, width: int) -> Ids:
    """Return a row of `width` consecutive numbers from each start."""
    return starts[:, None] + np.arange(width, dtype=np.int64)


def ragged(counts: Ids) -> tuple[Ids, Ids]:
    """Return each item's owner and its index within that owner, given the owners' counts."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
    return owners, np.arange(len(owners), dtype=np.int64) - firsts(counts)[owners]


def firsts(counts: Ids) -> Ids:
    """Return where each of some stretches begins when they are laid end to end."""
    return np.cumsum(counts) - counts
