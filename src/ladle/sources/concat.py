"""Sources end to end."""

import copy
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.sources.adapt import as_source
from ladle.sources.base import Gather, Source, as_parts, nesting, shared_threads
from ladle.sources.blocked import end_to_end
from ladle.sources.parts import Part


class Concat(Source):
    """Several sources as one: `Concat([(x1, y1), (x2, y2)])`. Nothing is copied.

    Ids run through the first source, then the second, and so on.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        if not isinstance(sources, (list, tuple)):
            raise TypeError(
                f"Concat takes a list of sources, not a {type(sources).__name__}. "
                "Write Concat([first, second])."
            )
        if not sources:
            raise ValueError("Concat was given an empty list. Give it at least one source.")
        parts = [as_source(source, f"sources[{index}]") for index, source in enumerate(sources)]
        self._parts = [part for part in parts if len(part)]
        self._nesting = nesting(self._parts)
        self._starts = list(accumulate(map(len, self._parts), initial=0))
        self._start_array = np.array(self._starts, np.int64)
        self._bulk = any(part._bulk for part in self._parts)
        self._threads = shared_threads(self._parts)
        self._blocks = end_to_end([(len(part), part._blocks) for part in self._parts])
        if len({part._layout for part in self._parts}) == 1:
            self._layout = self._parts[0]._layout

    def __len__(self) -> int:
        return self._starts[-1]

    def _sample(self, index: int) -> Any:
        part, own = self._locate(index)
        return part._sample(own)

    def _samples(self, ids: list[int]) -> Sequence[Any]:
        samples = [None] * len(ids)
        for part, rows, own in self._divide(np.array(ids, np.int64)):
            for row, sample in zip(rows.tolist(), part._samples(own.tolist()), strict=True):
                samples[row] = sample
        return samples

    def _gatherer(self) -> Gather:
        return partial(self._gather, {part: part._gatherer() for part in self._parts})

    def _gather(self, gathers: dict[Source, Gather], ids: Ids) -> Any:
        pieces = [(rows, gathers[part](own)) for part, rows, own in self._divide(ids)]
        places, batches = zip(*pieces, strict=True)
        if len(batches) == 1:
            return batches[0]
        columns = zip(*map(_trees.leaves, batches), strict=True)
        return _trees.map_leaves(lambda _: _scattered(next(columns), places, len(ids)), batches[0])

    def _segments(self) -> Ids:
        pairs = zip(self._parts, self._starts, strict=False)
        return np.concatenate([[0], *(part._segments()[1:] + start for part, start in pairs)])

    def _opened(self, worker: int, closing: ExitStack) -> Source:
        opened = copy.copy(self)
        opened._parts = [part._opened(worker, closing) for part in self._parts]
        return opened

    def _made_of(self) -> list[Any]:
        return list(self._parts)

    def _probe(self, index: int) -> bytes:
        part, own = self._locate(index)
        return part._probe(own)

    def _listed_parts(self) -> list[Part]:
        return [part for source in self._parts for part in as_parts(source)]

    def _locate(self, index: int) -> tuple[Source, int]:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]

    def _divide(self, ids: Ids) -> Iterator[tuple[Source, Ids, Ids]]:
        """Yield each part that `ids` touch, with the rows it fills and its own ids for them."""
        owners = self._start_array.searchsorted(ids, "right") - 1
        for number in set(owners.tolist()):
            rows = np.flatnonzero(owners == number)
            yield self._parts[number], rows, ids[rows] - self._starts[number]

    def __repr__(self) -> str:
        shown = [*map(repr, self._parts[:3]), *["..."] * (len(self._parts) > 3)]
        return f"Concat([{', '.join(shown)}])"


def _scattered(pieces: Sequence[Any], places: Sequence[Ids], length: int) -> Any:
    """Return a column of `length` rows, with each of its pieces in the rows given for it."""
    first = pieces[0]
    if isinstance(first, np.ndarray):
        column = np.empty((length, *first.shape[1:]), first.dtype)
        for rows, piece in zip(places, pieces, strict=True):
            column[rows] = piece
        return column
    order = np.argsort(np.concatenate(places))
    if isinstance(first, list):
        values = [value for piece in pieces for value in piece]
        return [values[row] for row in order.tolist()]
    if not _trees.is_sparse(type(first)):
        return np.concatenate(pieces)[order]  # The rows of a `Ragged` join as an array's do.
    from ladle.sources import sparse

    return sparse.concatenate(pieces)[order]
