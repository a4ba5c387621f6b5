"""The row `echo`: training on slow storage, how "auto" follows it, and the buffer's memory."""

import itertools
import math
import os
import time
from collections import Counter
from contextlib import closing
from functools import partial

import numpy as np

from . import datasets, memory
from .network import Network
from .table import Contender, Table, Target, figure

BATCH_SIZE, BUFFER = 128, 4096
GOAL, SLOWNESS, LOOK_EVERY, MOST_STEPS = 0.865, 6, 50, 6000


def make_loader(factor, dataset, seed, workers):
    import ladle

    return ladle.Loader(
        dataset,
        BATCH_SIZE,
        shuffle=True,
        seed=seed,
        epoch_length=ladle.Passes(math.inf),
        workers=workers(ladle),
        echo=factor and ladle.Echo(factor, buffer=BUFFER),
    )


def store(folder):
    # The trials inherit this. One core is the loop's, and the other the loader's.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    arrays = [*datasets.fashion_mnist(), *datasets.fashion_mnist("t10k")]
    np.savez(folder / "data.npz", *arrays)
    return {"data": str(folder / "data.npz")}


def rehearse(factor, x, y, test, seed):
    """Train on instant storage. Return the steps to the goal, and the time of a bare step.

    With a fixed factor, timing does not change the batches, so the real run can stop at that step.
    """
    network, seconds = Network(seed), 0
    for steps, batch in enumerate(make_loader(factor, (x, y), seed, lambda ladle: 0), 1):
        began = time.perf_counter()
        network.step(*batch)
        seconds += time.perf_counter() - began
        if steps == MOST_STEPS or (steps % LOOK_EVERY == 0 and network.accuracy(*test) >= GOAL):
            return steps, seconds / steps


