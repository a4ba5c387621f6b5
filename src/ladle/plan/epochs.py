"""How long an epoch is."""

import math
import numbers
from fractions import Fraction

from ladle._assignments import Settings
from ladle._checks import whole


class Passes(Settings):
    """An epoch of `count` passes over the data: whole, fractional or `math.inf`.

    Each epoch goes on where the last one ended, so four epochs of `Passes(0.25)` show each
    sample once. A float stands for the nearest simple fraction: `1 / 3` is exactly a third.
    """

    def __init__(self, count: float | Fraction = 1) -> None:
        if isinstance(count, bool) or not isinstance(count, numbers.Real):
            raise TypeError(f"Passes takes a number, not {count!r}. Try Passes(1) or Passes(0.25).")
        if not count > 0:
            raise ValueError(f"Passes({count}) is an empty epoch. Use a number above 0.")
        self._ratio = None if count == math.inf else _simplest(count)

    def __repr__(self) -> str:
        return f"Passes({'inf' if self._ratio is None else self._ratio})"


class Steps(Settings):
    """An epoch of `count` full batches. Each goes on where the last one ended."""

    def __init__(self, count: int) -> None:
        self._count = whole("The count of Steps", count)

    def __repr__(self) -> str:
        return f"Steps({self._count})"


def _simplest(count: float | Fraction) -> Fraction:
    if isinstance(count, numbers.Rational):
        return Fraction(int(count.numerator), int(count.denominator))
    exact = Fraction(float(count))
    near = (exact.limit_denominator(10**digits) for digits in range(20))
    return next((ratio for ratio in near if type(count)(float(ratio)) == count), exact)
