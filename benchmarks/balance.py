"""The row `balance`: two real DDP ranks on loopback, of which one may be 3 times slower.

A slow rank runs every forward and backward pass twice more, on a copy of the model.
"""

import copy
import os
import time
import tracemalloc
from functools import partial

import numpy as np

from . import datasets
from .table import Contender, Table, Target, figure

GLOBAL_BATCH, SLOWDOWN = 256, 3
# The slow rank of each stretch. The first 20 steps of each are left out of its step time.
PHASES, PHASE_STEPS, SETTLING = (None, 1, 0), 50, 20


def train(rank, balanced, phases, store, dtype, steps):
    import torch
    import torch.distributed as dist
    from torch import nn

    import ladle
    import ladle.torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    # Few weights and much work for each row, so that the all-reduce is a small part of a step.
    layers = [nn.Linear(28, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 4)]
    plain = nn.Sequential(*layers, nn.Flatten(), nn.Linear(112, 10)).to(getattr(torch, dtype))
    shadow, model = copy.deepcopy(plain), nn.parallel.DistributedDataParallel(plain)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, y = datasets.fashion_mnist()
    data = (x[:20_480] / 255).astype(dtype), y[:20_480].astype(np.int64)
    length = ladle.Steps(steps)
    loader = ladle.Loader(
        data, global_batch_size=GLOBAL_BATCH, shuffle=True, epoch_length=length, to="torch"
    )
    if balanced:
        balancer, timer = ladle.RankBalancer(loader), ladle.torch.ComputeTimer(model)
    curve, then = [], time.perf_counter()
    for slow in phases:
        for batch in loader.batches():
            optimizer.zero_grad()
            for network in [shadow] * (SLOWDOWN - 1) * (rank == slow) + [model]:
                loss = nn.functional.cross_entropy(network(batch.data[0]), batch.data[1])
                (loss * batch.weight).backward()
            optimizer.step()
            if balanced:
                balancer.report(timer.lap())
            now = time.perf_counter()
            curve.append((len(batch), 1e3 * (now - then)))
            then = now
    dist.barrier()
    return curve, nn.utils.parameters_to_vector(plain.parameters()).detach().numpy()


def on_two_ranks(balanced, settings, dtype="float32", steps=PHASE_STEPS):
    store = f"{settings['folder']}/store-{time.time_ns()}"
    arguments = balanced, PHASES, store, dtype, steps
    if os.fork() == 0:
        try:
            train(1, *arguments)
        finally:
            os._exit(0)
    return train(0, *arguments)


def check(contender, settings):
    """In float64, each contender must reach the weights that the first one checked did."""
    weights = on_two_ranks(contender.run == "balanced", settings, "float64", 12)[1]
    path = f"{settings['folder']}/weights.npy"
    if not os.path.exists(path):
        np.save(path, weights)
    np.testing.assert_allclose(weights, np.load(path), rtol=0, atol=1e-9)


def measure(contender, settings):
    curve = on_two_ranks(contender.run == "balanced", settings)[0]
    rows, times = np.reshape(curve, (len(PHASES), PHASE_STEPS, 2)).transpose(2, 0, 1)
    # Settled: from then on, rank 0's rows stay within 5% of the global batch of where they end up.
    away = abs(rows - np.median(rows[:, SETTLING:], axis=1)[:, None]) > 0.05 * GLOBAL_BATCH
    settled = max(np.flatnonzero(own).max(initial=-1) + 1 for own in away[1:])
    even, uneven = times[0, SETTLING:].mean(), times[1:, SETTLING:].mean()
    return {"even": even, "uneven": uneven, "settled": int(settled), "curve": curve}


def ratio(medians, metric, over, under):
    top, bottom = figure(medians, metric, over), figure(medians, metric, under)
    return top and bottom and top / bottom


