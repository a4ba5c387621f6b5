"""Reads a record file from start to end, for the indexers of tar, TFRecord and JSON Lines."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ladle.sources.blocks.extents import BLOCK, Extents
from ladle.sources.blocks.record_blocks import read_chunks
from ladle.sources.io import zstd
from ladle.sources.io.compression import compression_of
from ladle.sources.io.deflate import HEAD, Broken, Points, inflatable, inflate
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index


class Scan:
    """Reads a file once from start to end to build its index, decompressing it if necessary.

    An indexer makes one for each file, and uses it on one thread. `takes_zstd` also accepts zstd.
    `mid_byte` allows gzip restart points in the middle of a byte, so that the points lie closer to
    the blocks. The index then has a column for their bit offsets.

    Attributes:
        place: the offset of the next byte, counted after decompression.
        broken: why the bytes ended early, or "" if they did not.
    """

    def __init__(
        self,
        file: File,
        is_plain: Callable[[bytes], bool],
        advance: Callable[[int], None],
        *,
        takes_zstd: bool = False,
        mid_byte: bool = False,
    ) -> None:
        head = file.read(0, HEAD)
        self.compression = inflatable(head, is_plain)
        self.place, self.broken = 0, ""
        self._file, self._advance, self._stored = file, advance, 0
        self._mid_byte, self._ahead = mid_byte, memoryview(b"")
        self._points: Points | zstd.Frames = Points(BLOCK, mid_byte=mid_byte)
        self._pieces = self._chunks()
        if takes_zstd and compression_of(head) == "zstd":
            self.compression, self._points = "zstd", zstd.Frames(BLOCK)
            self._pieces = zstd.unpack(self._pieces, self._points)
        elif self.compression:
            self._pieces = inflate(self._pieces, self.compression, noted=self._points)

    def peek(self, size: int) -> memoryview:
        """Return at least the next `size` bytes, unless the file ends, without consuming them."""
        if len(self._ahead) < size:
            parts: list[Any] = [self._ahead] * bool(self._ahead)
            missing = size - len(self._ahead)
            while missing > 0 and (piece := self._next_piece()):
                parts.append(piece)
                missing -= len(piece)
            self._ahead = memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
        return self._ahead

    def skip(self, size: int) -> None:
        """Move on by `size` bytes, or to the end of the file."""
        if not self.compression and size > len(self._ahead):
            jump = min(size - len(self._ahead), self._file.size - self._stored)
            self._advance(jump)
            self._stored, self.place, size = self._stored + jump, self.place + jump, size - jump
        while size and (ahead := self.peek(1)):
            self._ahead = ahead[size:]
            passed = len(ahead) - len(self._ahead)
            self.place, size = self.place + passed, size - passed

    def index(self, extents: Extents, damage: list[tuple[int, str]], **facts: Any) -> Index:
        """Return the file's index. `damage` has the row and problem of each extent of size 0."""
        points = self._points.kept
        arrays = {name: extents[name] for name in ("start", "size", "mark")}
        places = [(own.stored, own.inflated, len(own.history), own.bit) for own in points]
        arrays["points"] = np.array(places, "<i8").reshape(-1, 4)[:, : 3 + self._mid_byte]
        arrays["histories"] = np.frombuffer(b"".join(point.history for point in points), np.uint8)
        return Index({"compression": self.compression, "damage": damage, **facts}, arrays)

    def _next_piece(self) -> bytes:
        try:
            return next(filter(None, self._pieces), b"")
        except Broken as error:
            self.broken = str(error)
            return b""

    def _chunks(self) -> Iterator[bytes]:
        while chunk := next(read_chunks(self._file, self._stored), b""):
            self._advance(len(chunk))
            self._stored += len(chunk)
            yield chunk
