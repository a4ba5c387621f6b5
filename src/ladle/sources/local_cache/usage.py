"""Counts the bytes in the cache's folder, so that the budget can be kept without listing it.

The entries are spread over subfolders, called buckets, and the file `usage` has a count for each.
A count is raised before an entry is created, and lowered after one is removed. So a killed process
can only leave a count too high, and the next listing of that bucket corrects it.
"""

import errno
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO

from ladle.sources.local_cache.entries import PAGE, VERSION, cost, length_in
from ladle.sources.local_cache.locks import opened, polls, try_lock

BUCKETS = 256
# The folder itself, and the file `usage`.
OVERHEAD = 2 * PAGE
# Seconds to wait for the lock, which is held for well under a millisecond as a rule.
PATIENCE = 20.0

_MAGIC = b"LADLEU%02d" % VERSION
_HEADER = struct.Struct("<8sI")  # magic, CRC-32 of the counts
_COUNTS = struct.Struct(f"<{BUCKETS}Q")


def bucket_path(folder: str, bucket: int) -> str:
    return f"{folder}/{bucket:02x}"


class Usage:
    """The byte counts, while their lock is held. Entries are made and removed only under it."""

    def __init__(self, folder: str, stream: FileIO) -> None:
        self._folder, self._stream = folder, stream
        stored = stream.read(_HEADER.size + _COUNTS.size)
        header, body = stored[: _HEADER.size], stored[_HEADER.size :]
        if len(body) == _COUNTS.size and header == _HEADER.pack(_MAGIC, zlib.crc32(body)):
            self._counts = list(_COUNTS.unpack(body))
        else:
            self._counts = [0] * BUCKETS
            for bucket in range(BUCKETS):
                self.recount(bucket)
            self.save()

    def total_with(self, bucket: int, length: int) -> int:
        """Return the bytes that the folder would take with one more entry."""
        subfolders = BUCKETS - self._counts.count(0) + (not self._counts[bucket])
        return OVERHEAD + subfolders * PAGE + sum(self._counts) + cost(length)

    def is_empty(self, bucket: int) -> bool:
        return not self._counts[bucket]

    def add(self, bucket: int, length: int) -> None:
        self._counts[bucket] += cost(length)

    def remove(self, bucket: int, length: int) -> None:
        self._set(bucket, max(0, self._counts[bucket] - cost(length)))

    def recount(self, bucket: int) -> list[tuple[str, int]]:
        """List a bucket and correct its count. Return the name and the length of each entry."""
        names: list[str] = []
        with suppress(FileNotFoundError):
            names = os.listdir(bucket_path(self._folder, bucket))
        found = [(name, length) for name in names if (length := length_in(name)) is not None]
        self._set(bucket, sum(cost(length) for _, length in found))
        return found

    def save(self) -> None:
        # One write within one page, which a kill cannot cut short.
        body = _COUNTS.pack(*self._counts)
        os.pwrite(self._stream.fileno(), _HEADER.pack(_MAGIC, zlib.crc32(body)) + body, 0)

    def _set(self, bucket: int, count: int) -> None:
        self._counts[bucket] = count
        if not count:
            with suppress(OSError):  # It is gone, or it holds someone else's file.
                os.rmdir(bucket_path(self._folder, bucket))


@contextmanager
def locked_usage(folder: str) -> Iterator[Usage]:
    """Yield the counts of a folder, which is made if need be. The caller saves its changes."""
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    with opened(f"{folder}/usage", os.O_RDWR | os.O_CREAT) as stream:
        if not any(try_lock(stream) for _ in polls(PATIENCE)):
            raise TimeoutError(errno.ETIMEDOUT, f"a process has held its lock for {PATIENCE:g} s")
        yield Usage(folder, stream)
