"""The row `balance`: two real DDP ranks on loopback, of which one may be 3 times slower.

A slow rank runs every forward and backward pass twice more, on a copy of the model.
"""

import copy
import math
import os
import time

import numpy as np

from . import datasets
from .table import Contender, Table, Target, figure, ratio

GLOBAL_BATCH, SLOWDOWN = 512, 3
# The slow rank of each stretch. The first 20 steps of each are left out of its step time.
PHASES, PHASE_STEPS, SETTLING = (None, 1, 0), 36, 20


class Trainer:
    """One rank's model and loader."""

    def __init__(self, data, balanced, size=GLOBAL_BATCH):
        import torch
        from torch import nn

        import ladle
        import ladle.torch

        torch.manual_seed(0)
        # Few weights and much work for each row, so that the all-reduce is a small part of a step.
        layers = [nn.Linear(28, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 4)]
        plain = nn.Sequential(*layers, nn.Flatten(), nn.Linear(112, 10))
        plain = plain.to(getattr(torch, data[0].dtype.name))
        self.shadow, self.model = copy.deepcopy(plain), nn.parallel.DistributedDataParallel(plain)
        self.optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
        self.loss, self.report = nn.CrossEntropyLoss(), lambda: None
        options = {"shuffle": True, "epoch_length": ladle.Passes(math.inf), "to": "torch"}
        loader = ladle.Loader(data, global_batch_size=size, **options)
        self.batches = loader.batches()
        if balanced:
            balancer, timer = ladle.RankBalancer(loader), ladle.torch.ComputeTimer(self.model)
            self.report = lambda: balancer.report(timer.lap())

    def step(self, slow=False):
        """Return the rows and the milliseconds."""
        began, batch = time.perf_counter(), next(self.batches)
        self.optimizer.zero_grad()
        for network in [self.shadow] * (SLOWDOWN - 1) * slow + [self.model]:
            (self.loss(network(batch.data[0]), batch.data[1]) * batch.weight).backward()
        self.optimizer.step()
        self.report()
        return len(batch), 1e3 * (time.perf_counter() - began)


def on_two_ranks(work, settings, dtype="float32"):
    """Return what `work(rank, data)` gives on rank 0."""
    import torch
    import torch.distributed as dist

    x, y = datasets.fashion_mnist()
    data, store = ((x[:20_480] / 255).astype(dtype), y[:20_480]), f"store-{time.time_ns()}"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rank = int(os.fork() == 0)
    try:
        address = f"file://{settings['folder']}/{store}"
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
        result = work(rank, data)
        dist.barrier()
        return result
    finally:
        if rank:
            os._exit(0)


def check(contender, settings):
    """In float64, each contender must reach the weights that the first one checked did."""

    def work(rank, data):
        trainer = Trainer(data, contender.run == "balanced", 128)
        for slow in [0] * 12 + [1] * 12:
            trainer.step(rank == slow)
        return np.concatenate([one.detach().flatten() for one in trainer.model.parameters()])

    weights, path = on_two_ranks(work, settings, "float64"), f"{settings['folder']}/weights.npy"
    if not os.path.exists(path):
        np.save(path, weights)
    np.testing.assert_allclose(weights, np.load(path), rtol=0, atol=1e-9)


def measure(contender, settings):
    def work(rank, data):
        trainer = Trainer(data, contender.run == "balanced")
        return [trainer.step(rank == slow) for slow in PHASES for _ in range(PHASE_STEPS)]

    curve = on_two_ranks(work, settings)
    rows, times = np.reshape(curve, (len(PHASES), PHASE_STEPS, 2))[1:].transpose(2, 0, 1)
    # Settled: from then on, rank 0's rows stay within 5% of the global batch of where they end up.
    away = abs(rows - np.median(rows[:, SETTLING:], axis=1)[:, None]) > 0.05 * GLOBAL_BATCH
    settled = max(np.flatnonzero(own).max(initial=-1) + 1 for own in away)
    return {"uneven": times[:, SETTLING:].mean(), "settled": int(settled), "curve": curve}


def measure_even(contender, settings):
    """The machine drifts by more than is to be measured, so here the two take turns in one run."""

    def work(rank, data):
        trainers = [Trainer(data, balanced, GLOBAL_BATCH // 2) for balanced in (False, True)]
        turns = [[sum(one.step()[1] for _ in range(8)) for one in trainers] for _ in range(14)]
        return np.sum(turns[1:], 0)

    plain, balanced = on_two_ranks(work, settings)
    return {"lost": 100 * (balanced / plain - 1)}


BALANCE = Table(
    name="balance",
    workload=f"DDP on two ranks, global batch {GLOBAL_BATCH}. One turns {SLOWDOWN} times slower.",
    contenders={
        "ladle": Contender("torch", "RankBalancer and ComputeTimer", "balanced"),
        "equal": Contender("torch", "equal shares", "equal"),
    },
    metrics={"uneven": "ms a step", "settled": "steps to settle"},
    prepare=lambda folder: {"folder": str(folder)},
    check=check,
    measure=measure,
    targets=lambda medians: [
        Target(
            "speed, ladle / equal shares", ratio(medians, "uneven", "equal", "ladle"), ">=", 1.8
        ),
        Target("steps to settle", figure(medians, "settled"), "<=", 20),
    ],
)

EVEN = Table(
    name="balance: equal ranks",
    workload="Half the batch, no slow rank. Eight steps with the balancer follow eight without.",
    contenders={"ladle": BALANCE.contenders["ladle"]},
    metrics={"lost": "time lost, %"},
    prepare=BALANCE.prepare,
    check=lambda contender, settings: None,
    measure=measure_even,
    targets=lambda medians: [Target("time lost, %", figure(medians, "lost"), "<", 3)],
)
