"""Walks over nested tuples, named tuples, dicts and dataclasses.

A list is left to the caller, since it may be a structure, a vector or a column of strings.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from ladle._errors import SampleError

# How deeply a sample's containers may nest. Each walk over a sample counts its depth, so that no
# walk reaches Python's recursion limit.
MAX_DEPTH = 100

_COMMON_LEAVES = frozenset({np.ndarray, int, float, bool, str, bytes, list})


class TooDeep(SampleError):
    """A sample is nested past `MAX_DEPTH`. A caller that knows the id raises `TooDeep.of(id)`."""

    @classmethod
    def of(cls, index: int | None = None) -> "TooDeep":
        return cls(
            f"{'A sample' if index is None else f'Sample {index}'} is nested more than "
            f"{MAX_DEPTH} levels deep, which is the limit, or contains itself. Flatten it in the "
            "source, or wrap the deep part in an object of your own class.",
            index,
        )


def _is_sparse(kind: type) -> bool:
    """Tell the class of a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(kind, "tocsr") and any(
        str(base.__module__).startswith("scipy.sparse") for base in kind.__mro__
    )


# Declared apart, because mypy does not take a class for a hashable argument of a cache.
is_sparse: Callable[[type], bool] = lru_cache(256)(_is_sparse)


def labels(node: Any) -> Sequence[Any] | None:
    """Return the indices, keys or field names of a container, or None for a leaf."""
    if type(node) in _COMMON_LEAVES:
        return None
    if isinstance(node, tuple):
        return range(len(node))
    if isinstance(node, Mapping):
        # SciPy's DOK format is a subclass of dict.
        return list(node) if type(node) is dict or not is_sparse(type(node)) else None
    if hasattr(type(node), "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(node)]
    return None


def children(node: Any, names: Sequence[Any]) -> Sequence[Any]:
    """Return what a container, or a list, holds under `names`."""
    if isinstance(node, (tuple, list)):
        return node
    if isinstance(node, Mapping):
        return [node[name] for name in names]
    return [getattr(node, name) for name in names]


def rebuild(like: Any, names: Sequence[Any], values: Sequence[Any]) -> Any:
    """Return a container of the same kind as `like` that holds `values`."""
    if isinstance(like, tuple):
        return like._make(values) if hasattr(like, "_make") else tuple(values)
    if isinstance(like, list):
        return list(values)
    if isinstance(like, Mapping):
        items = dict(zip(names, values, strict=True))
        if type(like) is dict or not isinstance(like, (dict, UserDict)):
            return items
        mapping = copy.copy(like)
        mapping.update(items)
        return mapping
    # Not through `__init__`: its checks were written for one sample, not for columns.
    record = copy.copy(like)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(record, name, value)
    return record


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """Return the same structure with `function` applied to each leaf."""
    names = labels(node)
    if names is None:
        return function(node)
    return rebuild(node, names, [map_leaves(function, child) for child in children(node, names)])


def leaves(node: Any) -> list[Any]:
    names = labels(node)
    if names is None:
        return [node]
    return [leaf for child in children(node, names) for leaf in leaves(child)]


def accessor(node: Any, name: Any) -> str:
    """Return the code that gets one child from a container, such as `['image']` or `.label`."""
    return f"[{name!r}]" if isinstance(node, (tuple, list, Mapping)) else f".{name}"


def holds_arrays(node: Any, depth: int = 0) -> bool:
    """Tell whether an array or a tensor stands anywhere in `node`, lists included.

    SciPy's matrices do not count, because a list of them is a column with one for each row.
    """
    if not isinstance(node, list):
        names = labels(node)
        if names is None:
            try:
                shaped = bool(getattr(node, "shape", ()))
            except RuntimeError:  # A nested tensor of torch has no one shape.
                return True
            return isinstance(node, np.ndarray) or (shaped and not is_sparse(type(node)))
        node = children(node, names)
    # A batch has a list of rows around what its samples hold.
    if depth > MAX_DEPTH:
        raise TooDeep.of()
    return any(map(holds_arrays, node, repeat(depth + 1)))


def map_columns(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to each column of a batch: an array, or a list with one item a row."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, list) and holds_arrays(leaf):
            return [map_leaves(visit, item) for item in leaf]
        return function(leaf)

    return map_leaves(visit, data)


def column_shapes(data: Any) -> list[tuple[int, ...]]:
    """Return the shape of each column of a batch. Scalars and other objects have none."""
    shapes: list[tuple[int, ...]] = []
    for leaf in leaves(data):
        # A nested tensor raises when it is asked for its shape, and so may a user's object.
        with suppress(Exception):
            shapes.append((len(leaf),) if isinstance(leaf, list) else leaf.shape)
        # Such a list may be a column, or may hold columns.
        if isinstance(leaf, list) and leaf:
            shapes += column_shapes(leaf[0]) if holds_arrays(leaf[0]) else []
    return [tuple(shape) for shape in shapes if isinstance(shape, Sequence) and shape]


def with_rows_as(shape: tuple[int, ...], data: Any) -> Any:
    """Give the first axis of each column of a batch another shape, of one or two axes."""
    if len(shape) == 1:
        return data
    rows, each = shape

    def reshaped(column: Any) -> Any:
        if isinstance(column, list) or is_sparse(type(column)):
            return [column[row * each : (row + 1) * each] for row in range(rows)]
        if tuple(getattr(column, "shape", ())[:1]) != (rows * each,):
            return column
        return column.reshape(rows, each, *column.shape[1:])

    return map_columns(reshaped, data)
