"""The rows `windows` and `runs`, over one long series, and `draws`.

A contender for the first two takes the series, and gives the batches of one epoch.
"""

import itertools
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from . import consumer, datasets, memory
from .in_memory import Slices
from .in_memory import prepare as save_arrays
from .table import Contender, Table, Target, figure, versus

POINTS, FEATURES, WINDOW, BATCH = 4_700_000, 8, 128, 128
# Keras would take minutes over an epoch of the whole series.
CHECKED_POINTS = 20_000


def series(points):
    """The first feature is the point's number, by which the check knows each window."""
    x = np.random.default_rng(0).random((points, FEATURES), np.float32)
    x[:, 0] = np.arange(points)
    return x


def view(x):
    return sliding_window_view(x, (WINDOW, FEATURES))[:, 0]


def run_starts(x):
    return (np.random.default_rng(0).permutation(-(-len(view(x)) // BATCH)) * BATCH).tolist()


def with_ladle(x):
    import ladle

    return ladle.Loader(ladle.Windows(x, WINDOW), BATCH, shuffle=True)


def with_bare_loop(x):
    windows = view(x)
    return (windows[ids] for ids in Slices(len(windows), BATCH))


def with_torch(x):
    from torch.utils.data import DataLoader

    windows = view(x)

    class Dataset:
        def __len__(self):
            return len(windows)

        def __getitems__(self, ids):
            return windows[ids]

    # The identity collate spares torch a conversion to tensors that the others do not make.
    return DataLoader(Dataset(), BATCH, shuffle=True, collate_fn=lambda batch: batch)


def with_nodes(x):
    from torchdata import nodes

    windows = view(x)
    slices = nodes.SamplerWrapper(Slices(len(windows), BATCH))
    return nodes.Loader(nodes.Mapper(slices, windows.__getitem__))


def tf_map(dataset, gather):
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    return dataset.map(gather, num_parallel_calls=2).prefetch(64).with_options(options)


def with_tf_data(x):
    import tensorflow as tf

    ids, x, steps = tf.random.shuffle(tf.range(len(view(x)))), tf.constant(x), tf.range(WINDOW)
    whole = len(ids) - len(ids) % BATCH
    starts = tf.data.Dataset.from_tensor_slices(tf.reshape(ids[:whole], (-1, BATCH)))
    starts = starts.concatenate(tf.data.Dataset.from_tensors(ids[whole:]))
    return tf_map(starts, lambda ids: tf.gather(x, ids[:, None] + steps))


def with_keras(x):
    import keras

    return keras.utils.timeseries_dataset_from_array(
        x, None, WINDOW, batch_size=BATCH, shuffle=True, seed=0
    )


def runs_with_ladle(x):
    import ladle

    return ladle.Loader(ladle.Windows(x, WINDOW), BATCH, order=ladle.Runs())


def runs_with_bare_copy(x):
    windows = view(x)
    return (windows[start : start + BATCH].copy() for start in run_starts(x))


def runs_with_nodes(x):
    from torchdata import nodes

    windows = view(x)
    starts = nodes.SamplerWrapper(run_starts(x))
    return nodes.Loader(nodes.Mapper(starts, lambda at: windows[at : at + BATCH].copy()))


def runs_with_tf_data(x):
    import tensorflow as tf

    starts, x = tf.data.Dataset.from_tensor_slices(run_starts(x)), tf.constant(x)
    grid = tf.range(BATCH)[:, None] + tf.range(WINDOW)

    def gather(start):
        points = x[start : start + BATCH + WINDOW - 1]
        return tf.gather(points, grid[: tf.shape(points)[0] - WINDOW + 1])

    return tf_map(starts, gather)


def check(consecutive, contender, settings):
    x = series(CHECKED_POINTS)
    windows, ids = view(x), []
    for batch in map(np.asarray, contender.run(x)):
        ids.append(batch[:, 0, 0].astype(int))
        if batch.dtype != x.dtype or not np.array_equal(batch, windows[ids[-1]]):
            raise RuntimeError("A batch holds something other than windows of the series.")
        if np.may_share_memory(batch, x) or not batch.flags.c_contiguous:
            raise RuntimeError("A batch is not a contiguous copy.")
        if consecutive and (np.diff(ids[-1]) != 1).any():
            raise RuntimeError("The windows of a batch are not consecutive.")
    if max(map(len, ids)) != BATCH or sum(len(own) < BATCH for own in ids) > 2:
        raise RuntimeError(f"The batches do not have {BATCH} rows.")
    delivered, expected = np.concatenate(ids), np.arange(len(windows))
    if not np.array_equal(np.sort(delivered), expected) or np.array_equal(delivered, expected):
        raise RuntimeError("The epoch does not hold each window once, shuffled.")


def measure(contender, settings):
    x = np.load(settings["x"])
    memory.reset_peak_rss()
    before = memory.peak_rss()
    epochs = itertools.chain.from_iterable(contender.run(x) for _ in itertools.count())
    batches = ((None, batch) for batch in epochs)
    return consumer.steady_rate(batches, warm_up=0.15, seconds=1) | {
        "memory": memory.peak_rss() - before
    }


def prepare(folder):
    np.save(folder / "x.npy", series(POINTS))
    return {"x": str(folder / "x.npy")}


def windows_targets(medians):
    return [
        *(versus(medians, "rate", peer, ">=", 1.2) for peer in ("torch", "nodes", "tf.data")),
        versus(medians, "rate", "keras", ">=", 100),
        Target("added MB", figure(medians, "memory"), "<", 20),
    ]


WINDOWS = Table(
    name="windows",
    workload="A series of 4.7M x 8 float32 (150 MB), windows of 128, shuffled, batch 128.",
    contenders={
        "ladle": Contender("ladle", "Windows, shuffle=True", with_ladle),
        "torch": Contender("torch", "__getitems__ on a sliding view", with_torch),
        "nodes": Contender("torchdata.nodes", "a sliding view, fed index slices", with_nodes),
        "tf.data": Contender("tensorflow", "a gather per batch of shuffled starts", with_tf_data),
        "keras": Contender("keras", "timeseries_dataset_from_array", with_keras),
        "bare": Contender("numpy", "limit: permutation and a sliding view", with_bare_loop),
    },
    metrics={"rate": "samples/s", "memory": "added MB"},
    prepare=prepare,
    check=partial(check, False),
    measure=measure,
    targets=windows_targets,
)

RUNS = Table(
    name="runs",
    workload="The same windows, consecutive within each batch, with the batches shuffled.",
    contenders={
        "ladle": Contender("ladle", "Windows, order=Runs()", runs_with_ladle),
        "nodes": Contender("torchdata.nodes", "copies a slice of a sliding view", runs_with_nodes),
        "tf.data": Contender("tensorflow", "a gather per batch", runs_with_tf_data),
        "bare": Contender("numpy", "limit: copies a slice of a sliding view", runs_with_bare_copy),
    },
    metrics={"rate": "samples/s", "memory": "added MB"},
    prepare=prepare,
    check=partial(check, True),
    measure=measure,
    targets=lambda medians: [versus(medians, "rate", "bare", ">=", 0.9)],
)

DRAWN, REPLAYED_BATCHES = 80, 200


def drawing(x, y, size):
    import ladle

    return ladle.Loader((x, y), size, shuffle=True, draws=ladle.Draws(DRAWN))


def draws_with_ladle(x, y, settings):
    return itertools.chain.from_iterable(itertools.repeat(drawing(x, y, settings["size"])))


def draws_with_bare_gather(x, y, settings):
    """Gather the rows of Ladle's first batches over and over. Choosing them costs it nothing."""
    known = np.load(settings["ids"])
    for ids, drawn in itertools.cycle(zip(known["ids"], known["drawn"], strict=True)):
        yield (x.take(ids, axis=0), y.take(ids)), (x.take(drawn, axis=0), y.take(drawn))


def prepare_draws(read, folder):
    settings = save_arrays(read, 256, folder) | {"ids": str(folder / "ids.npz")}
    loader = drawing(np.load(settings["x"]), np.load(settings["y"]), settings["size"])
    first = itertools.islice(loader.batches(), REPLAYED_BATCHES)
    ids, drawn = zip(*((batch.ids, batch.draw_ids) for batch in first), strict=True)
    np.savez(settings["ids"], ids=ids, drawn=drawn)
    return settings


def check_draws(contender, settings):
    x, y, known = (np.load(settings[name]) for name in ("x", "y", "ids"))
    batches = contender.run(x, y, settings)
    for batch, *all_ids in zip(batches, known["ids"][:20], known["drawn"], strict=False):
        for (rows, labels), ids in zip(batch, all_ids, strict=True):
            if not (np.array_equal(rows, x[ids]) and np.array_equal(labels, y[ids])):
                raise RuntimeError("A batch does not hold the rows that its ids name.")


def measure_draws(contender, settings):
    batches = contender.run(np.load(settings["x"]), np.load(settings["y"]), settings)
    return consumer.steady_rate(((None, own[1]) for own, _ in batches), warm_up=0.15, seconds=1)


def draws_table(name, data, read):
    return Table(
        name=name,
        workload=f"{data} in memory, shuffled, batch 256, with {DRAWN} draws for each row.",
        contenders={
            "ladle": Contender("ladle", f"draws=Draws({DRAWN})", draws_with_ladle),
            "bare": Contender("numpy", "limit: take, of ids known before", draws_with_bare_gather),
        },
        metrics={"rate": "samples/s"},
        prepare=partial(prepare_draws, read),
        check=check_draws,
        measure=measure_draws,
        targets=lambda medians: [versus(medians, "rate", "bare", ">=", 0.8)],
    )


DRAWS = [
    draws_table("draws", "Fashion-MNIST (60,000 x 28 x 28 uint8)", datasets.fashion_mnist),
    draws_table("draws-tabular", "2,000,000 x 32 float32 and a label", datasets.tabular),
]
