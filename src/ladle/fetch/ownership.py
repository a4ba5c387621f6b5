"""Copying and weighing samples."""

from typing import Any

import numpy as np

from ladle import _trees, backends

_OBJECT_BYTES = 64


def private_copy(node: Any) -> Any:
    """Copy the containers, arrays and tensors in a sample. Other objects stay shared."""
    if isinstance(node, (str, bytes, int, float)):
        return node
    if isinstance(node, np.ndarray):
        return node.copy("K")
    if isinstance(node, (bytearray, set, np.void)):
        return node.copy()
    if isinstance(node, list):
        if set(map(type, node)) <= {int, float, str}:
            return node.copy()
        return list(map(private_copy, node))
    names = _trees.labels(node)
    if names is None:
        return backends.copy_tensor(node)
    return _trees.rebuild(node, names, list(map(private_copy, _trees.children(node, names))))


def weigh(node: Any) -> int:
    """Estimate the bytes that a sample or a batch holds."""
    if isinstance(node, (str, bytes, bytearray)):
        return len(node) + _OBJECT_BYTES
    if isinstance(node, (int, float)):
        return _OBJECT_BYTES // 2
    if isinstance(node, np.ndarray) and node.dtype.hasobject:
        return sum(map(weigh, node.ravel().tolist()))
    if isinstance(size := getattr(node, "nbytes", None), int):
        return size + _OBJECT_BYTES
    if isinstance(node, list):
        if set(map(type, node)) <= {int, float}:
            return (len(node) + 2) * _OBJECT_BYTES // 2
        return sum(map(weigh, node)) + _OBJECT_BYTES
    names = _trees.labels(node)
    if names is not None:
        return sum(map(weigh, _trees.children(node, names))) + _OBJECT_BYTES
    if hasattr(node, "getbands"):  # a Pillow image, whose pixels Python cannot see
        return int(node.width * node.height * 4)
    fields = getattr(node, "__dict__", {}).values()
    flat = (
        field for field in fields if isinstance(field, (str, bytes)) or hasattr(field, "nbytes")
    )
    return sum(map(weigh, flat)) + _OBJECT_BYTES
