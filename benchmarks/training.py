"""Do pruning, a growing batch and the ledger help? These rows count samples, not seconds."""

import math
import os

import numpy as np

from . import datasets
from .network import Network
from .table import Contender, Table, Target, figure

BATCH_SIZE, RATE, MOMENTUM, EPOCHS = 128, 0.05, 0.9, 16
# Where the rate falls fourfold, or the batch grows fourfold.
STAGES = (6, 11)


class Learner(Network):
    """The same network under SGD with momentum, with a weight and a loss for each row."""

    def gradients(self, images, labels, weights):
        inputs, hidden, logits = self.forward(images)
        logits -= logits.max(1, keepdims=True)
        error, rows = np.exp(logits), np.arange(len(labels))
        total = error.sum(1)
        losses = np.log(total) - logits[rows, labels]
        error /= total[:, None]
        error[rows, labels] -= 1
        error *= weights[:, None].astype(np.float32)
        error[np.abs(error) < 1e-20] = 0  # subnormal numbers are very slow
        back = error @ self.weights[2].T * (hidden > 0)
        return losses, (inputs.T @ back, back.sum(0), hidden.T @ error, error.sum(0))

    def update(self, gradients, rate):
        self.steps += 1
        for weight, mean, gradient in zip(self.weights, self.means, gradients, strict=True):
            mean *= MOMENTUM
            mean += gradient
            weight -= np.multiply(mean, rate, out=gradient)
            if self.steps % 64 == 0:
                mean[np.abs(mean) < 1e-20] = 0


def train(loader, ledger, seed, rate, epochs=EPOCHS, noise=None):
    network = Learner(seed)
    for _ in range(epochs):
        for batch in loader.batches():
            now = rate(batch)
            losses, gradients = network.gradients(*batch.data, batch.loss_weights)
            if ledger is not None:
                ledger.record(batch, losses)
            if noise is not None and len(batch) > 32:
                first = next(batch.microbatches(32))
                small = network.gradients(*first.data, np.full(32, 1 / 32))[1]
                noise.record(32, square(small), len(batch), square(gradients))
            network.update(gradients, now)
    return {
        "accuracy": 100 * network.accuracy(*datasets.fashion_mnist("t10k")),
        "samples": loader.stats.samples,
        "updates": network.steps,
    }


def square(gradients):
    return sum(float(np.vdot(gradient, gradient)) for gradient in gradients)


def cosine(steps, rate=RATE):
    return lambda batch: rate * (1 + math.cos(math.pi * batch.step / steps)) / 2


def one_thread(folder):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The trials inherit this.
    return {}


def check_gradient(contender, settings):
    network, (x, y) = Learner(0), (column[:8] for column in datasets.fashion_mnist("t10k"))
    weights = np.linspace(0, 1, 8)
    losses, gradients = network.gradients(x, y, weights)
    for weight, gradient in zip(network.weights, gradients, strict=True):
        weight += 1e-4 * gradient
    rise = (network.gradients(x, y, weights)[0] - losses) @ weights
    np.testing.assert_allclose(rise, 1e-4 * square(gradients), rtol=0.05)


def prune(contender, settings):
    import ladle

    (make_order, epochs, rate), data = contender.run, datasets.fashion_mnist()
    ledger = ladle.Ledger(len(data[0]))
    loader = ladle.Loader(data, BATCH_SIZE, order=make_order(ladle, ledger), seed=settings["seed"])
    return train(loader, ledger, settings["seed"], cosine(loader.total_steps(epochs), rate), epochs)


def ordered(setup, epochs, make_order, rate=1.5 * RATE):
    """Runs with a third fewer steps get a higher rate. On seeds 100 and 101, `Prune` gained from
    it and the full run did not."""
    return Contender("ladle", f"{setup}, {epochs} epochs from {rate:g}", (make_order, epochs, rate))


def against(medians, name, base, metric, compare):
    ours, theirs = figure(medians, metric, name), figure(medians, metric, base)
    return ours and theirs and compare(ours, theirs)


def lost(medians, name, base, binding=True):
    points = against(medians, name, base, "accuracy", lambda ours, theirs: theirs - ours)
    return Target(f"points lost, {name}", points, "<=", 0.3, binding)


def saved(medians, name, base, metric, goal):
    share = against(medians, name, base, metric, lambda ours, theirs: 100 * (1 - ours / theirs))
    return Target(f"% fewer {metric}, {name}", share, ">=", goal)


