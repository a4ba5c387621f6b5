"""Wraps an fsspec file system with version checks, timeouts and retries."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from ladle._retries import TriedError, pause, retried
from ladle.sources.remote.causes import explained
from ladle.sources.remote.connections import S3, SHARED_REQUESTS, WEB, Connections, connections
from ladle.sources.remote.urls import scrubbed, shown
from ladle.sources.remote.versions import (
    ChangedError,
    Fetched,
    NoRangesError,
    Version,
    read_s3,
    read_web,
)

T = TypeVar("T")

# Seconds before each new try, give or take half.
PAUSES = (0.1, 0.3, 1.0, 3.0, 9.0)
# If progress cannot be seen, a read's timeout grows by `STALL` for each so many bytes.
_BYTES_A_STALL = 2**21
_LISTING_STALLS = 6
_OWN_CONNECTIONS = 4


class Remote:
    """The file system of a URL. Each process opens its own connections, on first use.

    `url` may hold secrets. The errors that this class raises never do.
    """

    def __init__(
        self, url: str, options: Mapping[str, Any], archive: tuple["Remote", Version] | None = None
    ) -> None:
        self.url, self.options = url, dict(options)
        self._archive = archive  # the file that holds the others, as in "zip://a::s3://b"
        # A forked child keeps its parent's connections here, since dropping them would close them.
        self._by_process: dict[int, Connections] = {}
        self._copied: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.url, self.options, self._archive)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def connect(self) -> tuple[Any, str]:
        """Return the file system, and the name that the URL has in it.

        Other threads may be using that file system. Make requests through `call`.
        """
        return self.call(lambda system: (system, self.connections().key(self.url)))

    def note_archive(self) -> None:
        """Remember the version of the archive that holds the files, before they are listed."""
        pool = self._retried(self.connections, f"Listing {shown(self.url)}")
        outer, protocol = self.url.rpartition("::")[2], pool.protocol.rpartition("::")[2]
        if pool.is_archive and not pool.is_cache and outer != self.url:
            url = (
                outer if "://" in outer else f"file://{os.path.abspath(os.path.expanduser(outer))}"
            )
            remote = Remote(url, self.options.get(protocol, {}))
            key = remote.connect()[1]
            info = remote.call(lambda system: (system.invalidate_cache(), system.info(key))[1])
            if info.get("size") is not None:
                self._archive = remote, Version.of(info)

    def call(self, work: Callable[[Any], T], doing: str = "Listing") -> T:
        """Return `work(file system)`, with timeouts and retries. Errors begin with `doing`."""
        what = f"{doing} {shown(self.url)}"
        return self._retried(lambda: self.connections().call(work, what, _LISTING_STALLS), what)

    def read(self, key: str, path: str, version: Version, offset: int, length: int) -> Fetched:
        """Return a range of one version of the file `key`, whose name in messages is `path`.

        Raises `ChangedError` or `FileNotFoundError` if that version is gone.
        """
        what = f"Reading {path} at byte {offset}"

        def read(system: Any) -> Fetched:
            protocol = self.connections().protocol
            way = read_web if protocol in WEB else read_s3 if protocol in S3 else self._read_other
            return way(system, key, version, offset, length)

        def attempt() -> Fetched:
            data = self.connections().call(read, what, 1 + length / _BYTES_A_STALL)
            if len(data) > length:
                raise NoRangesError
            if len(data) < length:
                if self.connections().protocol in WEB:
                    self.connections().call(partial(version.check, key=key), what, 1)
                raise OSError(f"{len(data)} bytes came instead of {length}")
            return data

        try:
            return self._retried(attempt, what, listed=True)
        except NoRangesError:
            raise ValueError(
                f"The server of {path} ignores ranges, which Ladle needs. Download the file."
            ) from None

    def _read_other(
        self, system: Any, key: str, version: Version, offset: int, length: int
    ) -> bytes:
        """Read, and then ask for the version, so that a change during the read shows too."""
        try:
            return bytes(system.cat_file(key, start=offset, end=offset + length))
        finally:
            # A change explains a failed read better than the read's own error does.
            if self._archive is not None:
                remote, listed = self._archive
                pool = remote.connections()
                what = f"Checking {shown(remote.url)}"
                pool.call(lambda outer: listed.check(outer, pool.key(remote.url)), what, 1)
            if key not in self._copied:
                version.check(system, key)
                if self.connections().keeps_copies:
                    self._copied.add(key)

    def requests_at_once(self) -> int:
        """Return how many small requests are worth making in parallel."""
        pool = self._retried(self.connections, f"Listing {shown(self.url)}")
        if pool.is_archive or pool.is_cache:
            return 1
        # Otherwise each takes a connection, of which FTP and SSH servers allow few.
        return SHARED_REQUESTS if pool.shared else _OWN_CONNECTIONS

    def connections(self) -> Connections:
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, connections(self.url, self.options))
        return self._by_process[process]

    def _retried(self, attempt: Callable[[], T], what: str, *, listed: bool = False) -> T:
        def explaining() -> T:
            try:
                return attempt()
            except (ChangedError, NoRangesError, TriedError) as error:
                failure: Exception = type(error)(*error.args)
            except Warning:
                raise
            except Exception as error:
                scrub = partial(scrubbed, url=self.url, options=self.options)
                failure = explained(error, what, scrub, listed=listed)
            # Raised out here, the new error does not get the original as its `__context__`.
            raise failure

        try:
            return retried(explaining, len(PAUSES), lambda retry: pause(PAUSES[retry]))
        except ConnectionError as error:
            raise TriedError(
                f"{what} failed {len(PAUSES) + 1} times, the last with {error}. "
                "Check the connection and the server."
            ) from None