BALANCE = Table(
    name="balance",
    workload=f"DDP on two ranks, global batch {GLOBAL_BATCH}. One turns {SLOWDOWN} times slower.",
    contenders={
        "ladle": Contender("torch", "RankBalancer and ComputeTimer", "balanced"),
        "equal": Contender("torch", "equal shares", "equal"),
    },
    metrics={
        "uneven": "ms a step, one rank slow",
        "even": "ms a step, equal ranks",
        "settled": "steps to settle",
    },
    prepare=lambda folder: {"folder": str(folder)},
    check=check,
    measure=measure,
    targets=lambda medians: [
        Target(
            "speed, ladle / equal shares", ratio(medians, "uneven", "equal", "ladle"), ">=", 1.8
        ),
        Target("steps to settle", figure(medians, "settled"), "<=", 20),
        Target(
            "time on equal ranks, ladle / none", ratio(medians, "even", "ladle", "equal"), "<", 1.03
        ),
    ],
)

RANKS, STEPS = 1024, 2000


def simulate(samples, steps):
    """Run rank 0's real plan and balancer, among others that a model of their times stands for.

    Ranks differ by up to 3 times, their estimates are noisy, and ten change every 100 steps.
    Return the seconds of rank 0's own work, and how far the step's time is from the least possible.
    """
    import ladle

    rng, outside = np.random.default_rng(0), [0.0]
    slowness = rng.uniform(1, 3, RANKS)

    def all_gather(own):
        began = time.perf_counter()
        rows = np.tile(own, (RANKS, 1))
        if loader._cursor.last_step is None:
            rows[:, 0] = range(RANKS)
        else:
            pace = slowness * rng.lognormal(0, 0.01, RANKS)
            sure = pace * (4 + loader._cursor.plan.rows_by_rank()) / 1.05
            rows[1:, :4] = np.stack(np.broadcast_arrays(1 / pace, 4, 30, sure), 1)[1:]
        outside[0] += time.perf_counter() - began
        return rows

    shard = ladle.Shard(0, RANKS)
    loader = ladle.Loader(range(samples), 32, shuffle=True, shard=shard)
    balancer, cursor = ladle.RankBalancer(loader, all_gather=all_gather), loader._cursor
    seconds, loop = 0.0, cursor.new_loop()
    for number in range(steps):
        if number % 100 == 50:
            slowness[rng.integers(RANKS, size=10)] = rng.uniform(1, 3, 10)
        pace, outside[0], began = (
            float(slowness[0] * rng.lognormal(0, 0.03)),
            0,
            time.perf_counter(),
        )
        cursor.begin_step(loop)
        step = cursor.next_step(loop)
        rows = len(step.ids())
        cursor.commit(loop, step)
        balancer.report(pace * (4 + rows))
        seconds += time.perf_counter() - began - outside[0]
        loop = cursor.new_loop() if loop.finished else loop
    least = (32 + 4) * RANKS / (1 / slowness).sum()
    return seconds, (slowness * (4 + np.array(loader.shares))).max() / least


def plan_at_scale(contender, settings):
    simulate(contender.run, 8)
    seconds, excess = simulate(contender.run, STEPS)
    tracemalloc.start()
    simulate(contender.run, 300)
    memory = tracemalloc.get_traced_memory()[1] / 1e6
    return {"planning": 1e6 * seconds / STEPS, "memory": memory, "excess": excess}


def check_balanced(contender, settings):
    if (excess := simulate(contender.run, 40)[1]) > 1.1:
        raise RuntimeError(f"The step takes {excess:.2f} times as long as it need.")


def scale_targets(medians):
    memory = partial(ratio, medians, "memory")
    return [
        Target("µs of planning a step", figure(medians, "planning"), "<", 100),
        Target("memory, 10^10 / 10^8 samples", memory("ladle", "small"), "<=", 1.05),
    ]


SCALE = Table(
    name="ranks",
    workload=f"One of {RANKS:,} simulated ranks, 32 rows each on average, for {STEPS:,} steps.",
    contenders={
        "ladle": Contender("ladle", "10^10 samples", 10**10),
        "small": Contender("ladle", "10^8 samples", 10**8),
    },
    metrics={"planning": "µs a step", "memory": "peak MB", "excess": "step time over the least"},
    check=check_balanced,
    measure=plan_at_scale,
    targets=scale_targets,
)

ROWS = {"balance": [BALANCE], "ranks": [SCALE]}
