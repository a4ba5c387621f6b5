"""Gathers from arrays too large for the processor's cache. NumPy's indexing is the twin."""

import math
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.base import Gather

# Outside these bounds NumPy is as quick: a long row is prefetched by the processor itself.
LEAST_ARRAY_BYTES = 16 * 2**20
_ROW_BYTES = range(32, 16_384 + 1)


def picker(array: NDArray[Any], shape: tuple[int, ...]) -> Gather | None:
    """Return a gather of the `shape` values from each row on, or None to leave it to NumPy."""
    dtype = array.dtype
    plain = array.flags.c_contiguous and dtype.kind in "biufc"
    large = array.nbytes >= LEAST_ARRAY_BYTES
    if not (plain and large and math.prod(shape) * dtype.itemsize in _ROW_BYTES):
        return None
    try:
        pick = import_module("ladle._kernel").pick
    except ImportError:
        return None
    memory, step = array.reshape(-1).view(np.uint8).data, array[:1].nbytes

    def gather(ids: Ids) -> NDArray[Any]:
        out = np.empty(ids.shape + shape, dtype)
        pick(memory, np.ascontiguousarray(ids, np.int64), out, step)
        return out

    return gather
