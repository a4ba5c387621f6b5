"""The row `auto`: `workers="auto"` beside the best setting picked by hand, on four workloads.

The workloads are those of the rows `arrays`, `python`, `latency` and `jpeg`. The check of the
contender "ladle" also holds that a profile names the workload's bottleneck.
"""

import math
import sys
from functools import partial
from itertools import islice

import numpy as np

from . import consumer, datasets, files, in_memory, pipelines, workers
from .table import Contender, Table, versus


class SafeRemote(datasets.Remote):
    thread_safe = True


def arrays(settings):
    return (np.load(settings["x"]), np.load(settings["y"])), settings["size"]


def python(settings):
    return datasets.Computed(**settings), pipelines.BATCH_SIZE


def latency(settings):
    return SafeRemote(**settings), pipelines.BATCH_SIZE


def jpeg(settings):
    import ladle

    return ladle.ImageFolder(settings["root"], crop=files.CROP), files.BATCH


def loader(workload, settings, *, setting="0"):
    import ladle

    source, size = workload(settings)
    setting = eval(setting, vars(ladle))
    endless = ladle.Passes(math.inf)
    return ladle.Loader(source, size, shuffle=True, epoch_length=endless, workers=setting)


def check(workload, bottleneck, contender, settings):
    import ladle

    if contender.setup != '`"auto"`':
        return
    with contender.run(workload, settings) as ours, loader(workload, settings) as inline:
        for batch, expected in islice(zip(ours, inline, strict=True), 4):
            if not all(map(np.array_equal, batch, expected)):
                raise RuntimeError("The batches are not those of workers=0.")
    # As if torch were not installed: it takes longer to import than the rest of this check.
    sys.modules["torch"] = None
    found = ladle.profile(loader(workload, settings), seconds=1.5).bottleneck
    if found != bottleneck:
        raise RuntimeError(f"The profile names {found!r}, not {bottleneck!r}.")


def measure(workload, warm_up, seconds, contender, settings):
    with contender.run(workload, settings) as batches:
        return consumer.steady_rate(iter(batches), warm_up=warm_up, seconds=seconds)


def table(workload, like, bottleneck, picked, *, warm_up, seconds):
    return Table(
        name=f"auto-{workload.__name__}",
        workload=f"{like.workload} The profile must name `{bottleneck}`.",
        contenders={
            "ladle": Contender("ladle", '`"auto"`', partial(loader, setting="'auto'")),
            "by-hand": Contender("ladle", f"`{picked}`", partial(loader, setting=picked)),
        },
        metrics=workers.METRICS,
        prepare=like.prepare,
        check=partial(check, workload, bottleneck),
        measure=partial(measure, workload, warm_up, seconds),
        targets=lambda medians: [versus(medians, "rate", "by-hand", ">=", 0.8)],
    )


TABLES = [
    table(arrays, in_memory.ARRAYS, "memory", "0", warm_up=0.1, seconds=0.3),
    table(python, workers.PYTHON, "python", "Processes(2)", warm_up=0.8, seconds=0.7),
    table(
        latency,
        workers.LATENCY,
        "latency",
        "Processes(2, threads=256)",
        warm_up=1.5,
        seconds=1.5,
    ),
    table(jpeg, files.JPEG, "native", "Threads(2)", warm_up=0.4, seconds=0.8),
]
