"""The orders, mixes and draws that bend a law or need to know their source."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from support import Counting

import ladle
from laws.rows import arrays, sample


class Arrangement(NamedTuple):
    """`options(n)` are the loader's arguments for `n` samples."""

    options: Callable
    covers: bool = True  # a pass holds each sample once
    unit: int = 1  # a rank's size is a multiple of this
    whole_passes: bool = False
    # From the maker of a plain source, and `n`, to the source that the loader gets.
    source: Callable | None = None
    streams: bool = False  # its passes have no end
    in_parts: bool = False
    resizes: bool = False  # it is grouped, and yet takes a new size in mid-pass
    tokens: bool = False


def order(make, **traits):
    return Arrangement(lambda n: {"order": make(n)}, **traits)


def spread(n):
    """Numbers from 1 to 5, in no order."""
    return np.arange(n) * 7 % 11 % 5 + 1


@cache
def ledger(n):
    """One for all loaders of a size: it stands for merged ledgers, and for a checkpoint."""
    filled = ladle.Ledger(n)
    filled.record(next(ladle.Loader(range(n), n).batches()), spread(n) / 2)
    return filled


def draws(n):
    labels = np.arange(n) % 3
    named = {
        "any": ladle.Draws(3, exclude_self=True),
        "pool": ladle.Draws(2, shared=True, replace=False),
        "hard": ladle.Draws(1, other=labels, hard=ledger(n)),
    }
    return {"shuffle": True, "draws": named}


class Numbered(Counting):
    """Passes of `n` items, which hold the ids `first`, `first + stride` and so on throughout."""

    def __init__(self, n, first, stride):
        super().__init__(n, self.item)
        self.first, self.stride = first, stride

    def set_epoch(self, pass_index):
        self.before = pass_index * self.n

    def item(self, number):
        return sample(self.first + (self.before + number) * self.stride)


def part_of_four(first, stride, part):
    return Numbered(5 + part, first + part * stride, 4 * stride)


def parts(make, n):
    return ladle.Stream(partial(part_of_four, 0, 1), parts=4, shuffle_buffer=n % 3 * 6)


def listed_mix(make, n):
    return ladle.Mix([make(5), arrays(n - 5, 5)], [1, 2])


def named_mix(make, n):
    return ladle.Mix({"web": make(5), "code": arrays(n - 5, 5)}, {"code": 2, "web": 1})


def mix_with_streams(make, n):
    sources = {
        "whole": ladle.Stream(partial(Numbered, 7, n, 2), shuffle_buffer=3),
        "rows": make(n),
        "parts": ladle.Stream(partial(part_of_four, n + 1, 2), parts=4),
    }
    return ladle.Mix(sources, {"whole": 1, "rows": 2, "parts": 2})


def reweigh(mix, first):
    """Give the first source a weight, and the others 2."""
    weights = [first, *[2] * (len(mix.weights) - 1)]
    named = isinstance(mix.weights, dict)
    mix.weights = dict(zip(mix.weights, weights, strict=True)) if named else weights


def shuffled(n):
    return {"shuffle": True}


ENDLESS = {"covers": False, "streams": True, "in_parts": True}
# These cut the stream anywhere, as the plain orders do.
BY_ROW = {
    "stages": order(lambda n: ladle.Curriculum(spread(n), stages=3)),
    "pacing": order(
        lambda n: ladle.Curriculum(spread(n), pacing=lambda turn: 0.7 + turn / 5), covers=False
    ),
    "weighted": order(lambda n: ladle.Weighted(spread(n) - 1, length=n + 5), covers=False),
    "reweighted": order(lambda n: ladle.Weighted(spread(n)), covers=False),
    "hardest": order(lambda n: ladle.Hardest(ledger(n)), covers=False),
    "prune": order(lambda n: ladle.Prune(ledger(n), 0.3), covers=False, whole_passes=True),
    "mix": Arrangement(shuffled, covers=False, source=listed_mix),
    "striped mix": order(lambda n: ladle.Stripes(6), covers=False, source=listed_mix),
    "named mix": order(lambda n: ladle.Stripes(3), covers=False, source=named_mix),
    "mix with streams": Arrangement(shuffled, source=mix_with_streams, **ENDLESS),
    "parts": Arrangement(lambda n: {}, source=parts, **ENDLESS),
    "draws": Arrangement(draws),
}
TOKENS = {"unit": 5, "resizes": True, "tokens": True}
GROUPED = {
    "shuffled batches": order(lambda n: ladle.ShuffleBatches()),
    "tiled runs": order(lambda n: ladle.Runs()),
    "all runs": order(lambda n: ladle.Runs("all"), covers=False, resizes=True),
    "lanes": order(lambda n: ladle.Lanes([n // 2, 2, 1, n - n // 2 - 3], shuffle=True)),
    "buckets": order(lambda n: ladle.Buckets(spread(n), pool=10), resizes=True),
    "tokens": order(lambda n: ladle.Buckets(spread(n)), **TOKENS),
    "bucketed mix": order(
        lambda n: ladle.Buckets(spread(n)), covers=False, source=listed_mix, resizes=True
    ),
    "class balanced": order(
        lambda n: ladle.ClassBalanced(spread(n), per_class=2), covers=False, unit=2
    ),
}
# Its coverage and its budgets are checked in tests/orders/test_bucketed_mixes.py.
TOKEN_MIX = order(
    lambda n: ladle.Buckets(spread(n), pool=12), covers=False, source=named_mix, **TOKENS
)
ARRANGED = BY_ROW | GROUPED | {"token mix": TOKEN_MIX}
