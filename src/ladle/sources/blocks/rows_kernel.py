"""Transposes columns into rows and back, with the C kernel if it was built or else with NumPy.

A store is one of a `BlockRing`'s arrays. It is contiguous, of the shape (rows, columns, ...).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._native import kernel

# The NumPy fallback transposes this many bytes at a time, which stay in the CPU's cache.
_STRIP_BYTES = 2**20


def take(store: NDArray[Any], places: Ids) -> NDArray[Any]:
    """Gather rows, and return them as an array of columns. An index may wrap around once."""
    if kernel is None or store.dtype.hasobject:
        return np.ascontiguousarray(store.take(places, axis=0, mode="wrap").swapaxes(0, 1))
    _, columns, *shape = store.shape
    out = np.empty((columns, len(places), *shape), store.dtype)
    kernel.take(store, places, out, columns)
    return out


def put(rows: NDArray[Any], columns: Sequence[NDArray[Any]]) -> None:
    """Write columns into some rows of a store. If there are several, they must hold scalars."""
    if len(columns) == 1:
        rows[:, 0] = columns[0]
    elif kernel is not None:
        values = tuple(np.ascontiguousarray(column, rows.dtype) for column in columns)
        kernel.put(rows, values, rows.dtype.itemsize)
    else:
        strip = max(256, _STRIP_BYTES // rows.strides[0])
        for row in range(0, len(rows), strip):
            rows[row : row + strip] = np.array([own[row : row + strip] for own in columns]).T
