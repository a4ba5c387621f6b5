"""Finds the messages of an Arrow IPC file, and has pyarrow decode any selection of them.

Pyarrow does not expose a message's offset, which dictionary it replaces, or the row count of a
batch that it cannot decode. So this module reads those numbers from the FlatBuffers headers. Their
fields are defined in Message.fbs and File.fbs of the Arrow format.
"""

import io
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ladle.sources.io.files import File
from ladle.sources.schema.arrow_types import arrow

MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
# The kinds of header, and two kinds of Ladle's own.
SCHEMA, DICTIONARY, BATCH, END, BROKEN = 1, 2, 3, 0, -1

_FOOTER_BLOCK = np.dtype([("offset", "<i8"), ("header", "<i4"), ("", "<i4"), ("body", "<i8")])
_BUFFER_BYTES, _MAPPED_BYTES, _MOST_HEADER_BYTES = 2**22, 2**26, 2**28
_GARBLED = (struct.error, ValueError, IndexError, OverflowError)


class Message(NamedTuple):
    """One message, which lies from `start` to `stop`."""

    kind: int
    start: int
    stop: int
    header: bytes = b""  # with its length before it
    body: Any = b""
    rows: int = 1  # a batch's row count. If that is unreadable, it is one damaged sample
    dictionary: int = 0  # the id of a dictionary
    is_delta: bool = False  # whether that adds to the one before it
    is_compressed: bool = False
    problem: str = ""  # why it cannot be read. It continues "the record batch ..."


class _Table(NamedTuple):
    """A table of FlatBuffers, whose fields are known by their numbers."""

    data: bytes
    place: int

    @classmethod
    def at(cls, data: bytes, pointer: int) -> "_Table":
        return cls(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def pointer(self, field: int) -> int:
        """Return where a field lies, or 0 if it is left out."""
        listing = self.place - struct.unpack_from("<i", self.data, self.place)[0]
        if 4 + 2 * field >= struct.unpack_from("<H", self.data, listing)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self.data, listing + 4 + 2 * field)[0]
        return offset and self.place + offset

    def number(self, field: int, code: str) -> int:
        place = self.pointer(field)
        return place and int(struct.unpack_from(code, self.data, place)[0])

    def table(self, field: int) -> "_Table":
        if not (pointer := self.pointer(field)):
            raise ValueError("a field is missing")
        return self.at(self.data, pointer)

    def vector(self, field: int, dtype: Any) -> Any:
        if not self.pointer(field):
            return np.empty(0, dtype)
        place = self.table(field).place
        count = struct.unpack_from("<I", self.data, place)[0]
        return np.frombuffer(self.data, dtype, count, place + 4)


class Messages:
    """Iterates over the messages of one file, for its index. It is not thread-safe.

    Attributes:
        schema: the message that holds the schema.
        has_footer: whether the file is in the file format, where dictionaries apply to all batches.
        is_ended: after iteration, whether the file had an end mark.
    """

    def __init__(self, file: File) -> None:
        self._file, self._stream = file, file.open(_BUFFER_BYTES if file.remote else 2**16)
        head = self._read(0, len(MAGIC))
        self.has_footer = self.is_ended = head == MAGIC
        if self.has_footer:
            self.schema, self._offsets = self._footer()
            return
        first = self._message(0)
        if first.kind != SCHEMA or first.problem:
            old = "It is in Feather version 1. Save it again with pyarrow.feather.write_feather."
            usual = "The file is damaged, compressed as a whole, or of another format."
            raise file.damage(0, f"this is not Arrow IPC. {old if head[:4] == b'FEA1' else usual}")
        self.schema, self._offsets = first.header, [first.stop]

    def __iter__(self) -> Iterator[Message]:
        """Yield the dictionaries and the batches, in the order in which they are to be read."""
        if self.has_footer:
            for offset in self._offsets:
                message = self._message(offset)
                is_known = message.kind in (DICTIONARY, BATCH)
                yield (
                    message
                    if is_known
                    else _broken(offset, "has a damaged header, so its rows are lost")
                )
            return
        place = self._offsets[0]
        while place < self._file.size:
            message = self._message(place)
            if message.kind == END and message.stop == self._file.size:
                break
            if message.kind == END:
                message = _broken(
                    place, "follows the end of the stream, and all from there on is lost"
                )
            elif message.kind not in (DICTIONARY, BATCH):
                message = _broken(place, "has a damaged or cut header. Any later rows are lost")
            yield message
            if message.problem:
                break
            place = message.stop
        else:
            return
        self.is_ended = True

    def _read(self, offset: int, length: int) -> Any:
        if length > _MAPPED_BYTES and self._file.remote is None:
            return self._file.map()[offset : offset + length].data
        self._stream.seek(offset)
        return self._stream.read(length)

    def _message(self, start: int) -> Message:
        if not 0 <= start < self._file.size:
            return _broken(0, "")
        # Files from before Arrow 0.15 have no continuation mark.
        prefix = self._read(start, 4)
        prefix += self._read(start + 4, 4) if prefix == CONTINUATION else b""
        length = int.from_bytes(prefix[-4:], "little")
        if len(prefix) % 4 or length > min(self._file.size - start, _MOST_HEADER_BYTES):
            return _broken(start, "")
        if not length:
            return Message(END, start, start + len(prefix))
        header = prefix + self._read(start + len(prefix), length)
        try:
            message = _parsed(_Table.at(header, len(prefix)), start, len(prefix) + length)
        except _GARBLED:
            return _broken(start, "")
        if message.stop > self._file.size:
            problem = "is cut short. Any later rows are lost"
            return message._replace(stop=self._file.size, problem=problem)
        body = self._read(start + len(header), message.stop - start - len(header))
        return message._replace(header=header, body=body)

    def _footer(self) -> tuple[bytes, list[int]]:
        """Return the schema as a message, and the offsets of the dictionaries and the batches."""
        file = self._file
        end = file.read(max(0, file.size - 10))
        length = int.from_bytes(end[:4], "little")
        try:
            if end[4:] != MAGIC or length > min(file.size - 10, _MOST_HEADER_BYTES):
                raise ValueError("there is no footer")
            footer = _Table.at(file.read(file.size - 10 - length, length), 0)
            blocks = [footer.vector(field, _FOOTER_BLOCK)["offset"] for field in (2, 3)]
            return _as_message(footer), np.concatenate(blocks).tolist()
        except _GARBLED:
            problem = "the footer cannot be read. The file is damaged or cut short: copy it again."
            raise file.damage(max(0, file.size - 10), problem) from None


