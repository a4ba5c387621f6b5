"""Ladle's collectives for JAX and TensorFlow, all made of one: the sum of an array over ranks."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FEWEST_BYTES = 1024


class Collectives(NamedTuple):
    """One rank's collectives, built on an `all_reduce` that sums an array over all ranks."""

    all_reduce: Callable[[NDArray[Any]], NDArray[Any]]
    rank: int
    world_size: int

    def all_gather_numbers(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._rows(values)

    def gather_over_ranks(self, value: Any) -> list[Any]:
        own = pickle.dumps(value, 5)
        longest = max(_FEWEST_BYTES, int(self._rows(np.array([len(own)], np.int64)).max()))
        # A power of two, since JAX compiles for each length. Unpickling stops before the padding.
        padded = own.ljust(1 << (longest - 1).bit_length(), b"\0")
        return [pickle.loads(row.data) for row in self._rows(np.frombuffer(padded, np.uint8))]

    def sum_arrays(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        dtype = np.result_type(*{np.promote_types(array.dtype, np.float32) for array in arrays})
        flat = self.all_reduce(np.concatenate([array.ravel() for array in arrays], dtype=dtype))
        parts = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
        return [
            part.reshape(array.shape).astype(array.dtype, copy=False)
            for part, array in zip(parts, arrays, strict=True)
        ]

    def _rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Stack each rank's values. They go as int32, which every device adds to zero exactly."""
        rows = np.zeros((self.world_size, len(values)), values.dtype)
        rows[self.rank] = values
        summed = self.all_reduce(rows.reshape(-1).view(np.int32))
        return np.array(summed).view(values.dtype).reshape(rows.shape)
