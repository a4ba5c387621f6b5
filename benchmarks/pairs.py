"""The row `pairs`: triplets from slow storage, with partners from the echo buffer or fresh ones."""

import itertools
import math
import time
from contextlib import closing

import numpy as np

from . import datasets
from .echo import BATCH_SIZE, BUFFER, SLOWNESS, store
from .table import Contender, Table, Target, figure, ratio
from .training import Learner, square

FACTOR = 4
CONTENDERS = {
    "within": Contender("ladle", 'Draws(within="echo")', "echo"),
    "fresh": Contender("ladle", "Draws, read afresh"),
}


def make_loader(contender, source, labels, size, **options):
    import ladle

    draws = {
        "positive": ladle.Draws(1, same=labels, exclude_self=True, within=contender.run),
        "negative": ladle.Draws(1, other=labels, within=contender.run),
    }
    echo = ladle.Echo(FACTOR, buffer=BUFFER)
    return ladle.Loader(source, size, shuffle=True, echo=echo, draws=draws, **options)


def check_triplets(batches, x, y):
    for batch in batches:
        near, far = (batch.draw_ids[name][:, 0] for name in ("positive", "negative"))
        if not ((y[near] == y[batch.ids]) & (near != batch.ids) & (y[far] != y[batch.ids])).all():
            raise RuntimeError("A row's partners are not another of its class, and one of another.")
        found = batch.data[0], *(own[0][:, 0] for own in batch.draws.values())
        if not np.array_equal(found, x[np.array([batch.ids, near, far])]):
            raise RuntimeError("A batch does not hold the rows of its ids.")


SAMPLES, CLASSES = 1000, 10


class Counted(datasets.Slow):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def count(contender, settings):
    x = np.arange(SAMPLES)
    source = Counted(x, x % CLASSES, 0)
    batches = list(make_loader(contender, source, source.y, 32).batches())
    check_triplets(batches, x, source.y)
    if (np.bincount(np.concatenate([batch.ids for batch in batches])) != FACTOR).any():
        raise RuntimeError(f"A pass does not use each sample {FACTOR} times.")
    return {"reads": source.reads}


READS = Table(
    name="pairs",
    workload=(
        f"One pass of triplets over {SAMPLES:,} samples in {CLASSES} classes, under "
        f"Echo({FACTOR}): {FACTOR * SAMPLES:,} uses, in batches of 32. The source counts its reads."
    ),
    contenders=CONTENDERS,
    metrics={"reads": "reads"},
    check=count,
    measure=count,
    targets=lambda medians: [Target("reads", figure(medians, "reads", "within"), "<=", 1200)],
    exact=True,
)

# The nearest class mean of raw pixels scores 68%. With fresh partners, on seed 100 and at rates
# of 0.01 and 0.03, the network gets to 76% in 300 to 500 steps, and to 79% only after 800.
GOAL, RATE, LOOK_EVERY, MOST_STEPS = 0.76, 0.02, 10, 1000
REFERENCES = 2000  # the training images whose embeddings give the means of the classes


class Siamese(Learner):
    """Embeds an image in the ten outputs, and learns by a triplet loss with a margin of 1."""

    def gradients(self, anchors, draws):
        partners = (draws[name][0][:, 0] for name in ("positive", "negative"))
        inputs, hidden, points = self.forward(np.concatenate([anchors[0], *partners]))
        anchor, positive, negative = np.split(points, 3)
        near, far = anchor - positive, anchor - negative
        losses = np.maximum(1 + (near**2).sum(1) - (far**2).sum(1), 0)
        weights = (2 / len(losses) * (losses > 0))[:, None].astype(np.float32)
        error = np.concatenate([weights * (near - far), weights * -near, weights * far])
        back = error @ self.weights[2].T * (hidden > 0)
        return losses, (inputs.T @ back, back.sum(0), hidden.T @ error, error.sum(0))

    def learn(self, batch):
        self.update(self.gradients(*batch)[1], RATE)

    def score(self, x, y, images, labels):
        """Return the share of `images` that lie nearest to the mean of their own class."""
        known, points = self.forward(x[:REFERENCES])[2], self.forward(images)[2]
        means = np.array([known[y[:REFERENCES] == label].mean(0) for label in range(CLASSES)])
        return float((((points[:, None] - means) ** 2).sum(2).argmin(1) == labels).mean())


def endless(contender, source, labels, seed, workers):
    import ladle

    options = {"seed": seed, "epoch_length": ladle.Passes(math.inf), "workers": workers}
    return make_loader(contender, source, labels, BATCH_SIZE, **options)


def check_training(contender, settings):
    x, y, *_ = np.load(settings["data"]).values()
    with closing(endless(contender, datasets.Slow(x, y, 0), y, 0, 1)) as loader:
        check_triplets(itertools.islice(loader.batches(), 40), x, y)
        batch, network = loader.peek(), Siamese(0)
    losses, gradients = network.gradients(*batch)
    for weight, gradient in zip(network.weights, gradients, strict=True):
        weight += 1e-3 * gradient
    rise = (network.gradients(*batch)[0] - losses).mean()
    np.testing.assert_allclose(rise, 1e-3 * square(gradients), rtol=0.05)


def rehearse(contender, x, y, test, seed):
    """Train on instant storage. Return the steps to the goal, and the time of a bare step.

    Timing does not change the batches, so the real run can stop at that step.
    """
    network, seconds = Siamese(seed), []
    for steps, batch in enumerate(endless(contender, (x, y), y, seed, 0), 1):
        began = time.perf_counter()
        network.learn(batch)
        seconds.append(time.perf_counter() - began)
        if steps % LOOK_EVERY == 0 and network.score(x, y, *test) >= GOAL:
            return steps, float(np.median(seconds))
        if steps == MOST_STEPS:
            raise RuntimeError(f"The accuracy stayed below {GOAL} for {steps} steps.")


def train(contender, settings):
    (x, y, *test), seed = np.load(settings["data"]).values(), settings["seed"]
    steps, step = rehearse(contender, x, y, test, seed)
    dataset, network = datasets.Slow(x, y, SLOWNESS * step / BATCH_SIZE), Siamese(seed)
    with closing(endless(contender, dataset, y, seed, 1)) as loader:
        # The clock includes the first batch, which waits for the buffer's first row of loads.
        began = time.perf_counter()
        for batch in itertools.islice(loader, steps):
            network.learn(batch)
        seconds, reads = time.perf_counter() - began, loader.stats.reads
    if network.score(x, y, *test) < GOAL:
        raise RuntimeError("The run on slow storage did not learn what its rehearsal did.")
    return {"cost": seconds / step, "seconds": seconds, "steps": steps, "reads": reads}


SIAMESE = Table(
    name="pairs: siamese",
    workload=(
        f"Time to {GOAL:.0%} test accuracy on Fashion-MNIST, by the nearest class mean: "
        f"a 784-128-10 embedding, a triplet loss, SGD with momentum, batch {BATCH_SIZE}, "
        f"Echo({FACTOR}, buffer={BUFFER}), one worker process. As in the row echo, reading "
        f"{BATCH_SIZE} samples takes {SLOWNESS} times as long as a step."
    ),
    contenders=CONTENDERS,
    metrics={
        "cost": "time, in bare steps",
        "seconds": "seconds",
        "steps": "steps",
        "reads": "samples read",
    },
    prepare=store,
    vary=lambda turn: {"seed": turn},
    check=check_training,
    measure=train,
    targets=lambda medians: [
        Target("times sooner", ratio(medians, "cost", "fresh", "within"), ">=", 3)
    ],
)
