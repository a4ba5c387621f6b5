"""Expands braces as WebDataset and the shell do: "{train,val}-{000..099}.tar"."""

import re
import string
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

MOST_PATHS = 1_000_000
DEEPEST = 32

_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?(\d+))?")
_PLAIN_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_ALPHABET = string.ascii_uppercase + string.ascii_lowercase


class _Texts(NamedTuple):
    """A lazy sequence of strings, whose length is known without generating them."""

    total: int
    make: Callable[[], Iterator[str]]


def expanded(text: str, name: str) -> Iterator[str]:
    """Return the strings that `text` expands to, in order. Errors show `name` for the pattern."""
    level = 0
    for brace in re.findall(r"[{}]", text):
        level = level + 1 if brace == "{" else max(0, level - 1)
        if level > DEEPEST:
            raise ValueError(
                f"The braces in {name!r:.200} are nested more than {DEEPEST} deep, which is the "
                "limit. Give a list of paths."
            )
    return _limited(_sequence(text), name)


def plain_ranges(text: str, name: str) -> Iterator[str]:
    """Expand only numeric ranges, padded to the width of their first number. Keep other braces."""
    pieces = _PLAIN_RANGE.split(text)
    parts = [_one(pieces[0])]
    for first, last, rest in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        parts += [_range(int(first), int(last), None, f"{{:0{len(first)}}}".format), _one(rest)]
    return _limited(_product(parts), name)


def _limited(texts: _Texts, name: str) -> Iterator[str]:
    if texts.total > MOST_PATHS:
        raise ValueError(
            f"The braces in {name!r:.200} stand for more than {MOST_PATHS:,} paths, which is the "
            "limit. Check the ranges, or give a glob or a list."
        )
    return texts.make()


def _sequence(text: str) -> _Texts:
    parts, start, opened, level, total = [], 0, 0, 0, 1
    for brace in re.finditer(r"[{}]", text):
        if brace[0] == "{":
            opened, level = opened if level else brace.start(), level + 1
        elif level and not (level := level - 1):
            inside = text[opened + 1 : brace.start()]
            parts += [_one(text[start:opened]), _group(inside)]
            start, total = brace.end(), total * parts[-1].total
            if total > MOST_PATHS:
                break
    return _product([*parts, _one(text[start:])])


def _group(text: str) -> _Texts:
    """Return what the inside of one pair of braces stands for."""
    if numbers := _NUMBERS.fullmatch(text):
        first, last, step = numbers.groups()
        padded = any(re.match(r"-?0\d", end) for end in (first, last))
        width = max(len(first), len(last)) if padded else 1
        return _range(int(first), int(last), step, f"{{:0{width}}}".format)
    if letters := _LETTERS.fullmatch(text):
        low, high = _ALPHABET.index(letters[1]), _ALPHABET.index(letters[2])
        return _range(low, high, letters[3], _ALPHABET.__getitem__)
    commas, level = [], 0
    for mark in re.finditer(r"[{},]", text):
        level += {"{": 1, "}": -1, ",": 0}[mark[0]]
        if mark[0] == "," and not level:
            commas.append(mark.start())
    # With quotation marks, it is JSON in a query.
    if not commas or '"' in text:
        return _product([_one("{"), _sequence(text), _one("}")])
    cuts = pairwise([-1, *commas, len(text)])
    choices = [_sequence(text[low + 1 : high]) for low, high in cuts]
    total = sum(choice.total for choice in choices)
    return _Texts(total, lambda: (one for choice in choices for one in choice.make()))


def _one(text: str) -> _Texts:
    return _Texts(1, lambda: iter([text]))


def _range(first: int, last: int, step: str | None, spell: Callable[[int], str]) -> _Texts:
    stride, way = int(step or 1) or 1, 1 if first <= last else -1
    total = abs(last - first) // stride + 1
    return _Texts(total, lambda: map(spell, range(first, last + way, stride * way)))


def _product(parts: list[_Texts]) -> _Texts:
    """Return every way to join one text of each part. The last part changes fastest."""
    if len(parts) == 1:
        return parts[0]
    # Halving keeps the recursion shallow, however many parts there are.
    left, right = _product(parts[: len(parts) // 2]), _product(parts[len(parts) // 2 :])
    total = min(left.total * right.total, MOST_PATHS + 1)
    return _Texts(total, lambda: (head + tail for head in left.make() for tail in right.make()))
