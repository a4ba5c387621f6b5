"""From a path, glob, folder, URL or list of them to files."""

import glob
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ladle.sources.formats.files import File
from ladle.sources.formats.remote import Remote, retried

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Options = Mapping[str, Any] | None
Wanted = Callable[[str], bool]

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_STAMPS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "blob_id"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "created"),
)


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
) -> list[File]:
    """Return the files that `paths` name: a list in its own order, each of its entries sorted.

    A folder gives its files, with those of its subfolders if `deep`. Names that start as `hidden`
    are left out, and so are files that are not `wanted`. An entry that gives none is an error.
    """
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    single = isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable)
    entries: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not entries:
        raise ValueError("The list of paths is empty. If it came from a glob, check the pattern.")
    files: list[File] = []
    choice = _Choice(wanted, deep, hidden)
    for entry in sorted(entries, key=str) if isinstance(paths, (set, frozenset)) else entries:
        if isinstance(entry, File):
            files.append(entry)
            continue
        if not isinstance(entry, (str, bytes, os.PathLike)):
            raise TypeError(f"A path must be text or a Path, not {entry!r}.")
        text = os.fsdecode(entry).removeprefix("file://")
        if not text:
            raise ValueError("A path is empty. Write '.' for the working folder.")
        for path in _counted(text):
            if _URL.match(path):
                found = list(_remote(Remote(path, storage_options or {}), choice))
            else:
                found = list(_local(os.path.expanduser(path), choice))
            if not found:
                raise FileNotFoundError(f"No {what} were found at {path!r}. Check the path.")
            files += sorted(found, key=lambda file: file.path)
    return files


def _local(path: str, choice: _Choice) -> Iterator[File]:
    for match in [path] if os.path.exists(path) else glob.glob(path, recursive=True):
        match = os.path.abspath(match)
        if not os.path.isdir(match):
            yield File.local(match)
        # `**` matches both a folder and what is in it.
        elif "**" not in path:
            yield from _in_folder(match, choice)


def _in_folder(folder: str, choice: _Choice) -> Iterator[File]:
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(choice.hidden)]
    for entry in entries:
        if not entry.is_dir():
            if choice.wanted(entry.name):
                yield File.local(entry.path)
        elif choice.deep:
            yield from _in_folder(entry.path, choice)


def _remote(remote: Remote, choice: _Choice) -> Iterator[File]:
    system, key = remote.connect()
    # In a web address, "?" starts the query.
    is_pattern = "*" in key.partition("?")[0] if key.startswith("http") else glob.has_magic(key)

    def listed() -> dict[str, Any]:
        system.invalidate_cache()
        if is_pattern:
            return dict(system.glob(key, detail=True))
        if (info := system.info(key))["type"] != "directory":
            return {key: info}
        inside = system.find(key, maxdepth=None if choice.deep else 1, detail=True)
        return {name: info for name, info in inside.items() if choice.takes(name[len(key) :])}

    try:
        infos = retried(listed, f"Listing {remote.url}")
    except FileNotFoundError:
        return
    for name, info in infos.items():
        if info["type"] == "directory" or name.endswith("/"):
            continue
        url = system.unstrip_protocol(name)
        if info.get("size") is None:
            info = retried(lambda: system.info(name), f"Listing {url}")  # noqa: B023
        if info.get("size") is None:
            raise ValueError(f"The server does not tell the size of {url}. Download the file.")
        # A file that shows no sign of change must count as changed.
        stamp = "/".join(str(info[sign]) for sign in _STAMPS if info.get(sign)) or uuid.uuid4().hex
        yield File(url, int(info["size"]), stamp, remote, name)


def _counted(text: str) -> list[str]:
    """Spell out ranges of numbers, as in "train-{000..099}.tar"."""
    match = _RANGE.search(text)
    if match is None or os.path.exists(text):
        return [text]
    first, last = match.groups()
    if int(first) > int(last):
        raise ValueError(f"The range in {text!r} runs backwards. Put the smaller number first.")
    return [
        f"{text[: match.start()]}{number:0{len(first)}}{rest}"
        for number in range(int(first), int(last) + 1)
        for rest in _counted(text[match.end() :])
    ]
