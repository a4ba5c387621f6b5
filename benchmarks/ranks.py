"""The row `ranks`: what planning costs one of 1,024 simulated ranks."""

import time
import tracemalloc
from functools import partial

import numpy as np

from .table import Contender, Table, Target, figure, ratio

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
