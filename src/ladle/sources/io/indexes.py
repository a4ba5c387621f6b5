"""Builds the index of each file, and keeps it in the user's cache folder.

`docs/indexes.md` describes the format.
"""

import hashlib
import json
import math
import os
import struct
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._files import replacing
from ladle._warnings import warn
from ladle.sources.io.files import File
from ladle.sources.io.progress import Progress
from ladle.sources.io.threads import map_on_threads
from ladle.sources.reader import cores
from ladle.sources.remote.urls import unsigned

VERSION = 1

_MAGIC = b"LADLEI%02d" % VERSION
_HEADER = struct.Struct("<8sII")  # magic, length of the JSON, CRC-32 of all that follows
_THREADS = 8


class Index(NamedTuple):
    """What one scan of a file has found, such as where its samples lie. Each format fills it."""

    facts: Any  # plain JSON values
    arrays: dict[str, NDArray[Any]]


# Reads a file, and tells the callback how many more of its bytes are done.
Build = Callable[[File, Callable[[int], None]], Index]


def indexes(files: Sequence[File], kind: str, build: Build, settings: Any = None) -> list[Index]:
    """Return the index of each file, building on threads those that are missing or stale.

    `kind` names the reader and the version of its index, as in "tar-1". `settings` are JSON
    values: whatever else decides the result of `build`.
    """
    folder = os.path.join(cache_folder(), "indexes")
    places = {file: os.path.join(folder, _name(file, kind, settings)) for file in files}
    found = {file: index for file, place in places.items() if (index := _load(place, file))}
    missing = [file for file in places if file not in found]
    if missing:
        failures: list[OSError] = []
        stopped = threading.Event()
        title = f"Indexing {len(missing):,} file{'s' * (len(missing) > 1)}"
        progress = Progress(title, sum(file.size for file in missing))

        def make(file: File) -> Index:
            done = 0

            def advance(count: int) -> None:
                nonlocal done
                if stopped.is_set():
                    raise InterruptedError
                done += count
                progress.advance(count)

            # Through the format, so that a new index is just like one that was loaded.
            data = encode(build(file, advance), file)
            progress.advance(file.size - done)
            try:
                _store(places[file], data)
            except OSError as error:
                failures.append(error)
            return decode(data)[1]

        remote = any(file.remote for file in missing)
        threads = _THREADS if remote else min(_THREADS, cores())
        with closing(progress):
            found.update(zip(missing, map_on_threads(make, missing, threads, stopped), strict=True))
        if failures:
            warn(
                f"Indexes cannot be kept in {folder} ({failures[0].strerror}), so each run "
                "builds them again. Set LADLE_CACHE_DIR to a folder that can be written."
            )
    return [found[file] for file in files]


def cache_folder() -> str:
    if chosen := os.environ.get("LADLE_CACHE_DIR"):
        return os.path.expanduser(chosen)
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}
    base = os.environ.get("XDG_CACHE_HOME") or usual.get(sys.platform) or "~/.cache"
    return os.path.join(os.path.expanduser(base), "ladle")


def encode(index: Index, file: File) -> bytes:
    arrays = index.arrays.items()
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays]
    head = {"size": file.size, "stamp": file.stamp, "facts": index.facts, "arrays": listed}
    text = json.dumps(head).encode()
    parts = [text, *(array.tobytes() for _, array in arrays)]
    body = b"".join(part + bytes(-len(part) % 8) for part in parts)
    return _HEADER.pack(_MAGIC, len(text), zlib.crc32(body)) + body


def decode(data: bytes) -> tuple[tuple[int, str], Index]:
    """Return the size and stamp of the file that was indexed, and its index."""
    magic, length, checksum = _HEADER.unpack_from(data)
    if magic != _MAGIC or zlib.crc32(memoryview(data)[_HEADER.size :]) != checksum:
        raise ValueError("This is not a whole index of this version.")
    place = _HEADER.size + length
    head, arrays = json.loads(data[_HEADER.size : place]), {}
    for name, dtype, shape in head["arrays"]:
        place += -place % 8
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), place).reshape(shape)
        place += arrays[name].nbytes
    return (head["size"], head["stamp"]), Index(head["facts"], arrays)


def _name(file: File, kind: str, settings: Any) -> str:
    # The URL of a file inside another, as in "zip://a::s3://b", does not name the outer one.
    outer = unsigned(file.remote.url).partition("::")[2] if file.remote else ""
    key = json.dumps([file.identity, outer, settings], sort_keys=True).encode()
    return f"{kind}-{hashlib.sha256(key).hexdigest()[:32]}.index"


def _load(place: str, file: File) -> Index | None:
    try:
        with open(place, "rb") as stream:
            made_for, index = decode(stream.read())
    except (OSError, ValueError, struct.error):
        return None
    return index if made_for == (file.size, file.stamp) else None


def _store(place: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(place), exist_ok=True)
    # Private, as it may hold some of the data. Its checksum finds out a write that was lost.
    with replacing(place, mode=0o600, durable=False) as stream:
        stream.write(data)
