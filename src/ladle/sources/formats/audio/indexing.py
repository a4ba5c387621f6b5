"""Reads the headers of many audio files, and stores them as indexes.

One index covers a group of files. Loading an index for each file would be as slow as reading the
headers again.
"""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.sources.formats.audio import decoding
from ladle.sources.formats.audio.data import PagedData
from ladle.sources.formats.audio.track import AudioError, Header
from ladle.sources.formats.storage import Storage
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.io.indexes.container import digest
from ladle.sources.io.indexes.names import outer_url, version
from ladle.sources.io.threads import map_on_threads

KIND = "audio-1"

# A group ends after a file whose name hashes to a multiple of `_USUAL`. So adding or removing a
# file changes its own group, and seldom another.
_FEWEST, _USUAL, _MOST = 64, 512, 2048
_PAGE_BYTES = 2**14
# Up to this many groups are read at once. They share the server's allowance of parallel requests.
_GROUPS_AT_ONCE = 8


class Headers(NamedTuple):
    """The headers of a source's files."""

    table: Ids  # a row for each file, with the fields of `Header`. All 0 if the file is damaged
    damage: dict[int, str]  # by row
    read: int  # how many this process had to read


def headers(files: Sequence[File], max_seconds: float, storage: Storage) -> Headers:
    """Return the headers of `files`. Only those that no index holds are read from the files."""
    groups = [(_stand_in([files[row] for row in rows]), rows) for rows in _groups(files)]
    rows_of, counts = dict(groups), []

    def build(stand_in: File, advance: Callable[[int], None]) -> Index:
        own = [files[row].uncached() for row in rows_of[stand_in]]
        counts.append(len(own))
        return _index(own, max_seconds, min(len(groups), _GROUPS_AT_ONCE), advance)

    found = storage.indexes([stand_in for stand_in, _ in groups], KIND, build, max_seconds)
    table = np.empty((len(files), len(Header._fields)), np.int64)
    damage: dict[int, str] = {}
    for (_, rows), index in zip(groups, found, strict=True):
        table[rows] = index.arrays["headers"]
        damage |= {rows[place]: problem for place, problem in index.facts["damage"]}
    return Headers(table, damage, sum(counts))


def _groups(files: Sequence[File]) -> Iterator[list[int]]:
    """Yield each group as places in `files`. The groups do not depend on the order of `files`."""
    rows: list[int] = []
    for name, _, row in sorted((f.identity, outer_url(f), row) for row, f in enumerate(files)):
        rows.append(row)
        if len(rows) >= _FEWEST and (
            len(rows) == _MOST or zlib.crc32(os.fsencode(os.path.basename(name))) % _USUAL == 0
        ):
            yield rows
            rows = []
    if rows:
        yield rows


def _stand_in(group: list[File]) -> File:
    """Return a made-up `File` that keys a group's index. Its stamp changes if any file changes."""
    names = [file.identity for file in group]
    shared = len(os.path.commonprefix(names))  # noqa: RUF071 (any common start will do)
    path = f"{names[0]}#{digest([[name[shared:] for name in names], [*map(outer_url, group)]])}"
    stamp = digest([version(file) for file in group])
    return File(path, sum(file.size for file in group), stamp, group[0].remote)


def _index(
    group: list[File], max_seconds: float, at_once: int, advance: Callable[[int], None]
) -> Index:
    def look(file: File) -> Header | str:
        try:
            return decoding.header_of(decoding.track_of(PagedData(file, _PAGE_BYTES)), max_seconds)
        except AudioError as error:
            return str(error)
        finally:
            advance(file.size)

    if remote := next((file.remote for file in group if file.remote), None):
        seen = map_on_threads(look, group, max(1, remote.requests_at_once() // at_once))
    else:
        seen = list(map(look, group))
    damage = [[place, own] for place, own in enumerate(seen) if isinstance(own, str)]
    table = np.array([(0, 0, 0) if isinstance(own, str) else own for own in seen], "<i8")
    return Index({"damage": damage}, {"headers": table})
