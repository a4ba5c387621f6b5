"""Validates the per-row values that a training loop reports, such as losses and predictions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._keys import Ids
from ladle.backends.rank_group import WORLD, RankGroup
from ladle.batch import Batch, internals_of


def group_of(batch: Any) -> RankGroup:
    """Return the rank group of a batch's loader, or all ranks if `batch` is not a `Batch`."""
    return internals_of(batch).facts.group if isinstance(batch, Batch) else WORLD


def identify(batch: Any) -> tuple[Ids, NDArray[np.bool_] | None]:
    """Return the ids of a batch or an array of ids, and the row mask if there is any padding."""
    if isinstance(batch, Batch):
        # Not through `mask`, which would go to the device and back.
        rows, length = internals_of(batch).rows, len(batch.ids)
        return batch.ids, None if rows.real == length else rows.full_mask(length)
    ids = None if isinstance(batch, (tuple, dict)) else backends.to_host(batch)
    if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"Expected a Batch or an array of whole-number ids, not this {type(batch).__name__}. "
            "Iterate over loader.batches(), whose items know their ids."
        )
    return ids.astype(np.int64, copy=False), None


def column(name: str, values: Any, rows: int) -> NDArray[Any]:
    """Return `values` as an array with one entry a row, in a dtype that NumPy itself has."""
    array = backends.to_host(values)
    if array.shape[:1] != (rows,):
        raise ValueError(
            f"{name} has the shape {array.shape}, and the batch has {rows} rows. Give one entry "
            "for each row, padding included, and not their mean."
        )
    # Widen types that are not NumPy's own, such as bfloat16.
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def numbers(name: str, values: Any, rows: int) -> NDArray[Any]:
    """Return `values` as a vector with one number a row."""
    array = column(name, values, rows)
    if array.size != rows or array.dtype.kind not in "fiub":
        raise ValueError(
            f"{name} has the shape {array.shape} and the dtype {array.dtype}. Give one number for "
            "each row: reduce over the other axes."
        )
    return array if array.ndim == 1 else array.reshape(rows)
