"""Computes a checksum of a stream's item or state that is the same in every process."""

import marshal
import zlib
from typing import Any

import numpy as np

from ladle import _trees, backends

# Longer lists and arrays are sampled, and deeper nesting is left out, to bound the cost.
_MOST_VALUES, _MOST_CHILDREN, _MOST_DEPTH = 4096, 64, 8
# Later versions of marshal's format depend on which objects are shared.
_MARSHAL_VERSION = 2
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def checksum(item: Any) -> int:
    """Return a CRC-32 of the values in an item. An unreadable object counts as its type's name."""
    return _add(0, item, _MOST_DEPTH, True)


def _add(crc: int, node: Any, depth: int, opens_objects: bool) -> int:
    if type(node) in _PLAIN:
        return zlib.crc32(marshal.dumps(node, _MARSHAL_VERSION), crc)
    if not depth:
        return crc
    if type(node) is dict:
        node = list(node.values())
    if isinstance(node, list):
        children = node[:: 1 + len(node) // _MOST_VALUES]
        if set(map(type, children)) <= _PLAIN:
            return zlib.crc32(marshal.dumps(children, _MARSHAL_VERSION), crc)
    elif isinstance(node, (np.ndarray, np.generic)):
        values = np.asarray(node).flat[:: 1 + node.size // _MOST_VALUES | 1]
        if not values.dtype.hasobject:
            return zlib.crc32(values.tobytes(), crc)
        children = values.tolist()
    elif (names := _trees.labels(node)) is not None:
        children = list(_trees.children(node, names))
    else:
        try:
            children, opens_objects = _contents(node, opens_objects), False
        except Exception:
            children = [type(node).__name__]
    for child in children[:: 1 + len(children) // _MOST_CHILDREN]:
        crc = _add(crc, child, depth - 1, opens_objects)
    return crc


def _contents(node: Any, opens_objects: bool) -> list[Any]:
    """Return the values to checksum in place of an object that is not a container."""
    if backends.is_tensor(node):
        return [backends.to_host(node)]
    if hasattr(node, "getbands"):
        # A Pillow image that has only been opened is left for the workers to decode.
        if getattr(node, "tile", None):
            return [node.size, str(node.filename), getattr(node.fp, "getvalue", bytes)()]
        return [node.size, node.resize((16, 16), 0).tobytes()]
    if isinstance(node, (set, frozenset)):
        return [sum(map(checksum, node))]
    if isinstance(node, (bytearray, memoryview)):
        return [bytes(node)]
    if hasattr(node, "__array__"):
        return [np.asarray(node)]
    # An object's own fields count, but not those of the objects in it, which may lead anywhere.
    if opens_objects and (fields := getattr(node, "__dict__", None)) and not _has_text(node):
        return list(fields.values())
    if _has_text(node) and " at 0x" not in (text := str(node)):
        return [text]
    slots = getattr(node, "__slots__", ()) if opens_objects else ()
    return [type(node).__name__, *(getattr(node, name, None) for name in slots)]


def _has_text(node: Any) -> bool:
    """Tell whether an object is a value that prints itself, such as a date or a path."""
    kind: Any = type(node)
    return not getattr(node, "__dict__", None) and kind.__repr__ is not object.__repr__
