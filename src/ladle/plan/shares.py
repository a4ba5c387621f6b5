"""Unequal shares of a step. Each rank takes one run of its positions, in order of rank.

Every rank must compute the same integers. So this module uses only elementwise operations and
running sums, whose results IEEE 754 fixes. NumPy may add up a plain sum in any order.
"""

import zlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids

Numbers = NDArray[np.float64]


def _total(values: Numbers) -> float:
    return float(values.cumsum()[-1])


def apportion(rows: int, speeds: Numbers, handicaps: Any, least: Any, most: Any) -> Ids:
    """Split `rows` so that all `(part + handicap) / speed` are equal, within the bounds."""
    free, parts = np.ones(len(speeds), bool), np.zeros(len(speeds))
    while free.any():
        level = (rows + _total(np.where(free, handicaps, -parts))) / _total(speeds * free)
        wanted = np.where(free, level * speeds - handicaps, parts)
        parts = np.minimum(np.maximum(wanted, least), most)
        # If clipping added rows in all, fix the parts that it raised. Otherwise fix those that
        # it lowered. Then share the remaining rows among the others.
        added = _total(parts - wanted)
        if not added:
            break
        free &= parts <= wanted if added > 0 else parts >= wanted
    whole = parts.astype(np.int64)
    whole[np.argsort(whole - parts, kind="stable")[: rows - whole.sum()]] += 1
    return whole


class Shares:
    """Relative shares, and the fewest and the most rows that each rank may get. Never changes."""

    def __init__(self, weights: Numbers, bounds: tuple[Numbers, Numbers] | None = None) -> None:
        self.weights, self.bounds = weights, bounds
        self._full: tuple[int, Ids] | None = None

    @classmethod
    def checked(cls, given: Any) -> "Shares":
        try:
            weights = np.array(given)
        except ValueError:
            weights = np.array(None)
        if weights.ndim != 1 or weights.dtype.kind not in "iuf":
            raise TypeError(f"shares is {given!r:.80}. Give a number for each rank, or None.")
        weights = weights.astype(np.float64)
        if not (len(weights) and (weights > 0).all() and np.isfinite(weights).all()):
            raise ValueError(f"shares is {given!r:.80}. Give each rank a finite share above 0.")
        return cls(weights)

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.weights.astype("<f8").data)

    def check_size(self, size: int) -> None:
        if self.bounds is not None and not (low := _total(self.bounds[0])) <= size <= (
            high := _total(self.bounds[1])
        ):
            allowed = f"at least {low:.0f}" if size < low else f"at most {high:.0f}"
            raise ValueError(
                f"The global batch size is {size}, and the balancer's limits allow {allowed} "
                "rows over all ranks. Change the size, or min_batch_size and max_batch_size."
            )

    def cuts(self, size: int, count: int | None = None) -> Ids:
        """Return where each rank's rows begin, and the last end, in a step of `size`.

        A short step has only `count` rows. No rank then gets more than in a full one.
        """
        if self._full is None or self._full[0] != size:
            self.check_size(size)
            self._full = size, _cuts(size, self.weights, *(self.bounds or (1, size)))
        if count in (None, size):
            return self._full[1]
        full = np.diff(self._full[1]).astype(np.float64)
        return _cuts(count, full, int(count >= len(full)), full)


def bounded(
    shares: Shares | None, ranks: int, bounds: tuple[Numbers, Numbers] | None
) -> Shares | None:
    """Attach bounds to shares. Shares for another number of ranks are replaced by equal ones."""
    if ranks == 1 or (shares is not None and len(shares.weights) != ranks):
        shares = None
    if not bounds:
        return shares
    return Shares(np.ones(ranks) if shares is None else shares.weights, bounds)


def _cuts(rows: int, weights: Numbers, least: Any, most: Any) -> Ids:
    cuts = np.zeros(len(weights) + 1, np.int64)
    apportion(rows, weights, 0.0, least, most).cumsum(out=cuts[1:])
    return cuts
