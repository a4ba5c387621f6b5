"""Some of a source's samples."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.orders.permutation import permute
from ladle.sources.base import Gather, Source, nesting, spread_ids
from ladle.sources.parts import Part, combined


class PermutedRange:
    """A stretch of a permutation, standing in for an array of ids too long to store."""

    def __init__(self, positions: range, samples: int, key: int) -> None:
        self._positions, self._samples, self._key = positions, samples, key

    def __len__(self) -> int:
        return len(self._positions)

    def take(self, indices: Ids) -> Ids:
        return permute(indices + self._positions.start, self._samples, self._key)


class Subset(Source):
    """One part of a `split`. It reads from the whole source, and copies nothing."""

    def __init__(self, whole: Source, ids: Ids | PermutedRange) -> None:
        self._whole, self._ids, self._nesting = whole, ids, nesting([whole])
        self._layout, self._bulk = whole._layout, whole._bulk
        self._threads, self._foresee = whole._threads, whole._foresee
        if whole._blocks:
            # In the order of the files, or even a plain pass would jump from block to block.
            self._ids = np.sort(self.ids)
            self._blocks = whole._blocks._replace(
                starts=self._ids.searchsorted(whole._blocks.starts).astype(np.int64)
            )

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> Ids:
        """The id in the whole source of each sample of this part, as a new array."""
        return self._ids.take(np.arange(len(self), dtype=np.int64))

    def _sample(self, index: int) -> Any:
        return self._whole._sample(self._in_whole([index])[0])

    def _samples(self, ids: list[int]) -> Sequence[Any]:
        return self._whole._samples(self._in_whole(ids))

    def _gatherer(self) -> Gather:
        gather, in_whole = self._whole._gatherer(), self._ids.take
        return lambda ids: gather(in_whole(ids))

    def _opened(self, worker: int, closing: ExitStack) -> Source:
        opened = copy.copy(self)
        opened._whole = self._whole._opened(worker, closing)
        return opened

    def _made_of(self) -> list[Any]:
        return [self._whole, self._ids]

    def _probe(self, index: int) -> bytes:
        return self._whole._probe(self._in_whole([index])[0])

    def _listed_parts(self) -> list[Part]:
        of_whole = self._whole._listed_parts()
        choice = combined([len(self), *self._in_whole(spread_ids(len(self)))])
        return of_whole and [*of_whole, Part("the samples that split chose", choice, is_file=False)]

    def _checksum(self) -> int:
        return combined([self._whole._checksum(), *self._in_whole(spread_ids(len(self)))])

    def _in_whole(self, ids: list[int]) -> list[int]:
        found: list[int] = self._ids.take(np.array(ids, np.int64)).tolist()
        return found

    def __repr__(self) -> str:
        return f"<{len(self)} samples of {self._whole!r}>"
