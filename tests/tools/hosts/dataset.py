"""The job's data: Parquet, tar and gzipped JSON Lines, in blocks of unequal lengths.

A sample's `key` is its id in the job's `Mix`, so a row that is not its id's shows.
"""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BUCKET = "corpus"
ROWS, BLOCKS, GROUPS_A_FILE = 2880, 120, 10  # of each format
SAMPLES = 3 * ROWS


def _blocks(first):
    rng = np.random.default_rng(first)
    lengths = rng.multinomial(ROWS, [1 / BLOCKS] * BLOCKS)
    for keys in np.split(np.arange(first, first + ROWS), lengths.cumsum()[:-1]):
        yield [
            {"key": key, "text": (text := rng.bytes(256).hex()), "score": text[:16].count("a") / 4}
            for key in keys.tolist()
        ]


def _parquet(blocks):
    tables, file = list(map(pa.Table.from_pylist, blocks)), io.BytesIO()
    with pq.ParquetWriter(file, tables[0].schema, write_statistics=["key", "score"]) as writer:
        for table in tables:
            writer.write_table(table)
    return file.getvalue()


def _tar(rows):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as shard:
        for row in rows:
            for ending, name in (("id", "key"), ("txt", "text"), ("json", "score")):
                member, data = tarfile.TarInfo(f"{row['key']}.{ending}"), str(row[name]).encode()
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return file.getvalue()


def files():
    """Yield the name and the bytes of each file."""
    groups = list(_blocks(0))
    for start in range(0, BLOCKS, GROUPS_A_FILE):
        yield f"parquet/{start:03}.parquet", _parquet(groups[start : start + GROUPS_A_FILE])
    for number, rows in enumerate(_blocks(ROWS)):
        yield f"tar/{number:03}.tar", _tar(rows)
    for number, rows in enumerate(_blocks(2 * ROWS)):
        lines = "\n".join(map(json.dumps, rows)).encode()
        yield f"jsonl/{number:03}.jsonl.gz", gzip.compress(lines, mtime=0)
