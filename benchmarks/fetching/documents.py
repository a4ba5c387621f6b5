"""Rows of an id and a text, and a writer for each format that Ladle reads them from.

A text follows from its id, so any process can check a row without the files.
"""

import io
import json
import tarfile
from functools import cache
from struct import pack

import numpy as np

_LETTERS = 2**22
ROW_GROUP_BYTES = 2**23


@cache
def _letters():
    alphabet = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     ", np.uint8)
    return np.random.default_rng(0).choice(alphabet, 2 * _LETTERS).tobytes().decode()


def text_of(number, mean):
    """Return a row's text: random words, of a quarter to seven quarters of `mean` bytes."""
    mixed = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
    start, length = (mixed >> 16) % _LETTERS, mean // 4 + (mixed >> 44) % (3 * mean // 2)
    return _letters()[start : start + length]


def rows(ids, mean):
    return ({"id": number, "text": text_of(number, mean)} for number in ids)


def checked_ids(batches, mean):
    """Return the ids of some batches, and raise if a row has another's text."""
    ids = []
    for batch in batches:
        for number, text in zip(map(int, batch["id"]), batch["text"], strict=True):
            if text != text_of(number, mean):
                raise RuntimeError(f"Row {number} came with the wrong text: {text[:40]!r}.")
            ids.append(number)
    return np.array(ids)


def write_parquet(path, ids, mean):
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(list(rows(ids, mean))),
        path,
        ROW_GROUP_BYTES // mean,
        compression="none",
        use_dictionary=False,
        write_statistics=["id"],
    )


def write_tar(path, ids, mean):
    """Write one member a row, whose name is the id."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for row in rows(ids, mean):
            member, data = tarfile.TarInfo(f"{row['id']}.txt"), row["text"].encode()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_tfrecord(path, ids, mean):
    from ladle.sources.formats.tfrecord import kernel

    def checked(data):
        return data + pack("<I", kernel.chosen.checksum(data))

    with open(path, "wb") as file:
        for row in rows(ids, mean):
            features = {
                b"id": _field(3, _field(1, _varint(row["id"]))),
                b"text": _field(1, _field(1, row["text"].encode())),
            }
            entries = (_field(1, _field(1, key) + _field(2, own)) for key, own in features.items())
            example = _field(1, b"".join(entries))
            file.write(checked(pack("<Q", len(example))) + checked(example))


def write_jsonl(path, ids, mean):
    with open(path, "w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows(ids, mean))


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, body):
    """Encode a protobuf field that has a length."""
    return _varint(number << 3 | 2) + _varint(len(body)) + body
