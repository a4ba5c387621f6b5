"""Chooses one type for each column of some CSV files, and the format of it in each file."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ladle.sources.formats.csv import losses
from ladle.sources.formats.csv.losses import LossStats
from ladle.sources.formats.csv.values import ORDERS, ColumnStats
from ladle.sources.io.files import File
from ladle.sources.schema.column_type import TEXT, ColumnType

_FAMILIES = {"bool": "bool", "named": "date"} | dict.fromkeys(ORDERS, "date")
_ORDER_WORDS = {"ymd": "year first", "dmy": "day first", "mdy": "month first"}


class FileStats(NamedTuple):
    """What indexing found in the columns of one file, by their names."""

    file: File
    delimiter: str
    columns: dict[str, ColumnStats]
    losses: dict[str, LossStats]


class FileConventions(NamedTuple):
    """The decimal marks and the orders of dates that a file is known to use."""

    marks: set[str]
    orders: set[str]


def conventions(
    files: Sequence[FileStats], decimal: str | None, order: str | None
) -> list[FileConventions]:
    """Return each file's conventions, as shown by the columns that can be read in only one way.

    A file that has no such column takes the conventions of the other files.
    """
    own = []
    for seen in files:
        fits = [set(stats.fits) for stats in seen.columns.values() if stats.present]
        marks = {
            mark
            for one in fits
            for mark, other in (".,", ",.")
            if f"float{mark}" in one and not one & {f"float{other}", f"int{mark}"}
        }
        orders = [one.intersection(ORDERS) for one in fits]
        # Year-first dates can share a file with either other order, so they are no evidence.
        own.append(
            FileConventions(marks, {o for one in orders if len(one) == 1 for o in one} - {"ymd"})
        )
    marks_by: dict[str, set[str]] = {}
    for seen, known in zip(files, own, strict=True):
        marks_by.setdefault(seen.delimiter, set()).update(known.marks)
    # Dates with dots always have the day first, so they say nothing of another file's slashes.
    all_orders = {
        order
        for seen, known in zip(files, own, strict=True)
        for one in seen.columns.values()
        if one.present and "." not in one.example[:3] and len(set(one.fits) & set(ORDERS)) == 1
        for order in known.orders.intersection(one.fits)
    }
    return [
        FileConventions(
            {decimal} if decimal else known.marks or marks_by[seen.delimiter],
            {order} if order else known.orders or all_orders,
        )
        for seen, known in zip(files, own, strict=True)
    ]


class ColumnChoice(NamedTuple):
    """How one column is read."""

    column_type: ColumnType
    formats: list[str]  # one for each file
    warning: str = ""  # what this may lose
    truncated: bool = False  # Times are cut to microseconds, as the warning says.


def settle(
    name: str,
    files: Sequence[FileStats],
    known: Sequence[FileConventions],
    asked: ColumnType | None,
    decimal: str | None,
) -> ColumnChoice:
    """Choose a column's type, and its format in each file."""
    own = [seen.columns[name] for seen in files]
    whole = reduce(ColumnStats.plus, own)
    # Leading zeros, and more digits than int64 holds, show a code rather than an amount.
    code = any("digits" in one.fits and "int." not in one.fits for one in own)
    if asked.dtype.hasobject if asked else whole.is_text or code:
        return ColumnChoice(TEXT, ["text"] * len(files))
    as_text = f"To read the column as text, give dtypes={{{name!r}: str}}."
    formats = []
    for seen, stats, own_conventions in zip(files, own, known, strict=True):
        try:
            formats.append(_choose_format(stats, own_conventions, seen.delimiter))
        except ValueError as error:
            raise seen.file.damage(None, f"column {name!r} {error} {as_text}") from None
    families = {_FAMILIES.get(r, "number"): f for r, f in zip(formats, files, strict=True) if r}
    if len(families) > 1:
        (first, there), (second, here), *_ = families.items()
        raise here.file.damage(
            None, f"column {name!r} is a {second}, and in {there.file.path} a {first}. {as_text}"
        )
    fractions = any(format_name.startswith("float") for format_name in formats)
    lost = reduce(LossStats.plus, (seen.losses[name] for seen in files))
    truncated = bool(lost.nanoseconds and lost.distant)
    if "date" in families:
        dtype = np.dtype(f"M8[{'us' if truncated else whole.unit}]")
    elif fractions or whole.gaps or not families:
        dtype = np.dtype(np.float64)
        if "digits" in whole.fits and "small" not in whole.fits and not asked:
            raise ValueError(
                f"Column {name!r} has missing values, and whole numbers too long for the float64 "
                f"that could mark them. {as_text}"
            )
    else:
        dtype = np.dtype(bool if "bool" in families else np.int64)
    if asked and families and asked.dtype.kind not in ("M" if dtype.kind == "M" else "biuf"):
        raise ValueError(f"dtypes[{name!r}] is {asked.dtype}, and the column holds {dtype}.")
    column_type = asked or ColumnType(dtype)
    if column_type.dtype.kind == "f" and lost.largest > float(np.finfo(column_type.dtype).max):
        raise ValueError(
            f"dtypes[{name!r}] is {column_type.dtype}, which cannot hold the column's "
            f"{lost.largest:g}. Give a wider type."
        )
    problem = losses.describe(lost, formats, column_type.dtype)
    if not problem and not asked:
        problem = _other_meaning(name, files, formats, lost, decimal)
    return ColumnChoice(
        column_type, formats, problem and f"Column {name!r} {problem} {as_text}", truncated
    )