def check_uses(contender, settings):
    x, y, *_ = np.load(settings["data"]).values()
    factor = contender.run if isinstance(contender.run, int) else 1
    with closing(make_loader(factor, (x, y), 0, lambda ladle: 1)) as loader:
        ids = []
        for batch in itertools.islice(loader.batches(), -(-len(x) * factor // BATCH_SIZE)):
            if not (
                (batch.data[0] == x[batch.ids]).all() and (batch.data[1] == y[batch.ids]).all()
            ):
                raise RuntimeError("A batch does not hold the rows of its ids.")
            ids += batch.ids.tolist()
    if Counter(ids[: len(x) * factor]) != dict.fromkeys(range(len(x)), factor):
        raise RuntimeError(f"A pass does not use each sample {factor} times.")


def train(contender, settings):
    x, y, *test = np.load(settings["data"]).values()
    auto = contender.run == "auto"
    enough, step = rehearse(None if auto else contender.run, x, y, test, settings["seed"])
    dataset = datasets.Slow(x, y, SLOWNESS * step / BATCH_SIZE)
    network, weights = Network(settings["seed"]), []
    with closing(make_loader(contender.run, dataset, settings["seed"], lambda ladle: 1)) as loader:
        loader.peek()  # Starting the worker is left out, for everybody.
        began, marks = time.perf_counter(), []
        for steps, (images, labels) in enumerate(loader, 1):
            network.step(images, labels)
            if steps % LOOK_EVERY == 0:
                # Tested afterwards: a pause here would let the loader catch up for free.
                marks.append((time.perf_counter() - began, loader.stats.reads))
                weights.append([weight.copy() for weight in network.weights])
            if steps == (MOST_STEPS if auto else enough):
                break
    curve = []
    for (seconds, reads), network.weights in zip(marks, weights, strict=True):
        curve.append((seconds / step, network.accuracy(*test), seconds, reads))
        if curve[-1][1] >= GOAL:
            cost, _, seconds, reads = curve[-1]
            return {"cost": cost, "seconds": seconds, "reads": reads, "curve": curve}
    raise RuntimeError(f"The accuracy stayed below {GOAL} for {steps} steps.")


def sooner(medians, name, binding):
    plain, echoed = figure(medians, "cost", "no-echo"), figure(medians, "cost", name)
    return Target(f"times sooner, {name}", plain and echoed and plain / echoed, ">=", 4, binding)


TRAINING = Table(
    name="echo",
    workload=(
        f"Time to {GOAL:.1%} test accuracy on Fashion-MNIST: a 784-128-10 network, Adam 1e-3, "
        f"batch {BATCH_SIZE}, one worker process, reads {SLOWNESS} times slower than the step."
    ),
    contenders={
        "no-echo": Contender("ladle", "no echo"),
        **{f"echo-{f}": Contender("ladle", f"Echo({f}, buffer={BUFFER})", f) for f in (2, 4, 6)},
        "auto": Contender("ladle", f'Echo("auto", buffer={BUFFER})', "auto"),
    },
    metrics={"cost": "time, in bare steps", "seconds": "seconds", "reads": "samples read"},
    prepare=store,
    vary=lambda turn: {"seed": turn},
    check=check_uses,
    measure=train,
    targets=lambda medians: [sooner(medians, "echo-6", True), sooner(medians, "auto", False)],
)

# The loop sleeps, as one that waits for an accelerator does. Reads take these parts of its time.
STEP_SECONDS, PHASES, PHASE_STEPS = 0.01, (0.75, 3, 0.75), 600


def follow(contender, settings):
    x, y, *_ = np.load(settings["data"]).values()
    dataset, shares, factors = datasets.Slow(x, y, 0), [], []
    with closing(make_loader(contender.run, dataset, 0, lambda ladle: ladle.Threads(1))) as loader:
        batches = iter(loader)
        for phase in PHASES:
            dataset.seconds = phase * STEP_SECONDS / BATCH_SIZE
            began, waited = time.perf_counter(), loader.stats.waited
            for _ in itertools.islice(batches, PHASE_STEPS):
                time.sleep(STEP_SECONDS)
            shares.append(100 * (loader.stats.waited - waited) / (time.perf_counter() - began))
            factors.append(loader.echo_factor)
    return {"waiting": shares[1], "slow": factors[1], "after": factors[2]}


AUTO = Table(
    name="echo: auto",
    workload=f"Storage turns 4 times slower for {PHASE_STEPS} steps of 10 ms, and then recovers.",
    contenders={"auto": TRAINING.contenders["auto"]},
    metrics={"waiting": "waiting while slow, %", "slow": "factor then", "after": "factor after"},
    prepare=store,
    check=check_uses,
    measure=follow,
    targets=lambda medians: [
        Target("waiting, %", figure(medians, "waiting", "auto"), "<", 10),
        Target("factor after", figure(medians, "after", "auto"), "<=", 1),
    ],
)

HELD, READ_AHEAD, SAMPLE_BYTES = 1024, 16 * 2**20, 2**16


def peak(contender, settings):
    import ladle

    kind, times = contender.run

    def one_pass(samples, buffer):
        workers = getattr(ladle, kind)(2, prefetch=READ_AHEAD * buffer // HELD)
        echo, size = ladle.Echo(3, buffer=buffer), 16 * buffer // HELD
        dataset, most = datasets.Fresh(samples), 0
        with ladle.Loader(dataset, size, shuffle=True, workers=workers, echo=echo) as loader:
            for step, _ in enumerate(loader):
                if step % 64 == 16:
                    most = max(most, memory.tree_pss())
        return most

    # The same interpreters and workers, with next to nothing held.
    empty = one_pass(512, 64) - (64 * SAMPLE_BYTES + READ_AHEAD // 16) / 2e6
    extra = one_pass(times * HELD, HELD) - empty
    return {"memory": extra, "ratio": extra * 1e6 / (HELD * SAMPLE_BYTES + READ_AHEAD)}


def memory_targets(medians):
    ratio = partial(figure, medians, "ratio")
    return [
        Target(f"over the bound, {name}", ratio(name), "<=", 1.25) for name in MEMORY.contenders
    ]


MEMORY = Table(
    name="echo: memory",
    workload=f"One pass of 64 KiB samples, Echo(3, buffer={HELD}), 16 MiB of read-ahead.",
    contenders={
        f"{kind.lower()}-{times}": Contender(
            "ladle", f"{kind}(2), a dataset {times} times the buffer", (kind, times)
        )
        for kind in ("Threads", "Processes")
        for times in (20, 200)
    },
    metrics={"memory": "extra peak PSS, MB", "ratio": "over buffer plus read-ahead"},
    check=lambda contender, settings: None,
    measure=peak,
    targets=memory_targets,
)
