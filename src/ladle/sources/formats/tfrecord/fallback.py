"""Implements the kernel's TFRecord functions in Python, as a fallback and a reference for tests."""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.blocks.extents import EXTENT, Extents
from ladle.sources.blocks.record_files import Buffers

# The kinds of a Feature. RAW joins its bytes into one buffer. PAYLOAD is a whole record.
NO_KIND, BYTES, FLOATS, INTS, RAW, PAYLOAD = range(6)
CONTEXT, SEQUENCE = 1, 2
# Faults. FRAME is a record that is not where, or what, the index says.
FRAME, CHECKSUM, MALFORMED, WRONG_KIND = range(1, 5)
HEADER, FRAMING = 12, 16

# What a survey finds of one feature. `votes` count the lists of each kind that are not empty,
# and `gaps` the Features with no kind. `low` and `high` bound the values in the others.
TALLY = np.dtype(
    [("votes", "i8", 3)]
    + [(name, "i8") for name in ("kind", "gaps", "low", "high", "fewest_steps", "most_steps")]
)
NOTHING = ([0, 0, 0], NO_KIND, 0, 2**63 - 1, -1, 2**63 - 1, 0)

Buffer = bytes | memoryview
Wanted = tuple[tuple[int, bytes, int], ...]  # the section, name and kind of each feature
Parsed = tuple[Any, bytes, bytes, int]

_VARINT, _FIXED32, _FIRST, _SECOND = 8, 13, 10, 18  # tags
_LISTS = {10: BYTES, 18: FLOATS, 26: INTS}
_STRIDE = 1024


class Fault(Exception):
    """A record cannot be parsed. The argument is one of this module's fault codes."""


def checksum(data: Buffer) -> int:
    """Return the masked CRC32C."""
    table, places, first_rows = _crc_tables()
    crc, short = 0xFFFFFFFF, len(data) % _STRIDE
    if short < 32:
        for byte in data[:short]:
            crc = first_rows[4][(crc ^ byte) & 0xFF] ^ crc >> 8
    else:
        # A CRC is linear: each byte adds an entry that depends on its distance from the end.
        head = np.frombuffer(data, np.uint8, short) + places[-short:]
        head[:4] ^= 0xFF
        crc = int(np.bitwise_xor.reduce(table.take(head)))
    strides = np.frombuffer(data, np.uint8)[short:].reshape(-1, _STRIDE)
    for start in range(0, len(strides), 64):
        for own in np.bitwise_xor.reduce(table.take(strides[start:][:64] + places), 1).tolist():
            for row, byte in zip(first_rows, crc.to_bytes(4, "little"), strict=False):
                own ^= row[byte]
            crc = own
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def find_header(data: Buffer) -> int:
    """Return the first place with a valid header of a length below 2**40, or -1."""
    zero = np.frombuffer(data, np.uint8) == 0
    ends = max(0, len(data) - HEADER + 1)
    likely = zero[5:][:ends] & zero[6:][:ends] & zero[7:][:ends]
    # Twelve zeros are no header, and a run of them would be slow to try.
    likely &= ~np.logical_and.reduce([zero[at:][:ends] for at in range(HEADER)])
    return next(
        (at for at in np.flatnonzero(likely).tolist() if _is_header(data[at:][:HEADER])), -1
    )


def scan(data: Buffer, limit: int, verify: bool) -> bytes:
    """Return the extents of the complete, valid records at the start of `data`.

    The scan also stops at a record of over `limit` bytes.
    """
    extents, at = [], 0
    while at + FRAMING <= len(data):
        size = _number(data[at : at + 8]) + FRAMING
        record = data[at : at + size]
        if (
            size > limit + FRAMING
            or len(record) < size
            or (verify and not (_is_header(record) and _is_intact(record)))
        ):
            break
        extents.append((at, size, _number(record[-4:])))
        at += size
    return np.array(extents, EXTENT).tobytes()


def survey(data: Buffer, extents: Extents, wanted: Wanted) -> tuple[int, int, bytes]:
    """Tally records up to the first with a feature that is not `wanted`.

    Returns the records passed, how many were well formed, and a `TALLY` for each feature.
    """
    keys = [(section, name) for section, name, _ in wanted]
    known, tallies, passed, good = set(keys), [NOTHING] * len(keys), 0, 0
    for start, size, _ in extents.tolist():
        try:
            found = {}
            for key, message in entries(_record(data, start, size)[HEADER:-4]):
                if key not in known:
                    return passed, good, np.array(tallies, TALLY).tobytes()
                found[key] = message
            pairs = zip(keys, tallies, strict=True)
            tallies = [_tallied(tally, key[0], found.get(key, b"")) for key, tally in pairs]
            good += 1
        except Fault:
            pass
        passed += 1
    return passed, good, np.array(tallies, TALLY).tobytes()


def parse(
    buffers: Buffers, firsts: Ids, extents: Extents, ids: Ids, verify: bool, wanted: Wanted
) -> list[Parsed] | tuple[int, int, int]:
    """Return the columns of the records `ids`, or the first fault with its row and column.

    Buffer `k` holds the records from `firsts[k]` on. Each column is a tuple of four:

    - its values, concatenated;
    - the number of values in each Feature, or -1 where the Feature is missing;
    - for a sequence, the number of Features in each row;
    - the number of values that all Features have, or -1 if they differ.
    """
    columns = [(list[Any](), list[int](), list[int]()) for _ in wanted]
    owners = firsts[1:].searchsorted(ids, "right").tolist()
    for row, (start, size, mark) in enumerate(extents.take(ids).tolist()):
        number = 0
        try:
            record = _record(buffers[owners[row]], start, size)
            if (_number(record[:8]), _number(record[-4:])) != (size - FRAMING, mark):
                raise Fault(FRAME)
            if verify and not _is_intact(record):
                raise Fault(CHECKSUM)
            payload = record[HEADER:-4]
            found = {wanted[0][:2]: payload} if wanted[0][2] == PAYLOAD else dict(entries(payload))
            for number, (section, name, kind) in enumerate(wanted):
                _extend(*columns[number], section, kind, found.get((section, name), b""))
        except Fault as fault:
            return fault.args[0], row, number
    return [_finished(own[2], *column) for own, column in zip(wanted, columns, strict=True)]


