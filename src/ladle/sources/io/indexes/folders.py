"""Reads and writes whole objects in an `index_dir`, which is local or remote."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ladle._files import replacing
from ladle.sources.io.files import File
from ladle.sources.io.paths import is_url, present
from ladle.sources.remote.causes import status_of
from ladle.sources.remote.file_system import Remote
from ladle.sources.remote.urls import is_web, shown, unsigned

_TAKEN = (409, 412)
_BEYOND_THE_END, _NOT_IMPLEMENTED = 416, 501


class LocalFolder:
    """A folder on a disk, which other machines may have mounted too.

    Attributes:
        identity: its absolute path. The catalog also names files relative to it.
        shown: its name in messages.
    """

    def __init__(self, path: str) -> None:
        self.identity = self.shown = os.path.abspath(os.path.expanduser(path))

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        try:
            with open(os.path.join(self.identity, name), "rb") as stream:
                stream.seek(start)
                return stream.read(-1 if stop is None else stop - start)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None

    def files(self, names: Sequence[str]) -> dict[str, File]:
        """Return, by name, those of some objects that exist."""
        return _present({os.path.join(self.identity, name): name for name in names}, {})

    def put(self, name: str, data: bytes) -> None:
        os.makedirs(self.identity, exist_ok=True)
        with replacing(os.path.join(self.identity, name), durable=False) as stream:
            stream.write(data)

    def create(self, name: str, data: bytes) -> bool:
        os.makedirs(self.identity, exist_ok=True)
        try:
            with open(os.path.join(self.identity, name), "xb") as stream:
                stream.write(data)
        except FileExistsError:
            return False
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.identity, name))


class RemoteFolder:
    """A folder behind fsspec, which works as a `LocalFolder` does. On the web it is read-only."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._remote, self.shown = Remote(url, options), shown(url)
        self.identity = unsigned(url).partition("?")[0]

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        def read(system: Any) -> bytes:
            system.invalidate_cache()
            try:
                # Without a start, s3fs would first ask for the size.
                return bytes(system.cat_file(self._key(name), start=start, end=stop))
            except OSError as error:
                if status_of(error.__cause__ or error) == _BEYOND_THE_END:
                    return b""
                raise

        try:
            data = self._remote.call(read, "Reading")
        # S3 answers 403 for a missing name if the caller may not list the bucket.
        except (FileNotFoundError, PermissionError):
            return None
        ignores_ranges = stop is not None and len(data) > stop - start
        return data[start:stop] if ignores_ranges else data

    def files(self, names: Sequence[str]) -> dict[str, File]:
        urls = {_within(self._remote.url, name): name for name in names}
        return _present(urls, self._remote.options)

    def put(self, name: str, data: bytes) -> None:
        self._check_writable()
        self._remote.call(lambda system: self._write(system, name, data), "Writing to")

    def create(self, name: str, data: bytes) -> bool:
        def write(system: Any) -> bool:
            try:
                self._write(system, name, data, mode="create")
            except OSError as error:
                status = status_of(error.__cause__ or error)
                if isinstance(error, FileExistsError) or status in _TAKEN:
                    return False
                if status != _NOT_IMPLEMENTED:
                    raise
                # Without conditional writes, two ranks may now and then both go ahead.
                self._write(system, name, data)
            return True

        self._check_writable()
        return self._remote.call(write, "Writing to")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._remote.call(lambda system: system.rm_file(self._key(name)), "Writing to")

    def _check_writable(self) -> None:
        if is_web(self._remote.url):
            raise PermissionError("a folder on the web is only read")

    def _write(self, system: Any, name: str, data: bytes, **options: Any) -> None:
        # Object stores, which are asynchronous, have no folders and would make a bucket instead.
        if not system.async_impl:
            system.makedirs(self._key(""), exist_ok=True)
        system.pipe_file(self._key(name), data, **options)

    def _key(self, name: str) -> str:
        return _within(self._remote.connections().key(self._remote.url), name)


def _within(folder: str, name: str) -> str:
    folder, mark, query = folder.partition("?") if is_web(folder) else (folder, "", "")
    return f"{folder.rstrip('/')}/{name}{mark}{query}"


def _present(names: Mapping[str, str], options: Mapping[str, Any]) -> dict[str, File]:
    return {names[path]: file for path, file in present(list(names), options).items()}


Folder = LocalFolder | RemoteFolder


def folder_at(path: str, options: Mapping[str, Any], files: Sequence[File]) -> Folder:
    """Open an `index_dir`. It gets `options` unless they are meant for another server's files."""
    if not is_url(path := path.removeprefix("file://")):
        return LocalFolder(path)
    urls = {file.remote.url for file in files if file.remote}
    if urls and not any(_receiver(url) == _receiver(path) for url in urls):
        # A chain of file systems has its options by protocol.
        chained = any(
            "::" in url and _receiver(url.rpartition("::")[2]) == _receiver(path) for url in urls
        )
        options = options.get(path.partition("://")[0], {}) if chained else {}
    return RemoteFolder(path, options)


def _receiver(url: str) -> str:
    """Return who gets a URL's `storage_options`: its host on the web, or else its protocol."""
    if is_web(url):
        return "/".join(unsigned(url).split("/")[:3])
    return url.partition("://")[0].replace("s3a", "s3")
