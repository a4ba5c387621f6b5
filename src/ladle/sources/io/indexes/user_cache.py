"""Keeps indexes in the user's cache folder, where the processes of a machine share them."""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ladle._files import replacing
from ladle.sources.io.files import File
from ladle.sources.io.indexes.container import Index, decode, digest, encode
from ladle.sources.io.indexes.names import outer_url


def cache_folder() -> str:
    if chosen := os.environ.get("LADLE_CACHE_DIR"):
        return os.path.expanduser(chosen)
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}
    base = os.environ.get("XDG_CACHE_HOME") or usual.get(sys.platform) or "~/.cache"
    return os.path.join(os.path.expanduser(base), "ladle")


class UserCache:
    """The cached indexes that have the same kind and settings, each in a file of its own.

    Attributes:
        problem: the error from writing an index, if there was one.
    """

    def __init__(self, kind: str, settings: Any) -> None:
        self.folder = os.path.join(cache_folder(), "indexes")
        self.problem: OSError | None = None
        self._kind, self._settings = kind, settings

    def load(self, file: File) -> Index | None:
        try:
            with open(self._place(file), "rb", buffering=0) as stream:
                made_for, index = decode(stream.readall())
        except (OSError, ValueError, struct.error):
            return None
        return index if made_for == (file.size, file.stamp) else None

    def store(self, file: File, index: Index) -> None:
        try:
            os.makedirs(self.folder, exist_ok=True)
            # The file is private, as it may hold data. It needs no fsync, as its checksum detects a
            # lost write.
            with replacing(self._place(file), mode=0o600, durable=False) as stream:
                stream.write(encode(index, file))
        except OSError as error:
            self.problem = error

    def _place(self, file: File) -> str:
        name = digest([file.identity, outer_url(file), self._settings])
        return os.path.join(self.folder, f"{self._kind}-{name}.index")


class MachineLocks:
    """Named locks among the processes that share the cache folder. A killed process holds none."""

    def __init__(self) -> None:
        self._folder = os.path.join(cache_folder(), "index-locks")
        self._held: dict[str, int] = {}

    def machine(self) -> str | None:
        """Return a 16-digit id of this machine and lock folder, or None if there are no locks."""
        with suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
            if os.name == "posix" and os.access(self._folder, os.W_OK):
                return digest([os.uname().nodename, self._folder])[:16]
        return None

    @contextmanager
    def trying(self, name: str) -> Iterator[bool]:
        """Hold a lock for the block, or yield False if another process does.

        Where the folder cannot be written or has no locks, each process goes ahead.
        """
        path = os.path.join(self._folder, name)
        try:
            yield self._acquire(path)
        finally:
            self._release(path)

    def close(self) -> None:
        """Release all locks, also those of threads that still wait for a server."""
        for path in list(self._held):
            self._release(path)

    def _acquire(self, path: str) -> bool:
        if os.name != "posix":
            return True
        import fcntl

        try:
            os.makedirs(self._folder, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder removes the file, so this lock may be on one that has no name.
            if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
                raise FileNotFoundError(path)
        except OSError as error:
            os.close(descriptor)
            return not isinstance(error, (BlockingIOError, FileNotFoundError))
        self._held[path] = descriptor
        return True

    def _release(self, path: str) -> None:
        if (descriptor := self._held.pop(path, None)) is not None:
            # Removing the file also frees the name from a copy of the lock in a forked child.
            with suppress(OSError):
                os.unlink(path)
            os.close(descriptor)
