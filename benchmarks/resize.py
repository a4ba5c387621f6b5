"""The row `resize`: change the batch size while two worker processes read ahead.

A contender takes a dataset, and has an iterator `batches`, `resize(size)` and `close()`.
"""

import itertools
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from . import consumer, datasets
from .table import Contender, Table, Target, figure

SHAPE = (3, 32, 32)
OLD_SIZE, NEW_SIZE = 32, 64
STEPS = 20
# Far more than anybody reads ahead: a read from the second pass would count as a repeat.
LENGTH = 200_000
# Stands for a long training step, in which every contender fills its queues.
PAUSE = 0.3


class WithLadle:
    def __init__(self, dataset):
        import ladle

        self.loader = ladle.Loader(
            dataset, batch_size=OLD_SIZE, shuffle=True, seed=0, workers=ladle.Processes(2)
        )
        self.batches = iter(self.loader)

    def resize(self, size):
        self.loader.batch_size = size

    def close(self):
        self.loader.close()


class MutableBatches:
    """A batch sampler that looks up its size for every batch."""

    def __init__(self, ids, size):
        self.ids, self.size = ids, size

    def __iter__(self):
        start = 0
        while ids := self.ids[start : start + self.size].tolist():
            start += len(ids)
            yield ids


class WithTorchSampler:
    def __init__(self, dataset):
        self.dataset = dataset
        self.start(np.random.default_rng(0).permutation(len(dataset)), OLD_SIZE)

    def start(self, ids, size):
        from torch.utils.data import DataLoader

        self.sampler = MutableBatches(ids, size)
        # The least read-ahead that torch allows, and so the fewest stale batches or lost reads.
        loader = DataLoader(
            self.dataset, batch_sampler=self.sampler, num_workers=2, prefetch_factor=1
        )
        self.batches = iter(loader)

    def resize(self, size):
        self.sampler.size = size

    def close(self):
        self.batches = None


class WithTorchRebuilt(WithTorchSampler):
    def resize(self, size):
        # The new loader gets only the ids not yet delivered, so the epoch does not restart.
        self.close()
        self.start(self.sampler.ids[STEPS * OLD_SIZE :], size)


def check(contender, settings):
    def epoch(loader):
        yield from itertools.islice(loader.batches, STEPS)
        loader.resize(NEW_SIZE)
        yield from loader.batches

    dataset = datasets.Ready(4096, SHAPE)
    expected = (dataset[index] for index in range(len(dataset)))
    with closing(contender.run(dataset)) as loader:
        consumer.check_epoch(epoch(loader), expected, sizes={OLD_SIZE, NEW_SIZE})


def measure(contender, settings):
    log = Path(settings["log"])
    log.write_bytes(b"")
    with closing(contender.run(datasets.Logged(LENGTH, SHAPE, log))) as loader:
        for _ in range(STEPS):
            next(loader.batches)
        time.sleep(PAUSE)

        start = time.perf_counter()
        loader.resize(NEW_SIZE)
        stale = 0
        while next(loader.batches)[1].shape[0] != NEW_SIZE:
            stale += 1
        delay = time.perf_counter() - start

        # Go past all that was read before the change, since any of it might be read again.
        for _ in range(log.stat().st_size // 8 // NEW_SIZE + STEPS):
            next(loader.batches)
    reads = np.bincount(np.fromfile(log, np.int64), minlength=LENGTH)
    if reads.all():
        raise RuntimeError(f"Read-ahead reached the end of {LENGTH:,} samples. Raise LENGTH.")
    return {"stale": stale, "read_twice": int((reads > 1).sum()), "delay": delay * 1e3}


RESIZE = Table(
    name="resize",
    workload=f"Batch size {OLD_SIZE} to {NEW_SIZE} in mid-epoch, 2 processes, samples of 12 KB.",
    contenders={
        "ladle": Contender("ladle", "Processes(2)", WithLadle),
        "torch": Contender("torch", "a mutable batch sampler", WithTorchSampler),
        "torch-rebuilt": Contender("torch", "a new loader for the rest", WithTorchRebuilt),
    },
    metrics={
        "stale": "stale batches",
        "read_twice": "samples read twice",
        "delay": "to the new size, ms",
    },
    prepare=lambda folder: {"log": str(folder / "reads")},
    check=check,
    measure=measure,
    targets=lambda medians: [
        Target("stale batches, ladle", figure(medians, "stale"), "<=", 0),
        Target("samples read twice, ladle", figure(medians, "read_twice"), "<=", 0),
    ],
)
