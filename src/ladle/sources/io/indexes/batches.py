"""Cuts a reader's files into the batches that ranks claim."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ladle import backends
from ladle.sources.io.files import File
from ladle.sources.io.indexes.container import digest
from ladle.sources.io.indexes.names import names, version

# Every rank checks every batch, so their number is limited. Small files give `_FEWEST` batches.
_FEWEST, _MOST = 64, 1024
LARGE_BYTES = 2**28
# Multiples of this spread evenly, whatever the number of ranks.
_GOLDEN = (math.sqrt(5) - 1) / 2


class Batch(NamedTuple):
    """A run of neighbouring files, which one rank claims and indexes."""

    name: str  # the same on every rank that has these files
    files: list[File]


def batches(files: Sequence[File], work: Any, folder: str | None, *, by_size: bool) -> list[Batch]:
    """Return the batches, rotated so that each rank starts at a different one.

    `work` identifies the kind of index, and goes into each batch's name.
    """
    most_files = math.ceil(len(files) / _FEWEST)
    most_bytes = max(LARGE_BYTES, sum(file.size for file in files) / _MOST) if by_size else math.inf
    groups: list[list[File]] = []
    size = 0
    for file in files:
        if not groups or len(groups[-1]) >= most_files or size >= most_bytes:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    first = int(_rank() * _GOLDEN % 1 * len(groups))
    return [
        Batch(digest([work, [(names(file, folder)[0], version(file)) for file in own]]), own)
        for own in groups[first:] + groups[:first]
    ]


def _rank() -> int:
    """Return this process's rank. A reader may be built before there is a process group."""
    if group := backends.process_group():
        return group[0]
    given = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))
    return next((int(text) for text in given if text.isdecimal()), 0)
