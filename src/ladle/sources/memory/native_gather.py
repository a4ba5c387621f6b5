"""Gathers array rows with the kernel, which prefetches memory and copies many columns in one call.

NumPy's indexing is the fallback.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._native import kernel
from ladle.sources.reader import Gather

# For longer rows NumPy is as quick, because the processor prefetches them by itself.
_MOST_ROW_BYTES = 16_384

_pick = kernel and kernel.pick


def picker(array: NDArray[Any], shape: tuple[int, ...]) -> Gather | None:
    """Return a gather that copies `shape` values from the start of each row that it is given.

    None means that the kernel is missing or does not suit the array, and NumPy must do it.
    """
    dtype = array.dtype
    plain = array.flags.c_contiguous and dtype.kind in "biufc"
    if not (_pick and plain and 0 < math.prod(shape) * dtype.itemsize <= _MOST_ROW_BYTES):
        return None
    memory = array.reshape(-1).view(np.uint8).data
    return _gather((memory, array[:1].nbytes, shape, dtype))


def together(gathers: list[Gather]) -> Gather | None:
    """Fuse gathers from `picker` into one that returns a tuple. None if any is another kind."""
    columns = [
        gather.args[0]
        for gather in gathers
        if type(gather) is partial and gather.func is _pick and type(gather.args[0]) is tuple
    ]
    return _gather(columns) if len(columns) == len(gathers) > 0 else None


def _gather(columns: Any) -> Gather:
    return partial(_pick, columns, np.empty, partial(np.ascontiguousarray, dtype=np.int64))
