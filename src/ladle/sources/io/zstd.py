"""Decompresses zstd streams. Decompression can begin only at the start of a frame."""

import sys
from collections.abc import Iterator
from typing import Any

from ladle._extras import require
from ladle.sources.io.deflate import Broken, Point

# A frame's blocks hold this much at most. The output of a call that fails is lost.
PIECE = 2**17
# Accept files from `zstd --long=31`. The library's default limit is 27 bits.
_WINDOW_BITS = 31


def library() -> Any:
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return require(name, "jsonl", "Reading zstd")


class Frames:
    """Collects restart points: the first frame, and each that reaches a multiple of `spacing`.

    These points decide the blocks, and so the shuffled ids. They must depend only on the file. A
    frame's `Point` has no history.
    """

    def __init__(self, spacing: int) -> None:
        self.kept = [Point(0, 0, b"")]
        self._spacing, self._unpacked, self._latest = spacing, 0, self.kept[0]

    def begin(self, stored: int) -> None:
        self._latest = Point(stored, self._unpacked, b"")

    def add(self, size: int) -> None:
        before, self._unpacked = self._unpacked, self._unpacked + size
        reaches = before // self._spacing < self._unpacked // self._spacing
        if reaches and self._latest.inflated > self.kept[-1].inflated:
            self.kept.append(self._latest)


def unpack(chunks: Iterator[bytes], noted: Frames | None = None) -> Iterator[bytes]:
    """Yield what `chunks` unpack to, in pieces of bounded size. They begin with a frame."""
    zstd, frame, stored = library(), None, 0
    options = {zstd.DecompressionParameter.window_log_max: _WINDOW_BITS}
    # In small steps, since the end of each frame copies the rest of its input.
    for data in (own[at : at + PIECE] for own in chunks for at in range(0, len(own), PIECE)):
        stored += len(data)
        while data or (frame is not None and not frame.needs_input):
            if frame is None:
                frame = zstd.ZstdDecompressor(options=options)
                if noted is not None:
                    noted.begin(stored - len(data))
            try:
                piece, data = frame.decompress(data, PIECE), b""
            except zstd.ZstdError as error:
                reason = str(error).rpartition(": ")[2].lower()
                raise Broken(f"the zstd stream is damaged ({reason})") from None
            if noted is not None:
                noted.add(len(piece))
            yield piece
            if frame.eof:
                data, frame = frame.unused_data, None
    if frame is not None:
        raise Broken("the zstd stream is cut short")
