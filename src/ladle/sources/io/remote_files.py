"""Finds the files at URLs, many URLs at a time."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

from ladle.sources.io.files import File
from ladle.sources.io.listing import RemoteTree
from ladle.sources.io.threads import map_on_threads
from ladle.sources.remote import lookups
from ladle.sources.remote.file_system import Remote
from ladle.sources.remote.urls import is_web, shown
from ladle.sources.remote.versions import Version

# URLs without wildcards, which name one file (or on S3, perhaps a folder). Chained URLs, with "::",
# are not tried against these.
_PLAIN_WEB = re.compile(r"(https?://[^/?*]+)/[^?*]*(\?.*)?(?<!/)")
_PLAIN_S3 = re.compile(r"s3a?://([\w.-]+)/([^?*[]*[^?*[/])")
_GROUPS_AT_ONCE = 8


class _Memory(NamedTuple):
    """A cache of the servers' responses."""

    files: dict[str, File]  # by their URLs
    answers: dict[str, dict[Any, Any]]  # the responses that each URL's `RemoteTree` got


_shared: ContextVar[_Memory | None] = ContextVar("listings", default=None)


@contextmanager
def listing_once() -> Iterator[None]:
    """Within the block, finding the same paths again repeats no request."""
    token = _shared.set(_Memory({}, {}))
    try:
        yield
    finally:
        _shared.reset(token)


class RemoteFiles:
    """Finds remote files for one call of `paths.find`.

    `takes` filters a folder's files, given their paths within the folder. With `deep`, the files of
    subfolders are included.
    """

    def __init__(
        self, options: Mapping[str, Any], takes: Callable[[str], bool], deep: bool
    ) -> None:
        self._options, self._takes, self._deep = options, takes, deep
        self._memory = _shared.get() or _Memory({}, {})
        self._outcomes: dict[str, list[File] | Exception] = {}
        self._foreseen: set[str] = set()

    def at(self, url: str) -> list[File]:
        """Return the files that a URL, a folder or a pattern stands for."""
        if url in self._memory.files:
            return [self._memory.files[url]]
        outcome = self._outcomes[url] if url in self._outcomes else list(self._search(url))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def look_ahead(self, urls: Iterable[str]) -> None:
        """Look up many URLs in parallel, for later calls of `at`. Stop if one has no files."""
        known = self._memory.files
        new = [url for url in dict.fromkeys(urls) if url not in known and url not in self._foreseen]
        self._foreseen.update(new)
        if len(new) < 2:
            return
        for found in map_on_threads(lambda work: work(), self._shortcuts(new), _GROUPS_AT_ONCE):
            known.update(found)
        if not (rest := [url for url in new if url not in known]):
            return
        failed = False

        def search(url: str) -> None:
            nonlocal failed
            if not failed:
                try:
                    found = self._outcomes[url] = list(self._search(url))
                except Exception as error:
                    found, self._outcomes[url] = [], error
                failed |= not found

        # Look up the first URL alone, so that a wrong address or password is tried only once.
        search(rest[0])
        if not failed:
            map_on_threads(search, rest[1:], Remote(rest[0], self._options).requests_at_once())

    def _shortcuts(self, urls: list[str]) -> list[Callable[[], dict[str, File]]]:
        """Group the plain names by their web server, or by their folder or bucket on S3."""
        servers: dict[str, list[str]] = {}
        on_s3: list[tuple[str, str, str, str]] = []
        for url in (url for url in urls if "::" not in url):
            if web := _PLAIN_WEB.fullmatch(url):
                servers.setdefault(web[1], []).append(url)
            elif s3 := _PLAIN_S3.fullmatch(url):
                on_s3.append((url, s3[1], s3[2], url.rpartition("/")[0]))
        in_folder = Counter(folder for *_, folder in on_s3)
        groups: dict[tuple[str, str], dict[str, str]] = {}
        for url, bucket, key, folder in on_s3:
            alone = in_folder[folder] >= lookups.NAMES_A_PAGE
            groups.setdefault((bucket, folder if alone else ""), {})[url] = key
        return [
            *(partial(self._on_the_web, own) for own in servers.values()),
            *(partial(self._on_s3, bucket, keys) for (bucket, _), keys in groups.items()),
        ]

    def _on_the_web(self, urls: list[str]) -> dict[str, File]:
        infos = lookups.on_the_web(Remote(urls[0], self._options), urls)
        return {url: self._file(url, shown(url), url, info) for url, info in infos.items()}

    def _on_s3(self, bucket: str, keys: dict[str, str]) -> dict[str, File]:
        infos = lookups.on_s3(Remote(next(iter(keys)), self._options), bucket, [*keys.values()])
        return {
            url: self._file(url, f"s3://{bucket}/{key}", f"{bucket}/{key}", infos[key])
            for url, key in keys.items()
            if key in infos
        }

    def _file(self, url: str, path: str, key: str, info: lookups.Info) -> File:
        return File(path, *Version.of(info), Remote(url, self._options), key)

    def _search(self, url: str) -> Iterator[File]:
        remote = Remote(url, self._options)
        try:
            remote.note_archive()
            system, key = remote.connect()
        except FileNotFoundError:
            return
        remote.call(lambda system: system.invalidate_cache())
        # The members of an archive must be listed after its version was noted.
        answers = {} if "::" in url else self._memory.answers.setdefault(url, {})
        tree = RemoteTree(remote, answers)
        # In a web address, "?" starts the query.
        has_star = "*" in (key.partition("?")[0] if is_web(key) else key)
        if not has_star and tree.exists(key, fresh=True):
            names = [key]
            if tree.is_folder(key):
                inside = tree.files(key.rstrip("/") or key, deep=self._deep)
                names = [name for name in inside if self._takes(name[len(key) :])]
        else:
            is_pattern = has_star or (glob.has_magic(key) and not is_web(key))
            names = tree.matches(key) if is_pattern else []
        names = [name for name in names if not (tree.is_folder(name) or name.endswith("/"))]
        _add_sizes(remote, tree, answers, names)
        for name in names:
            path, info = system.unstrip_protocol(name), tree.infos[name]
            path = shown(path) if is_web(name) else path
            if info.get("size") is None:
                raise ValueError(f"The server does not tell the size of {path}. Download the file.")
            yield File(path, *Version.of(info), remote, name)


def _add_sizes(remote: Remote, tree: RemoteTree, answers: dict[Any, Any], names: list[str]) -> None:
    """Request the size of each file that was listed without one, as on a web page of links."""
    unsized = [name for name in names if tree.infos[name].get("size") is None]
    known: dict[str, lookups.Info] = answers.setdefault("sized", {})
    if len(new := [name for name in unsized if name not in known]) > 1 and is_web(remote.url):
        known |= lookups.on_the_web(remote, new)
    if rest := [name for name in new if name not in known]:
        asks = [methodcaller("info", name) for name in rest]
        known |= zip(
            rest, map_on_threads(remote.call, asks, remote.requests_at_once()), strict=True
        )
    tree.infos |= {name: known[name] for name in unsized}