def begin(*arguments: Any) -> Any:
    """Return a ticket for a call of `parse`. In C, this starts the work on the kernel's thread."""
    return arguments


def collect(ticket: Any) -> list[Parsed] | tuple[int, int, int]:
    """Return the result of the `parse` call that `ticket` stands for."""
    return parse(*ticket)


def entries(payload: bytes) -> Iterator[tuple[tuple[int, bytes], bytes]]:
    """Yield the section and name of each feature in a record, and its message."""
    for section, features in _fields(payload):
        for tag, entry in _fields(features) if section in (_FIRST, _SECOND) else ():
            if tag == _FIRST:
                parts = dict(_fields(entry))
                yield (section >> 3, parts.get(_FIRST, b"")), parts.get(_SECOND, b"")


def _extend(
    values: list[Any], counts: list[int], steps: list[int], section: int, kind: int, message: bytes
) -> None:
    before = len(counts)
    for feature in _steps(section, message):
        own, items = (kind, [feature]) if kind == PAYLOAD else _feature(feature)
        if items and own != (BYTES if kind == RAW else kind):
            raise Fault(WRONG_KIND)
        values += items
        counts.append(_count(kind, items) if own else -1)
    if section == SEQUENCE:
        steps.append(len(counts) - before)


def _finished(kind: int, values: list[Any], counts: list[int], steps: list[int]) -> Parsed:
    flat = [_packed(values, "Q")] if kind == INTS else values
    joined = values if kind in (BYTES, PAYLOAD) else bytearray().join(flat)
    common = counts[0] if len(set(counts)) == 1 else -1
    return joined, _packed(counts, "q"), _packed(steps, "q"), common


def _steps(section: int, message: bytes) -> Iterator[bytes]:
    if section != SEQUENCE:
        return iter([message])
    return (step for tag, step in _fields(message) if tag == _FIRST)


def _feature(message: bytes) -> tuple[int, list[Any]]:
    """Return a Feature's kind, and its ints, its bytes or its runs of floats."""
    kind, lists, items = NO_KIND, list[bytes](), list[Any]()
    for tag, body in _fields(message):
        if tag in _LISTS:
            kind, lists = _LISTS[tag], [*lists, body] if _LISTS[tag] == kind else [body]
    for tag, body in (field for one in lists for field in _fields(one)):
        if kind == INTS and tag in (_FIRST, _VARINT):
            at = 0
            while at < len(body):
                value, at = _varint(body, at)
                items.append(value)
        elif kind == FLOATS and tag in (_FIRST, _FIXED32):
            if len(body) % 4:
                raise Fault(MALFORMED)
            items += [body] * bool(body)
        elif tag == _FIRST:
            items.append(body)
    return kind, items


def _count(kind: int, items: list[Any]) -> int:
    return (
        sum(map(len, items)) // (1 if kind == RAW else 4) if kind in (RAW, FLOATS) else len(items)
    )


def _tallied(tally: Any, section: int, message: bytes) -> Any:
    votes, highest_kind, gaps, low, high, fewest, most = tally
    votes, features = list(votes), list(map(_feature, _steps(section, message)))
    for kind, items in features:
        if not kind:
            gaps += 1
            continue
        count = _count(kind, items)
        votes[kind - 1] += count > 0
        highest_kind, low, high = max(highest_kind, kind), min(low, count), max(high, count)
    if section == SEQUENCE:
        fewest, most = min(fewest, len(features)), max(most, len(features))
    return votes, highest_kind, gaps, low, high, fewest, most


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag < 8 or tag & 7 not in (0, 1, 2, 5):
            raise Fault(MALFORMED)
        if tag & 7 == 2:
            size, at = _varint(message, at)
        else:
            size = _varint(message, at)[1] - at if tag & 7 == 0 else 8 if tag & 7 == 1 else 4
        if at + size > len(message):
            raise Fault(MALFORMED)
        yield tag, message[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value % 2**64, at + place + 1
    raise Fault(MALFORMED)


def _record(data: Buffer, start: int, size: int) -> bytes:
    if size < FRAMING or not 0 <= start <= len(data) - size:
        raise Fault(FRAME)
    return bytes(data[start : start + size])


def _is_header(data: Buffer) -> bool:
    return checksum(data[:8]) == _number(data[8:HEADER])


def _is_intact(record: Buffer) -> bool:
    return checksum(record[HEADER:-4]) == _number(record[-4:])


def _number(data: Buffer) -> int:
    return int.from_bytes(data, "little")


def _packed(numbers: list[int], code: str) -> bytes:
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


@cache
def _crc_tables() -> tuple[NDArray[np.uint32], NDArray[np.int64], list[list[int]]]:
    """Return what each byte at each place of a stride adds to its CRC, and where the rows start.

    The first four rows and the last come as lists too.
    """
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = last >> 1 ^ (last & 1) * np.uint32(0x82F63B78)
    table = np.tile(last, (_STRIDE, 1))
    for place in reversed(range(_STRIDE - 1)):
        table[place] = last[table[place + 1] & 0xFF] ^ table[place + 1] >> 8
    return table.ravel(), np.arange(_STRIDE) * 256, table[[0, 1, 2, 3, -1]].tolist()
