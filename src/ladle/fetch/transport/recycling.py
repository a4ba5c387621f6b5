"""Reuses the memory of large batches within one process.

The C library returns a large block to the system once it is freed, and the system clears each page
of the next one. For a batch of float32 images, that costs as much as writing it.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

# glibc reuses smaller blocks by itself.
_SMALLEST = 16 * 2**20
_MOST_IDLE = 3

_Idle = deque[NDArray[np.uint8]]

# Only the arrays in use keep the idle blocks alive, so all is freed with the last of them.
_idle: "weakref.ref[_Idle] | None" = None


class _Lease:
    """The owner of an array's memory, which NumPy keeps alive for as long as any view of it."""

    def __init__(self, idle: _Idle, block: NDArray[np.uint8], nbytes: int) -> None:
        self._release = partial(idle.append, block)
        self.__array_interface__ = block[:nbytes].__array_interface__

    # As in `arena.py`: a finalizer that runs no Python code cannot swallow a Ctrl-C.
    __del__ = property(attrgetter("_release"))


def recycled(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Work like `np.empty`, but reuse a dropped array's memory. Any thread may call this."""
    global _idle
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    if (idle := None if _idle is None else _idle()) is None:
        idle = deque(maxlen=_MOST_IDLE)
        _idle = weakref.ref(idle)
    block = _fitting(idle, nbytes)
    lease = _Lease(idle, np.empty(nbytes, np.uint8) if block is None else block, nbytes)
    return np.asarray(lease).view(dtype).reshape(shape)


def _fitting(idle: _Idle, nbytes: int) -> NDArray[np.uint8] | None:
    for _ in range(len(idle)):
        try:
            block = idle.popleft()
        except IndexError:  # Another thread has taken it.
            break
        if nbytes <= len(block) <= nbytes + nbytes // 8:
            return block
        idle.append(block)
    return None
