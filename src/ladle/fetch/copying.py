"""Copies samples, and estimates their size in bytes."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np

from ladle import _trees, backends
from ladle._trees import MAX_DEPTH, TooDeep

_OBJECT_BYTES = 64
# Batches are measured too, and they wrap a few more containers around the samples' values.
_MAX_WEIGHED_DEPTH = MAX_DEPTH + 8


def private_copy(node: Any, depth: int = 0) -> Any:
    """Copy the containers, arrays and tensors in a sample. Other objects stay shared.

    `depth` counts the containers around `node`.
    """
    if isinstance(node, (str, bytes, int, float)):
        return node
    if isinstance(node, np.ndarray):
        return node.copy("K")
    if isinstance(node, (bytearray, set, np.void)):
        return node.copy()
    if isinstance(node, list):
        if depth >= MAX_DEPTH:
            raise TooDeep.of()
        if set(map(type, node)) <= {int, float, str}:
            return node.copy()
        return list(map(private_copy, node, repeat(depth + 1)))
    names = _trees.labels(node)
    if names is None:
        return node.copy() if _trees.is_sparse(type(node)) else backends.copy_tensor(node)
    if depth >= MAX_DEPTH:
        raise TooDeep.of()
    copies = map(private_copy, _trees.children(node, names), repeat(depth + 1))
    return _trees.rebuild(node, names, list(copies))


def too_deep(samples: Iterable[Any], depth: int = 0) -> Iterator[int]:
    """Yield the rows of the samples that are nested past the limit. This is slow."""
    for row, sample in enumerate(samples):
        try:
            private_copy(sample, depth)
        except TooDeep:
            yield row


def size_in_bytes(node: Any) -> int:
    """Estimate the bytes that a sample or a batch holds."""
    try:
        return _size_in_bytes(node, 0)
    except TooDeep:
        # Collation rejects this sample when its batch is built. Raising here would fail every
        # sample that was read in the same task.
        return _OBJECT_BYTES


def _size_in_bytes(node: Any, depth: int) -> int:
    if isinstance(node, (str, bytes, bytearray)):
        return len(node) + _OBJECT_BYTES
    if isinstance(node, (int, float)):
        return _OBJECT_BYTES // 2
    if depth > _MAX_WEIGHED_DEPTH:
        raise TooDeep.of()
    if isinstance(node, np.ndarray) and node.dtype.hasobject:
        return sum(map(_size_in_bytes, node.ravel().tolist(), repeat(depth + 1)))
    try:
        size = getattr(node, "nbytes", None)
    except RuntimeError:
        size = backends.sparse_bytes(node)
    if isinstance(size, int):
        return size + _OBJECT_BYTES
    if isinstance(node, list):
        if set(map(type, node)) <= {int, float}:
            return (len(node) + 2) * _OBJECT_BYTES // 2
        return sum(map(_size_in_bytes, node, repeat(depth + 1))) + _OBJECT_BYTES
    names = _trees.labels(node)
    if names is not None:
        return (
            sum(map(_size_in_bytes, _trees.children(node, names), repeat(depth + 1)))
            + _OBJECT_BYTES
        )
    if hasattr(node, "getbands"):  # a Pillow image, whose pixels Python cannot see
        return int(node.width * node.height * 4)
    fields = getattr(node, "__dict__", {}).values()
    return sum(map(_size_in_bytes, filter(_is_flat, fields), repeat(depth + 1))) + _OBJECT_BYTES


def _is_flat(field: Any) -> bool:
    try:
        return isinstance(field, (str, bytes)) or hasattr(field, "nbytes")
    except RuntimeError:  # A sparse tensor of torch raises when asked for `nbytes`.
        return True
