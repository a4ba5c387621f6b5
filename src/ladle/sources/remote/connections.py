"""Lends fsspec's file systems to threads, and gives up on calls that stall."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ladle._extras import require
from ladle._retries import TriedError
from ladle._warnings import warn

T = TypeVar("T")

# Seconds without an answer that count as a stall.
STALL = 20.0
TRIES = 6
# Threads that may wait on one shared instance while files are opened.
SHARED_REQUESTS = 32
WEB, S3 = ("http", "https"), ("s3", "s3a")
# A caching layer may be fetching a whole file of any size, so it gets this many times `STALL`.
_CACHE_STALLS = 180
_EXTRAS = {"s3": ("s3fs", "s3"), "http": ("aiohttp", "remote"), "https": ("aiohttp", "remote")}


class Connections:
    """A pool of fsspec file system instances for one URL, in one process.

    All threads share an asynchronous instance, which runs on fsspec's event loop. Any other
    instance is lent to one thread at a time. fsspec's own cache of instances is bypassed.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        fsspec = require("fsspec", "remote", "Reading from a URL")
        self._url, self._options = url, options
        self._protocols = protocols = [_protocol(link) for link in url.split("::")]
        for protocol in protocols:
            if protocol in _EXTRAS:
                require(*_EXTRAS[protocol], purpose=f"Reading from {protocol}://")
        kinds = self._kinds = [fsspec.get_filesystem_class(name) for name in protocols]
        bases = {base.__name__ for kind in kinds for base in kind.__mro__}
        self.protocol = "::".join(protocols)
        self.is_archive = "AbstractArchiveFileSystem" in bases
        self.is_cache = "CachingFileSystem" in bases
        self.keeps_copies = "WholeFileCacheFileSystem" in bases
        self.shared = len(kinds) == 1 and (kinds[0].async_impl or self.protocol == "memory")
        # Each instance of an archive reads its list of members, and those of a caching layer
        # would write to the same files. So threads take turns with one instance.
        self._turn = threading.Lock() if self.is_archive or self.is_cache else nullcontext()
        self._making = threading.Lock()
        self._idle: list[Any] = []
        self._key = ""

    def key(self, url: str) -> str:
        """Return a URL's path within the file system. A call must have been made first."""
        fsspec = require("fsspec", "remote", "Reading from a URL")
        return self._key if url == self._url else str(fsspec.core.strip_protocol(url))

    def call(self, work: Callable[[Any], T], what: str, patience: float) -> T:
        """Return `work(file system)`. After a stall, each retry gets `patience * STALL` seconds."""
        # These have timeouts on their sockets, or no server to wait for.
        bounded = self._protocols[-1] in (*WEB, *S3, "memory", "file", "local")
        with self._turn:
            return self._lend(work) if bounded else self._watched(work, what, patience)

    def _watched(self, work: Callable[[Any], T], what: str, patience: float) -> T:
        """Run `work` on a thread, and start it again on another whenever it takes too long.

        A slow call cannot be told from a stalled one. So earlier attempts keep running, and the
        first to finish gives the result.
        """
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def run() -> None:
            try:
                outcomes.put((self._lend(work), None))
            except BaseException as error:
                outcomes.put((None, error))

        later = [_CACHE_STALLS] if self.is_cache else [patience] * (TRIES - 1)
        waits = [STALL * stalls for stalls in (1, *later)]
        for number, seconds in enumerate(waits):
            if number and self.is_cache:
                warn(
                    f"{what} has taken {STALL:g} s. The caching layer is fetching a large file, "
                    "or has stalled."
                )
            else:
                threading.Thread(target=run, name="ladle-remote", daemon=True).start()
            try:
                result, error = outcomes.get(timeout=seconds)
            except Empty:
                continue
            if error is not None:
                raise error
            return result  # type: ignore[no-any-return]
        raise TriedError(f"{what} timed out: no answer came in {sum(waits):g} s. Check the server.")

    def _lend(self, work: Callable[[Any], T]) -> T:
        if self.shared:
            with self._making:
                if not self._idle:
                    self._idle.append(self._connect())
            return work(self._idle[0])
        system = None
        with suppress(IndexError):
            system = self._idle.pop()
        system = self._connect() if system is None else system
        # After any other error the instance is dropped, as its connection may be out of step.
        try:
            result = work(system)
        except FileNotFoundError:
            self._idle.append(system)
            raise
        self._idle.append(system)
        return result

    def _connect(self) -> Any:
        fsspec = require("fsspec", "remote", "Reading from a URL")
        options: dict[str, Any] = dict(self._options, skip_instance_cache=True)
        for protocol, kind in zip(self._protocols[1:], self._kinds[1:], strict=True):
            own = options[protocol] = dict(options.get(protocol, {}))
            if protocol in WEB:
                _limit_web(own, own.get("client_kwargs") or {})
            elif protocol in S3:
                own["config_kwargs"] = _limit_s3(own.get("config_kwargs") or {})
            elif not kind.async_impl:
                own["skip_instance_cache"] = True
        # fsspec writes into the options of the first link.
        if isinstance(first := options.get(self._protocols[0]), Mapping):
            options[self._protocols[0]] = dict(first)
        system, self._key = fsspec.core.url_to_fs(self._url, **options)
        if self.protocol in WEB:
            _limit_web(system.kwargs, system.client_kwargs)
        elif self.protocol in S3:
            # s3fs and botocore would each try five times within each of Ladle's tries.
            system.retries, system.config_kwargs = 1, _limit_s3(system.config_kwargs)
        return system


_known: WeakValueDictionary[tuple[int, str, str], Connections] = WeakValueDictionary()
# Shared instances are slow to make and hold no file open, so they outlive their sources.
_kept: set[Connections] = set()


def connections(url: str, options: Mapping[str, Any]) -> Connections:
    """Return this process's `Connections` for a URL. URLs of the same server share one."""
    new = Connections(url, options)
    # An instance of an archive holds the version that it has opened.
    if new.is_archive:
        return new
    scheme, _, rest = url.partition("://")
    server, _, path = rest.partition("/")
    # Some file systems take settings, such as a revision, from the path.
    alone = "::" in url or (scheme not in WEB and ("?" in path or "@" in path))
    name = os.getpid(), url if alone else f"{scheme}://{server}", repr(options)
    found = _known.setdefault(name, new)
    if found.shared:
        _kept.add(found)
    return found


def _protocol(link: str) -> str:
    scheme, slashes, _ = link.partition("://")
    return scheme if slashes or link.isalpha() else "file"


def _limit_s3(config: Mapping[str, Any]) -> dict[str, Any]:
    # One retry of botocore's own saves a long listing from starting over.
    ours = {"retries": {"total_max_attempts": 2}, "read_timeout": STALL}
    return {**ours, "max_pool_connections": SHARED_REQUESTS, **config}


def _limit_web(request: dict[str, Any], session: Mapping[str, Any]) -> None:
    """Set a timeout on silence within a request. aiohttp's default limits the total time."""
    if "timeout" not in session:
        limits = require("aiohttp", "remote", "Reading from the web").ClientTimeout
        request.setdefault(
            "timeout", limits(connect=2 * STALL, sock_connect=STALL, sock_read=STALL)
        )
