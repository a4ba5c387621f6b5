"""Deals the turns of a mix to its sources, under one set of weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ladle._keys import MIX, Ids, derive
from ladle.orders.mixture import Fork, Proportions, deal, dealt, fork_at_random, fork_in_stripes


class WeightChange(NamedTuple):
    """Weights that hold from one turn on.

    With `stripes`, turn `t` belongs to stripe `t % stripes`. Each stripe deals its own turns, and
    takes only those positions of a source that equal its number modulo `stripes`.
    """

    turn: int
    shares: Proportions
    before: tuple[int, ...]  # the earlier turns of each source, or of each stripe of each
    stripes: int = 0

    @classmethod
    def first(cls, shares: Proportions, stripes: int) -> "WeightChange":
        return cls(0, shares, (0,) * (len(shares) * (stripes or 1)), stripes)

    def table(self) -> Ids:
        """Return `before` as a new array, with a row for each source."""
        return np.array(self.before, np.int64).reshape(len(self.shares), -1)


class Dealer(NamedTuple):
    """Works out which source has each turn.

    With `skips_paused`, sources of weight 0 do not affect how the others take turns. So such a
    source can be added to a change without altering its ids.
    """

    seed: int
    skips_paused: bool

    def deal(self, change: WeightChange, turns: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """Yield each source, the indices of its turns in `turns`, and its position at each."""
        (sources, shares), count = self._playing(change), change.stripes
        if not count:
            for index, rows, counts in deal(shares, turns - change.turn, self._fork(change, turns)):
                yield sources[index], rows, counts + change.before[sources[index]]
            return
        stripes, before = turns % count, change.table()
        fork = self._fork(change, stripes)
        for index, rows, counts in deal(shares, (turns - change.turn) // count, fork):
            own = stripes[rows]
            yield sources[index], rows, (counts + before[sources[index], own]) * count + own

    def counts(self, change: WeightChange, turn: int) -> Ids:
        """Return how many turns before `turn` each stripe of each source has had, as `table`."""
        (sources, shares), count = self._playing(change), change.stripes or 1
        stripes, (each, rest) = np.arange(count), divmod(max(0, turn - change.turn), count)
        turns, counts = each + ((stripes - change.turn) % count < rest), change.table()
        counts[sources] += np.stack(dealt(shares, turns, self._fork(change, stripes)))
        return counts

    def changed(
        self, change: WeightChange, turn: int, shares: Proportions, stripes: int
    ) -> WeightChange:
        """Return the change that replaces `change` at `turn`, with a multiple of its stripes."""
        counts = self.counts(change, turn)
        if stripes != change.stripes:
            # A new stripe has had those of its positions that its old stripe has passed.
            new, old = np.arange(stripes), np.arange(stripes) % counts.shape[1]
            counts = -((new - next_positions(counts)[:, old]) // stripes)
        return WeightChange(turn, shares, tuple(counts.ravel().tolist()), stripes)

    def _playing(self, change: WeightChange) -> tuple[list[int], Proportions]:
        sources = [n for n, share in enumerate(change.shares) if share or not self.skips_paused]
        return sources, tuple(change.shares[source] for source in sources)

    def _fork(self, change: WeightChange, stripes: Ids) -> Fork:
        key, count = derive(self.seed, MIX, 0, change.turn), change.stripes
        return fork_in_stripes(key, stripes, count) if count else fork_at_random(key)


def next_positions(counts: Ids) -> Ids:
    """Return the position that each stripe of a source takes next, given its count of turns."""
    stripes = counts.shape[-1]
    positions: Ids = counts * stripes + np.arange(stripes)
    return positions
