"""Sources side by side, in a tuple, a dict or any nesting of them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.sources.base import Gather, Source, as_parts, nesting, shared_threads
from ladle.sources.blocked import side_by_side
from ladle.sources.parts import Part, combined
from ladle.sources.picking import together


class Columns(Source):
    def __init__(self, like: Any, names: Sequence[Any], columns: list[Source]) -> None:
        # An empty shell, so that pickling does not carry the data a second time.
        self._like = _trees.rebuild(like, names, [None] * len(names))
        self._names, self._columns = names, columns
        self._nesting = nesting(columns)
        self._is_tuple = type(like) is tuple
        self._bulk = any(column._bulk for column in columns)
        self._threads = shared_threads(columns)
        self._blocks = side_by_side([column._blocks for column in columns])
        layouts = tuple(column._layout for column in columns)
        if all(layout is not None for layout in layouts):
            self._layout = (type(like), tuple(names), layouts)

    def __len__(self) -> int:
        return len(self._columns[0])

    def _sample(self, index: int) -> Any:
        return self._shaped([column._sample(index) for column in self._columns])

    def _samples(self, ids: list[int]) -> Sequence[Any]:
        rows = zip(*(column._samples(ids) for column in self._columns), strict=True)
        return [self._shaped(row) for row in rows]

    def _gatherer(self) -> Gather:
        gathers = [column._gatherer() for column in self._columns]
        if joint := together(gathers):
            return joint if self._is_tuple else lambda ids: self._shaped(joint(ids))
        if self._is_tuple and len(gathers) == 2:
            # Inputs and labels: by far the commonest source, and a loop here would show.
            first, second = gathers
            return lambda ids: (first(ids), second(ids))
        return lambda ids: self._shaped([gather(ids) for gather in gathers])

    def _segments(self) -> Ids:
        return np.unique(np.concatenate([column._segments() for column in self._columns]))

    def _opened(self, worker: int, closing: ExitStack) -> Source:
        columns = [column._opened(worker, closing) for column in self._columns]
        return Columns(self._like, self._names, columns)

    def _made_of(self) -> list[Any]:
        return [self._like, *self._columns]

    def _probe(self, index: int) -> bytes:
        # Sorted, so that the order of a dict's keys does not count.
        return b"".join(sorted(column._probe(index) for column in self._columns))

    def _listed_parts(self) -> list[Part]:
        listed = [column._listed_parts() for column in self._columns]
        if not any(listed):
            return []
        columns = [own or as_parts(one) for own, one in zip(listed, self._columns, strict=True)]
        columns.sort(key=lambda parts: (len(parts), parts[0].checksum))
        return [part for parts in columns for part in parts]

    def _checksum(self) -> int:
        return combined(sorted(column._checksum() for column in self._columns))

    def _shaped(self, values: Sequence[Any]) -> Any:
        return tuple(values) if self._is_tuple else _trees.rebuild(self._like, self._names, values)

    def __repr__(self) -> str:
        return repr(self._shaped(self._columns))
