"""Reads a chosen part of a source, for `split`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.orders.permutation import permute
from ladle.sources.block_store import BlockRead
from ladle.sources.memory.native_gather import picker
from ladle.sources.parts import Part, combined
from ladle.sources.reader import Gather, Location, Reader, Source, Wrapper, locate, spread_ids
from ladle.sources.schema.forms import Forms
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming


class PermutedRange:
    """A slice of a permutation, computed on demand. `split` uses it for too many ids to store."""

    def __init__(self, positions: range, samples: int, key: int) -> None:
        self._positions, self._samples, self._key = positions, samples, key

    def __len__(self) -> int:
        return len(self._positions)

    def take(self, indices: Ids) -> Ids:
        return permute(indices + self._positions.start, self._samples, self._key)


class Subset(Source["SubsetReader"]):
    """One part of a `split`. It reads from the whole source, and copies nothing."""

    @property
    def ids(self) -> Ids:
        """The id in the whole source of each sample of this part, as a new array."""
        return self._reader.ids

    def locate(self, ids: Any) -> Location:
        """Return `(files, rows)` for ids of this part, if the whole source reads files."""
        return locate(self._reader, ids)


class SubsetReader(Wrapper):
    """The reader behind `Subset`. It maps its own ids to those of the whole source."""

    def __init__(self, whole: Reader, ids: Ids | PermutedRange) -> None:
        self.children, self._ids = [whole], ids
        if blocks := whole.traits.blocks:
            # Sort the ids, or even an unshuffled pass would jump from block to block.
            self._ids = np.sort(self.ids)
            blocks = blocks._replace(starts=self._ids.searchsorted(blocks.starts).astype(np.int64))
        self.traits = Traits.around([whole.traits], whole.traits.layout, blocks)

    @property
    def whole(self) -> Reader:
        return self.children[0]

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> Ids:
        """The id in the whole source of each sample of this part, as a new array."""
        return self._ids.take(np.arange(len(self), dtype=np.int64))

    def read(self, index: int) -> Any:
        return self.whole.read(self.in_whole([index])[0])

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        return self.whole.read_many(self.in_whole(ids))

    def gatherer(self) -> Gather:
        gather, in_whole = self.whole.gatherer(), self._translator()
        return lambda ids: gather(in_whole(ids))

    def expect(self, upcoming: Upcoming) -> Reply:
        return self.whole.expect(upcoming._replace(ids=self._translator()(upcoming.ids)))

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        return self.whole.block_reads(self._ids.take(ids))

    def _translator(self) -> Gather:
        """Return a function from this part's ids to those of the whole."""
        # Shuffled lookups miss the processor's cache, and the kernel prefetches them.
        stored = isinstance(self._ids, np.ndarray) and picker(self._ids, ())
        return stored or self._ids.take

    def locate(self, ids: Ids) -> Location | None:
        return self.whole.locate(self._ids.take(ids))

    def forms(self) -> Forms:
        return self.whole.forms()

    def cache_identity(self) -> list[Any]:
        return [self.whole, self._ids]

    def probe(self, index: int) -> bytes:
        return self.whole.probe(self.in_whole([index])[0])

    def listed_parts(self) -> list[Part]:
        of_whole = self.whole.listed_parts()
        choice = combined([len(self), *self.in_whole(spread_ids(len(self)))])
        return of_whole and [*of_whole, Part("the samples that split chose", choice, is_file=False)]

    def checksum(self) -> int:
        return combined([self.whole.checksum(), *self.in_whole(spread_ids(len(self)))])

    def in_whole(self, ids: list[int]) -> list[int]:
        found: list[int] = self._ids.take(np.array(ids, np.int64)).tolist()
        return found

    def __repr__(self) -> str:
        return f"<{len(self)} samples of {self.whole!r}>"
