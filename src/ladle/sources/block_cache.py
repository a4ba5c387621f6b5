"""Describes blocks: runs of samples that can only be decoded together.

A window is the set of blocks whose samples `shuffle=True` mixes at one time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ladle._checks import byte_budget, whole
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.orders.blocks import Blocks

# The default of every reader's `shuffle_window`. It decides ids, in every release.
WINDOW = "256MiB"
# With over `_LARGE_BYTES` of data, a window below `_LIKELY_ROWS` was probably meant as rows.
_LARGE_BYTES, _LIKELY_ROWS = 2**24, 2**17

# Reading counts as thrashing once this many blocks have been decoded anew, with at least
# this many samples decoded for each one that was asked for.
_REPEATS, _DECODED_PER_USED = 32, 100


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


def budget(blocks: Blocks) -> int:
    """Return a cache's size in bytes: one window, and some slack for workers that lag behind."""
    return blocks.window + blocks.window // 4 + 2 * int(blocks.nbytes.max(initial=0))


class ThrashDetector:
    """Warns, once, when blocks are decoded again and again for a few samples each.

    Each `BlockStore` owns one. It is a counter, and not a `Warning` class.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._seen: set[int] = set()
        self.asked = self._decoded = self._repeats = 0

    def count(self, number: int) -> None:
        """Note that a block is being decoded. The caller adds the samples wanted to `asked`."""
        starts = self._blocks.starts
        self._decoded += int(starts[number + 1] - starts[number])
        self._repeats += number in self._seen
        self._seen.add(number)
        if self._repeats >= _REPEATS and self._decoded >= _DECODED_PER_USED * self.asked:
            ratio, self._repeats = self._decoded // self.asked, -(2**62)
            warn(
                f"{ratio} samples are being decoded for each one that is used, since these files "
                "are stored in blocks and the order jumps between more blocks than are kept. Use "
                "shuffle=True, which goes block by block, or give the reader a shuffle_window of "
                f"{int(self._blocks.nbytes.sum()) // 2**20 + 1}MiB to keep them all."
            )


def without_traceback(error: FormatError) -> FormatError:
    """Copy an error without its traceback, which would keep buffers alive and grow."""
    return type(error)(str(error), error.path, error.offset)