def looks_like_arrow(file: File) -> bool:
    """Tell by content whether a file starts as either format does."""
    head = file.read(0, 2**16)
    with suppress(*_GARBLED):
        if head.startswith(CONTINUATION):
            return _Table.at(head, 8).number(1, "<B") == SCHEMA
    return head.startswith(MAGIC)


def _broken(start: int, problem: str) -> Message:
    return Message(BROKEN, start, start, problem=problem)


def _parsed(table: _Table, start: int, header_bytes: int) -> Message:
    kind, body_bytes, inner = table.number(1, "<B"), table.number(3, "<q"), table.table(2)
    if body_bytes < 0 or kind not in (SCHEMA, DICTIONARY, BATCH):
        raise ValueError("this is no message of a table")
    message = Message(kind, start, start + header_bytes + body_bytes)
    if kind == DICTIONARY:
        message = message._replace(
            dictionary=inner.number(0, "<q"), is_delta=bool(inner.number(2, "<B"))
        )
    elif kind == BATCH:
        rows, nodes = inner.number(0, "<q"), inner.vector(1, [("rows", "<i8"), ("nulls", "<i8")])
        # The first column repeats the number of rows, which shows whether that is sound.
        is_sound = rows >= 0 and nodes["rows"][:1].tolist() in ([rows], [])
        message = message._replace(
            rows=rows if is_sound else 1, is_compressed=bool(inner.pointer(3))
        )
    return message


def buffers_of(batch: Message) -> tuple[list[tuple[int, int]], list[int]]:
    """Return each buffer's offset in the body and its length, and each view's count of buffers."""
    inner = _Table.at(batch.header, 8 if batch.header.startswith(CONTINUATION) else 4).table(2)
    return inner.vector(2, "<i8,<i8").tolist(), inner.vector(4, "<i8").tolist()


def _as_message(footer: _Table) -> bytes:
    """Make a schema message from a footer, by prepending a table that points to its schema.

    The schema at the start of the file cannot be used, because some writers leave out its length.
    """
    listing = struct.pack("<5H2x", 10, 12, 4, 6, 8)  # two sizes, and the places of three fields
    table = struct.pack("<ihBxI4x", 12, footer.number(0, "<h"), SCHEMA, 8 + footer.table(1).place)
    data = struct.pack("<I", 16) + listing + table + footer.data + bytes(-len(footer.data) % 8)
    return CONTINUATION + struct.pack("<I", len(data)) + data


class _Feed(io.RawIOBase):
    """Gives pyarrow some buffers as one stream, with no copy. No read spans two of them."""

    def __init__(self, pieces: Iterable[Any]) -> None:
        self._pieces = deque(memoryview(piece) for piece in pieces if len(piece))

    def readable(self) -> bool:
        return True

    def read(self, length: int = -1) -> Any:
        if not self._pieces:
            return b""
        piece = self._pieces.popleft()
        if length < len(piece):
            self._pieces.appendleft(piece[length:])
        return piece[:length]


def opened(pieces: Iterable[Any], fields: list[int] | None = None) -> Any:
    """Return a reader of the batches in some messages, of which the first is the schema."""
    options = arrow("ipc").IpcReadOptions(use_threads=False, included_fields=fields)
    return arrow("ipc").open_stream(arrow().PythonFile(_Feed(pieces), "r"), options=options)


def is_damage(error: Exception) -> bool:
    """Tell whether an error of pyarrow's comes from the bytes that it was given."""
    if isinstance(error, MemoryError):
        # A damaged length asks for more memory than any machine has.
        return any(word.isdigit() and int(word) > 2**40 for word in str(error).split())
    return isinstance(error, (arrow().ArrowException, OSError, UnicodeError))
