"""Finds the files that a path, glob, folder, URL or list of them names."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from ladle import _warnings
from ladle.sources.io import braces
from ladle.sources.io.files import File, identities
from ladle.sources.io.listing import LocalTree
from ladle.sources.io.remote_files import RemoteFiles
from ladle.sources.io.threads import map_on_threads
from ladle.sources.remote.urls import is_web, shown

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Options = Mapping[str, Any] | None
Wanted = Callable[[str], bool]

# How the names of the files in an `index_dir` begin. They are never data.
INDEX_PREFIX = "_ladle-index-"

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
_REQUESTS = 32
_DIGITS = re.compile(r"([0-9]+)")


class _Choice(NamedTuple):
    """Which of a folder's files to take."""

    wanted: Wanted
    deep: bool
    hidden: tuple[str, ...]

    def takes(self, path: str) -> bool:
        parts = path.strip("/").split("/")
        return not any(part.startswith(self.hidden) for part in parts) and self.wanted(parts[-1])


def find(
    paths: Paths,
    storage_options: Options = None,
    *,
    wanted: Wanted = lambda name: True,
    deep: bool = False,
    hidden: tuple[str, ...] = (".", "_"),
    what: str = "files",
    warn: bool = True,
) -> list[File]:
    """Return the files that `paths` name. A list keeps its order, and each entry is sorted.

    A folder gives its files, and with `deep` those of its subfolders too. It leaves out names that
    start with `hidden`, and files that are not `wanted`. An entry without any files is an error.
    With `warn`, there is a warning if sorting puts "part.10" before "part.2".
    """
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    single = isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable)
    entries: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not entries:
        raise ValueError("The list of paths is empty. If it came from a glob, check the pattern.")
    files: list[File] = []
    choice = _Choice(wanted, deep, hidden)
    remote = RemoteFiles(storage_options or {}, choice.takes, deep)
    entries = sorted(entries, key=str) if isinstance(paths, (set, frozenset)) else entries
    remote.look_ahead(_urls(entries))

    def files_at_each(paths: Iterable[str]) -> list[list[File]]:
        paths = list(paths)
        remote.look_ahead(filter(is_url, paths))
        return list(map(files_at, paths))

    def files_at(path: str) -> list[File]:
        there = remote.at(path) if is_url(path) else _local(os.path.expanduser(path), choice)
        found = [file for file in there if not _is_index(file.path)]
        if not found:
            raise FileNotFoundError(f"No {what} were found at {shown(path)!r}. Check the path.")
        return sorted(found, key=lambda file: file.path)

    for entry in entries:
        if isinstance(entry, File):
            files.append(entry)
            continue
        if not isinstance(entry, (str, bytes, os.PathLike)):
            given = f"a {type(entry).__name__}" if "://" in repr(entry) else repr(entry)
            raise TypeError(f"A path must be text or a Path, not {given}.")
        text = os.fsdecode(entry).removeprefix("file://")
        if not text:
            raise ValueError("A path is empty. Write '.' for the working folder.")
        for found in _expanded(text, files_at_each):
            files += found
            if warn and (pair := _misordered(found)):
                warn = False
                _warnings.warn(
                    f"Files are sorted as text, so {pair[0]} comes before {pair[1]}. For the order "
                    'of their numbers, give a range, as in "part.{0..11}", or a list; that '
                    "changes the ids. To keep this order with no warning, give a sorted list."
                )
    return _told_apart(files)


def present(paths: Sequence[str], storage_options: Options = None) -> dict[str, File]:
    """Return those of `paths` that exist, as files by path. No path is treated as a pattern."""
    found, urls = {}, list(filter(is_url, paths))
    for path in paths:
        if not is_url(path) and os.path.isfile(own := os.path.abspath(os.path.expanduser(path))):
            found[path] = File.local(own)
    remote = RemoteFiles(storage_options or {}, lambda name: False, deep=False)
    remote.look_ahead(urls)

    def at(url: str) -> list[File]:
        try:
            return remote.at(url)
        # S3 answers 403 for a missing name if the caller may not list the bucket.
        except (FileNotFoundError, PermissionError):
            return []

    there = map_on_threads(at, urls, _REQUESTS)
    found |= {url: files[0] for url, files in zip(urls, there, strict=True) if files}
    return {path: found[path] for path in paths if path in found}


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def _urls(entries: list[Any]) -> Iterator[str]:
    """Yield the URLs among some entries, with their braces expanded."""
    for entry in entries:
        if isinstance(entry, str) and is_url(text := entry.removeprefix("file://")):
            yield from braces.expanded(text, shown(text)) if "{" in text else [text]


def _is_index(path: str) -> bool:
    # While such a file is being written, its name starts with a dot.
    return INDEX_PREFIX in path and os.path.basename(path).lstrip(".").startswith(INDEX_PREFIX)


def _expanded(
    text: str, files_at_each: Callable[[Iterable[str]], list[list[File]]]
) -> list[list[File]]:
    """Return the files at each path that the braces of `text` stand for."""
    if "{" not in text or os.path.exists(os.path.expanduser(text)):
        return files_at_each([text])
    try:
        return files_at_each(braces.expanded(text, shown(text)))
    except FileNotFoundError:
        # A name may have braces of its own, and "{00..100}" may mean 00 as well as 000.
        with suppress(OSError):
            if next(braces.plain_ranges(text, shown(text))) != next(braces.expanded(text, "")):
                return files_at_each(braces.plain_ranges(text, shown(text)))
        raise


def _local(path: str, choice: _Choice) -> Iterator[File]:
    tree, exists = LocalTree(), os.path.exists(path)
    for match in [path] if exists else tree.matches(path):
        match = os.path.abspath(match)
        if not os.path.isdir(match):
            yield File.local(match)
        # `**` matches both a folder and what is in it.
        elif exists or "**" not in path:
            inside = tree.files(match, choice.hidden, deep=choice.deep)
            yield from (File.local(one) for one in inside if choice.wanted(os.path.basename(one)))


def _told_apart(files: list[File]) -> list[File]:
    """Give distinct identities to files whose URLs differ only in a token.

    Identities normally leave tokens out, but here the token may be what selects the file.
    """
    keys: dict[tuple[str, int, str], set[str]] = {}
    web = [file for file in files if is_web(file.key)]
    for file, identity in zip(web, identities(web), strict=True):
        keys.setdefault(identity, set()).add(file.key)
    alike = {key for some in keys.values() if len(some) > 1 for key in some}
    return [
        replace(file, key_digest=hashlib.sha256(os.fsencode(file.key)).hexdigest())
        if file.key in alike
        else file
        for file in files
    ]


def _misordered(files: list[File]) -> tuple[str, str] | None:
    """Return two neighbours among sorted files, of which the first has the larger number."""
    for first, second in pairwise(file.path for file in files):
        ours, theirs = _DIGITS.split(first), _DIGITS.split(second)
        pairs = enumerate(zip(ours, theirs, strict=False))
        place = next((place for place, (one, other) in pairs if one != other), 0)
        # The odd places hold the numbers.
        if place % 2 and int(ours[place]) > int(theirs[place]):
            # Digits among letters may be part of a hash, unless all the letters agree.
            around = ours[place - 1][-1:] + ours[place + 1][:1] + theirs[place + 1][:1]
            if ours[::2] == theirs[::2] or not any(map(str.isalpha, around)):
                return first, second
    return None
