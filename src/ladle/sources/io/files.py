"""Reads one file, local or remote, and checks that it has not changed since it was found.

A `File` holds nothing open. It is safe to share between threads, and cheap to pickle.
"""

import io
import os
import platform
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Protocol

import numpy as np

from ladle._errors import FormatError, RemovedError
from ladle.sources import traffic
from ladle.sources.io.maps import Bytes, map_file
from ladle.sources.parts import Part
from ladle.sources.remote.file_system import Remote
from ladle.sources.remote.urls import is_web, shown, unsigned
from ladle.sources.remote.versions import ChangedError, Fetched, Version

# Linux allows a process 65,530 maps by default.
MOST_MAPS = 16_384
_CHECKED_BYTES, _CHECKED_WHOLE = 2**13, 2**16

_maps: OrderedDict[tuple[str, str], Bytes] = OrderedDict()
_lock = threading.Lock()
_CHANGED = "the file has changed since the source was made. Make the source again."


class UnavailableError(FormatError):
    """A file cannot be read now, but may be intact. This must not be stored as damage."""


class RangeCache(Protocol):
    """A cache of byte ranges of remote files. `sources/local_cache` implements it."""

    def read(self, file: "File", offset: int, length: int, fetch: Callable[[], bytes]) -> bytes:
        """Return a range of `file`, calling `fetch` for it if it is not kept."""


