"""Reads every sample of some files, and says which of them fail."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ladle.cli.contents import UNREADABLE, Contents
from ladle.cli.images import check_images, encoded_images
from ladle.sources.formats.audio.encoded import EncodedAudio
from ladle.sources.formats.file_reader import FileReader
from ladle.sources.formats.images.crops import EncodedImage

_CHUNK_BYTES, _CHUNK_ROWS = 2**23, 2**14


class Damage(NamedTuple):
    """One fault in a file, and the samples that are lost to it."""

    id: int  # of the first
    samples: int
    path: str | None
    offset: int | None
    message: str

    @classmethod
    def of(cls, ids: range, error: Exception) -> "Damage":
        path = getattr(error, "path", getattr(error, "filename", None))
        return cls(ids.start, len(ids), path, getattr(error, "offset", None), str(error))


def noticed_damage(contents: Contents) -> list[Damage]:
    """Return the damage that came to light in indexing the files and looking at a few samples."""
    errors = {i: seen for i, seen in contents.looked_at.items() if isinstance(seen, Exception)}
    errors |= contents.reader.known_damage()
    return _joined(Damage.of(range(index, index + 1), errors[index]) for index in sorted(errors))


def all_damage(contents: Contents, advance: Callable[[int], None]) -> list[Damage]:
    """Read every sample. `advance` is told how many more are done."""
    source, images = contents.reader, set(encoded_images(contents))
    each = contents.weight()[0] if contents.sound else _CHUNK_BYTES // 64
    rows = min(max(1, _CHUNK_BYTES // max(1, each)), _CHUNK_ROWS)
    chunks = [range(len(source))[start : start + rows] for start in range(0, len(source), rows)]
    found = [Damage.of(ids, error) for ids, error in source.unread_damage()]
    with ThreadPoolExecutor(source.traits.threads or 1, "ladle-verify") as pool:
        results = pool.map(lambda ids: _search(source, ids, images), chunks)
        for chunk, damage in zip(chunks, results, strict=True):
            found += damage
            advance(len(chunk))
    return _joined(sorted(found, key=lambda damage: damage.id))


def _search(source: FileReader, ids: range, images: set[str]) -> list[Damage]:
    if (error := _failure(source, ids, images)) is None:
        return []
    # A message includes the error's location. The same message at both ends means one bad block.
    ends = (_failure(source, end, images) for end in (ids[:1], ids[-1:]))
    if len(ids) == 1 or all(end is not None and str(end) == str(error) for end in ends):
        return [Damage.of(ids, error)]
    half = len(ids) // 2
    return _search(source, ids[:half], images) + _search(source, ids[half:], images)


def _failure(source: FileReader, ids: range, images: set[str]) -> Exception | None:
    try:
        if source.traits.layout is None or images:
            for index, sample in zip(ids, source.read_many(list(ids)), strict=True):
                first = sample[0] if isinstance(sample, tuple) else sample
                if isinstance(first, (EncodedAudio, EncodedImage)):
                    first.decode()
                elif images:
                    check_images(source, index, sample, images)
        else:
            source.gatherer()(np.arange(ids.start, ids.stop))
    except UNREADABLE as error:
        return error
    return None


def _joined(found: Iterable[Damage]) -> list[Damage]:
    """Merge the entries that describe the same fault."""
    faults: dict[str, Damage] = {}
    for damage in found:
        if first := faults.get(damage.message):
            damage = first._replace(samples=first.samples + damage.samples)
        faults[damage.message] = damage
    return list(faults.values())
