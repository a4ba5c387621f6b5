"""A file system behind fsspec, with retries."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ladle._retries import LASTING, TriedError, pause
from ladle.sources.formats.extras import require

T = TypeVar("T")

# Seconds before each new try, give or take half.
PAUSES = (0.1, 0.3, 1.0, 3.0, 9.0)

_MISTAKES = (ImportError, NotImplementedError, TypeError, ValueError)
_EXTRAS = {"s3": ("s3fs", "s3"), "http": ("aiohttp", "remote"), "https": ("aiohttp", "remote")}


class Remote:
    """The file system of a URL. Each process makes its own connection, at first need."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self._options = url, dict(options)
        self._connection: tuple[int, Any, str] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.url, self._options)

    def connect(self) -> tuple[Any, str]:
        """Return the file system, and the name that the URL has in it."""
        with self._lock:
            if self._connection is None or self._connection[0] != os.getpid():
                fsspec = require("fsspec", "remote", "Reading from a URL")
                protocol = self.url.partition("://")[0]
                if protocol in _EXTRAS:
                    require(*_EXTRAS[protocol], purpose=f"Reading from {protocol}://")
                system, key = fsspec.core.url_to_fs(self.url, **self._options)
                self._connection = os.getpid(), system, key
            return self._connection[1:]

    def read(self, key: str, offset: int, length: int) -> bytes:
        system, _ = self.connect()

        def attempt() -> bytes:
            data: bytes = system.cat_file(key, start=offset, end=offset + length)
            if len(data) > length:
                raise ValueError(
                    f"The server of {key} ignores ranges, which Ladle needs. Download the file."
                )
            if len(data) < length:
                raise OSError(f"{len(data)} bytes came instead of {length}")
            return data

        return retried(attempt, f"Reading {system.unstrip_protocol(key)} at byte {offset}")


def retried(attempt: Callable[[], T], what: str) -> T:
    """Call `attempt` until it works, with growing pauses."""
    pauses = iter(PAUSES)
    while True:
        try:
            return attempt()
        except Exception as error:
            if _is_final(error):
                raise
            seconds = next(pauses, None)
            if seconds is None:
                raise TriedError(
                    f"{what} failed {len(PAUSES) + 1} times, the last with "
                    f"{type(error).__name__}: {error}. Check the connection, and that the file "
                    "has not changed."
                ) from error
            pause(seconds)


def _is_final(error: BaseException) -> bool:
    # Over HTTP, fsspec reports whatever stopped it from finding a file as FileNotFoundError.
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    status = getattr(cause or error, "status", None)
    if isinstance(status, int):
        return status < 500 and status not in (408, 429)
    if isinstance(cause, OSError):
        error = cause
    return isinstance(error, LASTING + _MISTAKES) or "Credentials" in type(error).__name__
