"""`Buckets`: batches of samples of similar length, which need little padding."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ladle._checks import whole
from ladle._keys import Ids, derive
from ladle.orders import per_sample
from ladle.orders.groups import Groups, GroupSize, Taken, consecutive, ragged
from ladle.orders.permutation import permute, shuffled, sorted_at_random
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import Grouping, OrderSpec, PerSampleOrder, Sorting


class Buckets(PerSampleOrder):
    """Makes batches of samples of similar length, which need little padding.

    It sorts the samples by length, cuts them into batches, and shuffles the batches. Samples of
    equal length fall in a new random order each pass. The batch size is a count of rows or
    `Tokens(n)`, and you can change it at any step.

    - `lengths`: the length of each sample, or the name of a column of lengths, lists or texts. For
      a `Mix` it may also be a list or a dict, with an array or a name for each source.
    - `pool`: sort only within random pools of this many samples. Batches then vary more from pass
      to pass, and need more padding. A `Mix` is always sorted in pools, one after another.
    - `reshuffle`: with `False`, every pass repeats the first.
    """

    def __init__(self, lengths: Any, *, pool: int | None = None, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)
        self._sorter = _Sorter(np.zeros(0, np.int64), None if pool is None else whole("pool", pool))
        self._checksum = 0
        if _is_by_source(lengths):
            self._wanted = dict(lengths) if isinstance(lengths, Mapping) else list(lengths)
        else:
            self._take(lengths)

    def _fill(self, values: Any) -> None:
        lengths = per_sample.numbers("lengths", values, least=0, whole=True).astype(np.int64)
        self._sorter = _Sorter(lengths, self._sorter.pool)
        self._checksum = per_sample.checksum(lengths)

    def _describe(self) -> OrderSpec:
        lengths, pool = self._sorter.lengths, self._sorter.pool
        sorting = Sorting(lengths, self._column, pool, self._reshuffle, self._groups_of)
        grouping = Grouping(self._groups, self._checksum, sorting=sorting)
        return OrderSpec(self._check, grouping, lookup=self._lookup(as_lengths=True))

    def _check(self, samples: int) -> None:
        per_sample.check_count("Buckets' lengths", len(self._sorter.lengths), samples)

    def _groups(self, this_pass: PassInfo, group_size: GroupSize, segments: Ids) -> Groups:
        return _Sorted(self._sorter, group_size, self._key(this_pass))

    def _groups_of(
        self, this_pass: PassInfo, group_size: GroupSize, ids: Ids, before: int, pool: int | None
    ) -> Groups:
        lengths, key = self._sorter.lengths[ids], derive(self._key(this_pass), 4, before)
        if pool is None:
            return _Sorted(_Sorter(lengths, self._sorter.pool), group_size, key)
        return _SortedInTurn(_SorterInTurn(lengths, pool), group_size, key)

    def _options(self) -> list[str]:
        return [f"pool={self._sorter.pool}"] * (self._sorter.pool is not None)


def _is_by_source(lengths: Any) -> bool:
    if not isinstance(lengths, (list, tuple)) or not lengths:
        return isinstance(lengths, Mapping)
    # A single list within a list is more likely a mistake than a mix of one source.
    nested = len(lengths) == 1 and isinstance(lengths[0], list)
    return not nested and (isinstance(lengths[0], str) or np.ndim(lengths[0]) > 0)


class _Sorter:
    """Sorts the samples by length, and finds where to cut them into batches."""

    def __init__(self, lengths: Ids, pool: int | None) -> None:
        self.lengths, self.pool = lengths, pool
        self._last_cuts: tuple[GroupSize, Ids] | None = None

    def sorted_ids(self, group_size: GroupSize, key: int) -> Ids:
        """Return the ids from longest to shortest, within each pool."""
        shortness = self.lengths.max() - self.lengths
        if self.pool is None:
            return sorted_at_random(shortness, key)
        pools = self._turns(key) // self.pool_size(group_size)
        ids = sorted_at_random(shortness, key)
        return ids[np.argsort(pools[ids], kind="stable")]

    def _turns(self, key: int) -> Ids:
        """Return each sample's index in the sequence that is cut into pools."""
        return shuffled(len(self.lengths), derive(key, 1))

    def pool_size(self, group_size: GroupSize) -> int:
        pool = self.pool or len(self.lengths)
        # Whole batches, so that only the last pool leaves a short one.
        return pool if group_size.tokens else -(-pool // group_size.size) * group_size.size

    def cuts(self, group_size: GroupSize, ids: Ids | None) -> Ids:
        """Return the bounds of the groups. `ids` may be None if the pools do not affect them."""
        samples = len(self.lengths)
        if not group_size.tokens:
            cuts = np.arange(0, samples + group_size.size, group_size.size)
            return cuts[cuts <= samples] if group_size.full_only else np.minimum(cuts, samples)
        if ids is not None:
            return self._token_cuts(group_size, self.lengths[ids])
        last = self._last_cuts
        if last is None or last[0] != group_size:
            last = group_size, self._token_cuts(group_size, np.sort(self.lengths)[::-1])
            self._last_cuts = last
        return last[1]

    def _token_cuts(self, group_size: GroupSize, lengths: Ids) -> Ids:
        cuts, pool = [0], self.pool_size(group_size)
        while (start := cuts[-1]) < len(lengths):
            # A sample that is longer than the budget makes a batch by itself.
            rows = group_size.size // (lengths.item(start) or 1) or 1
            cuts.append(min(start + rows, (start // pool + 1) * pool, len(lengths)))
        return np.array(cuts, np.int64)


class _SorterInTurn(_Sorter):
    """A sorter whose pools hold consecutive samples, not random ones."""

    def _turns(self, key: int) -> Ids:
        return np.arange(len(self.lengths))


class _Sorted(Groups):
    """One pass of `Buckets`. It sorts only when asked for ids, so that counting steps is quick."""

    def __init__(self, sorter: _Sorter, group_size: GroupSize, key: int) -> None:
        self._sorter, self._group_size, self._key = sorter, group_size, key
        self._cuts = sorter.cuts(
            group_size, self._ids if group_size.tokens and sorter.pool else None
        )
        self.count, self.rows = len(self._cuts) - 1, int(self._cuts[-1])
        self.width = int(np.diff(self._cuts).max()) if group_size.tokens else group_size.size

    @cached_property
    def _ids(self) -> Ids:
        ids = self._sorter.sorted_ids(self._group_size, self._key)
        if self._group_size.full_only and not self._group_size.tokens:
            # Leave out a random few of the last pool, and not always the shortest.
            last = (len(ids) - 1) // (pool := self._sorter.pool_size(self._group_size)) * pool
            spare = np.arange(len(ids) % self._group_size.size)
            return np.delete(ids, last + permute(spare, len(ids) - last, derive(self._key, 2)))
        return ids

    def ids(self, groups: Ids) -> Ids:
        starts = self._cuts[self._places(groups)]
        return self._ids.take(consecutive(starts, self.width), mode="clip")

    def taken(self, group: int) -> Taken:
        return Taken(0, self._members(0, group))

    def _short(self) -> tuple[Ids, Ids]:
        rows = np.diff(self._cuts)
        short = np.flatnonzero(rows < self.width)
        return self._places(short, inverse=True), rows[short]

    def _places(self, groups: Ids, *, inverse: bool = False) -> Ids:
        """Map shuffled group numbers to their indices in `_cuts`, or with `inverse` back again."""
        return permute(groups, self.count, derive(self._key, 3), inverse=inverse)

    def _members(self, start: int, stop: int) -> Ids:
        """Return the ids in a range of groups, rising."""
        places = self._places(np.arange(start, stop, dtype=np.int64))
        owners, rows = ragged(self._cuts[places + 1] - self._cuts[places])
        return np.sort(self._ids[self._cuts[places][owners] + rows])


class _SortedInTurn(_Sorted):
    """Gives all the groups of one pool before any of the next."""

    def taken(self, group: int) -> Taken:
        done = self._cuts.item(group) // self._pool * self._pool
        return Taken(done, self._members(int(self._cuts.searchsorted(done)), group))

    def _places(self, groups: Ids, *, inverse: bool = False) -> Ids:
        return (self._table.argsort() if inverse else self._table)[groups]

    @property
    def _pool(self) -> int:
        return self._sorter.pool_size(self._group_size)

    @cached_property
    def _table(self) -> Ids:
        mixed = shuffled(self.count, derive(self._key, 3))
        return mixed[np.argsort(self._cuts[mixed] // self._pool, kind="stable")]