def _other_meaning(
    name: str, files: Sequence[FileStats], formats: list[str], lost: LossStats, decimal: str | None
) -> str:
    """Say why a column's numbers may be versions, lists or codes, or return ""."""
    confirm = f"If they are numbers, give dtypes={{{name!r}: float}}."
    if "version" in lost.shapes and lost.clash and not (decimal and decimal in lost.clash[0]):
        return f"holds {lost.clash[0]!r} and {lost.clash[1]!r}, which become one number. {confirm}"
    if "code" in lost.shapes and any(format_name.startswith("float") for format_name in formats):
        return f"has values with an E among digits, as in 12E3, which may be codes. {confirm}"
    for seen, format_name in zip(files, formats, strict=True):
        lists = format_name == "float," and "list" in lost.shapes and lost.whole
        grouped = format_name == "int," and seen.delimiter == ","
        if not decimal and seen.delimiter != ";" and (lists or grouped):
            return (
                f"has values such as {seen.columns[name].example!r}, and the comma is taken for "
                "the decimal mark. If it is that, give decimal=','."
            )
    return ""


def _choose_format(stats: ColumnStats, known: FileConventions, delimiter: str) -> str:
    """Return a column's format in one file, or "" if it has no values there.

    If the format is in doubt, raise a ValueError whose text ends a sentence about the column.
    """
    fits, example = stats.fits, stats.example
    if not stats.present:
        return ""
    if stats.odd:
        raise ValueError(
            f"holds {', '.join(map(repr, stats.odd))}, which is no number or date. If that "
            f"marks a missing value, give missing={stats.odd}."
        )
    for format_name in ("bool", "named"):
        if format_name in fits:
            return format_name
    if "digits" in fits:
        return "int." if "int." in fits else "digits"
    if orders := [order for order in ORDERS if order in fits]:
        likely = orders if len(orders) == 1 else [one for one in orders if one in known.orders]
        if len(likely) == 1:
            return likely[0]
        raise ValueError(
            f"has dates such as {example!r}, which may have the "
            f"{' or the '.join(map(_ORDER_WORDS.__getitem__, orders))}. Give "
            f"{' or '.join(f'date_order={order!r}' for order in orders)}."
        )
    marks = {mark for mark in ".," if f"float{mark}" in fits}
    if not marks:
        raise ValueError(
            f"has values such as {example!r}, but not all are valid and spelt in the same way."
        )
    if len(marks) == 2 and not {".", ","} & set(example):
        marks = {"."}
    elif len(known.marks) == 1 and not marks & known.marks:
        (other,) = known.marks
        raise ValueError(f"has values such as {example!r}, and the decimal mark is {other!r}.")
    elif len(known.marks) == 1:
        marks = known.marks
    elif known.marks:
        marks = {".", ","}
    elif len(marks) == 2:
        # Assume the delimiter's usual decimal mark, unless the values have only the other one.
        usual = "," if delimiter == ";" else "."
        marks = {usual} if f"int{usual}" not in fits else marks
    if len(marks) > 1:
        raise ValueError(
            f"has values such as {example!r}, and the file does not settle whether the decimal "
            "mark is a point or a comma. Give decimal='.' or decimal=','."
        )
    (mark,) = marks
    return f"int{mark}" if f"int{mark}" in fits else f"float{mark}"
