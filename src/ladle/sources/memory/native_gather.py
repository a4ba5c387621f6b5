"""Gathers by the kernel, which prefetches, and serves many columns in one call.

NumPy's indexing is the fallback.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._native import kernel
from ladle.sources.reader import Gather

# Beyond this NumPy is as quick: a long row is prefetched by the processor itself.
_MOST_ROW_BYTES = 16_384

_pick = kernel and kernel.pick


def picker(array: NDArray[Any], shape: tuple[int, ...]) -> Gather | None:
    """Return a gather of the `shape` values from each row on, or None to leave it to NumPy."""
    dtype = array.dtype
    plain = array.flags.c_contiguous and dtype.kind in "biufc"
    if not (_pick and plain and 0 < math.prod(shape) * dtype.itemsize <= _MOST_ROW_BYTES):
        return None
    memory = array.reshape(-1).view(np.uint8).data
    return _gather((memory, array[:1].nbytes, shape, dtype))


def together(gathers: list[Gather]) -> Gather | None:
    """Return one gather that gives the results of several pickers as a tuple, if all are such."""
    columns = [
        gather.args[0]
        for gather in gathers
        if type(gather) is partial and gather.func is _pick and type(gather.args[0]) is tuple
    ]
    return _gather(columns) if len(columns) == len(gathers) > 0 else None


def _gather(columns: Any) -> Gather:
    return partial(_pick, columns, np.empty, partial(np.ascontiguousarray, dtype=np.int64))
