"""Notices when an order jumps between more blocks than a store keeps."""

from ladle._warnings import warn
from ladle.orders.blocks import Blocks

# Reading counts as thrashing once `_REPEATS` blocks have been decoded again, and at least
# `_DECODED_PER_USED` samples have been decoded for each one that was requested.
_REPEATS, _DECODED_PER_USED = 32, 100


class ThrashDetector:
    """Warns once when blocks are decoded again and again, for a few samples each time.

    Each `BlockStore` owns one.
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
