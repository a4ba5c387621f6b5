"""Maps files into memory without holding a descriptor, so that any number can be open."""

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def map_file(descriptor: int, size: int) -> Bytes:
    """Map a file, read-only, for as long as the array or a view of it lives."""
    if not size:
        return np.frombuffer(b"", np.uint8)
    if os.name != "posix":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    # Before Python 3.13, the mmap module keeps a copy of the descriptor.
    return np.asarray(_Map(descriptor, size))


class _Map:
    """A read-only memory map made through libc, which NumPy can view as bytes."""

    def __init__(self, descriptor: int, size: int) -> None:
        libc = _libc()
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Not at exit, when a daemon thread may still be reading.
        weakref.finalize(self, libc.munmap, address, size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = pointer
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_long]
    libc.munmap.argtypes = [pointer, size]
    return libc
