"""What the training helpers cost: accumulation beside a loop by hand, and a ledger's record."""

import statistics
import time
import tracemalloc
from itertools import islice, pairwise

import numpy as np

from . import datasets
from .table import Contender, Table, Target, figure

BATCH_SIZE, MICRO, WIDTHS, ROUNDS = 1024, 128, (784, 512, 512, 10), 60
STARTS = range(0, BATCH_SIZE, MICRO)


def weights():
    rng = np.random.default_rng(0)
    return [rng.normal(0, n**-0.5, (n, m)).astype(np.float32) for n, m in pairwise(WIDTHS)]


def forward(layers, x, relu):
    for layer in layers[:-1]:
        x = relu(x @ layer)
    return x @ layers[-1]


# Each gives a step by hand and a step by Ladle, from a batch to the first layer's gradient. The
# loops by hand know that the micro-batches are equal and have no padding, and keep no losses.
def in_torch():
    import torch
    from torch.nn.functional import cross_entropy

    from ladle.torch import accumulate

    torch.set_num_threads(1)
    model = torch.nn.ParameterList(map(torch.tensor, weights()))
    layers = list(model)

    def by_hand(batch):
        model.zero_grad()
        for x, y in zip(*(column.split(MICRO) for column in batch.data), strict=True):
            (cross_entropy(forward(layers, x, torch.relu), y) / len(STARTS)).backward()
        return layers[0].grad

    def loss(model, micro):
        x, y = micro.data
        return cross_entropy(forward(layers, x, torch.relu), y, reduction="none")

    return by_hand, lambda b: accumulate(model, b, loss, MICRO, reduction="none").gradients[0]


def in_jax():
    import jax
    import jax.numpy as jnp

    from ladle.jax import accumulate

    params = list(map(jnp.asarray, weights()))

    def losses(params, x, y):
        logits = jax.nn.log_softmax(forward(params, x, jax.nn.relu))
        return -jnp.take_along_axis(logits, y[:, None], 1)[:, 0]

    def add(total, params, x, y):
        gradients = jax.grad(lambda params: losses(params, x, y).sum() / BATCH_SIZE)(params)
        return jax.tree.map(jnp.add, total, gradients)

    add = jax.jit(add, donate_argnums=0)
    zeros = jax.jit(lambda params: jax.tree.map(jnp.zeros_like, params))

    def by_hand(batch):
        (x, y), total = batch.data, zeros(params)
        for start in STARTS:
            total = add(total, params, x[start : start + MICRO], y[start : start + MICRO])
        return total[0].block_until_ready()

    def loss(params, micro):
        return losses(params, *micro.data)

    def by_ladle(batch):
        step = accumulate(params, batch, loss, MICRO, reduction="none")
        return step.gradients[0].block_until_ready()

    return by_hand, by_ladle


def in_tensorflow():
    import tensorflow as tf

    from ladle.tensorflow import accumulate

    model = tf.Module()
    model.layers = layers = list(map(tf.Variable, weights()))

    def losses(x, y):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, forward(layers, x, tf.nn.relu))

    @tf.function
    def by_hand(x, y):
        total = [tf.zeros_like(layer) for layer in layers]
        for start in tf.range(0, BATCH_SIZE, MICRO):
            # One at a time, or memory is not saved.
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            with tf.GradientTape() as tape:
                rows = losses(x[start : start + MICRO], y[start : start + MICRO])
                loss = tf.reduce_sum(rows) / BATCH_SIZE
            total = [a + b for a, b in zip(total, tape.gradient(loss, layers), strict=True)]
        return total

    def loss(model, micro):
        return losses(*micro.data)

    return (
        lambda batch: by_hand(*batch.data)[0],
        lambda batch: accumulate(model, batch, loss, MICRO, reduction="none").gradients[0],
    )


def one_batch(contender):
    import ladle

    images, labels = (column[:BATCH_SIZE] for column in datasets.fashion_mnist("t10k"))
    inputs = images.reshape(BATCH_SIZE, -1).astype(np.float32) / 255
    to = None if contender.library == "jax" else contender.library
    return next(ladle.Loader((inputs, labels), BATCH_SIZE, to=to).batches())


def same_gradient(contender, settings):
    batch = one_batch(contender)
    np.testing.assert_allclose(*(np.array(step(batch)) for step in contender.run()), atol=1e-6)


def overhead(contender, settings):
    """The two take turns in one process, since the machine drifts by far more than 5%."""
    batch, steps, seconds = one_batch(contender), contender.run(), ([], [])
    for turn in range(ROUNDS + 4):
        for side in (0, 1) if turn % 2 else (1, 0):
            began = time.perf_counter()
            steps[side](batch)
            seconds[side].append(time.perf_counter() - began)
    pairs = list(zip(*seconds, strict=True))[4:]
    return {
        "hand": 1e3 * statistics.median(hand for hand, _ in pairs),
        "extra": 1e3 * statistics.median(ours - hand for hand, ours in pairs),
        "overhead": 100 * statistics.median(ours / hand - 1 for hand, ours in pairs),
    }


ACCUMULATE = Table(
    name="accumulate",
    workload=f"A {'-'.join(map(str, WIDTHS))} network, batch {BATCH_SIZE} in parts of {MICRO}.",
    contenders={
        "torch": Contender("torch", "beside backward() on each part", in_torch),
        "jax": Contender("jax", "beside a jitted step with donated sums", in_jax),
        "tensorflow": Contender("tensorflow", "beside a loop in one tf.function", in_tensorflow),
    },
    metrics={"hand": "by hand, ms", "extra": "Ladle adds, ms", "overhead": "overhead, %"},
    check=same_gradient,
    measure=overhead,
    targets=lambda medians: [
        Target(f"overhead, %, {name}", figure(medians, "overhead", name), "<", 5)
        for name in ACCUMULATE.contenders
    ],
)


def record(contender, settings):
    import ladle
    from ladle.orders.spec import snapshots_of

    samples, predicts = contender.run
    labels = np.zeros(samples, np.uint8)
    loader = ladle.Loader((labels, labels), 256, shuffle=True, epoch_length=ladle.Steps(4000))
    batches = list(islice(loader.batches(), 4000))
    losses = np.random.default_rng(0).random(256, np.float32)
    predictions = np.zeros(256, np.int64) if predicts else None
    make = ladle.Ledger
    tracemalloc.start()
    ledger = make(samples)
    ledger.record(batches[0], losses, predictions)
    snapshots_of("ledger", ledger).freeze(0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    began = time.perf_counter()
    for batch in batches:
        ledger.record(batch, losses, predictions)
    seen = ledger.times_seen
    seconds = time.perf_counter() - began
    if seen.sum() != 256 * (len(batches) + 1):
        raise RuntimeError(f"The ledger counted {seen.sum()} rows.")
    return {"time": 1e6 * seconds / len(batches), "bytes": held / samples}


LEDGER = Table(
    name="ledger",
    workload="The mean of 4,000 records of 256 shuffled rows. Bytes include an order's snapshot.",
    contenders={
        "60k": Contender("ladle", "60,000 samples", (60_000, False)),
        "10M": Contender("ladle", "10 million samples", (10**7, False)),
        "predictions": Contender("ladle", "60,000, with int64 predictions, judged", (60_000, True)),
    },
    metrics={"time": "µs a record", "bytes": "bytes a sample"},
    check=record,
    measure=record,
    targets=lambda medians: [
        Target(f"{label}, {name}", figure(medians, metric, name), "<", goal)
        for name in ("60k", "10M")
        for metric, label, goal in (("time", "µs", 20), ("bytes", "bytes", 32))
    ],
)
