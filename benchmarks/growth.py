"""The row `growth`: whether time and memory grow no faster than the job, at 10 times the size.

A contender takes a number of samples and a folder, makes its data, and gives a function that
builds the loader. Building it and one whole epoch are measured.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from . import datasets, memory
from .table import Contender, Table, Target, figure

# Memory within the allocator's own play counts as this much.
LEAST_MB = 4


def table(samples):
    return np.ones((samples, 32), np.float32)


def over(source, **options):
    import ladle

    return lambda: ladle.Loader(source(ladle), 256, **{k: v(ladle) for k, v in options.items()})


def arrays(samples, folder):
    x = table(samples)
    return over(lambda ladle: x, order=lambda ladle: ladle.Shuffle())


def windows(samples, folder):
    x = np.ones((samples, 8), np.float32)
    return over(lambda ladle: ladle.Windows(x, 16), order=lambda ladle: ladle.Shuffle())


def processes(samples, folder):
    return over(lambda ladle: datasets.Ready(samples, (256,)), workers=lambda ladle: 2)


def echo(samples, folder):
    x = table(samples)
    return over(lambda ladle: x, echo=lambda ladle: ladle.Echo(2, buffer=4096))


def stream(samples, folder):
    return over(lambda ladle: ladle.Stream(lambda: iter(range(samples)), shuffle_buffer=1000))


def buckets(samples, folder):
    x, lengths = table(samples), np.random.default_rng(0).integers(1, 500, samples)
    return over(lambda ladle: x, order=lambda ladle: ladle.Buckets(lengths))


def weighted(samples, folder):
    x, weights = table(samples), np.random.default_rng(0).random(samples)
    return over(lambda ladle: x, order=lambda ladle: ladle.Weighted(weights))


def parquet(samples, folder):
    import pyarrow
    import pyarrow.parquet

    path, columns = Path(folder, f"{samples}.parquet"), dict.fromkeys("abcd", np.arange(samples))
    if not path.exists():
        pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=50_000)
    return over(lambda ladle: ladle.Parquet(path), order=lambda ladle: ladle.Shuffle())


SAMPLES = {
    arrays: 1_000_000,
    windows: 1_000_000,
    processes: 40_000,
    echo: 60_000,
    stream: 15_000,
    buckets: 400_000,
    weighted: 400_000,
    parquet: 400_000,
}


def one_epoch(job, samples, folder):
    list(job(5000, folder)())  # so that all has been imported
    build = job(samples, folder)
    memory.reset_peak_rss()
    before, began = memory.peak_rss(), time.perf_counter()
    with build() as loader:
        for _ in loader:
            pass
    if loader.stats.samples < samples - 16:
        raise RuntimeError(f"The epoch had {loader.stats.samples} samples, not {samples}.")
    return time.perf_counter() - began, max(LEAST_MB, memory.peak_rss() - before)


def measure(contender, settings):
    def apart(samples):
        context = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(one_epoch, contender.run, samples, settings["folder"]).result()

    small, large = (apart(SAMPLES[contender.run] * times) for times in (1, 10))
    return {"time": large[0] / small[0] / 10, "memory": large[1] / small[1] / 10}


def targets(medians):
    def worst(metric):
        return max((figure(medians, metric, name) for name in medians), default=None)

    # Up to 1.15 is a tie.
    return [Target(f"{one} a sample, at worst", worst(one), "<=", 1.15) for one in GROWTH.metrics]


GROWTH = Table(
    name="growth",
    workload="Building a loader and one epoch, at one size and at 10 times that.",
    contenders={
        job.__name__: Contender("ladle", f"from {samples:,} samples", job)
        for job, samples in SAMPLES.items()
    },
    metrics={"time": "time a sample, large / small", "memory": "added memory a sample, the same"},
    prepare=lambda folder: {"folder": str(folder)},
    check=lambda contender, settings: None,
    measure=measure,
    targets=targets,
)
