"""The row `remote`: the rate of one rank of 8 over its pass, from a server that is 30 ms away.

Each contender reads the same rows in its own best format, with empty caches. The server shares the
cores.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import numpy as np

from ..server import serving
from ..table import Contender, Table, Target, figure
from . import documents, peers
from .peers import BATCH, MEAN, RANKS, ROWS

DELAY = 0.03
SHARE = ROWS // RANKS
# What each library imports only once it reads. Imports are not timed.
_ARROW_ON_S3 = ("pandas", "pyarrow.compute", "pyarrow.parquet", "s3fs")
LATE_IMPORTS = {
    "ladle": _ARROW_ON_S3,
    "datasets": (*_ARROW_ON_S3, "torch"),
    "litdata": (*_ARROW_ON_S3, "boto3.s3.transfer", "obstore"),
    "streaming": ("boto3.s3.transfer",),
    "webdataset": ("torch",),
}


@contextmanager
def as_rank(number, settings, delay):
    with tempfile.TemporaryDirectory() as scratch, serving(settings["folder"], delay) as server:
        rank = peers.Rank(number, server, scratch)
        with patch.dict(os.environ, rank.environment()):
            yield rank


def write(bucket):
    os.environ.update(peers.OFFLINE)
    bucket.mkdir()
    peers.WRITERS[bucket.name](bucket)


def prepare(folder):
    """Write the rows in every format, and put Ladle's indexes beside its files."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(write, [folder / name for name in peers.WRITERS]))
    settings = {"folder": str(folder)}
    with as_rank(0, settings, 0) as rank:
        peers.ladle_tfrecords(rank).close()
        peers.ladle_parquet(rank).close()
    return settings


def import_all(library):
    """Import a contender. The runner cannot, since its environment must be set first."""
    if library == "streaming":
        peers.import_streaming()
    for module in (library, *LATE_IMPORTS[library]):
        import_module(module)


def check(contender, settings):
    """A rank must get a share of distinct rows, each with its own text, shuffled and in batches."""
    library, read = contender.run
    with as_rank(settings["rank"], settings, 0) as rank:
        import_all(library)
        batches = list(read(rank))
    ids = documents.checked_ids(batches, MEAN)
    if not len(ids) == len(set(ids.tolist())) == SHARE or not 0 <= ids.min() <= ids.max() < ROWS:
        raise RuntimeError(f"Got {len(set(ids.tolist())):,} distinct rows of {len(ids):,}.")
    if odd := {len(batch["id"]) for batch in batches} - {BATCH}:
        raise RuntimeError(f"Got batches of {sorted(odd)} rows.")
    if np.mean(np.diff(ids) == 1) > 0.05:
        raise RuntimeError("The pass was not shuffled.")


def measure(contender, settings):
    library, read = contender.run
    with as_rank(settings["rank"], settings, DELAY) as rank:
        import_all(library)
        start = time.perf_counter()
        batches = read(rank)
        opened, rows = time.perf_counter(), 0
        for batch in batches:
            rows += len(batch["id"])
            end = time.perf_counter()  # so that ending the workers is left out
        sent = rank.server.counts()["bytes"]
    if rows != SHARE:
        raise RuntimeError(f"Got {rows:,} rows instead of {SHARE:,}.")
    return {"rate": rows / (end - opened), "opening": (opened - start) * 1e3, "fetched": sent / 1e6}


def targets(medians):
    rates = [figure(medians, "rate", name) for name in CONTENDERS if name != "ladle-parquet"]
    value = None if None in rates else rates[0] / max(rates[1:])
    return [Target("rate, ladle / best peer", value, ">=", 1.5)]


CONTENDERS = {
    name: Contender("numpy", setup, (name.partition("-")[0], read))
    for name, setup, read in [
        ("ladle", "TFRecords under `Stripes()`", peers.ladle_tfrecords),
        ("ladle-parquet", "Parquet under `Stripes()`", peers.ladle_parquet),
        ("datasets", "Hugging Face streaming: Arrow files, 4 at a time", peers.hugging_face),
        ("litdata", "chunks of 16 MB, 4 downloads at a time", peers.litdata),
        ("webdataset", "tar, 4 workers", peers.webdataset),
        ("streaming", "MosaicML: MDS shards of 32 MiB, 2 workers", peers.streaming),
    ]
}

REMOTE = Table(
    name="remote",
    workload=f"One rank of {RANKS} reads its {SHARE:,} rows of about {MEAN:,} bytes, shuffled, at "
    f"{DELAY * 1e3:g} ms a request.",
    contenders=CONTENDERS,
    metrics={"rate": "samples/s", "opening": "opening, ms", "fetched": "fetched, MB"},
    prepare=prepare,
    vary=lambda turn: {"rank": turn % RANKS},
    check=check,
    measure=measure,
    targets=targets,
)
