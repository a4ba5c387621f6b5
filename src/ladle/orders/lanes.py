"""Batches in which each row continues the same row of the batch before."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._checks import flag
from ladle._keys import Ids
from ladle.orders import per_sample
from ladle.orders.groups import Groups, GroupSize, firsts, ragged
from ladle.orders.permutation import shuffled
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import BuiltinOrder, Grouping, OrderSpec


class Lanes(BuiltinOrder):
    """Makes row `i` of each batch continue row `i` of the batch before, as a stateful RNN needs.

    Each row is a *lane*. Each series goes whole to the lane that is free first, and `batch.resets`
    marks the rows that begin a new series. If there are fewer series than lanes, the longest are
    cut into equal pieces. A lane with no series left holds padding rows.

    - `lengths`: the number of samples in each series. By default the series are those of `Windows`
      or the parts of a `Concat`, and any other source is one long series.
    - `shuffle`: whether the series come in random order.
    - `reshuffle`: with `False`, every pass repeats the first.
    """

    def __init__(
        self, lengths: Any = None, *, shuffle: bool = False, reshuffle: bool = True
    ) -> None:
        super().__init__(reshuffle)
        self._shuffle, self._lengths = flag("shuffle", shuffle), None
        if lengths is not None:
            self._lengths = per_sample.numbers("lengths", lengths, least=0, whole=True)

    def _describe(self) -> OrderSpec:
        checksum = 0 if self._lengths is None else per_sample.checksum(self._lengths)
        return OrderSpec(self._check, Grouping(self._groups, checksum, spans_ranks=True))

    def _check(self, samples: int) -> None:
        if self._lengths is not None and self._lengths.sum() != samples:
            raise ValueError(
                f"The lengths of Lanes add up to {self._lengths.sum()}, and the source has "
                f"{samples} samples. Give the number of samples, not of points, in each series."
            )

    def _groups(self, this_pass: PassInfo, group_size: GroupSize, segments: Ids) -> Groups:
        lengths = np.diff(segments) if self._lengths is None else self._lengths.astype(np.int64)
        pieces = _pieces(lengths[lengths > 0], group_size.size)
        turn = shuffled(len(pieces), self._key(this_pass)) if self._shuffle else slice(None)
        return _Filled(firsts(pieces)[turn], pieces[turn], group_size)

    def _options(self) -> list[str]:
        return ["shuffle=True"] * self._shuffle


def _pieces(lengths: Ids, lanes: int) -> Ids:
    """Cut the longest series until there is a piece for each lane, and return their lengths."""
    counts = np.ones_like(lengths)
    if spare := max(0, min(lanes, int(lengths.sum())) - len(lengths)):
        longest = [(-float(length), series) for series, length in enumerate(lengths)]
        heapq.heapify(longest)
        for _ in range(spare):
            series = longest[0][1]
            counts[series] += 1
            heapq.heapreplace(longest, (-lengths[series] / counts[series], series))
    owners, numbers = ragged(counts)
    each, longer = np.divmod(lengths, counts)
    return each[owners] + (numbers < longer[owners])


class _Filled(Groups):
    """One pass. Each lane is a sequence of pieces, and group `t` is sample `t` of every lane."""

    def __init__(self, starts: Ids, lengths: Ids, group_size: GroupSize) -> None:
        self.width = group_size.size
        free = [(0, lane) for lane in range(self.width)]
        taken = [
            heapq.heapreplace(free, (free[0][0] + length, free[0][1]))
            for length in lengths.tolist()
        ]
        self._ends = np.sort([end for end, _ in free])
        self._duration, self._longest = max(free)
        moments, lanes = np.array(taken, np.int64).T
        # With the lanes laid end to end, one search finds the piece of any lane at any moment.
        places = lanes * self._duration + moments
        order = np.argsort(places)
        self._places, self._starts, self._lengths = places[order], starts[order], lengths[order]
        self.count = int(self._ends[0]) if group_size.full_only else self._duration
        self.rows = int(np.minimum(self._ends, self.count).sum())

    def ids(self, groups: Ids) -> Ids:
        pieces, offsets = self._locate(groups)
        ids = self._starts[pieces] + offsets
        return np.where(offsets < self._lengths[pieces], ids, ids[:, self._longest, None])

    def lane_flags(self, group: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        (pieces,), (offsets,) = self._locate(np.array([group]))
        real = offsets < self._lengths[pieces]
        return real, ~real | (offsets == 0)

    def _short(self) -> tuple[Ids, Ids]:
        groups = np.arange(self._ends[0], self.count)
        return groups, self.width - self._ends.searchsorted(groups, "right")

    def _locate(self, groups: Ids) -> tuple[Ids, Ids]:
        places = groups[:, None] + np.arange(self.width) * self._duration
        pieces = self._places.searchsorted(places, "right") - 1
        return pieces, places - self._places[pieces]
