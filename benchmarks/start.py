"""The row `start`: the first batch of a huge shuffled dataset, and the first after a resume.

A contender takes `(dataset, state)` and gives an iterator of batches of ids, and a function that
saves its state.
"""

import pickle
import time
from functools import partial
from pathlib import Path

import numpy as np

from . import datasets, memory
from .table import Contender, Table, Target, figure, versus

BATCH_SIZE = 256
RESUME_LENGTH = 10**7
RESUME_STEP = RESUME_LENGTH * 9 // 10 // BATCH_SIZE
METRICS = {"time": "first batch, ms", "memory": "extra memory, MB"}


def with_ladle(dataset, state=None):
    import ladle

    loader = ladle.Loader(dataset, batch_size=BATCH_SIZE, shuffle=True, seed=0)
    if state is not None:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict


def with_grain(dataset, state=None):
    import grain

    # No reader threads: starting them and filling their buffer would delay the first batch.
    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    shuffled = grain.MapDataset.source(dataset).shuffle(seed=0)
    batches = iter(shuffled.batch(BATCH_SIZE, batch_fn=np.array).to_iter_dataset(inline))
    if state is not None:
        batches.set_state(state)
    return batches, batches.get_state


def with_torch(dataset):
    from torch.utils.data import DataLoader

    return iter(DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=np.array)), None


def with_stateful(dataset, state=None):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    seeded = torch.Generator().manual_seed(0)
    loader = StatefulDataLoader(
        dataset, BATCH_SIZE, shuffle=True, generator=seeded, collate_fn=np.array
    )
    if state is not None:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict


def first_batch(build):
    memory.reset_peak_rss()
    before = memory.peak_rss()
    start = time.perf_counter()
    batches, _ = build()
    ids = next(batches)
    elapsed = time.perf_counter() - start
    return ids, {"time": elapsed * 1e3, "memory": memory.peak_rss() - before}


def check_start(contender, settings):
    """The timed dataset is too long to read through, so check the same setup on a short one."""
    batches, _ = contender.run(datasets.Indices(10_000))
    if not np.array_equal(np.sort(np.concatenate(list(batches))), np.arange(10_000)):
        raise RuntimeError("An epoch did not hold each sample once.")


def measure_start(contender, settings):
    # torch lists the whole permutation, which at 10**9 would need some 48 GB.
    length = 10**7 if contender.library.endswith("torch") else 10**9
    ids, figures = first_batch(partial(contender.run, datasets.Indices(length)))
    if len(set(ids.tolist())) != BATCH_SIZE or not length / 2 < np.ptp(ids) < length:
        raise RuntimeError(f"The first batch is not drawn from the whole dataset: {ids}")
    return figures


def checkpoint_path(contender, settings):
    return Path(settings["folder"], contender.library)


def save_checkpoint(contender, settings):
    """Run to 90%, and keep the state with the batch that a resume must then give."""
    dataset = datasets.Indices(RESUME_LENGTH)
    if contender.run is with_grain:
        # Its state is a count of batches, and reading that many would take a minute.
        batches, save = contender.run(dataset, {"next_index": RESUME_STEP - 1})
        next(batches)
    else:
        batches, save = contender.run(dataset)
        for _ in range(RESUME_STEP):
            next(batches)
    state = pickle.dumps(save())
    checkpoint_path(contender, settings).write_bytes(pickle.dumps((state, next(batches))))


def measure_resume(contender, settings):
    state, expected = pickle.loads(checkpoint_path(contender, settings).read_bytes())
    dataset = datasets.Indices(RESUME_LENGTH)
    ids, figures = first_batch(partial(contender.run, dataset, pickle.loads(state)))
    if not np.array_equal(ids, expected):
        raise RuntimeError("The resumed batch differs from that of the run that saved the state.")
    return figures


def targets(medians):
    return [
        versus(medians, "time", "grain", "<=", 1),
        Target("extra memory in MB, ladle", figure(medians, "memory"), "<", 5),
    ]


LADLE = Contender("ladle", "defaults", with_ladle)
GRAIN = Contender("grain", "no reader threads", with_grain)

START = Table(
    name="start",
    workload="From building the loader to its first batch of 256, of 10^9 samples shuffled.",
    contenders={
        "ladle": LADLE,
        "grain": GRAIN,
        "torch": Contender("torch", "only 10^7 samples, a hundredth of the others'", with_torch),
    },
    metrics=METRICS,
    check=check_start,
    measure=measure_start,
    targets=targets,
)

RESUME = Table(
    name="start: resume",
    workload="From building the loader to its first batch of 256, resumed at 90% of 10^7 shuffled.",
    contenders={
        "ladle": LADLE,
        "grain": GRAIN,
        "stateful": Contender("torchdata.stateful_dataloader", "StatefulDataLoader", with_stateful),
    },
    metrics=METRICS,
    prepare=lambda folder: {"folder": str(folder)},
    check=save_checkpoint,
    measure=measure_resume,
    targets=targets,
)
