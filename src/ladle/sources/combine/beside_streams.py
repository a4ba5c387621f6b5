"""Reads the random-access sources of a mix that also holds streams."""

from collections.abc import Iterable, Sequence

import numpy as np

from ladle._keys import Ids
from ladle.sources.block_store import BlockRead
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.reader import Reader
from ladle.sources.schema.forms import Forms, loosened
from ladle.sources.upcoming import Reply, Upcoming


class BesideStreams(ConcatReader):
    """Concatenates a mix's random-access readers, if any. Ids from `len(self)` on are stream items.

    Stream items come with each task, so they are never read here. But hints and the tasks of worker
    processes list all the ids of a batch, so this reader filters out those of the streams.
    """

    def __init__(self, parts: Sequence[Reader]) -> None:
        super().__init__(parts, take_turns=True)
        # Stream items cannot be gathered. A stream is user code, so start no threads by default.
        self.traits = self.traits._replace(layout=None, threads=0, in_memory=False)

    def expect(self, upcoming: Upcoming) -> Reply:
        rows = np.flatnonzero(upcoming.ids < len(self))
        ends = rows.searchsorted(upcoming.ends)
        return super().expect(upcoming._replace(ids=upcoming.ids[rows], ends=ends))

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        own = ids[ids < len(self)]
        return super().block_reads(own) if own.size else ()

    def forms(self) -> Forms:
        return loosened(super().forms())
