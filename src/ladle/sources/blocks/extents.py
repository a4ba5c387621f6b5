"""Defines the extent: the offset, size and checksum that an index stores for each sample."""

import numpy as np
from numpy.typing import NDArray

# A block holds the samples that start within the same `BLOCK` bytes of a file. In zstd, it holds
# those that start within one frame, or one run of frames. Shuffled ids depend on this value, so it
# must never change.
BLOCK = 2**23
# An extent says where a sample lies. `mark` identifies its contents. A damaged sample has size 0.
EXTENT = np.dtype([("start", "<i8"), ("size", "<u4"), ("mark", "<u4")])
Extents = NDArray[np.void]

REMEDY = 'Mend or replace the file, or pass on_error="skip" to the loader.'
