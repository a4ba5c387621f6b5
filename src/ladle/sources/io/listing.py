"""Lists local and remote folders, and matches glob patterns against them."""

import fnmatch
import glob
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from operator import methodcaller
from typing import Any, TypeVar
from urllib.parse import unquote

from ladle.sources.io.threads import map_on_threads
from ladle.sources.remote.connections import S3
from ladle.sources.remote.file_system import Remote
from ladle.sources.remote.urls import is_web

T = TypeVar("T")

# Object stores list a whole tree in a few requests, and so does an archive from memory.
_FLAT = re.compile(r"(\w*cache::)?(s3a?|gc?s|abfss?|az|memory|zip|tar)://")


class Tree(ABC):
    """A tree of folders and files, against which glob patterns are matched."""

    def glob(self, folder: str, parts: list[str]) -> Iterator[str]:
        """Yield the paths below `folder` that match `parts`, the components of a pattern.

        A name that exists literally is not treated as a pattern. If brackets match nothing as a
        character set, they are tried as literal brackets.
        """
        if not parts:
            yield folder
            return
        part, rest = parts[0], parts[1:]
        literal, is_plain = self.join(folder, part), rest and not glob.has_magic(part)
        if part == "**":
            yield from self.at_any_depth(folder, rest)
        elif is_plain or ("*" not in part and self.exists(literal, folder=bool(rest))):
            yield from self.glob(literal, rest)
        elif glob.has_magic(part):
            names = self.names(folder, part, folders=bool(rest))
            paths = [self.join(folder, name) for name in self.fitting(names, part)]
            if not rest:
                yield from paths
                return
            for found in self.each(lambda path: list(self.glob(path, rest)), paths):
                yield from found

    def each(self, work: Callable[[str], T], folders: list[str]) -> list[T]:
        """Return `work(folder)` for each folder."""
        return list(map(work, folders))

    def fitting(self, names: list[str], part: str) -> list[str]:
        return fnmatch.filter(names, part) or fnmatch.filter(names, part.replace("[", "[[]"))

    @abstractmethod
    def join(self, folder: str, name: str) -> str: ...

    @abstractmethod
    def exists(self, path: str, *, folder: bool = False) -> bool: ...

    @abstractmethod
    def names(self, folder: str, part: str, *, folders: bool) -> list[str]:
        """List the candidates for `part` in a folder. With `folders`, list only subfolders."""

    @abstractmethod
    def at_any_depth(self, folder: str, parts: list[str]) -> Iterator[str]:
        """Yield what `**`, followed by `parts`, matches."""


class LocalTree(Tree):
    """The local disk. As in the shell, a wildcard does not match the dot of a hidden name."""

    def matches(self, pattern: str) -> list[str]:
        drive, rest = os.path.splitdrive(pattern)
        parts = rest.replace(os.sep, "/").split("/")
        root = drive + os.sep * (not parts[0])
        return list(dict.fromkeys(self.glob(root, parts[not parts[0] :])))

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def exists(self, path: str, *, folder: bool = False) -> bool:
        return os.path.lexists(path)

    def names(self, folder: str, part: str, *, folders: bool) -> list[str]:
        try:
            with os.scandir(folder or ".") as scan:
                names = [entry.name for entry in scan if not folders or _is_folder(entry)]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []
        return [name for name in names if part.startswith(".") or not name.startswith(".")]

    def at_any_depth(self, folder: str, parts: list[str]) -> Iterator[str]:
        waiting: list[tuple[str, tuple[str, ...]]] = [(folder, (os.path.realpath(folder),))]
        while waiting:
            folder, above = waiting.pop()
            yield from self.glob(folder, parts or ["*"])
            for name in self.names(folder, "*", folders=True):
                if below := _entered(path := self.join(folder, name), above):
                    waiting.append((path, below))

    def files(self, folder: str, hidden: tuple[str, ...], *, deep: bool) -> Iterator[str]:
        """Yield the files in a folder. Skip files and folders whose names start with `hidden`."""
        waiting: list[tuple[str, tuple[str, ...]]] = [(folder, (os.path.realpath(folder),))]
        while waiting:
            folder, above = waiting.pop()
            with os.scandir(folder) as scan:
                entries = [entry for entry in scan if not entry.name.startswith(hidden)]
            for entry in entries:
                if not _is_folder(entry):
                    yield entry.path
                elif deep and (below := _entered(entry.path, above)):
                    waiting.append((entry.path, below))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `is_dir` raises for a link to itself.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _entered(path: str, above: tuple[str, ...]) -> tuple[str, ...] | None:
    """Append a folder to `above`, the real paths of its ancestors. Return None for a link loop."""
    if not os.path.islink(path):
        return (*above, os.path.join(above[-1], os.path.basename(path)))
    target = os.path.realpath(path)
    inside = os.path.join(target, "")
    return (
        None if any(os.path.join(one, "").startswith(inside) for one in above) else (*above, target)
    )


