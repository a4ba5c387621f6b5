"""Batches of consecutive samples, in shuffled order."""

from functools import cached_property
from typing import Literal

import numpy as np

from ladle._checks import one_of
from ladle._keys import Ids, below, derive, derive_many
from ladle.orders.groups import Groups, GroupSize, consecutive, firsts, ragged
from ladle.orders.permutation import permute
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import BuiltinOrder, Grouping, OrderSpec


class ShuffleBatches(BuiltinOrder):
    """Cuts the source into batches of consecutive samples, and shuffles only the batches.

    The cuts are the same in every pass. Use it for data that you have already sorted.

    - `reshuffle`: with `False`, every pass repeats the first.
    """

    def __init__(self, *, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)

    def _describe(self) -> OrderSpec:
        return OrderSpec(grouping=Grouping(self._groups))

    def _groups(self, this_pass: PassInfo, group_size: GroupSize, segments: Ids) -> Groups:
        return _Tiles(segments[[0, -1]], np.zeros(1, np.int64), group_size, self._key(this_pass))


class Runs(BuiltinOrder):
    """Fills each batch with consecutive samples of one series, and shuffles the batches.

    The series are those of `Windows` or the parts of a `Concat`. Any other source is one series.

    - `starts`: where batches may begin. `"tiled"` gives each sample once a pass, and moves the cuts
      between batches at random from pass to pass. `"all"` gives every possible full batch once a
      pass, so most samples come `batch_size` times.
    - `reshuffle`: with `False`, every pass repeats the first.
    """

    def __init__(
        self, starts: Literal["tiled", "all"] = "tiled", *, reshuffle: bool = True
    ) -> None:
        super().__init__(reshuffle)
        self._starts = one_of("starts", starts, ("tiled", "all"))

    def _describe(self) -> OrderSpec:
        return OrderSpec(grouping=Grouping(self._groups, resizes_in_mid_pass=self._starts == "all"))

    def _groups(self, this_pass: PassInfo, group_size: GroupSize, segments: Ids) -> Groups:
        key = self._key(this_pass)
        if self._starts == "all":
            return _EveryStart(segments, group_size, key)
        # An offset leaves room for at least one full batch, where the series has it.
        choices = np.clip(np.diff(segments) - group_size.size + 1, 1, group_size.size)
        offsets = below(derive_many(derive(key, 1), segments[:-1]), choices)
        return _Tiles(segments, offsets, group_size, key)

    def _options(self) -> list[str]:
        return [f"starts={self._starts!r}"]


class _Tiles(Groups):
    """One pass. Each series is cut at its offset, and then at every `width` samples."""

    def __init__(self, segments: Ids, offsets: Ids, group_size: GroupSize, key: int) -> None:
        self.width, self._key = group_size.size, key
        full, tails = np.divmod(np.diff(segments) - offsets, self.width)
        heads, tails = offsets * (not group_size.full_only), tails * (not group_size.full_only)
        counts: Ids = full + (heads > 0) + (tails > 0)
        self._ends, self._heads, self._tails = np.cumsum(counts), heads, tails
        self._firsts, self._floors = firsts(counts), segments[:-1]
        # Where each series' first tile would begin, were it full.
        self._origins = segments[:-1] + offsets - (heads > 0) * self.width
        self.count = int(self._ends[-1])
        self.rows = int((heads + full * self.width + tails).sum())

    def ids(self, groups: Ids) -> Ids:
        return consecutive(self.starts(groups), self.width)

    def starts(self, groups: Ids) -> Ids:
        tiles = permute(groups, self.count, self._key)
        series = self._ends.searchsorted(tiles, "right")
        starts: Ids = self._origins[series] + (tiles - self._firsts[series]) * self.width
        return np.maximum(starts, self._floors[series], out=starts)

    def _short(self) -> tuple[Ids, Ids]:
        tiles = np.concatenate([self._firsts, self._ends - 1])
        rows = np.concatenate([self._heads, self._tails])
        return permute(tiles[rows > 0], self.count, self._key, inverse=True), rows[rows > 0]


class _EveryStart(Groups):
    """Shuffles all ids, and skips those too near the end of a series to start a batch.

    The order of the starts does not depend on the size, so the size can change in mid-pass.
    A series shorter than a batch has one start. A *turn* is an index into the shuffled ids.
    """

    def __init__(self, segments: Ids, group_size: GroupSize, key: int) -> None:
        self.width, self._key, self._segments = group_size.size, key, segments
        self._samples, self._lengths = int(segments[-1]), np.diff(segments)
        self._starts = np.maximum(self._lengths - self.width + 1, int(not group_size.full_only))
        self.count = int(self._starts.sum())
        lacking = np.maximum(self.width - self._lengths, 0)[self._starts > 0]
        self.rows = self.count * self.width - int(lacking.sum())

    def ids(self, groups: Ids) -> Ids:
        return consecutive(self.starts(groups), self.width)

    def starts(self, groups: Ids) -> Ids:
        return permute(self._turns(groups), self._samples, self._key)

    def carry(self, group: int, into: Groups) -> int:
        assert isinstance(into, _EveryStart)
        return int(into.groups_before(self._turns(np.array([group - 1])) + 1)[0])

    def _short(self) -> tuple[Ids, Ids]:
        short = (self._lengths < self.width) & (self._starts > 0)
        turns = permute(self._segments[:-1][short], self._samples, self._key, inverse=True)
        return self.groups_before(turns), self._lengths[short]

    @cached_property
    def _skipped(self) -> tuple[Ids, Ids]:
        """The turns that are passed over, and the number of groups before each."""
        series, numbers = ragged(self._lengths - self._starts)
        ids = self._segments[1:][series] - 1 - numbers
        turns = np.sort(permute(ids, self._samples, self._key, inverse=True))
        return turns, turns - np.arange(len(turns))

    def _turns(self, groups: Ids) -> Ids:
        return groups + self._skipped[1].searchsorted(groups, "right")

    def groups_before(self, turns: Ids) -> Ids:
        return turns - self._skipped[0].searchsorted(turns)
