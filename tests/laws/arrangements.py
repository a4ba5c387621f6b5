"""The orders, mixes and draws that bend a law or need to know their source."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

import ladle


class Arrangement(NamedTuple):
    """`options(n)` are the loader's arguments for `n` samples."""

    options: Callable
    covers: bool = True  # a pass holds each sample once
    unit: int = 1  # a rank's size is a multiple of this
    whole_passes: bool = False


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


# These cut the stream anywhere, as the plain orders do.
BY_ROW = {
    "stages": order(lambda n: ladle.Curriculum(spread(n), stages=3)),
    "pacing": order(
        lambda n: ladle.Curriculum(spread(n), pacing=lambda turn: 0.7 + turn / 5), covers=False
    ),
    "weighted": order(lambda n: ladle.Weighted(spread(n) - 1, length=n + 5), covers=False),
    "hardest": order(lambda n: ladle.Hardest(ledger(n)), covers=False),
    "prune": order(lambda n: ladle.Prune(ledger(n), 0.3), covers=False, whole_passes=True),
    "mix": Arrangement(lambda n: {"shuffle": True}, covers=False),
    "striped mix": order(lambda n: ladle.Stripes(6), covers=False),
    "draws": Arrangement(draws),
}
GROUPED = {
    "shuffled batches": order(lambda n: ladle.ShuffleBatches()),
    "tiled runs": order(lambda n: ladle.Runs()),
    "all runs": order(lambda n: ladle.Runs("all"), covers=False),
    "lanes": order(lambda n: ladle.Lanes([n // 2, 2, 1, n - n // 2 - 3], shuffle=True)),
    "buckets": order(lambda n: ladle.Buckets(spread(n), pool=10)),
    "tokens": order(lambda n: ladle.Buckets(spread(n)), unit=5),
    "class balanced": order(
        lambda n: ladle.ClassBalanced(spread(n), per_class=2), covers=False, unit=2
    ),
}
ARRANGED = BY_ROW | GROUPED
