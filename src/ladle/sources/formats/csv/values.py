"""Parses numbers and dates from text. Each way of spelling them is called a *format*.

"int." and "float," are numbers with that decimal mark, and "dmy" is a date with the day first.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.sources.schema.column_type import arrow

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None")
ORDERS = ("ymd", "dmy", "mdy")

_GAPS = " '\u2019\xa0\u202f"  # between groups of digits, whatever the decimal mark
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS, 1)
    for spelling in (name, name[:3], str(number), f"{number:02}")
} | {"sept": 9}
_MONTH = "|".join(name for name in _MONTH_NUMBERS if name.isalpha())
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d{1,9}))?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt|(?P<east>[+-]\d\d):?(?P<more>\d\d)?)?)?"
)
# The day comes first where there are dots or, with a short year, where the month has a name.
_DATES = {
    "ymd": (
        rf"(?P<year>\d{{4}})[-/. ](?P<month>\d\d?|{_MONTH})[-/. ](?P<day>\d\d?)",
        r"(?P<year>\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)",
    ),
    "dmy": (
        r"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/](?P<year>\d{4}|\d\d)",
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    ),
    "mdy": (r"(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/](?P<year>\d{4}|\d\d)",),
    "named": (
        rf"(?P<day>\d\d?)(?:st|nd|rd|th)?[-/. ]*(?P<month>{_MONTH})[-/., ]*(?P<year>\d{{4}}|\d\d)",
        rf"(?P<month>{_MONTH})[-/. ]+(?P<day>\d\d?)(?:st|nd|rd|th)?[-/, ]+(?P<year>\d{{4}})",
    ),
}
_ISO = {"date32": r"\d{4}-\d\d-\d\d", "timestamp[us]": r"[-\d]{10}[t ][:\d]{5,8}(?:\.\d{1,6})?"}
_TRIED_FIRST, _FEW = 16, 256
_ODD_KEPT = 4


def _number(mark: str, whole: bool) -> str:
    between = _GAPS + {".": ",", ",": "."}[mark]
    groups = "|".join(rf"(?:[{gap}]\d{{3}})+" for gap in between)
    digits = rf"(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:{groups}))"
    if whole:
        return rf"[+-]?{digits}"
    return rf"[+-]?(?:(?:{digits}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?|inf|infinity|nan)"


# The order matters: where one of the first fits, so do some of the later ones.
_PATTERNS = {
    "small": r"[+-]?(?:0|[1-9]\d{0,14})",  # whole, and exact as a float
    "digits": r"[+-]?\d+",  # perhaps with leading zeros, or too long for int64
    "int.": _number(".", True),
    "int,": _number(",", True),
    "float.": _number(".", False),
    "float,": _number(",", False),
    "bool": "true|false",
}
_FORMATS = (*_PATTERNS, *_DATES)
_DATE_PATTERNS = {
    format_name: re.sub(r"\?P<\w+>", "?:", f"(?:{'|'.join(forms)}){_TIME}")
    for format_name, forms in _DATES.items()
}
_VALUE = "|".join([_PATTERNS["float."], _PATTERNS["float,"], *_DATE_PATTERNS.values()])


class ColumnStats(NamedTuple):
    """A summary of one column's values, from which its type is chosen. The index stores it.

    `fits` names the formats that every value so far matches. `plus` joins the summaries of two
    blocks or files. The order of the fields is part of the index's format.
    """

    fits: list[str] = list(_FORMATS)  # noqa: RUF012
    present: int = 0  # how many values are not missing
    gaps: bool = False
    unit: str = "D"  # the finest that a date needs
    example: str = ""  # with a point or a comma, if any value has one that could be either mark
    # Values that spell no number, date or truth value: a few distinct ones, and how many in all.
    odd: list[str] = []  # noqa: RUF012
    odd_count: int = 0

    @property
    def is_surely_text(self) -> bool:
        """Whether the column is text, whatever its other values are."""
        return len(self.odd) >= _ODD_KEPT

    @property
    def is_text(self) -> bool:
        return self.is_surely_text or 2 * self.odd_count >= max(1, self.present)

    @property
    def is_numeric(self) -> bool:
        """Whether all the values so far are numbers, or all are dates."""
        return bool(self.fits) and self.fits != ["bool"]

    def plus(self, other: "ColumnStats") -> "ColumnStats":
        return ColumnStats(
            [format_name for format_name in self.fits if format_name in other.fits],
            self.present + other.present,
            self.gaps or other.gaps,
            max(self.unit, other.unit, key=("D", "us", "ns").index),
            max(
                self.example,
                other.example,
                key=lambda text: ("," in text or "." in text, text > ""),
            ),
            list(dict.fromkeys(self.odd + other.odd))[:_ODD_KEPT],
            self.odd_count + other.odd_count,
        )


def looks_like_a_value(text: str) -> bool:
    return any(map(str.isdigit, text)) and bool(re.fullmatch(_VALUE, text, re.IGNORECASE))


def examine(values: Any, gaps: bool, before: ColumnStats) -> ColumnStats:
    """Return `before`, updated with some trimmed strings. `gaps` says that others were missing."""
    fits: list[str] = []
    unit = "D"
    for format_name in before.fits:
        if format_name in _DATES:
            if not match(values[:_TRIED_FIRST], _DATE_PATTERNS[format_name]).all():
                continue
            if (moments := dates(values.unique(), format_name)) is not None:
                fits.append(format_name)
                unit = np.datetime_data(moments.dtype)[0]
        elif ("small" in fits and format_name != "bool") or _all_fit(values, format_name):
            fits.append(format_name)
    odd = values[:0]
    if not fits:
        odd = values.filter(~match(values, f"{_VALUE}|{_PATTERNS['bool']}"))
    example = "".join(values[:1].to_pylist())
    if "float," in fits and "digits" not in fits:
        example = "".join(values.filter(match(values, ".*[.,].*"))[:1].to_pylist()) or example
    samples = [text[:60] for text in odd.unique()[:_ODD_KEPT].to_pylist()]
    return before.plus(ColumnStats(fits, len(values), gaps, unit, example[:60], samples, len(odd)))


def read(column: Any, format_name: str, missing: list[str], dtype: np.dtype[Any]) -> Any:
    """Turn a column of strings into an Arrow array that can become `dtype`."""
    pa = arrow()
    if not format_name:
        return pa.nulls(len(column))
    whole = dtype.kind != "f" and not format_name.startswith("float")
    kind = (pa.uint64() if dtype == np.uint64 else pa.int64()) if whole else pa.float64()
    return convert(present(column, missing), format_name, kind)


def convert(values: Any, format_name: str, kind: Any) -> Any:
    """Turn trimmed strings into dates, truth values, or numbers of the Arrow type `kind`."""
    pa, compute = arrow(), arrow("compute")
    if format_name in _DATES:
        coded = values.dictionary_encode()
        return pa.array(dates(coded.dictionary, format_name)).take(coded.indices)
    if format_name == "bool":
        return compute.equal(compute.ascii_lower(values), "true")
    if format_name.endswith(","):
        values = compute.replace_substring(compute.replace_substring(values, ".", ""), ",", ".")
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        return compute.replace_substring_regex(values, f"^[+]|[,{_GAPS}]", "").cast(kind)


def present(column: Any, missing: list[str]) -> Any:
    """Return a column's strings without spaces around them, and with nulls for missing ones."""
    pa, compute = arrow(), arrow("compute")
    values = compute.utf8_trim_whitespace(column.combine_chunks())
    absent = compute.is_in(values, pa.array([*MISSING, *missing]))
    return compute.if_else(absent, None, values) if absent.true_count else values


