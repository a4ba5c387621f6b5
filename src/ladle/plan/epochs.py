"""`Passes` and `Steps`, the two ways to give the length of an epoch."""

import math
import numbers
from fractions import Fraction
from typing import NamedTuple

from ladle._assignments import Settings
from ladle._checks import whole


class EpochSpec(NamedTuple):
    """The length of an epoch, in passes or in steps. An endless epoch has neither."""

    passes: Fraction | None = None
    steps: int | None = None


class Passes(Settings):
    """The length of an epoch, in passes over the data. Give it as a loader's `epoch_length`.

    Each epoch continues where the last one ended, so four epochs of `Passes(0.25)` show each sample
    once.

    - `count`: any number above 0, or `math.inf` for an endless epoch. A float stands for the
      nearest simple fraction, so `1 / 3` is exactly a third.
    """

    def __init__(self, count: float | Fraction = 1) -> None:
        if isinstance(count, bool) or not isinstance(count, numbers.Real):
            raise TypeError(f"Passes takes a number, not {count!r}. Try Passes(1) or Passes(0.25).")
        if not count > 0:
            raise ValueError(f"Passes({count}) is an empty epoch. Use a number above 0.")
        self._spec = EpochSpec(passes=None if count == math.inf else _simplest(count))

    def __repr__(self) -> str:
        return f"Passes({self._spec.passes or 'inf'})"


class Steps(Settings):
    """The length of an epoch, in steps. Give it as a loader's `epoch_length`.

    Each epoch continues where the last one ended, and a new pass begins whenever the data runs out.

    - `count`: the number of steps in an epoch.
    """

    def __init__(self, count: int) -> None:
        self._spec = EpochSpec(steps=whole("The count of Steps", count))

    def __repr__(self) -> str:
        return f"Steps({self._spec.steps})"


def epoch_spec(length: Passes | Steps) -> EpochSpec:
    return length._spec  # noqa: SLF001


def _simplest(count: float | Fraction) -> Fraction:
    if isinstance(count, numbers.Rational):
        return Fraction(int(count.numerator), int(count.denominator))
    exact = Fraction(float(count))
    near = (exact.limit_denominator(10**digits) for digits in range(20))
    return next((ratio for ratio in near if type(count)(float(ratio)) == count), exact)
