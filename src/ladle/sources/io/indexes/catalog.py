"""Stores the indexes of many files in a few objects of an `index_dir`.

A *pack* holds indexes end to end, and never changes. The *catalog* records which pack holds each
file's index, and for which version of the file. So a reader needs no listing, only one request for
the catalog and one for each pack.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ladle.sources.io.files import File
from ladle.sources.io.indexes.container import Index, digest, encode, if_whole
from ladle.sources.io.indexes.folders import Folder
from ladle.sources.io.indexes.names import names, version
from ladle.sources.io.paths import INDEX_PREFIX
from ladle.sources.io.threads import map_on_threads

VERSION = 1
PACK_BYTES = 2**25
# Repack a reader's indexes once they are spread over this many more packs than they need.
SPARE_PACKS = 8

_GAP_BYTES = 2**20  # a request reads through a gap of up to this size
_HASH_BYTES = 16
_THREADS = 8


class _Place(NamedTuple):
    """The pack that holds an index, and the index's byte range in it."""

    pack: str
    start: int
    stop: int


class Catalog:
    """The indexes in a folder that have the same kind and settings. Threads share it.

    Attributes:
        stem: the prefix of the names of its objects.
    """

    def __init__(self, folder: Folder, kind: str, settings: Any) -> None:
        self.folder = folder
        self.stem = f"{INDEX_PREFIX}{VERSION}.{kind}-{digest(settings)[:16]}"
        self._data: bytes | None = None
        # The hash of a file's version and the place of its index, by the hash of the file's name.
        self._entries: dict[bytes, tuple[bytes, _Place]] = {}
        self._damaged: set[_Place] = set()

    def refresh(self) -> None:
        """Read the catalog. One that is missing or damaged counts as empty."""
        data = self.folder.get(f"{self.stem}.catalog")
        if data == self._data:
            return
        entries = {}
        if (stored := if_whole(data)) is not None:
            rows = zip(stored.arrays["hashes"], stored.arrays["places"].tolist(), strict=True)
            for hashes, (pack, start, stop) in rows:
                both, place = hashes.tobytes(), _Place(stored.facts["packs"][pack], start, stop)
                entries[both[:_HASH_BYTES]] = both[_HASH_BYTES:], place
        self._entries, self._data = entries, data

    def load(self, files: Iterable[File]) -> dict[File, Index]:
        """Return the indexes that the catalog has for these versions of the files."""
        places = {file: place for file in files if (place := self._place(file))}
        found: dict[_Place, Index] = {}
        for some in map_on_threads(self._read, list(_spans(places.values())), _THREADS):
            found |= some
        self._damaged.update(place for place in places.values() if place not in found)
        return {file: found[place] for file, place in places.items() if place in found}

    def lacks(self, files: Iterable[File]) -> list[File]:
        return [file for file in files if self._place(file) is None]

    def add(self, indexes: Mapping[File, Index]) -> None:
        """Write the missing indexes. First claim the catalog, and call `refresh`."""
        entries, files = dict(self._entries), self.lacks(indexes)
        held = {place for file in indexes if (place := self._place(file))}
        needed = sum(stop - start for _, start, stop in held) // PACK_BYTES
        if len({place.pack for place in held}) >= needed + SPARE_PACKS:
            files = list(indexes)
        for pack in _packs((file, encode(indexes[file], file)) for file in files):
            name, start = os.urandom(8).hex(), 0
            self.folder.put(f"{self.stem}.{name}.pack", b"".join(data for _, data in pack))
            for file, data in pack:
                entry = _hashed(version(file)), _Place(name, start, start := start + len(data))
                entries |= {_hashed(own): entry for own in names(file, self.folder.identity)}
        packs = sorted({place.pack for _, place in entries.values()})
        self.folder.put(f"{self.stem}.catalog", _encoded(entries, packs))
        unused = {place.pack for _, place in self._entries.values()}.difference(packs)
        self._entries, self._data = entries, None
        with suppress(OSError):
            for name in unused:
                self.folder.remove(f"{self.stem}.{name}.pack")

    def _place(self, file: File) -> _Place | None:
        if entries := self._entries:
            wanted = _hashed(version(file))
            for name in names(file, self.folder.identity):
                entry = entries.get(_hashed(name))
                if entry and entry[0] == wanted and entry[1] not in self._damaged:
                    return entry[1]
        return None

    def _read(self, span: list[_Place]) -> dict[_Place, Index]:
        pack, first, _ = span[0]
        try:
            data = self.folder.get(f"{self.stem}.{pack}.pack", first, span[-1].stop) or b""
        except OSError:
            return {}
        found = {place: if_whole(data[place.start - first : place.stop - first]) for place in span}
        return {place: index for place, index in found.items() if index is not None}


def _hashed(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:_HASH_BYTES]


def _spans(places: Iterable[_Place]) -> Iterator[list[_Place]]:
    """Group nearby places, so that one request can read each group."""
    span: list[_Place] = []
    for place in sorted(set(places)):
        if span and (place.pack != span[-1].pack or place.start - span[-1].stop > _GAP_BYTES):
            yield span
            span = []
        span.append(place)
    if span:
        yield span


def _packs(indexes: Iterable[tuple[File, bytes]]) -> Iterator[list[tuple[File, bytes]]]:
    pack, size = [], 0
    for file, data in indexes:
        pack.append((file, data))
        if (size := size + len(data)) >= PACK_BYTES:
            yield pack
            pack, size = [], 0
    if pack:
        yield pack


def _encoded(entries: dict[bytes, tuple[bytes, _Place]], packs: list[str]) -> bytes:
    numbers = {name: number for number, name in enumerate(packs)}
    hashes = b"".join(name + made_for for name, (made_for, _) in entries.items())
    places = [(numbers[pack], start, stop) for _, (pack, start, stop) in entries.values()]
    arrays = {
        "hashes": np.frombuffer(hashes, np.uint8).reshape(-1, 2 * _HASH_BYTES),
        "places": np.array(places, "<i8").reshape(-1, 3),
    }
    return encode(Index({"packs": packs}, arrays))
