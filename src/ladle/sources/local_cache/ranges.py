"""Serves a range from the cache, or has one reader fetch it while the others wait.

Whoever holds the lock of an entry's file fetches the range and writes it there. If that reader
fails or is killed, the next to get the lock finds the file unfinished, and takes over.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import FileIO

from ladle.sources.io.files import File
from ladle.sources.local_cache.entries import Entry
from ladle.sources.local_cache.folder import Folder, folder_at
from ladle.sources.local_cache.locks import polls, try_lock
from ladle.sources.remote.urls import unsigned

# Seconds that another reader's fetch may take before it counts as stalled, and more for each byte.
PATIENCE = 20.0
_SECONDS_PER_BYTE = 2**-20
# Long enough for a reader that has just taken over an old file to have emptied it.
_SHORTEST_WAIT = 0.5


class LocalCache:
    """The `RangeCache` of one reader's files. It holds nothing open, and is cheap to pickle."""

    def __init__(self, path: str, budget: int) -> None:
        self._path, self._budget = path, budget
        self._began, self._own = time.time_ns(), os.urandom(16).hex()

    def read(self, file: File, offset: int, length: int, fetch: Callable[[], bytes]) -> bytes:
        folder, entry = folder_at(self._path, self._budget), self._entry(file, offset, length)
        if (data := folder.read(entry)) is not None:
            return data
        with ExitStack() as closing:
            try:
                found = self._await_turn(folder, entry, closing)
            except OSError as error:
                found = None
                folder.failed(error)
            if isinstance(found, bytes):
                return found
            data = fetch()
            if found is not None:
                try:
                    entry.write(found, data)
                except OSError as error:
                    with suppress(OSError):
                        found.truncate(0)
                    folder.failed(error)
            return data

    def _await_turn(
        self, folder: Folder, entry: Entry, closing: ExitStack
    ) -> bytes | FileIO | None:
        """Wait until another reader has written the range, or until this reader may write it.

        Return the range's bytes in the first case, and its locked, empty file in the second. None
        means that the caller should fetch the range without storing it.
        """
        patience = PATIENCE + entry.length * _SECONDS_PER_BYTE
        stream = None
        for waited in polls(patience):
            if stream is None and (stream := folder.open(entry, self._began, closing)) is None:
                return None
            is_ours = try_lock(stream)
            if (data := entry.read(stream)) is not None:
                return data
            status = os.fstat(stream.fileno())
            if is_ours and status.st_nlink:
                stream.truncate(0)
                os.utime(stream.fileno())
                return stream
            if is_ours:
                stream = None  # It was evicted unfinished.
            elif waited > _SHORTEST_WAIT and time.time() - status.st_mtime > patience:
                break  # The holder had stalled before this reader came.
        return None

    def _entry(self, file: File, offset: int, length: int) -> Entry:
        """Return the entry for a range. Existing caches rely on its digest, which must not change.

        A file whose server gives no version has a random stamp, so other sources never find it.
        """
        assert file.remote is not None
        # The path of a file on SFTP or FTP does not name its server.
        server = unsigned(file.remote.url).partition("://")[2].partition("/")[0]
        # The stamp of a member does not show that its archive was replaced, and a caching layer
        # may give an old copy under a new stamp. So no other reader may find their ranges.
        system = file.remote.connections()
        scope = self._own if system.is_archive or system.is_cache else ""
        key = [file.identity, server, scope, file.size, file.stamp, offset, length]
        return Entry(hashlib.sha256(json.dumps(key).encode()).digest(), length)
