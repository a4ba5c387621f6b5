"""Encodes a sample as a cache record, which holds its arrays and the rest of its pickle.

Samples tend to have nearly equal pickles. So the file's header holds the first sample's pickle, the
*template*, and a record leaves out the prefix and the suffix that it shares with the template.
Caches on disk depend on this layout, and on the import paths that `stored_names.py` lists.
"""

import io
import pickle
import struct
from typing import Any

from ladle import backends
from ladle.fetch.cache.classes import reduce_class

_SHARED = struct.Struct("<HH")  # bytes in common with the template, at its start and at its end


def outline(sample: Any) -> list[Any]:
    """Return a sample's pickle, and the buffers of its arrays."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, 5, buffer_callback=buffers.append).dump(sample)
    raws = [buffer.raw() for buffer in buffers]
    sizes = struct.pack(f"<I{len(raws)}I", len(raws), *(raw.nbytes for raw in raws))
    pickled = file.getvalue()
    if pickled[2:3] == pickle.FRAME:
        # Drop the optional frame header. Its length differs between samples, which would leave them
        # no common prefix.
        pickled = pickled[:2] + pickled[11:]
    return [sizes + pickled, *raws]


def encode(parts: list[Any], template: bytes) -> bytes:
    head, template = parts[0], template[: 2**16 - 1]
    start = _in_common(head, template)
    end = _in_common(head[start:][::-1], template[start:][::-1])
    middle = head[start : len(head) - end]
    # The arrays come first, so that they are aligned. The lengths come last, and are read first.
    padded = [piece for raw in parts[1:] for piece in (raw, bytes(-raw.nbytes % 8))]
    return b"".join([*padded, middle, _SHARED.pack(start, end), _varint(len(middle))])


def decode(record: bytearray, template: bytes) -> Any:
    length, stop = _read_varint(record)
    stop -= _SHARED.size
    start, end = _SHARED.unpack_from(record, stop)
    head = template[:start] + record[stop - length : stop] + template[len(template) - end :]
    (count,) = struct.unpack_from("<I", head)
    buffers, offset, memory = [], 0, memoryview(record)
    for size in struct.unpack_from(f"<{count}I", head, 4):
        buffers.append(memory[offset : offset + size])
        offset += size + -size % 8
    pickled = head[4 + 4 * count :]
    # Most samples hold no object of Ladle's, so skip `_Unpickler`, which calls Python for each
    # class.
    if b"ladle." not in pickled:
        return pickle.loads(pickled, buffers=buffers)
    return _Unpickler(io.BytesIO(pickled), buffers=buffers).load()


class _Unpickler(pickle.Unpickler):
    """Finds Ladle's own objects by their stored paths, wherever they are defined today."""

    def find_class(self, module: str, name: str) -> Any:
        from ladle.fetch.cache.stored_names import PICKLED

        return PICKLED.get((module, name)) or super().find_class(module, name)


class _Pickler(pickle.Pickler):
    """Pickles tensors, and classes that cannot be imported, as well as ordinary objects."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and (reduced := reduce_class(value)) is not None:
            return reduced
        return backends.reduce_tensor(value)


def _in_common(one: bytes, other: bytes) -> int:
    """Return the length of the longest common start."""
    length = min(len(one), len(other))
    differences = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (differences.bit_length() + 7) // 8


def _varint(number: int) -> bytes:
    """Encode a length so that it can be read backwards: one byte, or five if it is large."""
    return bytes([number]) if number < 255 else number.to_bytes(4, "little") + b"\xff"


def _read_varint(record: bytearray) -> tuple[int, int]:
    if record[-1] < 255:
        return record[-1], len(record) - 1
    return int.from_bytes(record[-5:-1], "little"), len(record) - 5
