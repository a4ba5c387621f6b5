"""Keeps prepared samples until a budget is spent, and never evicts one.

Under shuffling each sample comes once a pass, so a cache that evicts has usually dropped a sample
just before it is wanted. A cache that keeps its first 30% of the samples serves 30% of every pass.

The cache is one append-only file, on disk or in memory, that all workers read and write.
`docs/reference/formats.md` describes the format.
"""

from __future__ import annotations

import errno
import os
import struct
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ladle._keys import derive
from ladle.fetch.cache.options import MISS

VERSION = 1

_MAGIC = b"LADLEC%02d" % VERSION
_HEADER = struct.Struct("<8sQQHI")  # magic, end of the records, buckets, template's length, CRC-32
_END_AT = 8
_OFFSET = struct.Struct("<Q")
_RECORD = struct.Struct("<QQII")  # id, the bucket's previous record, length, CRC-32
_RECORDS_PER_BUCKET = 4
_LARGEST_RECORD = 2**31
_READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS

# A file lock belongs to the process, so it does not keep threads apart.
_threads = threading.RLock()


class Store:
    """One worker's access to the cache file, used by its `SampleLoader`.

    The file is a hash table from id to record. Reads take no lock. Writes lock the file against
    other threads and processes.
    """

    def __init__(self, descriptor: int, budget: int, samples: int) -> None:
        self.descriptor, self._budget, self._samples = descriptor, budget, samples
        self._buckets = 0
        self._template = b""
        self._full = self._has_records = False
        self._read_only = _is_read_only(descriptor)

    def get(self, index: int) -> Any:
        """Return a new copy of a sample, or MISS. Damage counts as a miss."""
        from ladle.fetch.cache.codec import decode

        try:
            record = self._find(index) if self._buckets or self._read_header() else None
            return MISS if record is None else decode(record, self._template)
        except Exception:
            return MISS

    def holds(self, index: int) -> bool:
        """Tell whether `get` would find a sample, without decoding it."""
        return bool(self._buckets or self._read_header()) and self._find(index) is not None

    def put(self, index: int, sample: Any) -> str | None:
        """Store a sample if it fits. Return a warning message if the cache cannot do its job."""
        from ladle.fetch.cache.codec import encode, outline

        if self._full:
            return None
        try:
            parts = outline(sample)
        except Exception as error:
            self._full = True
            return f"Sample {index} cannot be pickled ({error}), so no more samples are cached."
        if self._read_only:
            return self._decline(index, parts)
        try:
            with self._locked():
                if not self._read_header():
                    self._write_header(parts[0], len(encode(parts, parts[0])))
                if self._buckets and self._find(index) is None:
                    self._append(index, encode(parts, self._template))
                is_empty = not self._holds_a_sample()
        except OSError as error:
            self._full = True
            return f"The cache cannot grow: {error.strerror}. What it holds is still used."
        return self._too_small(index, parts) if is_empty else None

    def _holds_a_sample(self) -> bool:
        if self._buckets and not self._has_records:
            first = _HEADER.size + len(self._template) + self._buckets * _OFFSET.size
            self._has_records = self._offset_at(_END_AT) > first
        return self._has_records

    def _too_small(self, index: int, parts: list[Any]) -> str | None:
        """Return a warning if the cache is empty because its budget is too small for a sample."""
        nbytes = sum(memoryview(part).nbytes for part in parts)
        if nbytes >= _LARGEST_RECORD:
            return None
        return (
            f"The Cache is empty, as its budget of {self._budget:,} bytes has no room for sample "
            f"{index} ({nbytes:,} bytes) and its bookkeeping. The budget is in bytes, not in "
            "samples. Give a size such as Cache('8GiB')."
        )

    def _decline(self, index: int, parts: list[Any]) -> str | None:
        """Return a warning that a read-only cache lacks a sample which its budget has room for."""
        from ladle.fetch.cache.codec import encode

        needed = _RECORD.size + len(encode(parts, self._template))
        if self._buckets and self._offset_at(_END_AT) + needed > self._budget:
            self._full = self._offset_at(_END_AT) > 0.99 * self._budget
            return None
        self._full = True
        return (
            f"The cache is read-only, and lacks sample {index}. What it holds is used, and the "
            "rest is prepared at each pass. To complete it, give a folder that can be written to."
        )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl

        with _threads:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _read_header(self) -> bool:
        header = os.pread(self.descriptor, _HEADER.size, 0)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            return False
        _, _, buckets, length, checksum = _HEADER.unpack(header)
        template = os.pread(self.descriptor, length, _HEADER.size)
        if zlib.crc32(template, zlib.crc32(_OFFSET.pack(buckets))) != checksum:
            return False
        self._template, self._buckets = template, buckets
        return True

    def _write_header(self, template: bytes, record_bytes: int) -> None:
        template = template[: 2**16 - 1]
        records = min(self._samples, self._budget // (record_bytes + _RECORD.size))
        buckets = max(16, records // _RECORDS_PER_BUCKET)
        end = _HEADER.size + len(template) + buckets * _OFFSET.size
        if end > self._budget:
            self._full = True
            return
        os.ftruncate(self.descriptor, 0)
        checksum = zlib.crc32(template, zlib.crc32(_OFFSET.pack(buckets)))
        body = _HEADER.pack(bytes(len(_MAGIC)), end, buckets, len(template), checksum) + template
        self._write(body.ljust(end, b"\0"), 0)
        # Write the magic last. If the writer is killed before that, the next one starts the file
        # again.
        self._write(_MAGIC, 0)
        self._template, self._buckets = template, buckets

    def _bucket(self, index: int) -> int:
        return _HEADER.size + len(self._template) + derive(index) % self._buckets * _OFFSET.size

    def _offset_at(self, place: int) -> int:
        return int.from_bytes(os.pread(self.descriptor, _OFFSET.size, place), "little")

    def _find(self, index: int) -> bytearray | None:
        offset = self._offset_at(self._bucket(index))
        while 0 < offset < 2**62:
            header = os.pread(self.descriptor, _RECORD.size, offset)
            if len(header) < _RECORD.size:
                return None
            own, previous, length, checksum = _RECORD.unpack(header)
            if own == index and (length < 2**20 or length < os.fstat(self.descriptor).st_size):
                record = bytearray(length)
                os.preadv(self.descriptor, [record], offset + _RECORD.size)
                if self._checksum(index, record) == checksum:
                    return record
            offset = previous if previous < offset else 0
        return None

    def _append(self, index: int, record: bytes) -> None:
        end, bucket = self._offset_at(_END_AT), self._bucket(index)
        new_end = end + _RECORD.size + len(record)
        if new_end > self._budget or len(record) >= _LARGEST_RECORD:
            # One outsize sample must not close a cache that is still mostly empty.
            self._full = end > 0.99 * self._budget
            return
        checksum = self._checksum(index, record)
        self._write(
            _RECORD.pack(index, self._offset_at(bucket), len(record), checksum) + record, end
        )
        # In this order, a kill at any point loses only this record.
        self._write(_OFFSET.pack(new_end), _END_AT)
        self._write(_OFFSET.pack(end), bucket)

    def _checksum(self, index: int, record: bytes | bytearray) -> int:
        return zlib.crc32(record, zlib.crc32(self._template, zlib.crc32(_OFFSET.pack(index))))

    def _write(self, data: bytes, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self.descriptor, rest, offset + len(data) - len(rest)) :]


def _is_read_only(descriptor: int) -> bool:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def open_file(folder: str | None, source: object, prepare: object) -> int:
    """Return the descriptor of the file in which this source's prepared samples are kept."""
    if folder is None:
        from ladle.fetch.transport.arena import anonymous_file

        return anonymous_file()
    from ladle.fetch.cache.key import content_keys
    from ladle.fetch.cache.walk import UnknownContentError

    os.makedirs(folder, exist_ok=True)
    try:
        key = content_keys((source, prepare), ignored=folder)
    except UnknownContentError as unknown:
        warnings.warn(
            f"The cache cannot tell when its samples go stale, as it cannot fingerprint {unknown}. "
            "So it lasts only as long as this loader. To keep it, give the dataset or the prepare "
            "callable that uses this a cache_key method, whose result changes when the data does.",
            stacklevel=2,
        )
        return _temporary_file(folder)
    paths = [os.path.join(folder, f"ladle-{VERSION}-{name}.cache") for name in key if name]
    path = next(filter(os.path.exists, paths), paths[0])
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
    return os.open(path if os.path.exists(path) else os.devnull, os.O_RDONLY)


def _temporary_file(folder: str) -> int:
    """Open a file that has no name, or an empty one if the folder is read-only."""
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.dup(file.fileno())
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
    return os.open(os.devnull, os.O_RDONLY)


def close_file(descriptor: int) -> None:
    # Closing any descriptor of a file drops this process's lock on it.
    with _threads:
        os.close(descriptor)
