"""Surveys the values of all lines, and chooses the type and the form of each column from that."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from ladle.sources.schema.arrow_forms import form_of_type
from ladle.sources.schema.arrow_types import EXACT_UP_TO, MOST_NESTING
from ladle.sources.schema.column_type import PYTHON, TEXT, ColumnType
from ladle.sources.schema.forms import LIST, RECORDS, Fields, Form, Forms

MOST_COLUMNS = 10_000
# A column with more fields than this, at all its levels, is taken for a map and not surveyed.
_MOST_FIELDS = 1000
_KINDS = {type(None): "null", dict: "object"} | {
    kind: kind.__name__ for kind in (bool, int, float, str, list)
}
_FLOAT = np.dtype(np.float64)


class TooDeep(Exception):
    """Some value is nested past the limit."""


@dataclass(slots=True)
class Tally:
    """A summary of the values of one column, of one of its fields, or of the items of its lists.

    The result is the same however the lines are divided into batches and files.

    Attributes:
        count: the number of values, including nulls.
        kinds: the names of their types. "map" marks objects with too many fields.
        integers: the least and the greatest integer, or empty.
        lengths: the lengths of the shortest and the longest list, or empty.
    """

    count: int = 0
    kinds: set[str] = field(default_factory=set)
    integers: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    items: "Tally | None" = None
    fields: dict[str, "Tally"] = field(default_factory=dict)

    @classmethod
    def of(cls, values: list[Any], depth: int = 0) -> "Tally":
        """Survey parsed lines, or their values at some depth, a column at a time."""
        types = set(map(type, values))
        tally = cls(len(values), {_KINDS[kind] for kind in types})

        def only(kind: type) -> list[Any]:
            return values if len(types) == 1 else [own for own in values if type(own) is kind]

        if depth > MOST_NESTING and not types.isdisjoint((list, dict)):
            raise TooDeep
        if int in types:
            tally.integers = _ends(only(int))
        if list in types:
            lists = only(list)
            tally.lengths = _ends(list(map(len, lists)))
            tally.items = cls.of(list(chain.from_iterable(lists)), depth + 1)
        if dict in types:
            groups = _by_key(only(dict))
            if depth and len(groups) > _MOST_FIELDS:
                cls.of(list(chain.from_iterable(groups.values())), depth + 1)  # checks the nesting
                tally.kinds.add("map")
            else:
                tally.fields = {name: cls.of(own, depth + 1) for name, own in groups.items()}
        return tally

    def add_lines(self, other: "Tally") -> None:
        """Take in the survey of more lines."""
        self.add(other)
        for name in other.fields:
            if (column := self.fields[name]).size() > _MOST_FIELDS:
                self.fields[name] = Tally(column.count, {"map"})

    def add(self, other: "Tally") -> None:
        self.count += other.count
        self.kinds |= other.kinds
        self.integers = _ends(self.integers + other.integers)
        self.lengths = _ends(self.lengths + other.lengths)
        if other.items is not None:
            self.items = self.items or Tally()
            self.items.add(other.items)
        for name, own in other.fields.items():
            self.fields.setdefault(name, Tally()).add(own)

    def size(self) -> int:
        """Count the fields at all levels. A map counts as over the limit."""
        inner = sum(1 + own.size() for own in self.fields.values())
        inner += self.items.size() if self.items else 0
        return inner + (_MOST_FIELDS + 1) * ("map" in self.kinds)

    def saved(self) -> list[Any]:
        """Return it as JSON values, for the index."""
        items = self.items and self.items.saved()
        fields = [[name, own.saved()] for name, own in self.fields.items()]
        return [self.count, sorted(self.kinds), self.integers, self.lengths, items, fields]

    @classmethod
    def loaded(cls, saved: list[Any]) -> "Tally":
        count, kinds, integers, lengths, items, fields = saved
        named = {name: cls.loaded(own) for name, own in fields}
        return cls(
            count, set(kinds), integers, lengths, cls.loaded(items) if items else None, named
        )


def column_of(tally: Tally, rows: int) -> tuple[ColumnType, Forms]:
    """Return a column's type and form, by the rules for tables. `rows` counts all the lines."""
    if tally.kinds - {"null"} == {"str"}:
        return TEXT, form_of_type(TEXT)
    form = _form_of(tally, rows)
    if isinstance(form, Fields) or form.kind not in ("array", "ragged", "null"):
        return PYTHON, form
    if form.kind == "null":
        return ColumnType(_FLOAT), Form("null", _FLOAT, natural=True)
    assert form.dtype is not None
    column_type = ColumnType(form.dtype, form.shape if form.kind == "array" else "ragged")
    return column_type, form_of_type(column_type)


def _form_of(tally: Tally, rows: int) -> Form | Fields:
    kinds = tally.kinds - {"null"}
    if not kinds:
        return Form("null")
    if kinds == {"object"} and tally.fields:
        forms = {name: _form_of(own, rows) for name, own in tally.fields.items()}
        return Fields(forms, is_record=True)
    gaps = tally.count < rows or "null" in tally.kinds
    lengths: list[int] = []  # for each level of lists, their one length, or else 0
    while kinds == {"list"} and tally.items is not None:
        shortest, longest = tally.lengths
        lengths.append(longest if shortest == longest and not gaps else 0)
        tally = tally.items
        kinds, gaps = tally.kinds - {"null"}, "null" in tally.kinds
    if (dtype := _dtype(kinds, tally.integers, gaps)) is None:
        return RECORDS if lengths and kinds == {"object"} else LIST
    if all(lengths):
        return Form("array", dtype, tuple(lengths))
    step = tuple(lengths[1:])
    return Form("steps" if step else "ragged", dtype, step) if all(step) else LIST


def _dtype(kinds: set[str], integers: list[int], gaps: bool) -> np.dtype[Any] | None:
    """Return the type of number that holds all the values exactly, if there is one."""
    if kinds == {"bool"}:
        return _FLOAT if gaps else np.dtype(bool)
    if not kinds or not kinds <= {"int", "float"}:
        return None
    low, high = integers or (0, 0)
    if gaps or "float" in kinds:
        return _FLOAT if max(-low, high) <= EXACT_UP_TO else None
    if low >= -(2**63) and high < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.uint64) if low >= 0 and high < 2**64 else None


def _ends(numbers: list[int]) -> list[int]:
    # Python refuses to write an integer of thousands of digits.
    ends = (min(numbers), max(numbers)) if numbers else ()
    return [max(-(2**64), min(end, 2**64)) for end in ends]


def _by_key(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the values of each key, in the order in which the keys first occur."""
    groups = defaultdict[str, list[Any]](list)
    lists = map(groups.__getitem__, chain.from_iterable(objects))
    # A deque with no room runs the loop in C.
    deque(map(list.append, lists, chain.from_iterable(map(dict.values, objects))), 0)
    return groups
