"""Parses option values, and defines the options that several commands share."""

import ast
import re
from collections.abc import Callable
from fractions import Fraction
from functools import wraps
from typing import Any

import click
import numpy as np

from ladle._checks import byte_count

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
# Types that training uses and NumPy lacks.
_ITEM_BYTES = {"bfloat16": 2, "float8": 1}


def _written(name: str, parse: Callable[[str], Any], remedy: str) -> Callable[[Any], Any]:
    """Return the type of an option whose text `parse` reads."""

    def convert(value: Any) -> Any:
        try:
            return parse(value) if isinstance(value, str) else value
        except (ValueError, TypeError, KeyError, SyntaxError, ArithmeticError):
            raise click.BadParameter(f"{value!r}. Give {remedy}.") from None

    convert.__name__ = name  # which the help shows
    return convert


def _positive(text: str) -> Fraction:
    if not re.fullmatch(rf"{_NUMBER}|\d+/\d+", text.strip().lower()) or not Fraction(text):
        raise ValueError(text)
    return Fraction(text)


def _count(text: str) -> int:
    grouped = re.fullmatch(r"\d{1,3}([,_]\d{3})+", text)
    value = _positive(re.sub("[,_]", "", text) if grouped else text)
    if value.denominator > 1 or value > 2**62:
        raise ValueError(text)
    return int(value)


def _ratio(text: str) -> Fraction | float:
    # A decimal goes on as a float, to mean what it would in Python.
    return _positive(text) if "/" in text else float(_positive(text))


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_count, re.split(r"\s*[,x]\s*", text.strip("()[], "))))


def _dtype(text: str) -> tuple[str, int]:
    if text in _ITEM_BYTES:
        return text, _ITEM_BYTES[text]
    # To NumPy these are 8 bytes, and to the frameworks 4.
    if text in ("float", "int") or (dtype := np.dtype(text)).kind not in "biufc":
        raise ValueError(text)
    return dtype.name, dtype.itemsize


def _time(text: str) -> Fraction:
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    part = rf"\s*({_NUMBER})(?![\d.])\s*([a-z]+)\s*"
    if not re.fullmatch(f"({part})+", text):
        return _positive(text)
    parts = (Fraction(amount) * _MILLISECONDS[unit] for amount, unit in re.findall(part, text))
    return _positive(str(sum(parts))) / 1000


def _size(text: str) -> int:
    if not 0 < (nbytes := byte_count("size", text)) <= 2**62:
        raise ValueError(text)
    return nbytes


def _order(text: str) -> tuple[str, int | None]:
    name, colon, count = text.lower().partition(":")
    if name not in ("stored", "shuffle", "stripes") or (colon and name != "stripes"):
        raise ValueError(text)
    return name, _count(count) if colon else None


def _setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, bytes if value == "bytes" else ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


COUNT = _written("n", _count, "a whole number from 1 to 2**62, such as 32, 60,000 or 1e6")
RATIO = _written("ratio", _ratio, "a number above 0, such as 3, 0.5 or 1/4")
SHAPE = _written("shape", _shape, "the sizes of one sample's axes, such as 256,256,3")
DTYPE = _written("type", _dtype, "a type of number, such as float32, bfloat16 or uint8")
TIME = _written("time", _time, "a time above 0, such as 0.4, 250ms, 1h30m or 09:00:00")
SIZE = _written("size", _size, "a number of bytes above 0, such as 8MiB or 100TB")
ORDER = _written("order", _order, "stored, shuffle, stripes, or stripes with a count: stripes:64")

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
reader_settings = click.option(
    "--option",
    "-o",
    "settings",
    type=_written("name=value", _setting, "NAME=VALUE, such as delimiter=';'"),
    multiple=True,
    help="An argument for the reader, as ladle.open takes it. Give it once for each.",
)
index_dir = click.option(
    "--index-dir", metavar="FOLDER", help="A folder or URL that keeps the indexes of the files."
)
report_file = click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, writable=True),
    help="Also write an HTML report to this file.",
)


def default_index_dir(command: Callable[..., None]) -> Any:
    """Add `--index-dir`, the default for each reader that is built without an `index_dir`."""

    @wraps(command)
    def run(index_dir: str | None, **arguments: Any) -> None:
        if index_dir is None:
            return command(**arguments)
        from ladle.sources.formats.storage import Command, under

        with under(Command(index_dir)):
            return command(**arguments)

    return index_dir(run)


def reader_options(command: Callable[..., None]) -> Any:
    """Add `--option`, whose pairs the command gets as `settings`, and `--index-dir`."""
    return reader_settings(default_index_dir(command))
