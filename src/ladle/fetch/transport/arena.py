"""Allocates memory that is shared with worker processes, and reuses it once its arrays are dropped.

Mapping fresh memory costs several times more than filling it, so nothing is unmapped. The memory,
called the *arena*, lies in one anonymous file. The system frees that file when the last process
that uses it ends, even in a crash. The file is mapped in segments, and each allocation is an
extent: a range of bytes within one segment.
"""

import mmap
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Each mapping holds a file descriptor. Doubling keeps them few, however many batches are kept.
_FIRST_SEGMENT = 64 * 2**20
_IDLE_BYTES = 8 * 2**20
_IDLE_EXTENTS = 3


# Where some bytes lie, in terms that another process can follow: the start and the size of their
# segment within the file, their offset within the segment, and their number.
Address = tuple[int, int, int, int]


class _Segment:
    """One memory mapping of a range of the arena's file. `used` counts the bytes handed out."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.map = mmap.mmap(descriptor, size, offset=start)
        self.pointer = np.frombuffer(self.map, np.uint8).ctypes.data
        self.start, self.size, self.used = start, size, 0


class _Extent(NamedTuple):
    """The range of a segment that one allocation occupies."""

    segment: _Segment
    offset: int
    size: int

    def give_back(self) -> None:
        """Return the pages to the system. The addresses stay valid."""
        if hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):
                self.segment.map.madvise(mmap.MADV_REMOVE, self.offset, self.size)


def _give_back(owner: int, extent: _Extent, getpid: Callable[[], int] = os.getpid) -> None:
    if getpid() == owner:  # A forked child must not empty its parent's batches.
        extent.give_back()


class _Lease:
    """The owner of an array's memory, which NumPy keeps alive for as long as any view of it."""

    def __init__(self, arena: "Arena", extent: _Extent, nbytes: int) -> None:
        self._release = partial(methodcaller("take_back", extent), arena)
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (extent.segment.pointer + extent.offset, False),
        }

    # Python discards an exception that is raised in a finalizer, so a Ctrl-C would be lost if it
    # landed in one. It can land only in Python code, and this finalizer runs none.
    __del__ = property(attrgetter("_release"))


class Arena:
    """Allocates shared memory in the training process. Any thread may call it.

    An allocation is a NumPy array. Its memory returns to the arena when the last view of it is
    dropped. `locate` gives an array's address, which a worker opens with `Mappings.view`.
    """

    def __init__(self) -> None:
        self.descriptor = anonymous_file()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._segments: list[_Segment] = []
        self._returned: deque[_Extent] = deque()  # appended to from any thread, without the lock
        self.take_back: Callable[[_Extent], None] = self._returned.append
        # By size, and still in memory. The size that was asked for least recently comes first.
        self._idle: dict[int, list[_Extent]] = {}
        self._idle_bytes = 0
        self._emptied: dict[int, list[_Extent]] = {}
        self._largest = 0
        self._closed = False

    def allocate(self, nbytes: int) -> Bytes | None:
        """Return `nbytes` of shared memory, or None if the system has no more."""
        # Eight sizes to each doubling, so that similar requests can share extents.
        grain = max(mmap.ALLOCATIONGRANULARITY, 1 << max(0, nbytes.bit_length() - 4))
        size = -(-max(nbytes, 1) // grain) * grain
        with self._lock:
            if self._closed:
                return None
            self._largest = max(self._largest, size)
            try:
                extent = self._reuse(size) or self._fresh(size)
            except OSError:
                return None
            return np.asarray(_Lease(self, extent, nbytes))

    def locate(self, array: NDArray[Any]) -> Address | None:
        """Return the address of a contiguous array, if it lies in this arena."""
        if array.base is not None and array.flags.c_contiguous:
            pointer = array.__array_interface__["data"][0]
            for segment in self._segments:
                if 0 <= pointer - segment.pointer < segment.size:
                    return segment.start, segment.size, pointer - segment.pointer, array.nbytes
        return None

    def close(self) -> None:
        """Free all memory but that of the batches which the caller still holds."""
        with self._lock:
            if self._closed:
                return
            self._closed, self.take_back = True, partial(_give_back, self._pid)
            os.close(self.descriptor)
            while self._returned:
                self._returned.pop().give_back()
            for extent in chain(*self._idle.values()):
                extent.give_back()
            self._segments, self._idle, self._emptied = [], {}, {}

    def _reuse(self, size: int) -> _Extent | None:
        while self._returned:
            extent = self._returned.popleft()
            self._idle.setdefault(extent.size, []).append(extent)
            self._idle_bytes += extent.size
        fitting = self._idle[size] = self._idle.pop(size, [])
        found = fitting.pop() if fitting else None
        self._idle_bytes -= size if found else 0
        while self._idle_bytes > _IDLE_BYTES + _IDLE_EXTENTS * self._largest:
            stale, extents = next(iter(self._idle.items()))
            if not extents:
                del self._idle[stale]
                continue
            extents[-1].give_back()
            self._emptied.setdefault(stale, []).append(extents.pop())
            self._idle_bytes -= stale
        return found

    def _fresh(self, size: int) -> _Extent:
        emptied = self._emptied.setdefault(size, [])
        if not emptied:
            if not self._segments or self._segments[-1].used + size > self._segments[-1].size:
                self._grow(size)
            segment = self._segments[-1]
            emptied.append(_Extent(segment, segment.used, size))
            segment.used += size
        extent = emptied[-1]
        if hasattr(os, "posix_fallocate"):
            # Claiming the pages now turns a later bus error into an OSError.
            os.posix_fallocate(self.descriptor, extent.segment.start + extent.offset, size)
        return emptied.pop()

    def _grow(self, needed: int) -> None:
        end = sum(segment.size for segment in self._segments)
        for size in (max(needed, end, _FIRST_SEGMENT), needed):
            try:
                os.ftruncate(self.descriptor, end + size)
                self._segments.append(_Segment(self.descriptor, end, size))
                return
            except OSError:
                if size == needed:
                    raise


class Mappings:
    """A worker process's view of its parent's arena. It maps each segment at first use."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._maps: dict[tuple[int, bool], mmap.mmap] = {}

    def view(self, address: Address, *, private: bool = False) -> Bytes:
        """Return the bytes at `address`. Writes to a private view stay in this process."""
        start, size, offset, nbytes = address
        if (start, private) not in self._maps:
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
            self._maps[start, private] = mmap.mmap(
                self._descriptor, size, access=access, offset=start
            )
        return np.frombuffer(self._maps[start, private], np.uint8, nbytes, offset)


def anonymous_file() -> int:
    # Unlike /dev/shm, which containers keep tiny, a memfd is limited only by memory.
    if hasattr(os, "memfd_create"):
        with suppress(OSError):
            return os.memfd_create("ladle")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
