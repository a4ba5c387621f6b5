"""Lists the files in a tar archive. Unlike `tarfile`, it reports truncation and survives damage."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

BLOCK = 512

_ZEROS = bytes(BLOCK)
_FILES, _FOLDER, _LONG_NAME, _PAX = b"0\x007", b"5", b"L", b"xX"
# Headers whose data describes the next member, or the archive.
_NOTES = b"xXLKgV"
_LONGEST_NOTE = 2**20
# The PAX records that are used. Keeping the others would let a run of headers fill the memory.
_PAX_KEYS = (b"path", b"size", b"GNU.sparse.name", b"GNU.sparse.size")
_OVERLONG = b"overlong"
_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")


class ByteStream(Protocol):
    """An archive's bytes, read forwards: a `Scan` or a `BytesReader`. `place` is the offset."""

    place: int

    def peek(self, size: int) -> memoryview: ...
    def skip(self, size: int) -> None: ...


class BytesReader:
    """A `ByteStream` of bytes that are in memory."""

    def __init__(self, data: bytes) -> None:
        self.place, self._data = 0, memoryview(data)

    def peek(self, size: int) -> memoryview:
        return self._data[self.place :]

    def skip(self, size: int) -> None:
        self.place = min(self.place + size, len(self._data))


class Member(NamedTuple):
    """One file in an archive, as its headers describe it."""

    start: int  # of its first header
    name: str
    size: int
    regular: bool
    overlong: bool  # whether a header with its name or its records was too long to be read


class Damage(NamedTuple):
    """A damaged place in an archive. `cut` says that the archive ends there, too early."""

    start: int
    problem: str
    cut: bool


def members(reader: ByteStream) -> Iterator[Member | Damage]:
    """Yield each damaged region, and each member except folders, with `reader` at its data."""
    start, closed, lost = reader.place, True, False
    notes: dict[bytes, bytes] = {}
    while len(block := bytes(reader.peek(BLOCK)[:BLOCK])) == BLOCK:
        size = _size(block)
        reader.skip(BLOCK)
        if size is None:
            # Zeros end an archive, and another may follow.
            closed = block == _ZEROS
            if not (closed or lost):
                yield Damage(start, "a member's header does not match its checksum", False)
            start, lost, notes = reader.place, lost or not closed, {}
            continue
        kind, closed, lost = block[156:157], False, False
        if kind in _NOTES:
            data = bytes(reader.peek(size)[:size]) if size <= _LONGEST_NOTE else b""
            notes |= {b"path": data} if kind == _LONG_NAME else _pax(data) if kind in _PAX else {}
            if size > _LONGEST_NOTE and kind in _LONG_NAME + _PAX:
                notes[_OVERLONG] = b""
        elif notes.get(b"size", b"").isdigit():
            size = int(notes[b"size"])
        end = reader.place + size + -size % BLOCK
        if kind not in _NOTES + _FOLDER:
            sparse = b"GNU.sparse.name" in notes or b"GNU.sparse.size" in notes
            regular = kind in _FILES and not sparse
            yield Member(start, _name(block, notes), size, regular, _OVERLONG in notes)
        reader.skip(end - reader.place)
        if reader.place < end:
            yield Damage(start, "inside a member", True)
            return
        if kind not in _NOTES:
            start, notes = end, {}
    if block.strip(b"\0") or not closed:
        yield Damage(start, "inside a header" if block else "before its closing blocks", True)


def is_header(head: bytes) -> bool:
    return len(head) >= BLOCK and _size(head[:BLOCK]) is not None


def _size(block: bytes) -> int | None:
    """Return the size of a member's data, or None if this is not a sound header."""
    if _octal(block[148:156]) != sum(block) - sum(block[148:156]) + 8 * ord(" "):
        return None
    return int.from_bytes(block[125:136]) if block[124] == 0x80 else _octal(block[124:136])


def _octal(field: bytes) -> int | None:
    match = _OCTAL.fullmatch(field)
    return int(match[1] or b"0", 8) if match else None


def _name(block: bytes, notes: dict[bytes, bytes]) -> str:
    name = notes.get(b"GNU.sparse.name") or notes.get(b"path")
    if name is None:
        name = block[:100]
        if block[257:263] == b"ustar\0" and block[345]:
            name = block[345:500].partition(b"\0")[0] + b"/" + name
    return name.partition(b"\0")[0].decode(errors="surrogateescape")


def _pax(data: bytes) -> dict[bytes, bytes]:
    """Read lines of the form "length key=value"."""
    notes, at = {}, 0
    while (digits := data[at : at + 8].partition(b" ")[0]).isdigit() and int(digits):
        key, _, value = data[at + len(digits) + 1 : at + int(digits) - 1].partition(b"=")
        if key in _PAX_KEYS:
            notes[key] = value
        at += int(digits)
    return notes