def match(values: Any, pattern: str) -> NDArray[np.bool_]:
    # Arrow compiles the pattern at each call, which takes longer than Python does for a few.
    if len(values) <= _FEW:
        matches = re.compile(pattern, re.IGNORECASE | re.ASCII | re.DOTALL).fullmatch
        return np.array([bool(matches(text)) for text in values.to_pylist()], bool)
    return np.asarray(arrow("compute").match_substring_regex(values, f"(?is)^(?:{pattern})$"))


def all_match(values: Any, pattern: str) -> bool:
    return bool(match(values[:_TRIED_FIRST], pattern).all() and match(values, pattern).all())


def _all_fit(values: Any, format_name: str) -> bool:
    if not all_match(values, _PATTERNS[format_name]):
        return False
    if format_name.startswith("int"):
        try:
            convert(values, format_name, arrow().int64())
        except ValueError:
            return False
    return True


def dates(values: Any, format_name: str) -> Any:
    """Parse strings as times, in UTC if they have a zone. Return None if any is not a valid one."""
    pa, compute = arrow(), arrow("compute")
    if not len(values):
        return np.array([], "M8[D]")
    for kind, pattern in _ISO.items():
        if format_name == "ymd" and all_match(values, pattern):
            with suppress(pa.ArrowInvalid):
                return values.cast(kind).to_numpy(zero_copy_only=False)
    lowered, found = compute.ascii_lower(values), None
    for form in _DATES[format_name]:
        own = compute.extract_regex(lowered, f"^{form}{_TIME}$")
        if own.null_count < len(own):
            fields = dict(zip(own.type.names, own.flatten(), strict=True))
            found = {n: compute.coalesce(f, found[n]) if found else f for n, f in fields.items()}
        if found and not found["year"].null_count:
            break
    else:
        return None

    def given(name: str) -> Any:
        return compute.binary_length(found[name]).to_numpy()

    def number(name: str) -> Any:
        digits = compute.ascii_lpad(compute.ascii_ltrim(found[name], "+-"), 1, "0")
        return digits.cast(pa.int64()).to_numpy()

    spelt = compute.index_in(found["month"], pa.array(list(_MONTH_NUMBERS)))
    if spelt.null_count:
        return None
    year, month = number("year"), np.array(list(_MONTH_NUMBERS.values()))[spelt.to_numpy()]
    year = np.where(given("year") > 2, year, (year - 69) % 100 + 1969)
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (number("day") - 1).astype("m8[D]")
    hour, minute, second, twelve = number("hour"), number("minute"), number("second"), given("half")
    wrong = (days.astype("M8[M]") != months) | (hour > np.where(twelve, 12, 23))
    wrong |= (minute > 59) | (second > 60) | (number("east") > 23) | (number("more") > 59)
    if wrong.any():
        return None
    if not given("hour").any():
        return days
    hour = np.where(twelve, hour % 12 + 12 * np.asarray(compute.equal(found["half"], "pm")), hour)
    west = np.asarray(compute.starts_with(found["east"], "-"))
    minute = minute + 60 * hour - np.where(west, -1, 1) * (60 * number("east") + number("more"))
    nanoseconds = number("part") * 10 ** (9 - given("part").astype(np.int64))
    moments = days + (60 * minute + second).astype("m8[s]")
    # Nanoseconds only reach from 1678 to 2261.
    if (nanoseconds % 1000).any() and year.min() >= 1678 and year.max() <= 2261:
        return moments + nanoseconds.astype("m8[ns]")
    return moments + (nanoseconds // 1000).astype("m8[us]")
