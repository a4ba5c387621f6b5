"""Fetches ranges of a remote file ahead, so that the small reads that follow cost no requests."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields

from ladle.sources.io.files import File
from ladle.sources.io.threads import map_on_threads
from ladle.sources.remote.versions import Fetched
from ladle.sources.traffic import carried

# These match `File.checksum`, which reads a small file whole, and a larger one in 8 KiB pieces.
_SMALL_BYTES, _END_BYTES = 2**16, 2**13
_THREADS = 8
# Ranges that touch are joined up to this size.
LARGEST_REQUEST = 2**26


@dataclass(frozen=True, slots=True)
class _Held(File):
    """A file of which some pieces are in memory. The rest is fetched when it is read."""

    pieces: tuple[tuple[int, Fetched], ...] = field(default=(), compare=False, repr=False)

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        stop = self.size if length is None else min(self.size, offset + length)
        parts: list[Fetched] = []
        for start, data in self.pieces:
            if start < stop and offset < min(stop, start + len(data)):
                if offset < start:
                    parts.append(File.read(self, offset, start - offset))
                parts.append(data[max(0, offset - start) : stop - start])
                offset = start + len(data)
        if offset < stop:
            parts.append(File.read(self, offset, stop - offset))
        return b"".join(parts)

    def view(self, offset: int, length: int) -> Fetched:
        for start, data in self.pieces:
            if start <= offset and offset + length <= start + len(data):
                return memoryview(data)[offset - start : offset - start + length]
        return self.read(offset, length)


def holding(file: File, ranges: Collection[tuple[int, int]]) -> File:
    """Fetch some `(start, stop)` ranges in parallel, and return a file that keeps them in memory.

    A local file is returned unchanged.
    """
    if file.remote is None or not ranges:
        return file

    def fetch(span: tuple[int, int]) -> tuple[int, Fetched]:
        return span[0], file.view(span[0], span[1] - span[0])

    spans: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        first, end = spans[-1] if spans else (0, -1)
        if start < end or (start == end and stop - first <= LARGEST_REQUEST):
            spans[-1] = first, max(stop, end)
        else:
            spans.append((start, stop))
    pieces = (
        map_on_threads(carried(fetch), spans, _THREADS) if len(spans) > 1 else map(fetch, spans)
    )
    own = {one.name: getattr(file, one.name) for one in fields(File) if one.init}
    return _Held(**own, pieces=tuple(pieces))


def holding_an_end(file: File, *, last: bool) -> File:
    """Fetch a file's first or `last` bytes once, to serve both its header and its checksum."""
    if file.size <= _SMALL_BYTES:
        return holding(file, [(0, file.size)])
    return holding(file, [(file.size - _END_BYTES, file.size) if last else (0, _END_BYTES)])
