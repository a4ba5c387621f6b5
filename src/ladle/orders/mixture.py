"""Assigns each position of a mix to a source, so that every stretch keeps the proportions.

A *turn* is a position of the mix, counted through all its passes.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids, below, derive, derive_many
from ladle.orders.basic import Sequential, Shuffle
from ladle.orders.blocks import Stretches
from ladle.orders.live_weights import LiveWeights, WeightsOfCopy
from ladle.orders.permutation import permute, reshuffled
from ladle.orders.protocol import Order, PassInfo

Proportions = tuple[int, ...]  # the weights of the sources, as whole numbers
# The largest sum of proportions. The product of two then fits in 63 bits.
MOST_TURNS = 2**31
# The names of a mix's order. States hold their checksum.
SHUFFLED, IN_ORDER = "shuffled", "in order"
Mask = NDArray[np.bool_]
# A *fork* divides turns between two halves of some sources. Its arguments are the rarer half's
# share, both halves' share, the sources, the turns, and their indices among all turns being dealt.
# It returns which turns go to the rarer half, and how many turns that half has had before each.
Fork = Callable[[int, int, range, Ids, Ids], tuple[Mask, Ids]]
_WeightsOfCopy = WeightsOfCopy  # as an earlier release pickled it


class MixWeights(LiveWeights[Proportions]):
    """The present weights of a `Mix`. They begin equal."""

    def __init__(self, sources: int) -> None:
        super().__init__((1,) * sources, ())


class MixIds:
    """Numbers the samples of a mix. The sources with ids come first, end to end.

    The items of the streams follow in turn: the first item of each stream, then the second.

    Attributes:
        sizes: the length of each source, or 0 for a stream.
        indexed: the numbers of the sources with ids.
    """

    def __init__(self, sizes: list[int]) -> None:
        self.sizes, self._runs = sizes, Stretches(sizes)
        self.indexed = [source for source, size in enumerate(sizes) if size]
        self._streams = [source for source, size in enumerate(sizes) if not size]

    def of(self, source: int, own: Ids) -> Ids:
        """Return the ids in the mix of some samples of one source."""
        if self.sizes[source]:
            return own + self._runs.starts.item(source)
        return own * len(self._streams) + (self._runs.total + self._streams.index(source))

    def locate(self, ids: Ids) -> tuple[Ids, Ids]:
        """Return the number of each id's source, and its id there."""
        runs = self._runs
        if not self._streams:
            sources = runs.find(ids)
            return sources, ids - runs.starts[sources]
        items, streams = np.divmod(ids - runs.total, len(self._streams))
        sources = np.where(
            items < 0, runs.ends.searchsorted(ids, "right"), np.take(self._streams, streams)
        )
        return sources, np.where(items < 0, ids - runs.starts[sources], items)


class Mixture:
    """The order of a mix. Each source goes through its own passes, one after another.

    Attributes:
        length: the length of a pass of the mix, or None if the mix holds streams.
        names: the names of the sources, or None if they were given as a list.
    """

    def __init__(
        self,
        weights: LiveWeights[Proportions],
        length: int | None,
        ids: MixIds,
        names: tuple[str, ...] | None,
        orders: list[Order],
        name: str,
    ) -> None:
        """`orders` has one for each source with ids. `name` is its repr, which states rely on."""
        self.weights, self.length, self.ids, self.names = weights, length, ids, names
        self.sizes, self._name = ids.sizes, name
        self._orders = dict(zip(ids.indexed, orders, strict=True))

    def for_copy(self) -> "Mixture":
        """Return the order for a copy of the loader."""
        other = copy.copy(self)
        other.weights = self.weights.for_copy()
        return other

    def with_orders(self, orders: list[Order], name: str) -> "Mixture":
        return Mixture(self.weights, self.length, self.ids, self.names, orders, name)

    def own_ids(self, source: int, turns: Ids, seed: int) -> Ids:
        """Return the samples that a source with ids gives at some of its turns."""
        order, size = self._orders[source], self.sizes[source]
        if isinstance(order, Sequential):
            return turns % size
        if isinstance(order, Shuffle):
            return reshuffled(turns, size, seed)
        passes, own = np.divmod(turns, size)
        for index in np.unique(passes).tolist():
            own[passes == index] = order.ids(own[passes == index], PassInfo(size, seed, index))
        return own

    def __repr__(self) -> str:
        return self._name


