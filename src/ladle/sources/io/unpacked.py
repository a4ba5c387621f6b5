"""Keeps a decompressed block in a local file instead of in memory, while a process reads it.

The processes of a machine share one copy of a large block. Its writer holds an exclusive lock, and
each reader a shared one. The system releases the locks of a process that is killed. The next
process that makes or drops a copy removes all copies that are not locked.
"""

import hashlib
import os
import platform
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from ladle.sources.io.files import File
from ladle.sources.io.indexes import cache_folder
from ladle.sources.io.maps import map_file

# A block of zstd is not held in memory if it has more bytes than this.
LARGE = 2**25

_POLL_SECONDS = 0.05


class SharedCopy:
    """A large block in a locked file. A slice gives its bytes. Threads may share one."""

    def __init__(self, stream: BinaryIO, folder: str) -> None:
        self._stream = stream
        weakref.finalize(self, _release, stream, folder)

    def __getitem__(self, span: slice) -> bytes:
        # Avoid a memory map, whose pages would count towards each process's memory.
        return os.pread(self._stream.fileno(), span.stop - span.start, span.start)


class PrivateCopy:
    """A block in a file with no name. It holds no descriptor, so there can be many."""

    def __init__(self, stream: BinaryIO) -> None:
        with stream:
            self._data = map_file(stream.fileno(), _length(stream))

    def __getitem__(self, span: slice) -> bytes:
        return self._data[span].tobytes()


Copy = SharedCopy | PrivateCopy


def unpacked(file: File, start: int, size: int, pieces: Iterable[bytes | memoryview]) -> Copy:
    """Write a block to disk, and return the copy. `pieces` is read only if no copy exists yet."""
    # Some shared file systems do not show one machine's locks to another.
    folder = os.path.join(cache_folder(), "unpacked", platform.node())
    on_disk = partial(_explaining, file, size, folder)
    shared = size > LARGE and os.name == "posix"
    with on_disk():
        os.makedirs(folder, exist_ok=True)
        if shared:
            _remove_unused(folder)
            key = repr((file.identity, file.size, file.stamp, start, size)).encode()
            stream = _locked(os.path.join(folder, hashlib.sha256(key).hexdigest()[:32]), size)
        else:
            stream = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        if _length(stream) != size:
            for piece in pieces:
                with on_disk():
                    stream.write(piece)
            # The full length says that the copy is finished, even if the pieces ended early.
            with on_disk():
                stream.truncate(size)
        if not shared:
            return PrivateCopy(stream)
        # This fails only if another process has just taken the lock, to remove the name.
        _lock(stream, shared=True)
    except BaseException:
        _release(stream, folder)
        raise
    return SharedCopy(stream, folder)


@contextmanager
def _explaining(file: File, size: int, folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file.unavailable(
            f"a block of {size:,} bytes cannot be unpacked into {folder} ({error.strerror}). Set "
            "LADLE_CACHE_DIR to a folder on a local disk that has room for it."
        ) from error


def _locked(path: str, size: int) -> BinaryIO:
    """Open a copy: a finished one with a shared lock, or an empty one with an exclusive lock."""
    while True:
        stream = open(path, "a+b", opener=partial(os.open, mode=0o600))  # noqa: SIM115
        try:
            finished = _length(stream) == size
            if _lock(stream, shared=finished) and os.fstat(stream.fileno()).st_nlink:
                if _length(stream) != size:
                    stream.truncate(0)
                return stream
        except BaseException:
            stream.close()
            raise
        stream.close()
        time.sleep(_POLL_SECONDS)


def _lock(stream: BinaryIO, *, shared: bool) -> bool:
    import fcntl

    try:
        fcntl.flock(stream, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _length(stream: BinaryIO) -> int:
    return os.fstat(stream.fileno()).st_size


def _release(stream: BinaryIO, folder: str) -> None:
    with suppress(OSError):  # On a full disk, closing fails to flush.
        stream.close()
    if os.name == "posix":
        _remove_unused(folder)


def _remove_unused(folder: str) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            with suppress(OSError), open(path := os.path.join(folder, name), "r+b") as stream:
                if _lock(stream, shared=False) and os.fstat(stream.fileno()).st_nlink:
                    os.unlink(path)
