"""Sources end to end."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.sources.adapt import as_reader
from ladle.sources.forms import Forms, joined
from ladle.sources.parts import Part
from ladle.sources.reader import Gather, Reader, Source, Wrapper, as_parts
from ladle.sources.traits import Traits


class Concat(Source["ConcatReader"]):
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
        parts = [as_reader(source, f"sources[{index}]") for index, source in enumerate(sources)]
        super().__init__(ConcatReader(parts))


class ConcatReader(Wrapper):
    """Readers end to end. Those without samples are left out."""

    stored_name = "Concat"

    def __init__(self, parts: Sequence[Reader]) -> None:
        self.children = [part for part in parts if len(part)]
        lengths = list(map(len, self.children))
        self._starts = list(accumulate(lengths, initial=0))
        self._start_array = np.array(self._starts, np.int64)
        self.traits = Traits.end_to_end([part.traits for part in self.children], lengths)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> Any:
        part, own = self._locate(index)
        return part.read(own)

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        samples = [None] * len(ids)
        for part, rows, own in self._divide(np.array(ids, np.int64)):
            for row, sample in zip(rows.tolist(), part.read_many(own.tolist()), strict=True):
                samples[row] = sample
        return samples

    def gatherer(self) -> Gather:
        return partial(self._gather, {part: part.gatherer() for part in self.children})

    def _gather(self, gathers: dict[Reader, Gather], ids: Ids) -> Any:
        pieces = [(rows, gathers[part](own)) for part, rows, own in self._divide(ids)]
        places, batches = zip(*pieces, strict=True)
        if len(batches) == 1:
            return batches[0]
        columns = zip(*map(_trees.leaves, batches), strict=True)
        return _trees.map_leaves(lambda _: _scattered(next(columns), places, len(ids)), batches[0])

    def segments(self) -> Ids:
        pairs = zip(self.children, self._starts, strict=False)
        return np.concatenate([[0], *(part.segments()[1:] + start for part, start in pairs)])

    def forms(self) -> Forms:
        return reduce(joined, (part.forms() for part in self.children)) if self.children else None

    def cache_identity(self) -> list[Any]:
        return list(self.children)

    def probe(self, index: int) -> bytes:
        part, own = self._locate(index)
        return part.probe(own)

    def listed_parts(self) -> list[Part]:
        return [part for source in self.children for part in as_parts(source)]

    def _locate(self, index: int) -> tuple[Reader, int]:
        number = bisect_right(self._starts, index) - 1
        return self.children[number], index - self._starts[number]

    def _divide(self, ids: Ids) -> Iterator[tuple[Reader, Ids, Ids]]:
        """Yield each part that `ids` touch, with the rows it fills and its own ids for them."""
        owners = self._start_array.searchsorted(ids, "right") - 1
        for number in set(owners.tolist()):
            rows = np.flatnonzero(owners == number)
            yield self.children[number], rows, ids[rows] - self._starts[number]

    def __repr__(self) -> str:
        shown = [*map(repr, self.children[:3]), *["..."] * (len(self.children) > 3)]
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
