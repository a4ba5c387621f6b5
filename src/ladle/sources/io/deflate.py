"""Inflates gzip and zlib streams, from their start or from a point noted on an earlier read."""

import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from ladle.sources.io import libz
from ladle.sources.io.compression import compression_of
from ladle.sources.io.files import File

HEAD = 512

_BITS = {"gzip": 31, "zlib": 15}
_TRAILER = {"gzip": 8, "zlib": 4}
_RAW = -15
_HISTORY = 2**15
_STEP, _PIECE = 2**16, 2**20
# Deflate blocks that hold nothing, as their bits and how many those are. The one with fixed codes
# has an even length, and the one with codes of its own an odd length (RFC 1951, 3.2.6 and 3.2.7).
_EVEN_BLOCK, _ODD_BLOCK = (0b010, 10), (0x35FFC10000000000081E004, 93)


class Point(NamedTuple):
    """A restart point: a place in a compressed file from which decompression can begin."""

    stored: int  # the offset in the file
    inflated: int
    history: bytes  # the bytes before it, compressed
    bit: int = 0  # how many bits of the byte at `stored` come before it


class Broken(Exception):
    """The stream cannot be read any further. The argument says why."""


class Inflater:
    """Inflates one gzip member. Once it has `ended`, `unused` counts the bytes fed past its end."""

    spare_bits: int | None = None

    def __init__(self, bits: int, history: bytes = b"") -> None:
        self.ended, self.unused = False, 0
        self._zlib = zlib.decompressobj(bits, history) if history else zlib.decompressobj(bits)

    def feed(self, data: bytes) -> Iterator[bytes]:
        while not self.ended:
            before = self._zlib.copy()
            try:
                piece = self._zlib.decompress(data, _PIECE)
            except zlib.error:
                # A call that fails loses the good bytes before the fault.
                yield from (before.decompress(data[at : at + 1]) for at in range(len(data)))
                raise
            self.ended, self.unused = self._zlib.eof, len(self._zlib.unused_data)
            yield piece
            data = self._zlib.unconsumed_tail
            if not data and len(piece) < _PIECE:
                return


def inflatable(head: bytes, is_plain: Callable[[bytes], bool]) -> str | None:
    """Return "gzip" or "zlib" if `head` is a valid start of such a stream, or else None."""
    if is_plain(head) or (name := compression_of(head)) not in _BITS:
        return None
    try:
        zlib.decompressobj(_BITS[name]).decompress(head[: 10 if name == "gzip" else 7])
    except zlib.error:
        return None
    return name


def starts_as(file: File, is_plain: Callable[[bytes], bool]) -> bool:
    """Tell whether `is_plain` accepts a file's first bytes, after inflating them if necessary."""
    head = file.read(0, _STEP)
    if compression := inflatable(head[:HEAD], is_plain):
        try:
            head = next(filter(None, inflate(iter([head]), compression)), b"")
        except Broken:
            return False
    return is_plain(head[:HEAD])


def describe_start(head: bytes) -> str:
    """Return a sentence for an error message, about a file that is not in the expected format."""
    if (name := compression_of(head)) and name not in _BITS:
        return f"It is compressed with {name}, and only gzip and zlib are read."
    return f"It starts with {head[:16]!r}."


def inflate(
    chunks: Iterator[bytes],
    compression: str,
    start: Point | None = None,
    noted: "Points | None" = None,
) -> Iterator[bytes]:
    """Inflate `chunks`, and yield pieces of bounded size.

    The chunks begin at the point `start`, or at the start of the stream. Restart points found on
    the way are added to `noted`.
    """
    new = libz.BlockInflater if noted is not None and libz.library() else Inflater
    inflater: Inflater | libz.BlockInflater | None = None
    # From a restart point, zlib reads raw deflate, so the trailer must be skipped here.
    trailer, owed, stored = 0, 0, 0
    if start is not None:
        inflater, trailer = Inflater(_RAW, zlib.decompress(start.history)), _TRAILER[compression]
        if start.bit:
            chunks = chain([_from_bit(next(chunks), start.bit)], chunks)
    for data in (chunk[at : at + _STEP] for chunk in chunks for at in range(0, len(chunk), _STEP)):
        stored += len(data)
        while data:
            if inflater is None:
                # Zeros may pad a member.
                data, owed = data[owed:].lstrip(b"\0"), max(0, owed - len(data))
                inflater = new(_BITS[compression]) if data else None
                continue
            try:
                for piece in inflater.feed(data):
                    if noted is not None:
                        noted.add(piece, stored - inflater.unused, inflater.spare_bits)
                    yield piece
            except zlib.error as error:
                reason = str(error).rpartition(": ")[2]
                raise Broken(f"the {compression} stream is damaged ({reason})") from None
            if not inflater.ended:
                break
            data, inflater, owed, trailer = data[len(data) - inflater.unused :], None, trailer, 0
    if inflater is not None:
        raise Broken(f"the {compression} stream is cut short")


def _from_bit(data: bytes, bit: int) -> bytes:
    """Put empty blocks in place of the first bits, since zlib can only begin at a whole byte."""
    blocks, length = _ODD_BLOCK if bit % 2 else (0, 0)
    while length % 8 != bit:
        blocks, length = blocks | _EVEN_BLOCK[0] << length, length + _EVEN_BLOCK[1]
    return (blocks | data[0] >> bit << length).to_bytes(length // 8 + 1, "little") + data[1:]


class Points:
    """Collects restart points: the last one before each multiple of `spacing` inflated bytes.

    Only one deflate block in eight ends on a byte boundary. `mid_byte` also allows points after the
    other blocks.
    """

    def __init__(self, spacing: int, *, mid_byte: bool = False) -> None:
        self.kept: list[Point] = []
        self._mid_byte = mid_byte
        self._spacing, self._inflated, self._history = spacing, 0, b""
        self._latest: Point | None = None

    def add(self, piece: bytes, stored: int, spare_bits: int | None) -> None:
        """Record a piece of output.

        Unless `spare_bits` is None, a restart point lies that many bits before the offset `stored`.
        """
        before, self._inflated = self._inflated, self._inflated + len(piece)
        if self._latest and before // self._spacing < self._inflated // self._spacing:
            self.kept.append(self._latest._replace(history=zlib.compress(self._latest.history)))
            self._latest = None
        self._history = (self._history + piece[-_HISTORY:])[-_HISTORY:]
        if spare_bits is not None and (self._mid_byte or not spare_bits):
            byte, bit = divmod(8 * stored - spare_bits, 8)
            self._latest = Point(byte, self._inflated, self._history, bit)
