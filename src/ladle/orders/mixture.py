"""Decides which source of a mix has each turn, so that every stretch keeps the proportions."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ladle._keys import MIX, Ids, below, derive, derive_many
from ladle.orders.basic import Sequential, Shuffle
from ladle.orders.permutation import reshuffled
from ladle.orders.protocol import Order, PassInfo

Proportions = tuple[int, ...]  # the weights of the sources, as whole numbers
# The largest sum of proportions. The product of two then fits in 63 bits.
MOST_TURNS = 2**31


class MixWeights:
    """The present weights of a `Mix`, which the mix and its loaders share."""

    def __init__(self) -> None:
        self._shares: Proportions = ()
        # How often the user has set the weights, and to what. Loading a state leaves this alone.
        self._chosen: tuple[int, Proportions] = (0, ())

    @property
    def shares(self) -> Proportions:
        return self._shares

    @property
    def chosen(self) -> tuple[int, Proportions]:
        return self._chosen

    def choose(self, shares: Proportions) -> None:
        """Take weights from the user. Copies of a loader follow these."""
        self._shares, self._chosen = shares, (self._chosen[0] + 1, shares)

    def restore(self, shares: Proportions) -> None:
        """Take weights from a loaded state. Copies of a loader ignore these."""
        self._shares = shares


class _WeightsOfCopy(MixWeights):
    """Follows the weights that the user sets, and keeps those of a loaded state to itself."""

    def __init__(self, original: MixWeights) -> None:
        self._original = original
        self.restore(original.shares)

    @property
    def shares(self) -> Proportions:
        times, shares = self.chosen
        return self._shares if times == self._times else shares

    @property
    def chosen(self) -> tuple[int, Proportions]:
        return self._original.chosen

    def restore(self, shares: Proportions) -> None:
        self._shares, self._times = shares, self.chosen[0]


class Mixture:
    """The order of a mix. Each source goes through its own passes, one after another."""

    def __init__(
        self, weights: MixWeights, length: int, sizes: list[int], orders: list[Order]
    ) -> None:
        self.weights, self.length, self.sizes, self._orders = weights, length, sizes, orders

    def for_copy(self) -> "Mixture":
        """Return the order for a copy of the loader."""
        return Mixture(_WeightsOfCopy(self.weights), self.length, self.sizes, self._orders)

    def ids(self, source: int, turns: Ids, seed: int) -> Ids:
        """Return the ids in the mix of the samples that a source gives at some of its turns."""
        order, size, seed = self._orders[source], self.sizes[source], derive(seed, MIX, 1, source)
        if isinstance(order, Sequential):
            own = turns % size
        elif isinstance(order, Shuffle):
            own = reshuffled(turns, size, seed)
        else:
            passes, own = np.divmod(turns, size)
            for index in np.unique(passes).tolist():
                own[passes == index] = order.ids(own[passes == index], PassInfo(size, seed, index))
        return own + sum(self.sizes[:source])

    def __repr__(self) -> str:
        return "in order" if isinstance(self._orders[0], Sequential) else "shuffled"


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


def deal(shares: Proportions, turns: Ids, key: int) -> Iterator[tuple[int, Ids, Ids]]:
    """Assign `turns` to the sources, by splitting the sources in halves again and again.

    Yield each source, the indices in `turns` of its own, and its count of turns before each.
    """

    def descend(sources: range, rows: Ids, own: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        if len(sources) == 1:
            yield sources[0], rows, own
            return
        rare, common = _halves(shares, sources)
        is_rare, before = _fork(shares, rare, sources, own, key)
        for half, mine, counts in ((rare, is_rare, before), (common, ~is_rare, own - before)):
            if mine.any():
                yield from descend(half, rows[mine], counts[mine])

    return descend(range(len(shares)), np.arange(len(turns)), turns)


def dealt(shares: Proportions, turns: int, key: int, sources: range | None = None) -> list[int]:
    """Return how many of the first `turns` go to each source."""
    sources = range(len(shares)) if sources is None else sources
    if len(sources) == 1 or not turns:
        return [turns] * len(sources)
    rare, common = _halves(shares, sources)
    before = int(_fork(shares, rare, sources, np.array([turns]), key)[1][0])
    few, many = dealt(shares, before, key, rare), dealt(shares, turns - before, key, common)
    return few + many if rare.start < common.start else many + few


def _halves(shares: Proportions, sources: range) -> list[range]:
    halves = sources[: len(sources) // 2], sources[len(sources) // 2 :]
    return sorted(halves, key=lambda half: sum(shares[half.start : half.stop]))


def _fork(
    shares: Proportions, rare: range, both: range, turns: Ids, key: int
) -> tuple[NDArray[np.bool_], Ids]:
    """Tell which turns go to the rarer half of some sources, and how many have before each.

    That half gets one turn out of every `total / part`. It is a random one: a fixed pattern would
    fall in step with the ranks, and give each of them a single source.
    """
    part, total = (sum(shares[half.start : half.stop]) for half in (rare, both))
    if not part:
        return np.zeros(len(turns), bool), np.zeros_like(turns)
    periods, turns = np.divmod(turns, total)
    stretch = turns * part // total
    start, stop = -(-stretch * total // part), -(-(stretch + 1) * total // part)
    stretch += periods * part
    chance = derive_many(derive(key, both.start, both.stop), stretch)
    chosen = start + below(chance, stop - start)
    return turns == chosen, stretch + (turns > chosen)
