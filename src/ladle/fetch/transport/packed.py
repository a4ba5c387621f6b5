"""Packs a long list of paths or records into two arrays, which processes can share.

Python objects cannot be shared: each worker would need its own copy of the whole list.
"""

import os
import pickle
from itertools import repeat
from typing import Any

import numpy as np

from ladle._trees import MAX_DEPTH

_WORTHWHILE_LENGTH = 1024
_SMALL_ARRAY_BYTES = 4096
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


class PackedList:
    """A read-only list whose items are pickled into one array, and unpickled at each access."""

    def __init__(self, items: list[Any]) -> None:
        pickles = [pickle.dumps(item, 5) for item in items]
        self._bounds = np.cumsum([0, *map(len, pickles)])
        self._bytes = np.frombuffer(b"".join(pickles), np.uint8)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self._bytes[self._bounds[index] : self._bounds[index + 1]].data)


def pack_if_worthwhile(dataset: Any) -> Any:
    if type(dataset) is list and len(dataset) >= _WORTHWHILE_LENGTH and _is_plain(dataset):
        return PackedList(dataset)
    return dataset


def _is_plain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind is dict or kind is tuple or kind is list:
        items = value.items() if kind is dict else value
        return depth <= MAX_DEPTH and all(map(_is_plain, items, repeat(depth + 1)))
    if kind is np.ndarray or isinstance(value, np.generic):
        return bool(value.nbytes <= _SMALL_ARRAY_BYTES and not value.dtype.hasobject)
    return isinstance(value, os.PathLike) and kind.__module__.startswith("pathlib")
