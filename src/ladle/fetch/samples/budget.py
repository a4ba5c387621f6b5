"""Detects batches that hold more padded tokens than `Tokens` allows, and explains the cause."""

from collections.abc import Iterator
from math import log
from typing import Any, NamedTuple

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.fetch.samples.failure import name_samples
from ladle.fetch.samples.pad_rule import MASK, Path, Rule, fields_of, spell
from ladle.fetch.samples.spec import PipelineSpec
from ladle.orders.spec import Sorting

_TOO_LONG, _UNDERSTATED = "longer than the budget", "understated lengths"
_COUNTED = "loader.stats.over_budget counts such batches."


class _Field(NamedTuple):
    """One padded axis of one array of a batch."""

    path: Path
    array: Any
    axis: int
    rule: Rule | None  # unless the `collate` is the user's own

    @property
    def width(self) -> int:
        return int(self.array.shape[self.axis])


class BudgetCheck:
    """Measures each batch of a loader under `Tokens`, on the training thread.

    It measures the field that the order's lengths describe. That is the first of these to exist:
    the column that the lengths were read from, "input_ids", or the padded field whose width is
    nearest to the longest length in the batch.
    """

    def __init__(self, spec: PipelineSpec, sorting: Sorting, warnings: dict[str, str]) -> None:
        """Warnings for the loader to issue are added to `warnings`, by topic."""
        self._lengths, self._warnings = sorting.lengths, warnings
        self._longest = int(sorting.lengths.max())
        self._names = [*filter(None, [sorting.column]), "input_ids"]
        self._pads = spec.collate is not None
        self._rule = None if spec.pad is None else spec.pad.rule

    def must_see(self, budget: int) -> bool:
        """Tell whether any batch could be over that budget."""
        return self._pads or self._longest > budget

    def is_over(self, data: Any, ids: Ids, budget: int) -> bool:
        """Tell whether a batch is over the budget, and leave a warning of each cause."""
        if self._longest > budget and _TOO_LONG not in self._warnings:
            # Do not wait for its batch, which may come hours later and run out of memory.
            self._warnings[_TOO_LONG] = self._too_long(budget)
        rows, stated = len(ids), int(self._lengths[ids].max())
        field = self._described(data, rows, stated) if self._pads else None
        if rows * (stated if field is None else field.width) <= budget:
            return False
        if field is not None and stated <= budget and _UNDERSTATED not in self._warnings:
            self._warnings[_UNDERSTATED] = (
                f"A batch holds {rows} x {field.width} tokens of {spell(field.path)}, and its "
                f"budget is {budget}. {self._cause(field, data, ids, stated)} {_COUNTED}"
            )
        return True

    def _too_long(self, budget: int) -> str:
        over = np.flatnonzero(self._lengths > budget)
        return (
            f"Sample {over[0]} has a length of {self._lengths[over[0]]}, and a batch holds "
            f"{budget} tokens ({over.size} too long in all). Each such sample makes a batch by "
            "itself, which is over its budget. Shorten them, leave them out, or give each rank "
            f"{self._longest} tokens or more. {_COUNTED}"
        )

    def _described(self, data: Any, rows: int, stated: int) -> _Field | None:
        fields = list(_fields(data, rows, self._rule, ()))
        for name in self._names:
            if named := [field for field in fields if field.path[-1:] == (name,)]:
                break
        else:
            named = [field for field in fields if field.rule is not None]
        return min(named, key=lambda one: abs(log((one.width + 1) / (stated + 1))), default=None)

    def _cause(self, field: _Field, data: Any, ids: Ids, stated: int) -> str:
        rule, lengths = field.rule, self._lengths[ids]
        if rule is not None and (rule.length or field.width < stated + rule.multiple_of):
            return (
                f"Sample {ids[lengths.argmax()]} has a length of {stated}, which Pad's length or "
                f"multiple_of raises to {field.width}. Give Buckets the lengths as Pad makes them."
            )
        real = _real_lengths(field, data)
        if real is None or real.max() <= stated:
            found = f"One of {name_samples(ids.tolist())} is longer than its length says."
        else:
            row = real.argmax()
            found = f"Sample {ids[row]} has {real[row]} tokens, and a length of {lengths[row]}."
        return f"{found} Give Buckets the lengths that samples have after prepare and augment."


def _fields(node: Any, rows: int, rule: Rule | None, path: Path) -> Iterator[_Field]:
    """Yield the axes that may have been padded, of the arrays that have a row for each sample."""
    if (names := _trees.labels(node)) is not None:
        children = _trees.children(node, names)
        for name, child in zip(fields_of(node) or (), children, strict=True):
            yield from _fields(child, rows, rule and rule.of(name), (*path, name))
        return
    try:
        shape = tuple(node.shape)
    except Exception:
        return  # A nested tensor raises when it is asked for its shape, and so may a user's object.
    if shape[:1] == (rows,) and (rule is None or rule.value is not None):
        for axis in (0,) if rule is None else rule.axes:
            if isinstance(axis, int) and -len(shape) < axis < len(shape) - 1:
                yield _Field(path, node, axis % (len(shape) - 1) + 1, rule)


def _real_lengths(field: _Field, data: Any) -> Ids | None:
    """Return each row's length without its padding, where a mask or the pad value tells it."""
    rule, array = field.rule, field.array
    for mask in _fields(data, len(array), None, ()):
        if mask.path == (MASK,) and tuple(mask.array.shape) == (len(array), field.width):
            return np.array([sum(map(bool, row)) for row in mask.array.tolist()], np.int64)
    if rule is None or not isinstance(array, np.ndarray):
        return None
    real = (array != rule.value) & (array == array)  # The pad value may be NaN.
    real = np.moveaxis(real, field.axis, 1).reshape(len(array), field.width, -1).any(axis=2)
    padding = (real if rule.left else real[:, ::-1]).argmax(axis=1)
    return np.where(real.any(axis=1), field.width - padding, 0)
