"""The row `share`: the bytes that a rank fetches in a pass under `Stripes`, over its share.

Each contender is Ladle on one format. The data is a set of five uneven shards for each rank, all
hard links of one set. Only the rank that is measured runs, and the server counts what it sends.
"""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import contextmanager
from importlib import import_module
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from ..server import serving
from ..table import Contender, Table, Target, figure
from . import documents

MEAN, BATCH = 2**14, 64
SHARD_ROWS = (1_450, 4_300, 2_150, 3_400, 2_700)
SHARE = sum(SHARD_ROWS)
FEW, MANY = 8, 64
TRIED = {FEW: (0, 3, 5), MANY: (0, 21, 42)}


class Format(NamedTuple):
    """`as_rows` turns a batch into ids and texts."""

    name: str
    reader: str
    write: Callable
    as_rows: Callable = lambda batch: batch


FORMATS = [
    Format("parquet", "Parquet", documents.write_parquet),
    Format(
        "tar",
        "Tar",
        documents.write_tar,
        lambda batch: {"id": batch["__key__"], "text": batch["txt"]},
    ),
    Format(
        "tfrecord",
        "TFRecords",
        documents.write_tfrecord,
        lambda batch: batch | {"text": [text.decode() for text in batch["text"]]},
    ),
    Format("jsonl", "Jsonl", documents.write_jsonl),
]


class Job:
    """Runs single ranks against a server, and gives what they fetch in shares."""

    def __init__(self, form, folder, server):
        self.form, self.server, self.cache = form, server, None
        self.share = sum(
            os.path.getsize(f"{folder}/{form.name}/{number:03}.{form.name}")
            for number in range(len(SHARD_ROWS))
        )

    def source(self, ranks):
        import ladle

        name, last = self.form.name, ranks * len(SHARD_ROWS) - 1
        return getattr(ladle, self.form.reader)(
            f"s3://{name}/{{000..{last:03}}}.{name}",
            storage_options=self.server.s3_options,
            local_cache=self.cache,
        )

    def loader(self, rank, ranks, **options):
        import ladle

        if "shuffle" not in options:
            options.setdefault("order", ladle.Stripes(ranks))
        return ladle.Loader(self.source(ranks), BATCH, shard=ladle.Shard(rank, ranks), **options)

    def fetched(self, rank, ranks, epoch=0, **options):
        """Run one epoch with a new reader, which has nothing in memory."""
        with self.loader(rank, ranks, **options) as loader:
            loader.set_epoch(epoch)
            self.server.counts(reset=True)
            rows = sum(len(batch.ids) for batch in loader.batches())
            counted = loader.stats.bytes_fetched
        sent = self.server.counts()["bytes"]
        if (rows, counted) != (SHARE, sent):
            raise RuntimeError(
                f"Rank {rank} of {ranks} got {rows:,} rows of {SHARE:,}. It counted {counted:,} "
                f"bytes, and the server sent {sent:,}."
            )
        return sent / self.share

    def worst(self, ranks, **options):
        return max(self.fetched(rank, ranks, **options) for rank in TRIED[ranks])

    @contextmanager
    def caching(self, shares):
        import ladle

        with tempfile.TemporaryDirectory() as path:
            self.cache = ladle.Cache(int(shares * self.share), path=path)
            yield
            self.cache = None


@contextmanager
def running(form, settings):
    folder = settings["folder"]
    with (
        patch.dict(
            os.environ, LADLE_CACHE_DIR=f"{folder}/.cache", AWS_EC2_METADATA_DISABLED="true"
        ),
        serving(folder) as server,
    ):
        yield Job(form, folder, server)


@contextmanager
def scanning_links_once(form):
    """Index each distinct shard once. Its links have the same stamp, and get the same index."""
    indexing = import_module(f"ladle.sources.formats.{form.name}.indexing")
    build, built, lock = indexing.build, {}, threading.Lock()

    def once(*arguments):
        file = arguments[-2]
        with lock:
            if file.stamp not in built:
                built[file.stamp] = build(*arguments)
            return built[file.stamp]

    with patch.object(indexing, "build", once):
        yield


def prepare(folder):
    """Write the shards, and index them."""
    settings = {"folder": str(folder)}
    spans = list(pairwise(accumulate(SHARD_ROWS, initial=0)))
    for form in FORMATS:
        (own := Path(folder, form.name)).mkdir()
        paths = [own / f"{number:03}.{form.name}" for number in range(MANY * len(spans))]
        for number, path in enumerate(paths):
            if number < len(spans):
                form.write(path, range(*spans[number]), MEAN)
            else:
                path.hardlink_to(paths[number % len(spans)])
        with running(form, settings) as job, scanning_links_once(form):
            job.source(MANY)
    return settings


def check(contender, settings):
    """A rank must get its number of rows, each once, and each as it is stored."""
    form = contender.run
    with running(form, settings) as job, job.loader(MANY - 1, MANY) as loader:
        batches = list(loader.batches())
    found = documents.checked_ids((form.as_rows(batch.data) for batch in batches), MEAN)
    ids = np.concatenate([batch.ids for batch in batches])
    if len(set(ids.tolist())) != SHARE or not np.array_equal(found, ids % SHARE):
        raise RuntimeError("The rank did not get a share of distinct rows.")


def measure(contender, settings):
    import ladle

    figures = {}
    with running(contender.run, settings) as job:
        for ranks in (FEW, MANY):
            figures[f"{ranks}"] = job.worst(ranks)
            figures[f"{ranks}_processes"] = job.worst(ranks, workers=ladle.Processes(2))
        with job.caching(1.2):
            order = ladle.Stripes(FEW, reshuffle="within")
            job.fetched(1, FEW, order=order)
            figures["own_cache"] = job.fetched(1, FEW, epoch=1, order=order)
        with job.caching(1.2 * FEW):
            for rank in range(FEW):
                job.fetched(rank, FEW)
            figures["shared_cache"] = job.worst(FEW, epoch=1)
        figures["shuffle"] = job.fetched(0, FEW, shuffle=True)
    return figures


def targets(medians):
    def worst(*metrics):
        values = [figure(medians, metric, name) for metric in metrics for name in medians]
        return max(values, default=None)

    return [
        *(
            Target(f"shares at {ranks} ranks", worst(f"{ranks}", f"{ranks}_processes"), "<=", 1.1)
            for ranks in (FEW, MANY)
        ),
        Target("shares in a cached epoch", worst("own_cache", "shared_cache"), "<=", 0.01),
    ]


SHARES = Table(
    name="share",
    workload=f"The bytes that a rank fetches in a pass over {SHARE:,} rows of about {MEAN:,} "
    "bytes, divided by its share of the files.",
    contenders={form.name: Contender("ladle", f"`{form.reader}`", form) for form in FORMATS},
    metrics={
        f"{FEW}": f"{FEW} ranks",
        f"{FEW}_processes": f"{FEW} ranks, 2 processes",
        f"{MANY}": f"{MANY} ranks",
        f"{MANY}_processes": f"{MANY} ranks, 2 processes",
        "own_cache": "second epoch, own cache",
        "shared_cache": "second epoch, shared cache",
        "shuffle": f"shuffle=True, {FEW} ranks",
    },
    prepare=prepare,
    check=check,
    measure=measure,
    targets=targets,
    exact=True,
)
