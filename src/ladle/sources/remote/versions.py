"""Reads a range of a remote file, and finds out if the file is still the one that was listed."""

import re
import uuid
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from ladle.sources.remote.causes import status_of

# The fields of `info` that make up a stamp. Their order must never change, since indexes and disk
# caches depend on the stamp.
_SIGNS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "blob_id"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "created"),
)
# Fields from FTP, zip and GitHub. They detect a change within a run, but not between runs.
_WEAK_SIGNS = ("modify", "CRC", "sha")
_UNKNOWN = "unknown-"
# The stamp of a file on the web: its ETag, Content-MD5 and Last-Modified, where it has them.
_WEB_STAMP = re.compile(
    r"(?P<tag>.*?)(?:(?:^|/)[A-Za-z0-9+/]{22}==)?(?:(?:^|/)(?P<date>[A-Z][a-z]{2,8},? [^/\"]+))?"
)
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+)?")
_PIECE_BYTES = 2**20

Fetched = bytes | memoryview


class ChangedError(Exception):
    """The file is not the version that was listed. `File` turns this into a `FormatError`."""


class NoRangesError(Exception):
    """The server has answered with other bytes than those that were asked for."""


class Version(NamedTuple):
    """The size and the stamp that a remote file had when it was listed."""

    size: int
    stamp: str

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Version":
        """Return the version that fsspec's `info` describes."""
        stamp = "/".join(str(info[sign]) for sign in _SIGNS if info.get(sign))
        if not stamp:
            # A file that shows no sign of change must count as changed in the next run.
            weak = next((f"{info[sign]}/" for sign in _WEAK_SIGNS if info.get(sign)), _UNKNOWN)
            stamp = weak + uuid.uuid4().hex
        return cls(int(info["size"]), stamp)

    def check(self, system: Any, key: str) -> None:
        """Ask the file system, and raise `ChangedError` if it has another version."""
        system.invalidate_cache()
        info = system.info(key)
        signs = [info[sign] for sign in (*_SIGNS, *_WEAK_SIGNS) if info.get(sign)]
        # A listing may give as a number the time that `info` gives as a date.
        signs += [sign.timestamp() for sign in signs if isinstance(sign, datetime)]
        if info.get("size") not in (None, self.size):
            raise ChangedError
        known = signs and not self.stamp.startswith(_UNKNOWN)
        if known and not any(f"{self.stamp}/".startswith(f"{sign}/") for sign in signs):
            raise ChangedError


def read_web(system: Any, key: str, version: Version, offset: int, length: int) -> Fetched:
    """Read with one request. fsspec's `cat_file` would drop the headers, which tell the version."""
    from fsspec.asyn import sync  # type: ignore[import-untyped]

    listed = None if version.stamp.startswith(_UNKNOWN) else _WEB_STAMP.fullmatch(version.stamp)
    tag, date = listed.groups() if listed else ("", None)
    # A compressed answer would have other offsets, and often another ETag.
    ours = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
    if tag.startswith('"'):
        ours["If-Match"] = tag
    options = system.kwargs | {"headers": {**system.kwargs.get("headers", {}), **ours}}

    async def read() -> Fetched:
        session = await system.set_session()
        async with session.get(system.encode_url(key), **options) as answer:
            if answer.status in (412, 416):
                raise ChangedError
            answer.raise_for_status()
            # Many servers ignore If-Match, and it cannot hold a weak ETag.
            if tag and "ETag" in answer.headers:
                if _bare(answer.headers["ETag"]) != _bare(tag):
                    raise ChangedError
            elif date and answer.headers.get("Last-Modified", date) != date:
                raise ChangedError
            _check_range(answer.headers.get("Content-Range"), version, offset)
            if answer.status == 200 and (answer.content_length or 0) > length:
                raise NoRangesError if answer.content_length == version.size else ChangedError
            return await _received(answer.content.read, length)

    data: Fetched = sync(system.loop, read)
    return data


def read_s3(system: Any, key: str, version: Version, offset: int, length: int) -> Fetched:
    """Read with one request. s3fs's `cat_file` would drop the ETag."""
    from fsspec.asyn import sync

    bucket, name, version_id = system.split_path(key)
    asked = {"Bucket": bucket, "Key": name, "Range": f"bytes={offset}-{offset + length - 1}"}
    if version_id:
        asked["VersionId"] = version_id
    try:
        answer = system.call_s3("get_object", **asked)
    except OSError as error:
        if status_of(error.__cause__ or error) != 416:
            raise
        answer = None
    if answer is None:
        raise ChangedError

    async def read() -> Fetched:
        try:
            # The stamp ends in the time of the upload, and an ETag before it.
            tag = _bare(version.stamp.rpartition("/")[0])
            if tag and _bare(answer.get("ETag") or tag) != tag:
                raise ChangedError
            _check_range(answer.get("ContentRange"), version, offset)
            return await _received(answer["Body"].read, length)
        finally:
            answer["Body"].close()

    data: Fetched = sync(system.loop, read)
    return data


async def _received(read: Callable[[int], Awaitable[bytes]], length: int) -> Fetched:
    """Read a response of at most `length` bytes.

    Page faults in fresh memory cost more than the transfer. So each piece is copied and freed at
    once, and the buffer comes from NumPy, which asks for huge pages.
    """
    buffer, filled = np.empty(length, np.uint8).data, 0
    while piece := await read(_PIECE_BYTES):
        if filled + len(piece) > length:
            raise NoRangesError
        buffer[filled : filled + len(piece)] = piece
        filled += len(piece)
    return buffer[:filled].toreadonly()


def _bare(tag: str) -> str:
    return tag.removeprefix("W/").strip('"')


def _check_range(header: str | None, version: Version, offset: int) -> None:
    if told := _CONTENT_RANGE.match(header or ""):
        if int(told[2] or version.size) != version.size:
            raise ChangedError
        if int(told[1]) != offset:
            raise NoRangesError
