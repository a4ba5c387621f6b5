"""Reads one array, memory map or CPU tensor along its first axis."""

from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._trees import MAX_DEPTH, TooDeep
from ladle.sources.memory.native_gather import picker
from ladle.sources.reader import Gather, Reader
from ladle.sources.traits import Traits

_PROBED_VALUES = 256


class Array(Reader):
    """Reads the rows of one NumPy array. `as_reader` makes it for an array or a tensor."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.traits = Traits(layout=(array.dtype, array.shape[1:]), in_memory=True)

    def __len__(self) -> int:
        return len(self.array)

    def read(self, index: int) -> Any:
        return self.array[index]

    def gatherer(self) -> Gather:
        array = self.array
        if picked := picker(array, array.shape[1:]):
            return picked
        # `take` is quicker, but copies any other array whole on each call.
        if array.flags.c_contiguous and array.flags.aligned:
            return array.take if array.ndim == 1 else partial(array.take, axis=0)
        return lambda ids: np.ascontiguousarray(array[ids])

    def pads_by_column(self) -> bool:
        return self.array.dtype.kind in "biufcMm" and self.array.dtype.isnative

    def cache_identity(self) -> list[Any]:
        return [self.array]

    def probe(self, index: int) -> bytes:
        row = self.array[index : index + 1]
        values = row.flat[:: max(1, row.size // _PROBED_VALUES)]
        if values.dtype.hasobject or values.dtype.names:
            return b"".join(map(plain_bytes, values.tolist()))
        if values.dtype.kind in "biufc":
            # By value, so that neither byte order nor padding bits count.
            return values.astype("<c16" if values.dtype.kind == "c" else "<f8").tobytes()
        return values.tobytes()

    def __repr__(self) -> str:
        return f"{self.array.dtype}{list(self.array.shape)}"


def plain_bytes(value: Any) -> bytes:
    """Return the text and numbers in a Python value as bytes, ignoring any other object."""
    try:
        return _spelled(value, 0)
    except TooDeep:
        return b""  # Such a sample is refused when it is read.


def _spelled(value: Any, depth: int) -> bytes:
    if type(value) in (tuple, list):
        if depth >= MAX_DEPTH:
            raise TooDeep.of()
        return b",".join(map(_spelled, value[:_PROBED_VALUES], repeat(depth + 1)))
    if type(value) is dict:
        return _spelled(list(value.values()), depth)
    if type(value) in (str, bytes):
        return ascii(value[:_PROBED_VALUES]).encode()
    return repr(value).encode() if type(value) in (bool, int, float) else b""
