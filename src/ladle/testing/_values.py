"""Takes snapshots of samples that later writes cannot change, and compares them."""

import hashlib
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle import _trees, backends
from ladle.testing._verdicts import broken

_SHOWN_VALUES = 4
# Objects are opened only this far, since they may refer to each other, or to the whole dataset.
_OBJECT_DEPTH = 2


class Leaf(NamedTuple):
    """One value in a snapshot: a form to compare, and a text to show in messages."""

    value: Any
    text: str


Snapshot = dict[str, Leaf]


def snapshot(sample: Any) -> Snapshot:
    """Return each value in a sample by its path. NaN equals NaN, and identity does not count."""
    return dict(_leaves(sample, "sample", _OBJECT_DEPTH))


def require_same(
    law: str, case: str, cause: str, ids: Sequence[int], expected: list[Snapshot], found: list[Any]
) -> None:
    """Raise for the first sample in `found` that differs. Its id replaces the `{}` in `case`."""
    for index, before, sample in zip(ids, expected, found, strict=True):
        if difference := _difference(before, snapshot(sample)):
            raise broken(law, f"{case.replace('{}', str(index), 1)} ({difference})", cause)


def _difference(before: Snapshot, after: Snapshot) -> str | None:
    absent = Leaf(object(), "absent")
    for path in before | after:
        old, new = before.get(path, absent), after.get(path, absent)
        if old.value != new.value:
            change = "other values" if old.text == new.text else new.text
            return f"{path} was {old.text}, and then {change}"
    return None


def _leaves(node: Any, path: str, depth: int) -> Iterator[tuple[str, Leaf]]:
    if backends.is_tensor(node):
        node = backends.to_numpy(node)
    elif hasattr(node, "__array_interface__") and not isinstance(node, (str, bytes)):
        node = np.asarray(node)
    if isinstance(node, np.ndarray) and node.dtype.hasobject:
        node = node.tolist()
    if isinstance(node, np.ndarray):
        yield path, _array(node)
    elif (names := range(len(node)) if isinstance(node, list) else _trees.labels(node)) is not None:
        for name, child in zip(names, _trees.children(node, names), strict=True):
            yield from _leaves(child, path + _trees.accessor(node, name), depth)
    elif isinstance(node, (float, complex)):
        yield path, Leaf(repr(node), repr(node))
    elif isinstance(node, (bytearray, memoryview)):
        yield from _leaves(bytes(node), path, depth)
    elif isinstance(node, (set, frozenset)):
        yield path, Leaf(frozenset(node), reprlib.repr(node))
    elif hasattr(node, "__array__"):
        yield from _leaves(np.asarray(node), path, depth)
    elif (fields := _fields(node)) is None:
        yield path, Leaf(node, reprlib.repr(node))
    elif depth:
        for name, child in fields.items():
            yield from _leaves(child, f"{path}.{name}", depth - 1)


def _array(array: np.ndarray[Any, Any]) -> Leaf:
    text = f"{array.dtype}{list(array.shape)}"
    # Fields may have padding between them, which holds anything.
    data = repr(array.tolist()).encode() if array.dtype.names else array.tobytes()
    value = text, hashlib.sha256(data).digest()
    return Leaf(value, f"{text} {array.tolist()}" if array.size <= _SHOWN_VALUES else text)


def _fields(node: Any) -> dict[str, Any] | None:
    """Return the attributes of an object, or None for a value such as a number or a date."""
    kind: Any = type(node)
    if node is None or (kind.__hash__ is not None and kind.__eq__ is not object.__eq__):
        return None
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    slotted = {name: getattr(node, name, None) for name in slots if not name.startswith("__")}
    return slotted | dict(getattr(node, "__dict__", {}))
