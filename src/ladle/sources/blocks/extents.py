"""Describes where the samples of a record file lie. Its index stores one extent for each."""

import numpy as np
from numpy.typing import NDArray

# A block holds the samples that start within one stretch of this many bytes. It decides ids, in
# every release. In zstd, a block holds those that start within one frame, or one run of frames.
BLOCK = 2**23
# An extent says where a sample lies. `mark` identifies its contents. A damaged sample has size 0.
EXTENT = np.dtype([("start", "<i8"), ("size", "<u4"), ("mark", "<u4")])
Extents = NDArray[np.void]

REMEDY = 'Mend or replace the file, or pass on_error="skip" to the loader.'
