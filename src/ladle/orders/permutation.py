"""A keyed permutation of `range(n)`, evaluated at any positions without being stored."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids, derive, derive_many
from ladle._native import kernel

MAX_SAMPLES = 2**62

# A Feistel network mixes poorly when its halves have only a few bits. Up to this size,
# sorting hashes is as quick, and uniform.
_SORTED_UP_TO = 4096
_ROUND_PAIRS = 3
# Positions worked on at once: few enough that all the scratch arrays stay in cache.
_STRIP = 12_288
_Words = NDArray[np.uint32]

_kernel = kernel and kernel.permute


def permute(positions: Ids, n: int, key: int, *, inverse: bool = False) -> Ids:
    """Return the ids that stand at `positions` in the permutation of `range(n)` under `key`.

    With `inverse`, take ids and return their positions.
    """
    if n <= _SORTED_UP_TO:
        table = np.argsort(derive_many(key, np.arange(n, dtype=np.int64)))
        table = np.argsort(table) if inverse else table
        return table.astype(np.int64, copy=False).take(positions)
    ids, words = np.empty(len(positions), np.int64), _round_keys(key)
    if (
        _kernel
        and not inverse
        and _kernel(np.ascontiguousarray(positions, np.int64), ids, n, words)
    ):
        return ids
    keys = list(map(np.uint32, words))
    for start in range(0, len(positions), _STRIP):
        ids[start : start + _STRIP] = _feistel(positions[start : start + _STRIP], n, keys, inverse)
    # The network permutes a little more than `n` values. Following the cycle of an id that
    # falls outside until it comes back in keeps the map a bijection.
    outside = np.flatnonzero(ids >= n)
    while outside.size:
        ids[outside] = _feistel(ids[outside], n, keys, inverse)
        outside = outside[ids[outside] >= n]
    return ids


def shuffled(n: int, key: int) -> Ids:
    """Return a whole permutation."""
    return permute(np.arange(n, dtype=np.int64), n, key)


def sorted_at_random(values: NDArray[Any], key: int) -> Ids:
    """Return the indices that sort `values`, with equal values in random order."""
    if values.dtype.kind in "iu" and values.min() >= 0 and values.max() < 2**16:
        return _counted_out(values.astype(np.uint16), key)
    mixed = shuffled(len(values), key)
    return mixed[np.argsort(values[mixed], kind="stable")]


def reshuffled(counters: Ids, n: int, key: int) -> Ids:
    """Return the ids at `counters` in endless permutations of `range(n)`, laid end to end."""
    cycles, positions = np.divmod(counters, n)
    distinct, rows = np.unique(cycles, return_inverse=True)
    if n <= _SORTED_UP_TO:
        tables = np.argsort(derive_many(key, distinct[:, None] * n + np.arange(n)))
        return tables[rows, positions].astype(np.int64, copy=False)
    ids = np.empty_like(counters)
    for row, cycle in enumerate(distinct.tolist()):
        ids[rows == row] = permute(positions[rows == row], n, derive(key, cycle))
    return ids


def _counted_out(values: NDArray[np.uint16], key: int) -> Ids:
    """Sort by counting, a strip at a time. One sort of all the values would wait on memory."""
    n, totals = len(values), np.bincount(values)
    ids, filled = np.empty(n, np.int64), totals.cumsum() - totals
    strip = 2 * max(_STRIP, len(totals))
    for start in range(0, n, strip):
        mixed = permute(np.arange(start, min(start + strip, n), dtype=np.int64), n, key)
        found = values.take(mixed)
        counts = np.bincount(found, minlength=len(totals))
        filled += counts
        places = (filled - counts.cumsum()).repeat(counts) + np.arange(len(mixed))
        ids[places] = mixed.take(found.argsort(kind="stable"))
    return ids


@lru_cache(8)
def _round_keys(key: int) -> tuple[int, ...]:
    return tuple(derive(key, turn) >> 32 for turn in range(2 * _ROUND_PAIRS))


def _feistel(values: Ids, n: int, keys: list[np.uint32], inverse: bool) -> Ids:
    """Permute a grid of `rows` by `2**bits` cells, which exceeds `n` by less than one row.

    Both coordinates fit in 31 bits, so all rounds run on 32-bit lanes.
    """
    bits = (n - 1).bit_length() // 2
    rows = np.uint32(-(-n >> bits))
    row_width = np.uint32(-(-(2**32) // int(rows)))
    row = (values >> bits).astype(np.uint32)
    column = values.astype(np.uint32)
    column &= np.uint32(2**bits - 1)
    noise, spare = np.empty_like(row), np.empty_like(row)
    for turn in range(len(keys))[:: -1 if inverse else 1]:
        if turn % 2:
            _scramble(row, keys[turn], noise, spare)
            noise >>= np.uint32(32 - bits)
            column ^= noise
        else:
            _scramble(column, keys[turn], noise, spare)
            noise //= row_width
            row += rows - noise if inverse else noise
            # Modulo `rows`: the difference wraps round to a huge value when it is not needed.
            np.minimum(row, np.subtract(row, rows, out=spare), out=row)
    ids = row.astype(np.int64)
    ids <<= bits
    ids |= column
    return ids


def _scramble(words: _Words, key: np.uint32, out: _Words, spare: _Words) -> None:
    """Hash `words` into `out`. The high bits are the well mixed ones."""
    np.bitwise_xor(words, key, out=out)
    out *= np.uint32(0x9E3779B1)
    out ^= np.right_shift(out, np.uint32(15), out=spare)
    out *= np.uint32(0x85EBCA6B)
