"""Lays a batch out over the devices of this process."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._keys import Ids
from ladle.batch import Batch
from ladle.training.batches import with_data


def row_parts(sharding: Any) -> int:
    """Return the number of parts into which a sharding splits the first axis."""
    if not (isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0]):
        return 1
    names = sharding.spec[0]
    names = names if isinstance(names, tuple) else (names,)
    return math.prod(sharding.mesh.shape[name] for name in names)


def first_axes(sharding: Any, axes: int) -> Any:
    """Return the sharding of the first `axes` axes alone. With 0, each device gets everything."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:axes]))


def each_draw(batch: Batch, function: Callable[[Any, Ids], Any]) -> Any:
    """Return `function(draws, ids)` in the structure of `batch.draws`."""
    if isinstance(batch.draw_ids, dict):
        return {name: function(batch.draws[name], ids) for name, ids in batch.draw_ids.items()}
    return None if batch.draw_ids is None else function(batch.draws, batch.draw_ids)


class LocalPlacement:
    """Places batches on local devices. It is also the converter for their masks and weights.

    Attributes:

    - `multiple`: a batch's number of rows must be a multiple of this.
    """

    def __init__(self, sharding: Any) -> None:
        self._sharding, self.multiple = sharding, row_parts(sharding)
        self._by_axes: dict[int, Any] = {}

    def place(self, batch: Batch) -> Batch:
        draws = each_draw(batch, lambda draws, ids: self.data(draws, None if ids.ndim > 1 else -1))
        return with_data(batch, self.data(batch.data, len(batch)), draws, self)

    def data(self, data: Any, rows: int | None = None) -> Any:
        """Shard the columns that have `rows` rows (all, with None), and replicate the others."""
        return _trees.map_columns(lambda column: self._for(column, rows).data(column), data)

    def weights(self, weights: NDArray[np.float64]) -> Any:
        return self._for(weights, None).weights(weights)

    def _for(self, array: Any, rows: int | None) -> Any:
        shape = getattr(array, "shape", ())
        splits = shape and rows in (None, shape[0]) and not shape[0] % self.multiple
        axes = len(shape) if splits else 0
        if axes not in self._by_axes:
            sharding = first_axes(self._sharding, axes)
            self._by_axes[axes] = backends.Destination("jax", sharding=sharding)
        return self._by_axes[axes]
