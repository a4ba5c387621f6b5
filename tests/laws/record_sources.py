"""TFRecords, tar shards and JSON Lines, as sources of the samples in rows.py."""

import gzip

import numpy as np
from support.json_lines import PACKERS, lines
from support.records import npy, records, tar

import ladle
from laws.rows import folder, sample

FEATURES = {"id": {}, "x": {"decode": "raw", "dtype": "float64", "shape": sample(0)["x"].shape}}


def shards(name, n, count, pack):
    """Write `count` files, of which some may be empty, each from its number and its ids."""
    root = folder() / f"{name}-{n}"
    if not root.exists():
        root.mkdir()
        for number, ids in enumerate(np.array_split(np.arange(n), count)):
            (root / f"{number}.{name}").write_bytes(pack(number, ids.tolist()))
    return root


def examples(number, ids):
    return records({"id": index, "x": sample(index)["x"].tobytes()} for index in ids)


def mostly_gzip(number, ids):
    return gzip.compress(examples(number, ids)) if number else examples(number, ids)


def archive(number, ids):
    pairs = [{"id": b"%d" % index, "npy": npy(sample(index)["x"])} for index in ids]
    return tar((f"{pair['id'].decode()}.{end}", pair[end]) for pair in pairs for end in pair)


def plain_gzip_or_zstd(number, ids):
    rows = ({"id": index, "x": sample(index)["x"].tolist()} for index in ids)
    return list(PACKERS.values())[number % 3](lines(rows))


SOURCES = {
    "tfrecords": lambda n: ladle.TFRecords(shards("tfrecord", n, 3, examples), FEATURES),
    "tfrecords in blocks": lambda n: ladle.TFRecords(
        shards("gz", n, 5, mostly_gzip), FEATURES, shuffle_window=8192 * (n + 2)
    ),
    "tar": lambda n: ladle.Tar(shards("tar", n, 2, archive), {"id": "id", "x": "npy"}),
    "jsonl": lambda n: ladle.Jsonl(
        shards("jsonl", n, 5, plain_gzip_or_zstd), ["id", "x"], shuffle_window=3000 * (n + 2)
    ),
}
