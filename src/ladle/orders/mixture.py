"""Decides which source of a mix has each turn, so that every stretch keeps the proportions."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ladle._keys import MIX, Ids, below, derive, derive_many
from ladle.orders.basic import Sequential, Shuffle
from ladle.orders.permutation import permute, reshuffled
from ladle.orders.protocol import Order, PassInfo

Proportions = tuple[int, ...]  # the weights of the sources, as whole numbers
# The largest sum of proportions. The product of two then fits in 63 bits.
MOST_TURNS = 2**31
# The names of a mix's order. States hold their checksum.
SHUFFLED, IN_ORDER = "shuffled", "in order"
Mask = NDArray[np.bool_]
# Divides turns between two halves of some sources. It takes the shares of the rarer half and of
# both, the sources, the turns, and their indices among all that are being dealt. It tells which
# turns go to the rarer half, and how many have before each.
Fork = Callable[[int, int, range, Ids, Ids], tuple[Mask, Ids]]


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
        self, weights: MixWeights, length: int, sizes: list[int], orders: list[Order], name: str
    ) -> None:
        """`name` is its repr, whose checksum states hold."""
        self.weights, self.length, self.sizes = weights, length, sizes
        self._orders, self._name = orders, name

    def for_copy(self) -> "Mixture":
        """Return the order for a copy of the loader."""
        weights = _WeightsOfCopy(self.weights)
        return Mixture(weights, self.length, self.sizes, self._orders, self._name)

    def with_orders(self, orders: list[Order], name: str) -> "Mixture":
        return Mixture(self.weights, self.length, self.sizes, orders, name)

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

    Yield each source, the indices in `turns` of its own, and its count of turns before each.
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
    """Return, for each source, how many of the turns before each of `turns` are its own."""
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
    """Give the rarer half one turn out of every `total / part`.

    It is a random one: a fixed pattern would fall in step with the ranks, and give each of them a
    single source.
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
    """Give the rarer half evenly spaced turns of each stripe. `stripes` has that of each turn.

    The stripes begin at evenly spread phases. So each stripe keeps the proportions by itself, and
    so does one turn of every stripe.
    """

    def fork(part: int, total: int, both: range, turns: Ids, rows: Ids) -> tuple[Mask, Ids]:
        own = derive(key, both.start, both.stop)
        phases = (permute(stripes[rows], count, own) * total + derive(own, 1) % total) // count
        periods, turns = np.divmod(turns, total)
        before, over = np.divmod(turns * part + phases, total)
        return over + part >= total, before + periods * part

    return fork
