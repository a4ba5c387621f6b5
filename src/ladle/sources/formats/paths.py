"""From a path, glob, folder, URL or list of them to files."""

import glob
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ladle.sources.formats.files import File
from ladle.sources.formats.remote import Remote, retried

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Options = Mapping[str, Any] | None
Wanted = Callable[[str], bool]

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
_STAMPS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "blob_id"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "created"),
)


def find(
    paths: Paths,
    storage_options: Options = None,
    *,
    wanted: Wanted = lambda name: True,
    deep: bool = False,
    what: str = "files",
) -> list[File]:
    """Return the files that `paths` name: a list in its own order, each of its entries sorted.

    A folder gives its files, with those of its subfolders if `deep`. Hidden ones (".x", "_x") are
    left out, and so are those whose name is not `wanted`. An entry that gives none is an error.
    """
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    single = isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable)
    entries: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not entries:
        raise ValueError("The list of paths is empty. If it came from a glob, check the pattern.")
    files: list[File] = []
    for entry in sorted(entries, key=str) if isinstance(paths, (set, frozenset)) else entries:
        if isinstance(entry, File):
            files.append(entry)
            continue
        if not isinstance(entry, (str, bytes, os.PathLike)):
            raise TypeError(f"A path must be text or a Path, not {entry!r}.")
        text = os.fsdecode(entry).removeprefix("file://")
        if not text:
            raise ValueError("A path is empty. Write '.' for the working folder.")
        if _URL.match(text):
            found = list(_remote(Remote(text, storage_options or {}), wanted, deep))
        else:
            found = list(_local(os.path.expanduser(text), wanted, deep))
        if not found:
            raise FileNotFoundError(f"No {what} were found at {text!r}. Check the path.")
        files += sorted(found, key=lambda file: file.path)
    return files


def _local(path: str, wanted: Wanted, deep: bool) -> Iterator[File]:
    for match in [path] if os.path.exists(path) else glob.glob(path, recursive=True):
        match = os.path.abspath(match)
        if not os.path.isdir(match):
            yield File.local(match)
        # `**` matches both a folder and what is in it.
        elif "**" not in path:
            yield from _in_folder(match, wanted, deep)


def _in_folder(folder: str, wanted: Wanted, deep: bool) -> Iterator[File]:
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if _is_shown(entry.name)]
    for entry in entries:
        if not entry.is_dir():
            if wanted(entry.name):
                yield File.local(entry.path)
        elif deep:
            yield from _in_folder(entry.path, wanted, deep)


def _remote(remote: Remote, wanted: Wanted, deep: bool) -> Iterator[File]:
    system, key = remote.connect()
    # In a web address, "?" starts the query.
    is_pattern = "*" in key.partition("?")[0] if key.startswith("http") else glob.has_magic(key)

    def listed() -> dict[str, Any]:
        system.invalidate_cache()
        if is_pattern:
            return dict(system.glob(key, detail=True))
        if (info := system.info(key))["type"] != "directory":
            return {key: info}
        inside = system.find(key, maxdepth=None if deep else 1, detail=True)
        return {
            name: info
            for name, info in inside.items()
            if all(map(_is_shown, parts := name[len(key) :].strip("/").split("/")))
            and wanted(parts[-1])
        }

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


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "_"))
