"""The rows `arrays` and `tabular`: shuffled batches from two arrays in memory.

A contender takes `(x, y, size)` and gives a function whose every call is one newly shuffled epoch.
"""

import itertools
import math
from functools import partial

import numpy as np

from . import consumer, datasets
from .table import Contender, Table, versus


class Slices:
    """A sampler that gives each batch's ids as a slice of one NumPy permutation."""

    def __init__(self, length, size):
        self.length, self.size = length, size
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        ids = self.rng.permutation(self.length)
        for start in range(0, self.length, self.size):
            yield ids[start : start + self.size]


class Gather:
    """A dataset indexed by a whole batch of ids. `take` is faster than fancy indexing."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __getitem__(self, ids):
        return self.x.take(ids, axis=0), self.y.take(ids)


def with_ladle(x, y, size):
    import ladle

    loader = ladle.Loader((x, y), batch_size=size, shuffle=True, seed=0)
    return lambda: loader


def with_bare_loop(x, y, size):
    rng = np.random.default_rng(0)

    def epoch():
        order = rng.permutation(len(x))
        for start in range(0, len(x), size):
            ids = order[start : start + size]
            yield x.take(ids, axis=0), y.take(ids)

    return epoch


def with_memcpy(x, y, size):
    def epoch():
        for start in range(0, len(x), size):
            yield x[start : start + size].copy(), y[start : start + size].copy()

    return epoch


def with_torch_default(x, y, size):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    dataset = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    loader = DataLoader(dataset, batch_size=size, shuffle=True)
    return lambda: loader


def with_torch_slices(x, y, size):
    from torch.utils.data import DataLoader

    # The identity collate spares torch a conversion to tensors that the others do not make.
    loader = DataLoader(
        Gather(x, y), batch_size=None, sampler=Slices(len(x), size), collate_fn=lambda batch: batch
    )
    return lambda: loader


def with_nodes(x, y, size):
    from torchdata import nodes

    # Inline: a Prefetcher or worker threads cost more in hand-offs than the gather takes.
    slices = nodes.SamplerWrapper(Slices(len(x), size))
    loader = nodes.Loader(nodes.Mapper(slices, Gather(x, y).__getitem__))
    return lambda: loader


def with_tf_data(x, y, size):
    import tensorflow as tf

    length = len(x)
    whole = length - length % size
    x, y = tf.constant(x), tf.constant(y)

    def slices(_):
        ids = tf.random.shuffle(tf.range(length))
        full = tf.data.Dataset.from_tensor_slices(tf.reshape(ids[:whole], (-1, size)))
        return full.concatenate(tf.data.Dataset.from_tensors(ids[whole:]))

    # A gather per batch is ten times as fast as shuffle().batch(), which works by the sample.
    # A fixed prefetch does as well as autotuning or better, and parallel calls add nothing.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    dataset = tf.data.Dataset.counter().flat_map(slices)
    dataset = dataset.map(lambda ids: (tf.gather(x, ids), tf.gather(y, ids)))
    # One iterator serves every epoch, because making one takes as long as many batches.
    batches = iter(dataset.prefetch(64).with_options(options))
    return lambda: itertools.islice(batches, math.ceil(length / size))


CONTENDERS = {
    "ladle": Contender("ladle", "defaults", with_ladle),
    "torch": Contender("torch", "default: TensorDataset, shuffle=True", with_torch_default),
    "torch-slices": Contender("torch", "fed NumPy index slices", with_torch_slices),
    "nodes": Contender("torchdata.nodes", "fed NumPy index slices", with_nodes),
    "tf.data": Contender("tensorflow", "a gather per batch of shuffled ids", with_tf_data),
    "bare": Contender("numpy", "limit: permutation and take", with_bare_loop),
    "memcpy": Contender("numpy", "limit: copies, not shuffled", with_memcpy),
}


def prepare(read, size, folder):
    for name, array in zip("xy", read(), strict=True):
        np.save(folder / f"{name}.npy", array)
    return {"x": str(folder / "x.npy"), "y": str(folder / "y.npy"), "size": size}


def check(contender, settings):
    x, y, size = np.load(settings["x"]), np.load(settings["y"]), settings["size"]
    epoch = contender.run(x, y, size)
    shuffled = contender.run is not with_memcpy
    consumer.check_epoch(epoch(), zip(x, y.tolist(), strict=True), sizes={size}, shuffled=shuffled)


def measure(contender, settings):
    x, y, size = np.load(settings["x"]), np.load(settings["y"]), settings["size"]
    epoch = contender.run(x, y, size)
    batches = itertools.chain.from_iterable(epoch() for _ in itertools.count())
    steps = math.ceil(len(x) / size)
    return consumer.steady_rate(batches, warm_up=0.15, seconds=1, epoch_steps=steps)


def targets(medians):
    return [
        versus(medians, "rate", "bare", ">=", 1.2),
        versus(medians, "rate", "torch", ">=", 15),
    ]


ARRAYS = Table(
    name="arrays",
    workload="Fashion-MNIST (60,000 x 28 x 28 uint8) in memory, shuffled, batch 256.",
    contenders=CONTENDERS,
    metrics={"rate": "samples/s"},
    prepare=partial(prepare, datasets.fashion_mnist, 256),
    check=check,
    measure=measure,
    targets=targets,
)

TABULAR = Table(
    name="tabular",
    workload="2,000,000 x 32 float32 and a label in memory, shuffled, batch 1,024.",
    contenders={name: CONTENDERS[name] for name in ("ladle", "torch", "nodes", "tf.data", "bare")},
    metrics={"rate": "samples/s"},
    prepare=partial(prepare, datasets.tabular, 1024),
    check=check,
    measure=measure,
    targets=targets,
)
