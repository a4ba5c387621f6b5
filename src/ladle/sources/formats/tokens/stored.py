"""Says where a flat array lies in a file, and reads ranges of it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.sources.io.files import File


class StoredArray(NamedTuple):
    """A flat array in a file, local or remote. It holds nothing open."""

    file: File
    offset: int
    dtype: np.dtype[Any]
    size: int

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return some values, read-only. Those of a local file are a view of its memory map."""
        width = self.dtype.itemsize
        first, length = self.offset + start * width, (stop - start) * width
        if self.file.remote is None:
            return self.file.map()[first : first + length].view(self.dtype)
        return np.frombuffer(self.file.view(first, length), self.dtype)
