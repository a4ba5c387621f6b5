"""The row `drop-in`: `ladle.torch.DataLoader` in the place of torch's, on other rows' workloads.

Each table is another row's, with that row's torch contenders run twice: as they are, and with the
class swapped, as a user would swap the import.
"""

from dataclasses import replace
from functools import partial

from . import files, in_memory, resize, series, start, workers
from .table import Contender, Target, figure

SWAPPED = "ladle in "


def swapped(run, *arguments, **options):
    import torch.utils.data

    import ladle.torch

    torch.utils.data.DataLoader = ladle.torch.DataLoader
    return run(*arguments, **options)


class Resized:
    """Torch's contenders resize through a sampler or a new loader. This one has a setter."""

    def __init__(self, dataset):
        from ladle.torch import DataLoader

        self.loader = DataLoader(dataset, resize.OLD_SIZE, True, num_workers=2, prefetch_factor=1)
        self.batches = iter(self.loader)

    def resize(self, size):
        self.loader.batch_size = size

    def close(self):
        self.batches = None


def targets(metric, goal, names, medians):
    """`metric` is a rate, or else a time, of which less is better."""
    for name in names:
        ours, theirs = figure(medians, metric, SWAPPED + name), figure(medians, metric, name)
        ratio = ours and theirs and (ours / theirs if metric == "rate" else theirs / ours)
        yield Target(f"speed, swapped / {name}", ratio, ">=", goal)


def beside(table, names, metric="rate", goal=1, run=None):
    contenders = {}
    for name in names:
        theirs = contenders[name] = table.contenders[name]
        ours = run or partial(swapped, theirs.run)
        contenders[SWAPPED + name] = Contender("ladle.torch", "the class swapped", ours)
    return replace(
        table,
        name=f"drop-in: {table.name}",
        contenders=contenders,
        targets=lambda medians: list(targets(metric, goal, names, medians)),
    )


HEADLINES = [
    beside(in_memory.ARRAYS, ["torch", "torch-slices"]),
    beside(workers.TRANSPORT, ["torch"], goal=5),
]
OTHERS = [
    beside(in_memory.TABULAR, ["torch"]),
    beside(workers.PYTHON, ["torch"]),
    beside(workers.LATENCY, ["torch-32", "torch"]),
    beside(resize.RESIZE, ["torch"], "delay", run=Resized),
    beside(start.START, ["torch"], "time"),
    beside(series.WINDOWS, ["torch"]),
    beside(files.JPEG, ["torch"]),
]
