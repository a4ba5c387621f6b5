"""Batches of samples of like length, which need little padding."""

from functools import cached_property
from typing import Any

import numpy as np

from ladle._checks import whole
from ladle._keys import Ids, derive
from ladle.orders import per_sample
from ladle.orders.groups import Groups, GroupSize, consecutive
from ladle.orders.permutation import permute, shuffled, sorted_at_random
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import BuiltinOrder, Grouping, OrderSpec


class Buckets(BuiltinOrder):
    """Sorts the samples by length, cuts them into batches, and shuffles the batches.

    The batch size is a count of rows, or `Tokens(n)`. Equal lengths are sorted anew each pass.

    Args:
        lengths: the length of each sample.
        pool: sort only within random pools of this many samples. Batches then vary more from
            pass to pass, and need more padding.
        reshuffle: with False, every pass repeats the first.
    """

    def __init__(self, lengths: Any, *, pool: int | None = None, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)
        lengths = per_sample.numbers("lengths", lengths, least=0, whole=True).astype(np.int64)
        self._sorter = _Sorter(lengths, None if pool is None else whole("pool", pool))
        self._checksum = per_sample.checksum(lengths)

    def _describe(self) -> OrderSpec:
        return OrderSpec(self._check, Grouping(self._groups, self._checksum, takes_tokens=True))

    def _check(self, samples: int) -> None:
        per_sample.check_count("Buckets' lengths", len(self._sorter.lengths), samples)

    def _groups(self, this_pass: PassInfo, group_size: GroupSize, segments: Ids) -> Groups:
        return _Sorted(self._sorter, group_size, self._key(this_pass))

    def _options(self) -> list[str]:
        return [f"pool={self._sorter.pool}"] * (self._sorter.pool is not None)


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
        pools = shuffled(len(shortness), derive(key, 1)) // self.pool_size(group_size)
        ids = sorted_at_random(shortness, key)
        return ids[np.argsort(pools[ids], kind="stable")]

    def pool_size(self, group_size: GroupSize) -> int:
        pool = self.pool or len(self.lengths)
        # Whole batches, so that only the last pool leaves a short one.
        return pool if group_size.tokens else -(-pool // group_size.size) * group_size.size

    def cuts(self, group_size: GroupSize, ids: Ids | None) -> Ids:
        """Return the bounds of the groups. Without `ids`, for the one pool of all samples."""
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
        over = np.flatnonzero(self.lengths > group_size.size)
        if over.size:
            raise ValueError(
                f"Sample {over[0]} has a length of {self.lengths[over[0]]}, and a batch holds "
                f"{group_size.size} tokens ({over.size} too long in all). Shorten such samples, "
                f"leave them out, or give each rank {self.lengths.max()} tokens or more."
            )
        cuts, pool = [0], self.pool_size(group_size)
        while (start := cuts[-1]) < len(lengths):
            rows = group_size.size // max(1, lengths.item(start))
            cuts.append(min(start + rows, (start // pool + 1) * pool, len(lengths)))
        return np.array(cuts, np.int64)


class _Sorted(Groups):
    """Sorts only when ids are asked for, so that counting the steps of a run is quick."""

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
        starts = self._cuts[permute(groups, self.count, derive(self._key, 3))]
        return self._ids.take(consecutive(starts, self.width), mode="clip")

    def _short(self) -> tuple[Ids, Ids]:
        rows = np.diff(self._cuts)
        short = np.flatnonzero(rows < self.width)
        return permute(short, self.count, derive(self._key, 3), inverse=True), rows[short]