def as_proportions(weights: Sequence[float]) -> Proportions:
    """Return the least whole numbers in the proportions that `weights` stand for."""
    largest = Fraction(max(weights))
    exact = [Fraction(weight) / largest for weight in weights]
    simple = [ratio.limit_denominator(10**6) for ratio in exact]
    scale = math.lcm(*(ratio.denominator for ratio in simple))
    if scale * sum(simple) <= MOST_TURNS and list(map(bool, simple)) == list(map(bool, exact)):
        return tuple(int(ratio * scale) for ratio in simple)
    unit = sum(exact) / (MOST_TURNS - len(exact))
    return tuple(math.ceil(ratio / unit) for ratio in exact)


def deal(shares: Proportions, turns: Ids, fork: Fork) -> Iterator[tuple[int, Ids, Ids]]:
    """Assign `turns` to the sources, by splitting the sources in halves again and again.

    For each source, yield its number, the indices in `turns` of its turns, and how many turns it
    had had before each of those.
    """

    def descend(sources: range, rows: Ids, own: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        if len(sources) == 1:
            yield sources[0], rows, own
            return
        rare, common = _halves(shares, sources)
        is_rare, before = fork(*_parts(shares, rare, sources), sources, own, rows)
        for half, mine, counts in ((rare, is_rare, before), (common, ~is_rare, own - before)):
            if mine.any():
                yield from descend(half, rows[mine], counts[mine])

    return descend(range(len(shares)), np.arange(len(turns)), turns)


def dealt(shares: Proportions, turns: Ids, fork: Fork, sources: range | None = None) -> list[Ids]:
    """Return, for each source, how many turns it has had before each of `turns`."""
    sources = range(len(shares)) if sources is None else sources
    if len(sources) == 1 or not turns.any():
        return [turns] * len(sources)
    rare, common = _halves(shares, sources)
    before = fork(*_parts(shares, rare, sources), sources, turns, np.arange(len(turns)))[1]
    few, many = dealt(shares, before, fork, rare), dealt(shares, turns - before, fork, common)
    return few + many if rare.start < common.start else many + few


def _halves(shares: Proportions, sources: range) -> list[range]:
    halves = sources[: len(sources) // 2], sources[len(sources) // 2 :]
    return sorted(halves, key=lambda half: sum(shares[half.start : half.stop]))


def _parts(shares: Proportions, rare: range, both: range) -> tuple[int, int]:
    return sum(shares[rare.start : rare.stop]), sum(shares[both.start : both.stop])


def fork_at_random(key: int) -> Fork:
    """Return a fork that gives the rarer half one random turn out of every `total / part`.

    A fixed pattern would fall in step with the ranks, and give each rank a single source.
    """

    def fork(part: int, total: int, both: range, turns: Ids, rows: Ids) -> tuple[Mask, Ids]:
        if not part:
            return np.zeros(len(turns), bool), np.zeros_like(turns)
        periods, turns = np.divmod(turns, total)
        stretch = turns * part // total
        start, stop = -(-stretch * total // part), -(-(stretch + 1) * total // part)
        stretch += periods * part
        chance = derive_many(derive(key, both.start, both.stop), stretch)
        chosen = start + below(chance, stop - start)
        return turns == chosen, stretch + (turns > chosen)

    return fork


def fork_in_stripes(key: int, stripes: Ids, count: int) -> Fork:
    """Return a fork that gives the rarer half evenly spaced turns within each stripe.

    `stripes` has the stripe of each turn. The stripes begin at evenly spread phases. So each stripe
    keeps the proportions by itself, and so does a round of one turn from every stripe.
    """

    def fork(part: int, total: int, both: range, turns: Ids, rows: Ids) -> tuple[Mask, Ids]:
        own = derive(key, both.start, both.stop)
        phases = (permute(stripes[rows], count, own) * total + derive(own, 1) % total) // count
        periods, turns = np.divmod(turns, total)
        before, over = np.divmod(turns * part + phases, total)
        return over + part >= total, before + periods * part

    return fork
