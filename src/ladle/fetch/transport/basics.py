"""The parts of the transport that other modules can import without loading its picklers."""

import mmap
import os
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A column smaller than this is cheaper to copy than to manage.
LARGE_BYTES = 32 * 1024


class LazyResult:
    """A task's result that is left pickled until `open` is called.

    Samples for a custom collate pass through the training process in this form, since only the
    worker that assembles their batch needs to unpickle them.
    """

    def open(self) -> Any:
        raise NotImplementedError


def file_behind(array: NDArray[Any]) -> tuple[str, int] | None:
    """Return the file that an array is a view of, and the offset of its first value."""
    mapped = array
    while isinstance(mapped.base, np.ndarray):
        mapped = mapped.base
    if not (isinstance(mapped, np.memmap) and _still_on_disk(mapped)):
        return None
    offset = array.__array_interface__["data"][0] - mapped.__array_interface__["data"][0]
    return os.fspath(mapped.filename or ""), mapped.offset + offset


def _still_on_disk(mapped: "np.memmap[Any, Any]") -> bool:
    """Tell whether opening the file again would give the same contents."""
    path = mapped.filename
    if not isinstance(mapped.base, mmap.mmap) or mapped.mode == "c" or path is None:
        return False
    # Linux tells if the file that was mapped has since been replaced by another of the same name.
    address = mapped.__array_interface__["data"][0]
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if line.endswith(b" (deleted)\n"):
                low, high = (int(end, 16) for end in line.split()[0].split(b"-"))
                if low <= address < high:
                    return False
    return os.path.isfile(path)
