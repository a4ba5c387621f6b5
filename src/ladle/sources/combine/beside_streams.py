"""Reads the sources with ids of a mix that also holds streams."""

from collections.abc import Iterable, Sequence

import numpy as np

from ladle._keys import Ids
from ladle.sources.block_store import BlockRead
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.reader import Reader
from ladle.sources.schema.forms import Forms, loosened
from ladle.sources.upcoming import Reply, Upcoming


class BesideStreams(ConcatReader):
    """Some readers end to end, or none. Ids from its length on are the items of the streams.

    Those items come with each task, so they are never read here. But hints and the tasks of worker
    processes name all the ids of a batch, and the parts must see only their own.
    """

    def __init__(self, parts: Sequence[Reader]) -> None:
        super().__init__(parts, take_turns=True)
        # No batch is one gather, and a stream is the user's code, which gets no thread by default.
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
