"""Sources for named mixes. A sample tells its corpus, and for a stream its part and its pass.

Golden states rely on these sources, so they must never change.
"""

import json
from functools import partial
from itertools import islice

import numpy as np

import ladle
from support import Counting

SIZES = {"web": 37, "code": 11, "books": 23, "math": 5}
PARTS = {"chat": None, "news": 4, "wiki": 6}
NAMES = [*SIZES, *PARTS]
_CORPUS, _PART, _PASS = 10**9, 10**7, 10**4


class Documents(Counting):
    """One part of a stream. It notes in `read` each item that it gives."""

    def __init__(self, name, length, read, part=0):
        super().__init__(length + part, self.item)
        self.first, self.read = NAMES.index(name) * _CORPUS + part * _PART, read

    def set_epoch(self, pass_index):
        self.pass_index = pass_index

    def item(self, number):
        self.read.append(value := self.first + self.pass_index * _PASS + number)
        return value


def corpus(name, items=9, read=None, **options):
    if name in SIZES:
        return NAMES.index(name) * _CORPUS + np.arange(SIZES[name])
    make = partial(Documents, name, items, [] if read is None else read)
    return ladle.Stream(make, parts=PARTS[name], **options)


def mix_of(weights, length=None, **options):
    return ladle.Mix({name: corpus(name, **options) for name in weights}, weights, length=length)


def name_of(value):
    return NAMES[value // _CORPUS]


def part_of(value):
    return value % _CORPUS // _PART


def of(name, values):
    return [value for value in values if name_of(value) == name]


def take(loader, steps):
    """Return the real rows of each of the next steps, across epochs."""

    def endless():
        while True:
            yield from loader.batches()

    return [batch.data[batch.mask].tolist() for batch in islice(endless(), steps)]


def together(loaders, steps):
    """Return the sorted rows of all ranks, for each step."""
    by_rank = [take(loader, steps) for loader in loaders]
    return [sorted(row for rows in step for row in rows) for step in zip(*by_rank, strict=True)]


def saved(*loaders):
    """Return the merged state of some ranks, after a trip through JSON."""
    return json.loads(json.dumps(ladle.merge_states(loader.state_dict() for loader in loaders)))
