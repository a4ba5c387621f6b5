"""Defines `Index`, and the checksummed format in which an index is stored."""

import hashlib
import json
import math
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.sources.io.files import File

VERSION = 1

_MAGIC = b"LADLEI%02d" % VERSION
_HEADER = struct.Struct("<8sII")  # magic, length of the JSON, CRC-32 of all that follows


class Index(NamedTuple):
    """The result of scanning a file, such as where its samples lie. Each format defines its own."""

    facts: Any  # plain JSON values
    arrays: dict[str, NDArray[Any]]


def encode(index: Index, file: File | None = None) -> bytes:
    arrays = index.arrays.items()
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays]
    size, stamp = (0, "") if file is None else (file.size, file.stamp)
    head = {"size": size, "stamp": stamp, "facts": index.facts, "arrays": listed}
    text = json.dumps(head).encode()
    parts = [text, *(array.tobytes() for _, array in arrays)]
    body = b"".join(part + bytes(-len(part) % 8) for part in parts)
    return _HEADER.pack(_MAGIC, len(text), zlib.crc32(body)) + body


def decode(data: bytes) -> tuple[tuple[int, str], Index]:
    """Return the size and stamp of the file that was indexed, and its index."""
    magic, length, checksum = _HEADER.unpack_from(data)
    if magic != _MAGIC or zlib.crc32(memoryview(data)[_HEADER.size :]) != checksum:
        raise ValueError("This is not a whole index of this version.")
    place = _HEADER.size + length
    head, arrays = json.loads(data[_HEADER.size : place]), {}
    for name, dtype, shape in head["arrays"]:
        place += -place % 8
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), place).reshape(shape)
        place += arrays[name].nbytes
    return (head["size"], head["stamp"]), Index(head["facts"], arrays)


def if_whole(data: bytes | None) -> Index | None:
    """Return the index in `data`, or None if that is missing, damaged or half written."""
    try:
        return None if data is None else decode(data)[1]
    except (ValueError, struct.error):
        return None


def joined(indexes: list[Index]) -> bytes:
    """Return several indexes as one piece of bytes, for another rank."""
    parts = [encode(index) for index in indexes]
    data = np.frombuffer(b"".join(parts), np.uint8)
    return encode(Index([len(part) for part in parts], {"data": data}))


def parted(data: bytes) -> list[Index] | None:
    """Undo `joined`. Return None if `data` is anything else."""
    if (whole := if_whole(data)) is None:
        return None
    parts = np.split(whole.arrays["data"], np.cumsum(whole.facts)[:-1])
    return [decode(part.tobytes())[1] for part in parts]


def digest(value: Any) -> str:
    """Return a hash of JSON values, as 32 hexadecimal digits. Stored names depend on the value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