class RemoteTree(Tree):
    """A remote file system. `infos` holds fsspec's description of each path seen so far.

    fsspec's own `glob` and `walk` skip a folder that cannot be listed. Here that is an error.
    `answers` caches the server's responses, so that another tree of the same URL can reuse them.
    """

    def __init__(self, remote: Remote, answers: dict[Any, Any]) -> None:
        self._remote, self._answers = remote, answers
        self._branching = threading.Lock()
        self.infos: dict[str, Any] = {}
        self._listed: dict[str, list[str]] = {}

    def matches(self, pattern: str) -> list[str]:
        parts = pattern.split("/")
        plain = next(place for place, part in enumerate(parts) if glob.has_magic(part))
        root = "/".join(parts[:plain]) or "/" * bool(plain)
        return list(dict.fromkeys(self.glob(root, parts[plain:])))

    def join(self, folder: str, name: str) -> str:
        return f"{folder.rstrip('/')}/{name}" if folder else name

    def each(self, work: Callable[[str], T], folders: list[str]) -> list[T]:
        # Only one level of the tree uses threads at a time, which bounds their number.
        if len(folders) < 2 or not self._branching.acquire(blocking=False):
            return super().each(work, folders)
        try:
            return map_on_threads(work, folders, self._remote.requests_at_once())
        finally:
            self._branching.release()

    def exists(self, path: str, *, folder: bool = False, fresh: bool = False) -> bool:
        """Tell whether a path exists.

        `fresh` bypasses S3's cached listings, whose times may have milliseconds and would therefore
        give a different stamp.
        """
        if path not in self.infos and path.rpartition("/")[0] not in self._listed:
            asked = _as_folder(path) if folder else path
            # S3 may answer 403 for a missing name. If access is really denied, listing will raise.
            maybe_pattern = glob.has_magic(path) and not is_web(path)
            with suppress(FileNotFoundError, *[PermissionError] * maybe_pattern):
                options = (
                    {"refresh": True} if fresh and self._remote.connections().protocol in S3 else {}
                )
                self.infos[path] = self._ask("info", asked, **options)
        return path in self.infos

    def names(self, folder: str, part: str, *, folders: bool) -> list[str]:
        inside = [path for path in self._inside(folder) if not folders or self.is_folder(path)]
        names = (path[len(folder) :].lstrip("/") for path in inside)
        return [name for name in names if "/" not in name]

    def fitting(self, names: list[str], part: str) -> list[str]:
        # The page of a folder on the web gives escaped names.
        plain = {unquote(name): name for name in names if "%" in name}
        escaped = super().fitting(list(plain), part) if is_web(self._remote.url) else []
        return super().fitting(names, part) or [plain[name] for name in escaped]

    def at_any_depth(self, folder: str, parts: list[str]) -> Iterator[str]:
        files = self.files(folder, deep=True)
        if not parts:
            yield from files
            return
        for inner in [one for one in list(self._listed) if one == folder or _is_below(one, folder)]:
            yield from self.glob(inner, parts)

    def is_folder(self, path: str) -> bool:
        return bool(self.infos[path]["type"] == "directory")

    def files(self, folder: str, *, deep: bool) -> list[str]:
        """Return the files in a folder."""
        if deep and _FLAT.match(self._remote.url):
            return self._all_at_once(folder)
        files, waiting, seen = [], [folder], {folder}
        while waiting:
            level, waiting = self.each(self._inside, waiting), []
            for path in chain.from_iterable(level):
                if not self.is_folder(path):
                    files.append(path)
                elif deep and path not in seen:
                    seen.add(path)
                    waiting.append(path)
        return list(dict.fromkeys(files))

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        if (method, path) not in self._answers:
            self._answers[method, path] = self._remote.call(methodcaller(method, path, **options))
        return self._answers[method, path]

    def _inside(self, folder: str) -> list[str]:
        if folder not in self._listed:
            asked, found = _as_folder(folder), []
            with suppress(FileNotFoundError, NotADirectoryError):
                found = self._ask("ls", asked, detail=True)
            infos = {info["name"].rstrip("/"): info for info in found}
            infos = {path: info for path, info in infos.items() if _is_below(path, folder)}
            self.infos.update(infos)
            self._listed[folder] = list(infos)
        return self._listed[folder]

    def _all_at_once(self, folder: str) -> list[str]:
        found = self._ask("find", folder, detail=True)
        files = [path for path in found if _is_below(path, folder) and not path.endswith("/")]
        listed: dict[str, list[str]] = {folder: []}
        for path in files:
            self.infos[path] = found[path]
            while (parent := path.rpartition("/")[0]) not in listed and _is_below(parent, folder):
                listed[parent] = [path]
                self.infos[path := parent] = {"type": "directory"}
            listed.get(parent, listed[folder]).append(path)
        self._listed.update(listed)
        return files


def _as_folder(path: str) -> str:
    # A web server may recognise a folder only by its trailing slash.
    return f"{path}/" if is_web(path) else path


def _is_below(path: str, folder: str) -> bool:
    if folder.endswith("/") or not folder:
        return path.startswith(folder) and path != folder
    # A link on a web page may lead up again.
    return path.startswith(f"{folder}/") and not {".", ".."} & {*path[len(folder) :].split("/")}
