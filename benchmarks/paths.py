"""The rows `facts` and `wrapped`: what it costs to leave the plain loop over a bare source."""

import itertools
import math
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import consumer, files, in_memory, records
from .table import Contender, Table, Target, ratio, versus


def arrays_with_facts(x, y, size):
    import ladle

    loader = ladle.Loader((x, y), batch_size=size, shuffle=True, seed=0)
    return lambda: (batch.data for batch in loader.batches())


def records_with_facts(paths):
    import ladle

    loader = ladle.Loader(ladle.TFRecords(paths), records.BATCH, shuffle=True)
    return lambda: (
        ((data := batch.data)["image"], data["label"], data["extra"]) for batch in loader.batches()
    )


def facts_table(row, with_facts):
    return replace(
        row,
        name=f"facts: {row.name}",
        contenders={
            "ladle": Contender("ladle", "`loader.batches()`", with_facts),
            "plain": replace(row.contenders["ladle"], setup="the plain loop"),
        },
        targets=lambda medians: [versus(medians, "rate", "plain", ">=", 0.85)],
    )


FACTS = [
    facts_table(in_memory.ARRAYS, arrays_with_facts),
    facts_table(records.TFRECORD, records_with_facts),
]


# Each takes a reader's class and the paths. It gives a source, the function that finds the
# reader's dict in a batch, and the id in the files of each of the source's samples.
def bare(read, paths):
    source = read(paths)
    return source, lambda data: data, np.arange(len(source))


def in_tuple(read, paths):
    source, _, ids = bare(read, paths)
    return (source, np.zeros(len(source), np.int64)), lambda data: data[0], ids


def in_concat(read, paths):
    import ladle

    half = len(paths) // 2
    source = ladle.Concat([read(paths[:half]), read(paths[half:])])
    return source, lambda data: data, np.arange(len(source))


def in_split(read, paths):
    import ladle

    # Nearly all, since a block is decoded whole however few of its rows a part has.
    part, _ = ladle.split(read(paths), [0.999, 0.001])
    return part, lambda data: data, part.ids


def wrapped_loader(contender, settings):
    import ladle

    os.environ["LADLE_CACHE_DIR"] = settings.get("indexes", "")
    paths = settings.get("files") or sorted(map(str, Path(settings["root"]).iterdir()))
    source, own, ids = contender.run(getattr(ladle, settings["reader"]), paths)
    return ladle.Loader(source, settings["size"], shuffle=True), own, ids


def stored_labels(settings):
    import pyarrow.parquet as pq

    if "files" in settings:
        return records.rows()[1]
    return pq.read_table(settings["root"], columns=["label"])["label"].to_numpy()


def check_wrapped(contender, settings):
    (loader, own, ids), labels, seen = (
        wrapped_loader(contender, settings),
        stored_labels(settings),
        [],
    )
    for batch in loader.batches():
        if not np.array_equal(own(batch.data)["label"], labels[ids[batch.ids]]):
            raise RuntimeError("A batch does not hold the rows that its ids name.")
        seen.append(batch.ids)
    seen = np.concatenate(seen)
    if (np.diff(seen) > 0).all() or not np.array_equal(np.sort(seen), np.arange(len(ids))):
        raise RuntimeError("The epoch was not a shuffle of the rows.")


def measure_records(contender, settings):
    loader, own, ids = wrapped_loader(contender, settings)
    batches = ((None, own(data)["label"]) for _ in itertools.count() for data in loader)
    steps = math.ceil(len(ids) / settings["size"])
    return consumer.steady_rate(batches, warm_up=0.5, seconds=1.5, epoch_steps=steps)


def measure_parquet(contender, settings):
    """Time the second pass, when the windows' memory has been mapped."""
    loader, own, _ = wrapped_loader(contender, settings)
    for _ in range(2):
        start = time.perf_counter()
        rows = sum(len(own(data)["label"]) for data in loader)
    return {"rate": rows / (time.perf_counter() - start)}


def wrapped_table(name, row, measure, **settings):
    wrappers = {"tuple": in_tuple, "concat": in_concat, "split": in_split}
    contenders = {"bare": Contender("ladle", "the reader itself", bare)} | {
        name: Contender("ladle", f"inside a {name}", wrap) for name, wrap in wrappers.items()
    }
    return Table(
        f"wrapped: {name}",
        row.workload,
        contenders,
        {"rate": "samples/s"},
        check_wrapped,
        measure,
        lambda medians: [
            Target(f"rate, {name} / bare", ratio(medians, "rate", name, "bare"), ">=", 0.9)
            for name in wrappers
        ],
        lambda folder: row.prepare(folder) | settings,
    )


WRAPPED = [
    wrapped_table(
        "tfrecord", records.TFRECORD, measure_records, reader="TFRecords", size=records.BATCH
    ),
    wrapped_table("parquet", files.VECTORS, measure_parquet, reader="Parquet", size=1024),
]
