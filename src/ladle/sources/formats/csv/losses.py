"""Finds what would be lost if a column's text were read as numbers or dates."""

import re
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from ladle.sources.formats.csv import values
from ladle.sources.formats.csv.values import ColumnStats
from ladle.sources.schema.column_type import arrow

_KEPT = 128
# Numbers of these shapes may be something else: a version such as 1.10, a list such as 6,20, or
# a code such as 12E3.
_SHAPES = {
    "version": r"\d+(?:[.,]\d{1,4})?",
    "list": r"\d+(?:,(?:0|[1-9]\d*))?",
    "code": r"\d+(?:e\d+)?",
}
_ZONE = r".*:\d\d.*(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)"
_NANOSECONDS = r".*:\d\d[.,]\d{6}0*[1-9].*"
_NANOSECOND_RANGE = np.array(["1678-01-01", "2262-01-01"], "M8[D]")


class LossStats(NamedTuple):
    """Values of a column that would lose something as numbers or dates. The index stores this."""

    shapes: list[str] = list(_SHAPES)  # noqa: RUF012
    whole: bool = False  # Some value is written as digits alone.
    # A sample of the values that could be versions, and two that would become one number.
    spellings: list[str] = []  # noqa: RUF012
    clash: list[str] = []  # noqa: RUF012
    largest: float = 0  # the largest finite magnitude
    inexact: str = ""  # a value that float64 rounds by a whole unit or more, or cannot hold
    zoned: str = ""  # a time with a zone
    local: str = ""  # a time without one
    nanoseconds: str = ""  # a time that needs them
    distant: str = ""  # a date that datetime64[ns] cannot reach

    def plus(self, other: "LossStats") -> "LossStats":
        shapes = [shape for shape in self.shapes if shape in other.shapes]
        spellings = list(dict.fromkeys(self.spellings + other.spellings)) * ("version" in shapes)
        return LossStats(
            shapes,
            self.whole or other.whole,
            spellings[:_KEPT],
            self.clash or other.clash or _clash(spellings),
            max(self.largest, other.largest),
            self.inexact or other.inexact,
            self.zoned or other.zoned,
            self.local or other.local,
            self.nanoseconds or other.nanoseconds,
            self.distant or other.distant,
        )


def examine(texts: Any, seen: ColumnStats, before: LossStats) -> LossStats:
    """Return `before`, updated with some trimmed strings. `seen` already includes them."""
    if not (seen.is_numeric and len(texts)):
        return before
    numeric = [name for name in ("float.", "float,", "digits") if name in seen.fits]
    if not numeric:
        return before.plus(_examine_dates(texts, seen.fits[0]))
    numbers = np.abs(values.convert(texts, numeric[0], arrow().float64()).to_numpy())
    largest = float(numbers.max(initial=0, where=np.isfinite(numbers)))
    found = LossStats(whole=True, largest=largest)
    if "digits" not in seen.fits:
        shapes = [shape for shape in before.shapes if values.all_match(texts, _SHAPES[shape])]
        whole = "list" in shapes and bool(values.match(texts, r"\d+").any())
        found = found._replace(shapes=shapes, whole=whole)
        if "version" in shapes and not before.clash:
            found = _examine_spellings(texts.unique(), before.spellings, found)
    if not before.inexact and (large := numbers >= 2**53).any():
        found = found._replace(inexact=_inexact(texts.filter(large), numeric[0]))
    return before.plus(found)


def describe(stats: LossStats, formats: list[str], dtype: np.dtype[Any]) -> str:
    """Say what a column loses as `dtype`, as the end of a sentence about it, or return ""."""
    fractions = any(format_name.startswith("float") for format_name in formats)
    if stats.inexact and (fractions or dtype.kind == "f"):
        return f"holds {stats.inexact!r}, which changes when it is read as a float."
    if dtype.kind == "f" and not fractions and stats.largest > 2 ** (np.finfo(dtype).nmant + 1):
        return f"holds whole numbers up to {stats.largest:.0f}, which {dtype} may round."
    if stats.zoned and stats.local:
        return (
            f"holds times with a zone, such as {stats.zoned!r}, and without, such as "
            f"{stats.local!r}. Those without are taken to be in UTC."
        )
    if stats.nanoseconds and stats.distant:
        return (
            f"holds {stats.nanoseconds!r}, which loses its nanoseconds because datetime64[ns] "
            f"cannot reach {stats.distant!r}."
        )
    return ""


def _examine_spellings(distinct: Any, earlier: list[str], found: LossStats) -> LossStats:
    if len(distinct) <= _KEPT:
        # `LossStats.plus` compares these few, in less time than the calls to Arrow below take.
        return found._replace(spellings=[one for one in distinct.to_pylist() if not one.isdigit()])
    pa, compute = arrow(), arrow("compute")
    every = pa.concat_arrays([pa.array(earlier, pa.string()), distinct]).unique()
    marked = every.filter(~np.asarray(compute.ascii_is_decimal(every)))
    trimmed = compute.ascii_rtrim(marked, "0")
    counts = trimmed.value_counts()
    repeated = counts.field("values").filter(counts.field("counts").to_numpy() > 1)
    clash = marked.filter(compute.equal(trimmed, repeated[0])).to_pylist() if len(repeated) else []
    return found._replace(spellings=marked[:_KEPT].to_pylist(), clash=clash[:2])


def _clash(spellings: list[str]) -> list[str]:
    first: dict[str, str] = {}
    for text in spellings:
        if (other := first.setdefault(text.rstrip("0"), text)) != text:
            return [other, text]
    return []


def _inexact(large: Any, format_name: str) -> str:
    # A number with a small exponent was written as a float, and does not claim to be exact.
    large = large.filter(~values.match(large, r".*(?:inf|infinity|e[+-]?[012]?\d\d?)")).unique()
    mark = "," if format_name.endswith(",") else "."
    for text in large.to_pylist():
        digits = re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")
        if np.isinf(number := float(digits)) or (
            "e" not in digits.lower() and abs(Decimal(digits) - Decimal(number)) >= 1
        ):
            return str(text[:60])
    return ""


def _examine_dates(texts: Any, format_name: str) -> LossStats:
    def first(where: Any) -> str:
        return "".join(texts.filter(where)[:1].to_pylist())

    texts = texts.unique()
    moments = values.dates(texts, format_name)
    days = moments.astype("M8[D]")
    distant = first((days < _NANOSECOND_RANGE[0]) | (days >= _NANOSECOND_RANGE[1]))
    if moments.dtype == days.dtype:
        return LossStats(distant=distant)
    zoned = values.match(texts, _ZONE)
    return LossStats(
        zoned=first(zoned),
        local=first(values.match(texts, ".*:.*") & ~zoned),
        nanoseconds=first(values.match(texts, _NANOSECONDS)),
        distant=distant,
    )
