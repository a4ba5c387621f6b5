"""Parses a line, and says what is wrong with a line or a file that is not JSON Lines."""

import codecs
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ladle._extras import require
from ladle.sources.io.compression import compression_of
from ladle.sources.schema.arrow_types import MOST_NESTING

BOM = codecs.BOM_UTF8
TOO_DEEP = f"nests lists or objects more than {MOST_NESTING} deep, which is Ladle's limit"

_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{[ \t]*"')
_WIDE_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|[{\[]\0|\0{1,3}[{\[]")
_NAMES = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
_JUDGED_LINES = 20


@cache
def parser() -> Callable[[bytes], Any]:
    """Return a function that parses one line, or raises ValueError.

    jiter keeps integers of any size, reads the NaN that Python writes, and can refuse a repeated
    key. Other quick parsers change or refuse the first two, and drop the third silently.
    """
    jiter = require("jiter", "jsonl", "Reading JSON Lines")
    return partial(jiter.from_json, catch_duplicate_keys=True, cache_mode="keys")


def parse_object(line: bytes) -> dict[str, Any]:
    """Return a line's object, or raise a ValueError whose text continues "line 7 ..."."""
    line = line.rstrip(b"\r\n")
    try:
        value = parser()(line)
    except ValueError as error:
        raise ValueError(_fault(line, str(error))) from None
    if type(value) is not dict:
        raise ValueError(f"holds {_NAMES.get(type(value), 'a number')}, and must hold an object")
    return value


def starts_like_jsonl(head: bytes) -> bool:
    return _START.match(head) is not None


def refusal(head: bytes) -> str | None:
    """Say why a file that starts with `head` is not JSON Lines, or None. A few bad lines pass."""
    if (name := compression_of(head)) not in (None, "zlib"):
        return f"It is compressed with {name}. Unpack it, or compress it once with gzip or zstd."
    if _WIDE_TEXT.match(head):
        return "It is in UTF-16 or UTF-32. Save it as UTF-8."
    lines = list(filter(None, map(bytes.strip, head.removeprefix(BOM).splitlines())))
    lines = lines[:_JUDGED_LINES]
    if not lines or _is_object(lines[0]):
        return None
    first, *rest = lines
    if first == b"[" or (first[:1] == b"[" and 2 * sum(map(_is_object, lines)) < len(lines)):
        return (
            "It holds a JSON array, where each line must hold one object. If the array's items "
            "are objects, convert it with: jq -c '.[]' old.json > new.jsonl"
        )
    if first == b"{" or (first[:1] == b"{" and rest and not any(map(starts_like_jsonl, rest))):
        return (
            "It is pretty-printed JSON, in which an object spans several lines. Convert it with: "
            "jq -c . old.json > new.jsonl"
        )
    if not any(line.startswith(b"{") for line in lines):
        return f"It starts with {head[:24]!r}, where each line must hold one object. Leave it out."
    return None


def _is_object(line: bytes) -> bool:
    try:
        return type(parser()(line)) is dict
    except ValueError:
        return False


def _fault(line: bytes, message: str) -> str:
    reason, _, place = message.rpartition(" at line ")
    if reason.startswith("EOF"):
        return "ends before its JSON does"
    try:
        line.decode()
    except UnicodeDecodeError as error:
        return f"is not UTF-8: it has the byte 0x{line[error.start]:02X}"
    column = int(place.rpartition(" ")[2])
    shown = line[max(0, column - 20) : column + 10].decode(errors="ignore").strip()
    if reason.startswith("recursion"):
        return TOO_DEEP
    if "duplicate key" in reason:
        return f"has the key {reason.partition('key ')[2]:.80} twice in one object"
    if "hex escape" in reason:
        return f"has a lone surrogate, which is half of a character, near {shown!r}"
    return f"is not valid JSON: {reason} at column {column:,}, near {shown!r}"
