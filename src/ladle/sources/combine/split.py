"""Splits a source into seeded, disjoint parts."""

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ladle._checks import seed_number
from ladle._keys import SPLIT, Ids, derive
from ladle.orders.per_sample import as_array, classes
from ladle.orders.permutation import shuffled
from ladle.sources.adapt import as_whole_reader
from ladle.sources.combine.order_values import values_named
from ladle.sources.combine.subset import PermutedRange, Subset, SubsetReader
from ladle.sources.reader import Reader

# Up to this many samples, a plain split stores its ids (8 bytes each): a lookup is quicker.
_STORED_UP_TO = 2**24


def split(
    source: Any,
    sizes: Sequence[float],
    *,
    seed: int = 0,
    stratify: Any = None,
    groups: Any = None,
) -> tuple[Subset, ...]:
    """Divide a source at random into disjoint parts that together hold every sample.

    For example, `train, test = ladle.split((x, y), [0.8, 0.2], stratify=y)`. The result has one
    `Subset` for each size. No sample is copied.

    - `source`: any source except a `Stream` or a `Mix`.
    - `sizes`: fractions that add up to 1, or counts that add up to the length of the source.
    - `seed`: selects the split. A seed gives the same parts on every platform and in every release.
    - `stratify`: a label for each sample, the name of a column, or `"labels"` for the source's own
      labels. Each part then gets its share of each label.
    - `groups`: a key for each sample, or the name of a column. Samples with equal keys go to the
      same part, so the sizes are approximate. It cannot be combined with `stratify`.
    """
    whole = as_whole_reader(source)
    total = len(whole)
    counts = _counts(sizes, total)
    key = derive(seed_number(seed), SPLIT)
    if stratify is not None and groups is not None:
        raise ValueError(
            "split was given both stratify and groups, and whole groups cannot promise shares "
            "of each label. Pass one of the two."
        )
    if stratify is None and groups is None:
        bounds = pairwise(accumulate(counts, initial=0))
        parts = [SubsetReader(whole, PermutedRange(range(*ends), total, key)) for ends in bounds]
        if total <= _STORED_UP_TO:
            parts = [SubsetReader(whole, part.ids) for part in parts]
        return tuple(Subset(part, source) for part in parts)
    mixed = shuffled(total, key)
    if groups is None:
        owners = _by_label(_codes("stratify", stratify, whole)[mixed], counts)
    else:
        owners = _by_group(_codes("groups", groups, whole), counts, key)[mixed]
    chosen = (mixed[owners == part] for part in range(len(counts)))
    return tuple(Subset(SubsetReader(whole, ids), source) for ids in chosen)


def _counts(sizes: Any, total: int) -> list[int]:
    listed = list(sizes) if np.ndim(sizes) == 1 else []
    if not listed or not all(isinstance(size, numbers.Real) for size in listed):
        raise TypeError(f"sizes is {sizes!r}. Give one number for each part, as in [0.8, 0.2].")
    if not all(size > 0 for size in listed):
        raise ValueError(f"sizes is {sizes!r}. Give every part a size above 0.")
    if all(isinstance(size, numbers.Integral) for size in listed) and sum(listed) == total:
        return list(map(int, listed))
    if not math.isclose(sum(listed), 1, abs_tol=1e-6):
        raise ValueError(
            f"sizes {sizes!r} add up to {sum(listed)}. Give fractions that add up to 1, or "
            f"counts that add up to {total}."
        )
    shares = [Fraction(float(size)).limit_denominator(10**9) for size in listed]
    exact = [share * total / sum(shares) for share in shares]
    counts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(counts)), key=lambda part: counts[part] - exact[part])
    for part in by_remainder[: total - sum(counts)]:
        counts[part] += 1
    if 0 in counts:
        raise ValueError(
            f"sizes {sizes!r} of {total} samples give {counts}, with an empty part. "
            "Use larger shares, or counts."
        )
    return counts


def _codes(name: str, values: Any, whole: Reader) -> Ids:
    """Number the distinct values of an array, or of a named column, from 0."""
    total = len(whole)
    array = values_named(whole, values) if isinstance(values, str) else as_array(name, values)
    if array.shape != (total,):
        raise ValueError(
            f"{name} has the shape {array.shape}. Give one value for each of the {total} samples."
        )
    return classes(name, array)[1]


def _by_label(labels: Ids, counts: list[int]) -> Ids:
    """Return the part of each sample. Samples are sorted by label, and dealt out to the parts.

    Each part's turns are evenly spaced, so any run of samples is divided in proportion.
    """
    turns = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    dealing = np.repeat(np.arange(len(counts)), counts)[np.argsort(turns, kind="stable")]
    owners = np.empty(len(labels), np.int64)
    owners[np.argsort(labels, kind="stable")] = dealing
    return owners


def _by_group(groups: Ids, counts: list[int], key: int) -> Ids:
    """Return the part of each sample. Shuffled groups are cut as near to `counts` as possible."""
    group_sizes = np.bincount(groups)
    number, parts = len(group_sizes), len(counts)
    if number < parts:
        raise ValueError(f"{number} groups cannot fill {parts} parts. Use fewer parts.")
    mixed = shuffled(number, key)
    reached = np.cumsum(group_sizes[mixed])
    owners, start = np.empty(number, np.int64), 0
    for part, wanted in enumerate(accumulate(counts)):
        nearest = int(np.abs(reached - wanted).argmin()) + 1
        stop = min(max(nearest, start + 1), number - (parts - 1 - part))
        owners[mixed[start:stop]] = part
        start = stop
    return owners[groups]
