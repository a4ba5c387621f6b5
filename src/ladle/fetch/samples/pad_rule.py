"""Resolves `Pad`'s arguments for one field: its pad value, its axes and their padded lengths."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import _trees

MASK = "attention_mask"

Path = tuple[Any, ...]
# The length of each row along one axis.
Sizes = list[int] | NDArray[np.int64]
# For each field that was padded: its array in the batch, and the sizes along each padded axis.
Padded = dict["Rule", tuple[NDArray[Any], Sequence[Sizes]]]


class Rule:
    """How the field at `path` is padded. `of(name)` gives the rule of a field within it.

    Attributes:
        value, length, axis: as `Pad` takes them. Each may still be a dict by field.
        by_field: whether any of the three is a dict.
        first_axis: whether the field is padded along its first axis only.
        named_axis: whether its axes come from a dict by field.
        trains_on_padding: whether it is called "labels", and its pad value is no ignore index.
    """

    def __init__(
        self, value: Any, length: Any, axis: Any, left: bool, multiple_of: int, path: Path = ()
    ) -> None:
        self.value, self.length, self.axis, self.path = value, length, axis, path
        self.left, self.multiple_of = left, multiple_of
        self.by_field = any(isinstance(own, dict) for own in (value, length, axis))
        self.axes: tuple[int, ...] = axis if isinstance(axis, tuple) else (axis,)
        self.first_axis = self.axes == (0,)
        self.named_axis = False
        is_number = isinstance(value, (numbers.Real, np.bool_))
        self.trains_on_padding = path[-1:] == ("labels",) and is_number and value >= 0
        self._fields: dict[Any, Rule] = {}

    def __str__(self) -> str:
        return spell(self.path)

    def of(self, name: Any) -> Rule:
        try:
            return self._fields[name]
        except KeyError:
            pass
        value, length, axis = self.value, self.length, self.axis
        if isinstance(value, dict):
            value = value.get(name, 0)
        elif isinstance(name, str) and name.endswith(MASK):
            # Padded with a token's number, a mask would let the model attend to the padding.
            value = 0
        if isinstance(length, dict):
            # A tokenizer's mask must stay as long as its tokens.
            length = length.get(name, length.get("input_ids") if name == MASK else None)
        axis = axis.get(name, 0) if isinstance(axis, dict) else axis
        rule = Rule(value, length, axis, self.left, self.multiple_of, (*self.path, name))
        rule.named_axis = self.named_axis or isinstance(self.axis, dict)
        return self._fields.setdefault(name, rule)

    def check_names(self, names: Sequence[Any] | None) -> None:
        for argument, fields in self._named:
            for field in fields:
                if field not in (names or ()):
                    have = f"the fields {list(names)}" if names else "no fields"
                    raise ValueError(
                        f"{argument} names the field {field!r}, and {self} has {have}. "
                        "Name only fields that the samples have."
                    )

    @cached_property
    def _named(self) -> list[tuple[str, dict[Any, Any]]]:
        given = {"value": self.value, "length": self.length, "axis": self.axis}
        return [(argument, own) for argument, own in given.items() if isinstance(own, dict)]

    @cached_property
    def fixed(self) -> tuple[int | None, ...]:
        """The fixed length of each padded axis, or None where the longest row decides."""
        if not isinstance(self.length, tuple):
            return (self.length,) * len(self.axes)
        if len(self.length) != len(self.axes):
            raise ValueError(
                f"length is {self.length} for {self}, and axis is {self.axis}. Give one length, "
                "or one for each axis. Where fields differ, give a dict by field."
            )
        return self.length

    @property
    def least_ndim(self) -> int:
        return max(axis + 1 if axis >= 0 else -axis for axis in self.axes)

    def axes_in(self, shape: tuple[int, ...]) -> list[int]:
        """Return the padded axes of a sample of this shape, counted from 0."""
        if len(shape) >= self.least_ndim:
            axes = [axis % len(shape) for axis in self.axes]
            if len(set(axes)) == len(axes):
                return axes
        raise ValueError(
            f"axis is {self.axis}, and {self} has the shape {shape}. Name axes of one sample, each "
            "once. Where fields differ, give a dict by field, such as {'image': (1, 2)}."
        )

    def width(self, sizes: Sizes, number: int = 0) -> int:
        """Return the padded length of `axes[number]`, along which the rows have these sizes."""
        # On a few hundred values, `argmax` takes a fraction of the time of `max`.
        width: int = max(sizes) if isinstance(sizes, list) else sizes.item(sizes.argmax())
        if self.length is not None and (fixed := self.fixed[number]) is not None:
            if width > fixed:
                raise ValueError(
                    f"{self} has the length {width} along axis {self.axes[number]} in row "
                    f"{np.argmax(sizes)}, and length is {fixed}. Pad cuts nothing, so raise "
                    "length, or cut the sample in `prepare`."
                )
            width = fixed
        return -(-width // self.multiple_of) * self.multiple_of

    def place(self, size: int, width: int) -> slice:
        """Return where `size` real steps lie along an axis of `width`."""
        return slice(width - size, None) if self.left else slice(size)

    def filled(self, shape: Sequence[int], dtype: Any) -> NDArray[Any]:
        """Return a new array that holds only the pad value."""
        value = self.value
        if type(value) is int and value == 0 and dtype.kind in "biuf":
            return np.zeros(shape, dtype)
        if dtype.kind == "U" and isinstance(value, str):
            dtype = np.promote_types(dtype, f"U{len(value)}")
        with (
            suppress(OverflowError, TypeError, ValueError, FloatingPointError),
            np.errstate(all="raise"),
        ):
            cast = np.array(value).astype(dtype)
            if dtype.kind not in "biuUS" or cast.item() == value:
                return np.full(shape, cast)
        raise ValueError(
            f"{self} holds {dtype}, which cannot hold the pad value {value!r}. Give this "
            "field another value, or convert it in `prepare`."
        )


def fields_of(node: Any) -> Sequence[Any] | None:
    """Return the names by which arguments call a container's fields, or None for a leaf."""
    return getattr(node, "_fields", None) if hasattr(node, "_make") else _trees.labels(node)


def spell(path: Path) -> str:
    return "sample" + "".join(f"[{name!r}]" for name in path)
