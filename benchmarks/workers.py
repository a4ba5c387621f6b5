"""The rows `transport`, `python` and `latency`: a dataset read in workers, batch 64."""

import math
import timeit
from contextlib import closing
from functools import partial

from . import consumer, datasets, memory, pipelines
from .table import Contender, Table, figure, versus

IMAGE = (3, 224, 224)
VECTOR = (256,)
THREADS = 256
METRICS = {"rate": "samples/s", "first_batch": "first batch, ms"}
LADLE_PROCESSES = Contender("ladle", "Processes(2)", pipelines.with_ladle)


def check(kind, contender, settings):
    batches = contender.run(kind(**settings), passes=1)
    # The same samples without the work or the wait.
    plain = datasets.Ready(settings["length"], settings["shape"])
    expected = (plain[index] for index in range(len(plain)))
    consumer.check_epoch(batches, expected, sizes={pipelines.BATCH_SIZE})


def measure(kind, contender, settings):
    with closing(contender.run(kind(**settings), passes=math.inf)) as batches:
        return consumer.steady_rate(batches, warm_up=0.8, seconds=1.5)


TRANSPORT = Table(
    name="transport",
    workload="A trivial `__getitem__` of 3 x 224 x 224 float32, 2 processes, batch 64.",
    contenders={
        "ladle": LADLE_PROCESSES,
        "torch": Contender("torch", "2 workers", partial(pipelines.with_torch, tensors=True)),
        "grain": Contender("grain", "mp_prefetch", pipelines.with_grain),
        "spdl": Contender("spdl.pipeline", "an arena per process", pipelines.with_spdl_arena),
        "bare": Contender(
            "numpy", "limit: reused shared memory", partial(pipelines.with_bare_processes, slots=2)
        ),
    },
    metrics=METRICS,
    prepare=lambda folder: {"length": 2048, "shape": IMAGE},
    check=partial(check, datasets.Ready),
    measure=partial(measure, datasets.Ready),
    targets=lambda medians: [
        versus(medians, "rate", "torch", ">=", 8),
        versus(medians, "rate", "spdl", ">=", 2),
    ],
)


def calibrate(folder):
    """Find the number of steps that takes 200 us on one undisturbed core."""
    steps = 10_000
    seconds = min(timeit.repeat(partial(datasets.compute, steps), number=1, repeat=500))
    return {"length": 4096, "shape": VECTOR, "steps": round(steps * 200e-6 / seconds)}


PYTHON = Table(
    name="python",
    workload="200 us of pure Python for each sample of 1 KB, 2 processes, batch 64.",
    contenders={
        "ladle": LADLE_PROCESSES,
        "torch": Contender("torch", "2 workers, NumPy batches", pipelines.with_torch),
        "spdl": Contender("spdl.pipeline", "2 subprocesses", pipelines.with_spdl_processes),
        "grain": Contender(
            "grain", "mp_prefetch", partial(pipelines.with_grain, batch_fn=pipelines.collate)
        ),
        "nodes": Contender("torchdata.nodes", "a batch per task", pipelines.with_nodes),
        "bare": Contender(
            "numpy", "limit: two bare processes", partial(pipelines.with_bare_processes, slots=8)
        ),
    },
    metrics=METRICS,
    prepare=calibrate,
    check=partial(check, datasets.Computed),
    measure=partial(measure, datasets.Computed),
    targets=lambda medians: [
        *(versus(medians, "rate", peer, ">", 1) for peer in ("torch", "spdl", "grain", "nodes")),
        versus(medians, "rate", "bare", ">=", 0.9),
    ],
)


def measure_latency(contender, settings):
    with closing(contender.run(datasets.Remote(**settings), passes=math.inf)) as batches:
        # A reader takes a third of a second over a batch, so the region spans several of those.
        figures = consumer.steady_rate(batches, warm_up=1, seconds=3)
        # Reading PSS walks page tables, which would slow the timed region. The same loop goes on.
        sizes = []
        for _ in range(3):
            sizes.append(memory.tree_pss())
            consumer.drain(batches, 0.1)
    return {**figures, "memory": max(sizes)}


def latency_targets(medians):
    """The fastest peer that ran sets the targets. The others are there for information."""
    peers = [name for name in LATENCY.contenders if name.startswith(("spdl", "torch"))]
    peers.sort(key=lambda peer: -(figure(medians, "rate", peer) or 0))
    return [
        versus(medians, metric, peer, relation, goal, binding=peer == peers[0])
        for peer in peers
        for metric, relation, goal in [("rate", ">=", 1.3), ("memory", "<", 1)]
    ]


LATENCY = Table(
    name="latency",
    workload="`__getitem__` sleeps 5 ms for 1 KB, batch 64.",
    contenders={
        "ladle": Contender(
            "ladle",
            f"Processes(2, threads={THREADS}, prefetch='10MB')",
            partial(pipelines.with_ladle, threads=THREADS, prefetch="10MB"),
        ),
        "ladle-256": Contender(
            "ladle",
            f"Processes(2, threads={THREADS // 2})",
            partial(pipelines.with_ladle, threads=THREADS // 2),
        ),
        "ladle-threads": Contender(
            "ladle",
            f"Threads({THREADS})",
            partial(pipelines.with_ladle, pool="Threads", count=THREADS),
        ),
        "spdl": Contender(
            "spdl.pipeline",
            f"{THREADS} threads in 2 subprocesses, a batch per task",
            partial(pipelines.with_spdl_threads, threads=THREADS),
        ),
        **{
            f"spdl-pinned-{threads}": Contender(
                "spdl.pipeline",
                f"the same with {threads}, and each subprocess kept on one core",
                partial(pipelines.with_spdl_threads, threads=threads, pinned=True),
            )
            for threads in (THREADS, 2 * THREADS)
        },
        # Its rate and its memory both grow in step with the workers, so it gets as many as the
        # others get threads.
        "torch": Contender(
            "torch",
            f"{THREADS} workers",
            partial(pipelines.with_torch, workers=THREADS, in_order=True),
        ),
        "torch-32": Contender(
            "torch", "32 workers", partial(pipelines.with_torch, workers=32, in_order=True)
        ),
        "bare": Contender(
            "numpy",
            f"limit: {THREADS} bare threads",
            partial(pipelines.with_bare_threads, threads=THREADS),
        ),
    },
    metrics={**METRICS, "memory": "peak PSS, MB"},
    prepare=lambda folder: {"length": 32_768, "shape": VECTOR},
    check=partial(check, datasets.Remote),
    measure=measure_latency,
    targets=latency_targets,
)
