"""Defines the file that holds one cached range: its name, its format and its cost in bytes."""

import os
import re
import struct
import time
import zlib
from contextlib import suppress
from io import FileIO
from typing import NamedTuple

VERSION = 1
# The unit in which disks give out space.
PAGE = 4096

_MAGIC = b"LADLEB%02d" % VERSION
_HEADER = struct.Struct("<8s32sQI")  # magic, digest, length, CRC-32 of the bytes
_NAME = re.compile(r"[0-9a-f]{32}-([0-9]+)\.block")
# What a name adds to the size of its folder, at most.
_NAME_BYTES = 256


class Entry(NamedTuple):
    """One range of one version of a remote file, identified by a SHA-256 digest."""

    digest: bytes
    length: int

    @property
    def bucket(self) -> int:
        """The number of its subfolder."""
        return self.digest[0]

    @property
    def name(self) -> str:
        # With the length in it, a listing tells the cost of a file, even of an unfinished one.
        return f"{self.digest[:16].hex()}-{self.length}.block"

    def read(self, stream: FileIO) -> bytes | None:
        """Return the range, or None if the file is unfinished or damaged. It needs no lock."""
        if os.fstat(stream.fileno()).st_size != file_size(self.length):
            return None
        stream.seek(0)
        header, data = stream.read(_HEADER.size), stream.readall()
        if len(data) != self.length or header != self._header(data):
            return None
        _mark_used(stream)
        return data

    def write(self, stream: FileIO, data: bytes) -> None:
        """Fill an empty file, whose lock the caller holds."""
        stream.seek(0)
        for part in (self._header(data), data):
            rest = memoryview(part)
            while rest:
                rest = rest[stream.write(rest) :]
        _mark_used(stream)

    def _header(self, data: bytes) -> bytes:
        return _HEADER.pack(_MAGIC, self.digest, self.length, zlib.crc32(data))


def length_in(name: str) -> int | None:
    """Return the length that an entry's name gives, or None for any other name."""
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def file_size(length: int) -> int:
    return _HEADER.size + length


def cost(length: int) -> int:
    """Return the disk space that an entry takes once it is finished."""
    return -(-file_size(length) // PAGE) * PAGE + _NAME_BYTES


def _mark_used(stream: FileIO) -> None:
    # Set the time explicitly. The system's file clock is too coarse to order quick reads.
    now = time.time_ns()
    with suppress(OSError):  # The disk is read-only.
        os.utime(stream.fileno(), ns=(now, now))