@dataclass(frozen=True, slots=True)
class File:
    """A version of a file. Reading it raises `FormatError` once that version is gone."""

    path: str  # absolute, or a URL without its secrets
    size: int
    stamp: str  # differs once the file has changed
    remote: Remote | None = field(default=None, repr=False)
    key: str = field(default="", repr=False)  # its name on the remote file system, with any secrets
    inode: tuple[str, int] | None = field(default=None, compare=False, repr=False)  # with its host
    # A hash of the full URL. It is set only if two files of a source differ in nothing but a
    # secret.
    key_digest: str = field(default="", repr=False)
    cache: RangeCache | None = field(default=None, compare=False, repr=False)

    @classmethod
    def local(cls, path: str) -> "File":
        status = os.stat(path)
        stamp = f"{status.st_mtime_ns}/{status.st_ctime_ns}"
        return cls(path, status.st_size, stamp, inode=(platform.node(), status.st_ino))

    @property
    def identity(self) -> str:
        """The file's name in indexes and disk caches. Signing a URL again does not change it."""
        if not is_web(self.key):
            return self.path
        # A caching layer puts its protocol before the address.
        return self.path.removesuffix(shown(self.key)) + unsigned(self.key) + self.key_digest

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """Return a range of bytes. It is short only where the file ends."""
        length = self.size - offset if length is None else min(length, self.size - offset)
        if length <= 0:
            return b""
        if self.remote is not None:
            remote = self.remote

            def fetch() -> bytes:
                return bytes(self._fetch(remote, offset, length))

            return fetch() if self.cache is None else self.cache.read(self, offset, length, fetch)
        with self._opened() as stream:
            stream.seek(offset)
            return stream.read(length)

    def view(self, offset: int, length: int) -> Fetched:
        """Like `read`, but return a read-only view where that saves a copy."""
        if self.remote is not None and self.cache is None and 0 < length <= self.size - offset:
            return self._fetch(self.remote, offset, length)
        return self.read(offset, length)

    def uncached(self) -> "File":
        """Return this file without its local cache, for a scan whose ranges nobody reads again."""
        return self if self.cache is None else replace(self, cache=None)

    def open(self, buffer: int = 2**16) -> BinaryIO:
        """Return a seekable stream, which holds no descriptor between reads."""
        return io.BufferedReader(_Ranges(self), buffer)

    def map(self) -> Bytes:
        """Return the whole file as a read-only array: mapped if local, and fetched otherwise."""
        if self.remote is not None:
            return np.frombuffer(self.read(), np.uint8)
        # To touch a map beyond the end of a file that has shrunk is a bus error.
        self.check()
        key = self.path, self.stamp
        with _lock:
            if key in _maps:
                _maps.move_to_end(key)
                return _maps[key]
        with self._opened() as stream:
            mapped = map_file(stream.fileno(), self.size)
        with _lock:
            _maps[key] = mapped
            if len(_maps) > MOST_MAPS:
                _maps.popitem(last=False)
        return mapped

    def checksum(self) -> int:
        """Return a checksum of the size, start, middle and end. Saved states hold the value."""
        if self.size <= _CHECKED_WHOLE:
            return zlib.crc32(self.read())
        last = self.size - _CHECKED_BYTES
        pieces = [self.read(offset, _CHECKED_BYTES) for offset in (0, last // 2, last)]
        return zlib.crc32(b"".join([b"%d:" % self.size, *pieces]))

    def check(self) -> None:
        """Raise if a local file is no longer the one that was found."""
        if self.remote is None:
            try:
                self._compare(os.stat(self.path))
            except FileNotFoundError:
                raise self._removed() from None

    def was_overwritten(self) -> bool:
        """Tell whether a local file has changed in place. Removing or replacing it harms no map."""
        try:
            status = os.stat(self.path)
            if self.inode is None or status.st_ino == self.inode[1]:
                self._compare(status)
        except FormatError:
            return True
        except OSError:
            pass
        return False

    def unavailable(self, problem: str) -> UnavailableError:
        """Return the error for a `problem` that is not damage to the file's contents."""
        return UnavailableError(f"In {self.path}: {problem}", self.path)

    def damage(self, offset: int | None, problem: str) -> FormatError:
        """Return the error for `problem`: whole sentences, ending in the remedy."""
        place = "" if offset is None else f", at byte {offset}"
        return FormatError(f"In {self.path}{place}: {problem}", self.path, offset)

    def _fetch(self, remote: Remote, offset: int, length: int) -> Fetched:
        try:
            data = remote.read(self.key, self.path, Version(self.size, self.stamp), offset, length)
        except ChangedError:
            raise self.unavailable(_CHANGED) from None
        except FileNotFoundError:
            raise self._removed() from None
        traffic.count(len(data))
        return data

    def _removed(self) -> RemovedError:
        return RemovedError(
            f"{self.path} was not found: it has been removed since the source was made. "
            "Make the source again.",
            self.path,
        )

    def _opened(self) -> BinaryIO:
        try:
            stream = open(self.path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            raise self._removed() from None
        try:
            self._compare(os.fstat(stream.fileno()))
        except BaseException:
            stream.close()
            raise
        return stream

    def _compare(self, status: os.stat_result) -> None:
        # Compare the mtime but not the ctime, which a chmod also changes.
        if status.st_size != self.size or not self.stamp.startswith(f"{status.st_mtime_ns}/"):
            raise self.unavailable(_CHANGED)
        # A file that was renamed into place can have the same size and mtime, so check the inode
        # too. A new inode counts only on the same host and with a new ctime: another machine may
        # have its own copy, and some mounts renumber untouched files.
        if self.inode is not None and status.st_ino != self.inode[1]:
            touched = not self.stamp.endswith(f"/{status.st_ctime_ns}")
            if touched and self.inode[0] == platform.node():
                raise self.unavailable(_CHANGED)


def identities(files: Iterable[File]) -> list[tuple[str, int, str]]:
    """Return each file's name, size and stamp, which go into the key of a disk cache."""
    return [(file.identity, file.size, file.stamp) for file in files]


def file_parts(files: Iterable[File], checksums: Iterable[int]) -> list[Part]:
    """Return the `Part` that identifies each file in a saved state."""
    pairs = zip(files, checksums, strict=True)
    return [Part(file.path, checksum, is_file=True) for file, checksum in pairs]


class _Ranges(io.RawIOBase):
    """A raw, seekable stream over a `File`."""

    def __init__(self, file: File) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._file.size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._place, len(buffer))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = self._file.read(self._place)
        self._place += len(data)
        return data


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
