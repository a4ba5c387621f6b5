"""Records one batch in a ledger's entries: in C if the kernel is built, and otherwise in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._native import kernel

# A sample's fields are adjacent, so recording it costs one cache miss. `step` orders a merge.
ENTRY = np.dtype([("last", "f4"), ("smoothed", "f4"), ("seen", "u4"), ("step", "u4")])


def fallback(
    table: NDArray[np.uint8], ids: Ids, losses: NDArray[np.float32], step: int, smoothing: float
) -> bool:
    """Record the rows in order. If an id is out of range, record nothing and return False.

    `table` is the entries, viewed as bytes. All arrays are contiguous.
    """
    # NumPy moves a number of 16 bytes far faster than a structure.
    opaque = table.view(np.complex128)
    if ids.view(np.uint64).max(initial=0) >= len(opaque):
        return False
    keep, gain = np.array([smoothing, 1 - smoothing], np.float32).astype(np.float64)
    ordered = np.sort(ids)
    rounds: list[Any] = [slice(None)]
    if (ordered[1:] == ordered[:-1]).any():
        repeats = turns(ids, np.argsort(ids, kind="stable"))
        rounds = [repeats == turn for turn in range(repeats.max() + 1)]
    for rows in rounds:
        entries, new = opaque[ids[rows]].view(ENTRY), losses[rows]
        before, usable = entries["smoothed"], np.where(np.isfinite(new), new, np.nan)
        after = keep * before + gain * usable
        entries["smoothed"] = np.where(np.isnan(after), np.fmax(before, usable), after)
        entries["last"], entries["step"] = new, step & 0xFFFFFFFF
        entries["seen"] += 1
        opaque[ids[rows]] = entries.view(np.complex128)
    return True


def turns(ids: Ids, order: Ids) -> Ids:
    """Number each id's occurrences from 0, as they come in `order`, an argsort of `ids`."""
    counts = np.empty(len(ids), np.int64)
    counts[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return counts


enter: Callable[..., bool] = fallback if kernel is None else kernel.enter