METRICS = {"accuracy": "test accuracy, %", "samples": "samples", "updates": "updates"}
SHARED = {"check": check_gradient, "prepare": one_thread, "vary": lambda turn: {"seed": turn}}
NETWORK = f"Fashion-MNIST, a 784-128-10 network, SGD with momentum, batch {BATCH_SIZE}"

PRUNE = Table(
    name="prune",
    workload=f"{NETWORK}. The rate follows a cosine over each run's own steps.",
    contenders={
        "all": ordered("every sample", EPOCHS, lambda ladle, ledger: ladle.Shuffle(), RATE),
        "prune": ordered(
            "Prune(share=0.5, quantile=0.8, until=14)",
            EPOCHS,
            lambda ladle, ledger: ladle.Prune(ledger, 0.5, quantile=0.8, until=14),
        ),
        "random": ordered(
            "as many skipped at random",
            EPOCHS,
            lambda ladle, ledger: ladle.Prune(ledger, 0.4, quantile=1, until=14),
        ),
        "shorter": ordered("every sample", 11, lambda ladle, ledger: ladle.Shuffle()),
        "hardest": ordered("Hardest(ledger)", 11, lambda ladle, ledger: ladle.Hardest(ledger)),
    },
    metrics=METRICS,
    measure=prune,
    targets=lambda medians: [
        saved(medians, "prune", "all", "samples", 30),
        lost(medians, "prune", "all"),
        *(lost(medians, name, "all", False) for name in ("random", "shorter", "hardest")),
    ],
    **SHARED,
)


def grow(contender, settings):
    import ladle

    data, seed, noise = datasets.fashion_mnist(), settings["seed"], None
    loader = ladle.Loader(data, BATCH_SIZE, shuffle=True, seed=seed)
    if contender.run == "grow":
        marks = enumerate((0, *STAGES))
        sizes = {epoch * len(data[0]): BATCH_SIZE * 4**stage for stage, epoch in marks}
        loader.batch_size = ladle.Milestones(sizes)
    if contender.run == "noise":
        noise = ladle.NoiseScale(BATCH_SIZE, 16 * BATCH_SIZE, loader=loader)

    def rate(batch):
        falls = sum(batch.epoch >= stage for stage in STAGES) if contender.run == "decay" else 0
        return RATE / 4**falls

    return train(loader, None, seed, rate, noise=noise) | {"size": loader.batch_size}


GROW = Table(
    name="grow",
    workload=f"{NETWORK} and rate {RATE} at first, for {EPOCHS} epochs.",
    contenders={
        "decay": Contender("ladle", f"the rate falls fourfold at epochs {STAGES}", "decay"),
        "grow": Contender("ladle", "the batch grows fourfold there", "grow"),
        "noise": Contender("ladle", "NoiseScale sizes the batch", "noise"),
        "constant": Contender("ladle", "neither changes", "constant"),
    },
    metrics=METRICS | {"size": "last batch size"},
    measure=grow,
    targets=lambda medians: [
        saved(medians, "grow", "decay", "updates", 50),
        lost(medians, "grow", "decay"),
        *(lost(medians, name, "decay", False) for name in ("noise", "constant")),
    ],
    **SHARED,
)


def find_flipped(contender, settings):
    import ladle

    (images, labels), seed, epochs = datasets.fashion_mnist(), settings["seed"], 5
    rng = np.random.default_rng(seed)
    flipped = rng.choice(len(labels), len(labels) // 20, replace=False)
    labels[flipped] = (labels[flipped] + rng.integers(1, 10, len(flipped))) % 10
    ledger = ladle.Ledger(len(labels))
    loader = ladle.Loader((images, labels), BATCH_SIZE, shuffle=True, seed=seed)
    train(loader, ledger, seed, cosine(loader.total_steps(epochs)), epochs)
    return {str(k): 100 * np.isin(ledger.hardest(k), flipped).mean() for k in (1000, 3000)}


FLIPPED = Table(
    name="flipped",
    workload=f"{NETWORK}, 5 epochs. 3,000 labels are changed to another class at random.",
    contenders={"ledger": Contender("ladle", "Ledger(60_000)")},
    metrics={"3000": "flipped in hardest(3000), %", "1000": "in hardest(1000), %"},
    measure=find_flipped,
    targets=lambda medians: [],
    **SHARED,
)
