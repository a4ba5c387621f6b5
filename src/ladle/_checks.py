"""Checks of arguments, with errors that name the value and the remedy."""

import numbers
import operator
import re
import warnings
from typing import Any, TypeVar

T = TypeVar("T")
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def whole(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int of at least `least`, and at most `most` if that is given."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be a whole number, not {value!r}. Pass an int.")
    if number < least:
        raise ValueError(f"{name} is {number}. Use {least} or more.")
    if most is not None and number > most:
        raise ValueError(f"{name} is {number:,}, and the limit is {most:,}. Use that or less.")
    return number


def seed_number(value: Any) -> int:
    """Return `value` as a seed, which must fit the 64 bits of the hash."""
    seed = whole("seed", value, 0)
    if seed >= 2**64:
        raise ValueError(f"seed is {seed}. Use a number below 2**64.")
    return seed


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def instance(name: str, value: Any, kind: type[T]) -> T:
    """Return `value` if it is of one of Ladle's public classes."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a ladle.{kind.__name__}.")
    return value


def share(name: str, value: Any, *, zero: bool = False, one: bool = True) -> float:
    """Return `value` as a number between 0 and 1. `zero` and `one` allow those two."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number between 0 and 1, not {value!r}.")
    number = float(value)
    if not (0 < number < 1 or (zero and number == 0) or (one and number == 1)):
        low, high = "at least" if zero else "above", "at most" if one else "below"
        raise ValueError(f"{name} is {value}. Use a number {low} 0 and {high} 1.")
    return number


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value


def byte_count(name: str, value: Any) -> int:
    """Return the bytes meant by an int, or by text such as "256MiB" or "1.5 GB"."""
    if not isinstance(value, str):
        return whole(name, value, 0)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"{name} is {value!r}. Give bytes as an int, or as text like '256MiB'.")
    return int(float(match[1]) * _UNITS[match[2]])


def byte_budget(name: str, value: Any, likely_counts: range) -> int:
    """Return the bytes of a buffer, with a warning for an int that is more likely a count."""
    nbytes = byte_count(name, value)
    if not isinstance(value, str) and nbytes in likely_counts:
        warnings.warn(
            f"{name} is {value}, which means bytes, not samples or batches. Give a size such as "
            f"'256MiB', or '{value}B' if so little is meant.",
            stacklevel=3,
        )
    return nbytes
