"""The row `open`: building a reader of 10,000 remote shards whose indexes are in place.

Each contender is Ladle, with another way to the shards and to their indexes. It starts with an
empty cache folder, as a new machine does. The server shares the cores.
"""

import io
import os
import tarfile
import tempfile
import time
from functools import partial
from struct import pack
from unittest.mock import patch

from .server import serving
from .table import Contender, Table, Target, figure

SHARDS, ROWS, DELAY = 10_000, 8, 0.03
NAMES = f"data/{{00000..{SHARDS - 1:05}}}"


def parquet_shard():
    import pyarrow.parquet

    table = {"id": range(ROWS), "text": ["some text"] * ROWS, "weight": [0.5] * ROWS}
    pyarrow.parquet.write_table(pyarrow.table(table), stream := io.BytesIO(), ROWS // 2)
    return stream.getvalue()


def tar_shard():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for number in range(ROWS):
            member = tarfile.TarInfo(f"{number}.cls")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"%d" % number))
    return stream.getvalue()


def tfrecord_shard():
    from ladle.sources.formats.tfrecord import kernel

    def checked(data):
        return data + pack("<I", kernel.chosen.checksum(data))

    # An Example whose feature "id" holds one small integer.
    examples = [b"\n\r\n\x0b\n\x02id\x12\x05\x1a\x03\n\x01%c" % number for number in range(ROWS)]
    return b"".join(checked(pack("<Q", len(one))) + checked(one) for one in examples)


def csv_shard():
    return b"id,text\n" + b"".join(b"%d,some text\n" % number for number in range(ROWS))


def npy_shard():
    import numpy as np

    np.save(stream := io.BytesIO(), np.arange(ROWS))
    return stream.getvalue()


def prepare(reader, ending, shard, folder):
    """Write the shards, and index them into a folder beside them."""
    (folder / "data").mkdir()
    data = shard()
    for number in range(SHARDS):
        (folder / "data" / f"{number:05}.{ending}").write_bytes(data)
    settings = {"folder": str(folder), "ending": ending}
    timed(reader, over_s3, settings, 0)
    return settings


def over_http(server, settings):
    paths = f"{server.url}/{NAMES}.{settings['ending']}"
    return paths, {"index_dir": f"{server.url}/data/indexes"}


def over_s3(server, settings, names=NAMES):
    options = {"index_dir": "s3://data/indexes", "storage_options": server.s3_options}
    return f"s3://{names}.{settings['ending']}", options


def timed(reader, way, settings, delay):
    import ladle

    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, LADLE_CACHE_DIR=cache, AWS_EC2_METADATA_DISABLED="true"),
        serving(settings["folder"], delay) as server,
    ):
        paths, options = way(server, settings)
        start = time.perf_counter()
        source = getattr(ladle, reader)(paths, **options)
        seconds, counts = time.perf_counter() - start, server.counts()
        if len(source) != SHARDS * ROWS or repr(source[len(source) - 1]) != repr(source[ROWS - 1]):
            raise RuntimeError(f"{source!r} does not hold the rows that were written.")
    return seconds, counts


def check(reader, contender, settings):
    """The shards must be opened without reading one."""
    sent = timed(reader, contender.run, settings, 0)[1]["bytes_by_path"]
    if read := [path for path in sent if not path.startswith("data/indexes/")]:
        raise RuntimeError(f"{len(read):,} shards were read, such as {read[0]}.")


def measure(reader, contender, settings):
    seconds, counts = timed(reader, contender.run, settings, DELAY)
    return {
        "time": seconds,
        "requests": counts["requests"],
        "beyond": max(0, counts["requests"] - SHARDS),
    }


def targets(medians):
    """Plain HTTP has no listing, so it needs a HEAD for each shard, then the catalog and a pack."""
    return [
        target
        for name, spare in {"ladle": 0, "glob": 0, "http": 2}.items()
        for target in (
            Target(f"time in s, {name}", figure(medians, "time", name), "<", 10),
            Target(
                f"requests beyond one a shard, {name}", figure(medians, "beyond", name), "<=", spare
            ),
        )
    ]


CONTENDERS = {
    "ladle": Contender("ladle", "a brace range on S3", over_s3),
    "glob": Contender("ladle", "a glob on S3", partial(over_s3, names="data/*")),
    "http": Contender("ladle", "a brace range on plain HTTP", over_http),
}

TABLES = [
    Table(
        name=f"open: {ending}",
        workload=f"Building `{reader}` over {SHARDS:,} remote shards with their indexes beside "
        f"them, at {DELAY * 1e3:g} ms a request.",
        contenders=CONTENDERS,
        metrics={"time": "time, s", "requests": "requests", "beyond": "beyond one a shard"},
        prepare=partial(prepare, reader, ending, shard),
        check=partial(check, reader),
        measure=partial(measure, reader),
        targets=targets,
    )
    for reader, ending, shard in [
        ("Parquet", "parquet", parquet_shard),
        ("Tar", "tar", tar_shard),
        ("TFRecords", "tfrecord", tfrecord_shard),
        ("Csv", "csv", csv_shard),
        ("Npy", "npy", npy_shard),
    ]
]
