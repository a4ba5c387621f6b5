"""Computes the boundaries and sizes of blocks, for one reader or for combined readers.

A block is a run of samples that can only be decoded together. A window is the set of blocks whose
samples `shuffle=True` mixes at one time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ladle._checks import byte_budget, whole
from ladle._keys import Ids
from ladle.orders.blocks import Blocks

# The default of every reader's `shuffle_window`. It decides ids, in every release.
WINDOW = "256MiB"
# With over `_LARGE_BYTES` of data, a window below `_LIKELY_ROWS` was probably meant as a row count.
_LARGE_BYTES, _LIKELY_ROWS = 2**24, 2**17


def blocks_of(lengths: Sequence[int] | Ids, nbytes: Sequence[int] | Ids, window: Any) -> Blocks:
    """Build `Blocks` from each block's samples and decoded bytes, and `shuffle_window`."""
    starts = np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])
    counts = range(1, _LIKELY_ROWS * bool(np.sum(nbytes) > _LARGE_BYTES))
    size = whole("shuffle_window", byte_budget("shuffle_window", window, counts))
    return Blocks(starts, np.asarray(nbytes, np.int64), size)


def end_to_end(parts: Sequence[tuple[int, Blocks | None]]) -> Blocks | None:
    """Return the blocks of concatenated sources, given the length and the blocks of each."""
    windows = [blocks.window for _, blocks in parts if blocks]
    if not windows:
        return None
    lengths = [np.diff(blocks.starts) if blocks else [length] for length, blocks in parts]
    nbytes = [blocks.nbytes if blocks else [0] for _, blocks in parts]
    return blocks_of(np.concatenate(lengths), np.concatenate(nbytes), f"{min(windows)}B")


def side_by_side(columns: Sequence[Blocks | None]) -> Blocks | None:
    """Return the blocks of columns that are read together.

    The column with the fewest blocks sets the boundaries. Each block counts the bytes of all the
    blocks that it overlaps, in every column.
    """
    blocked = [blocks for blocks in columns if blocks]
    if not blocked:
        return None
    starts = min(blocked, key=lambda blocks: np.count_nonzero(blocks.nbytes)).starts
    nbytes = np.zeros(len(starts) - 1, np.int64)
    for blocks in blocked:
        before = np.append(0, np.cumsum(blocks.nbytes))
        first = blocks.starts.searchsorted(starts[:-1], "right") - 1
        nbytes += (before[blocks.starts.searchsorted(starts[1:])] - before[first]).clip(0)
    return Blocks(starts, nbytes, min(blocks.window for blocks in blocked))
