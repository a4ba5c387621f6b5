"""Writes TFRecord files and tar shards without TensorFlow, so that a test can shape each byte."""

import io
import struct
import tarfile

import numpy as np
import pytest

import ladle
from ladle.sources.formats.tfrecord import kernel


def varint(number):
    number %= 2**64
    groups = [number >> shift & 0x7F for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def field(number, *parts):
    body = b"".join(parts)
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(values):
    """A Feature of bytes, floats or ints. None gives one with no kind."""
    if values is None:
        return b""
    values = list(values) if isinstance(values, (list, np.ndarray)) else [values]
    if values and isinstance(values[0], bytes):
        return field(1, *(field(1, value) for value in values))
    if values and isinstance(values[0], (float, np.floating)):
        return field(2, field(1, np.array(values, "<f4").tobytes()))
    return field(3, field(1, *(varint(int(value)) for value in values)))


def entry(name, message):
    return field(1, field(1, name.encode()), field(2, message))


def example(context, sequences=None):
    payload = field(1, *(entry(name, feature(values)) for name, values in context.items()))
    lists = [
        entry(name, b"".join(field(1, feature(step)) for step in steps))
        for name, steps in (sequences or {}).items()
    ]
    return payload + field(2, *lists) if lists else payload


def header(length):
    return struct.pack("<QI", length, kernel.chosen.checksum(struct.pack("<Q", length)))


def record(payload):
    return header(len(payload)) + payload + struct.pack("<I", kernel.chosen.checksum(payload))


def records(rows):
    """The bytes of a file. A row is a dict of features, or a payload."""
    return b"".join(record(example(row) if isinstance(row, dict) else row) for row in rows)


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def tar(members, format=tarfile.GNU_FORMAT):
    """The bytes of an archive of `(name, data)` pairs."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5 if format == tarfile.PAX_FORMAT else 1
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def written(path, data):
    path.write_bytes(data)
    return path


def rest(source, key="id", **options):
    """Read a source under on_error="skip". Return a column of the good rows, and the errors."""
    loader = ladle.Loader(source, 4, on_error="skip", **options)
    with loader, pytest.warns(UserWarning):
        values = [value for batch in loader.batches() for value in batch.data[key][batch.mask]]
    return values, loader.stats.errors


def refusal(source, index, match):
    """Return the error that reading a sample raises."""
    with pytest.raises(ladle.FormatError, match=match) as caught:
        source[index]
    assert f"{caught.value.path}, at byte {caught.value.offset}:" in str(caught.value)
    return caught.value
