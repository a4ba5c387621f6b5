"""Joins sources end to end."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import chain
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.adapt import as_reader
from ladle.sources.block_layout import end_to_end
from ladle.sources.block_store import BlockRead, BlockStore
from ladle.sources.combine import attributes
from ladle.sources.memory.named_columns import TableSource
from ladle.sources.parts import Part
from ladle.sources.reader import Gather, Location, Reader, Wrapper, as_parts, locate
from ladle.sources.schema.forms import Forms, joined
from ladle.sources.schema.whole_column import ColumnRequest, assembled
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming


class Concat(TableSource["ConcatReader"]):
    """Several sources joined end to end, as in `Concat([(x1, y1), (x2, y2)])`. Nothing is copied.

    Ids run through the first source, then the second, and so on. If all the sources have `labels`,
    `targets`, `lengths`, `rates` or `path(index)`, the `Concat` has them too, for its own ids. It
    has their `classes`, `class_to_idx` and `rate` if those are equal.

    - `sources`: a list of sources of any kind, except a `Stream` or a `Mix`.
    """

    _owners: Sequence[Any] = ()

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
        pairs = zip(sources, parts, strict=True)
        self._owners = [attributes.owner(source, part) for source, part in pairs if len(part)]

    def locate(self, ids: Any) -> Location:
        """Return `(files, rows)`: the file of each sample, and its row in that file, from 0.

        Raises `TypeError` if a sample does not come from one of Ladle's readers of files.

        - `ids`: one id, which gives a path and an int, or an array of ids, which gives two arrays.
        """
        return locate(self._reader, ids)

    def __getattr__(self, name: str) -> Any:
        if name in attributes.NAMES and self._owners:
            return attributes.joined(self._owners, name, self._reader.runs)
        return object.__getattribute__(self, name)  # raises the usual AttributeError


class ConcatReader(Wrapper):
    """The reader behind `Concat` and `Mix`. It concatenates readers, and drops empty ones.

    It divides each batch among its parts. If `Reader.merged` gives one reader for all the parts,
    that one does the reading instead.

    Attributes:
        runs: the range of ids of each part.
    """

    stored_name = "Concat"

    def __init__(self, parts: Sequence[Reader], *, take_turns: bool = False) -> None:
        """`take_turns` is set for a mix, where each part has its own order and its own blocks."""
        self.children = parts = [part for part in parts if len(part)]
        lengths = list(map(len, parts))
        self.runs, self._take_turns = Stretches(lengths), take_turns
        self.traits = Traits.end_to_end([part.traits for part in parts], lengths)
        attributes.warn_of_clashes(parts)
        self._merged = parts[0] if len(parts) == 1 else None
        # Do not merge a repeated part: its blocks would be decoded once for each repeat.
        if len(set(parts)) == len(parts) > 1 and not (take_turns and self.traits.blocks):
            self._merged = parts[0].merged(parts)
        if self._merged is not None:
            self.traits = self.traits._replace(lookahead=self._merged.traits.lookahead)
        self._listening: set[int] = set()  # the parts that still want hints

    def __len__(self) -> int:
        return self.runs.total

    def open(self, worker: int, closing: ExitStack) -> Self:
        if self._merged is None:
            return super().open(worker, closing)
        return self._through(self._merged.open(worker, closing))

    def keeping_offsets(self) -> Self:
        if self._merged is None:
            return super().keeping_offsets()
        return self._through(self._merged.keeping_offsets())

    def undecoded(self) -> Self:
        if self._merged is None:
            return super().undecoded()
        return self._through(self._merged.undecoded())

    def _through(self, merged: Reader) -> Self:
        reader: Self = self._around([merged] if len(self.children) == 1 else self.children)
        reader._merged = merged
        return reader

    def read(self, index: int) -> Any:
        if self._merged is not None:
            return self._merged.read(index)
        number, own = self.runs.locate(index)
        return self.children[number].read(own)

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        if self._merged is not None:
            return self._merged.read_many(ids)
        samples = [None] * len(ids)
        for number, rows, own in self.runs.divide(np.array(ids, np.int64)):
            read = self.children[number].read_many(own.tolist())
            for row, sample in zip(rows.tolist(), read, strict=True):
                samples[row] = sample
        return samples

    def gatherer(self) -> Gather:
        if self._merged is not None:
            return self._merged.gatherer()
        gathers = {part: part.gatherer() for part in dict.fromkeys(self.children)}
        return partial(self._gather, [gathers[part] for part in self.children])

    def range_gatherer(self) -> Callable[[range], Any] | None:
        return None if self._merged is None else self._merged.range_gatherer()

    def _gather(self, gathers: list[Gather], ids: Ids) -> Any:
        pieces = self.runs.divide(ids)
        batches = [gathers[number](own) for number, _, own in pieces]
        if len(batches) == 1:
            return batches[0]
        places = [rows for _, rows, _ in pieces]
        order = np.empty(len(ids), np.int64)
        order[np.concatenate(places)] = np.arange(len(ids))
        return _interleaved(batches, places, order)

    def expect(self, upcoming: Upcoming) -> Reply:
        if self._merged is not None:
            return self._merged.expect(upcoming)
        hints = {}
        if upcoming.anew:
            # Send an empty hint to the parts that this one skips, so they forget earlier ones.
            parts = enumerate(self.children)
            self._listening = {number for number, part in parts if part.traits.lookahead}
            nothing = upcoming._replace(ids=upcoming.ids[:0], ends=np.zeros_like(upcoming.ends))
            hints = dict.fromkeys(self._listening, nothing)
        for number, rows, own in self.runs.divide(upcoming.ids):
            if number in self._listening:
                hints[number] = upcoming._replace(ids=own, ends=rows.searchsorted(upcoming.ends))
        replies = {number: self.children[number].expect(hint) for number, hint in hints.items()}
        self._listening -= {number for number, reply in replies.items() if reply is Reply.ENOUGH}
        return max([Reply.MORE, *replies.values()]) if self._listening else Reply.ENOUGH

    def stored_blocks(self) -> Blocks | None:
        return end_to_end([(len(part), part.stored_blocks()) for part in self.children])

    def stored_order(self) -> Ids | None:
        orders = [part.stored_order() for part in self.children]
        if all(order is None for order in orders):
            return None
        runs = zip(orders, self.runs.starts, self.runs.ends, strict=True)
        return np.concatenate([np.arange(a, b) if own is None else own + a for own, a, b in runs])

    def mixed_parts(self) -> Sequence[Reader]:
        return self.children if self._take_turns else [self]

    def block_stores(self) -> Iterable[BlockStore]:
        return super().block_stores() if self._merged is None else self._merged.block_stores()

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        if self._merged is not None:
            return self._merged.block_reads(ids)
        pieces = self.runs.divide(ids)
        return [
            read for number, _, own in pieces for read in self.children[number].block_reads(own)
        ]

    def segments(self) -> Ids:
        pairs = zip(self.children, self.runs.starts, strict=True)
        return np.concatenate([[0], *(part.segments()[1:] + start for part, start in pairs)])

    def locate(self, ids: Ids) -> Location | None:
        found = Location(np.empty(len(ids), object), np.empty_like(ids))
        for number, places, own in self.runs.divide(ids):
            if (of_part := self.children[number].locate(own)) is None:
                return None
            found.files[places], found.rows[places] = of_part
        return found

    def shown_columns(self) -> dict[Any, str] | None:
        """Return the columns that all parts have. Differing types are joined with "or"."""
        each = [part.shown_columns() or {} for part in dict.fromkeys(self.children)]
        names = [name for name in (each[0] if each else ()) if all(name in own for own in each)]
        shown = {name: " or ".join(dict.fromkeys(own[name] for own in each)) for name in names}
        return shown or None

    def column(self, request: ColumnRequest, ids: Ids) -> NDArray[Any]:
        parts = self.runs.divide(ids)
        pieces = [self.children[number].column(request, own) for number, _, own in parts]
        return assembled(pieces, np.concatenate([ids[:0], *(rows for _, rows, _ in parts)]))

    def forms(self) -> Forms:
        return reduce(joined, (part.forms() for part in self.children)) if self.children else None

    def cache_identity(self) -> list[Any]:
        return list(self.children)

    def probe(self, index: int) -> bytes:
        number, own = self.runs.locate(index)
        return self.children[number].probe(own)

    def listed_parts(self) -> list[Part]:
        return [part for source in self.children for part in as_parts(source)]

    def __repr__(self) -> str:
        shown = [*map(repr, self.children[:3]), *["..."] * (len(self.children) > 3)]
        return f"Concat([{', '.join(shown)}])"


def _interleaved(pieces: Sequence[Any], places: Sequence[Ids], order: Ids) -> Any:
    """Merge several batches into one. `places` has the output rows of each batch.

    `order` is the inverse: for each output row, its index in the concatenated batches.
    """
    first = pieces[0]
    if isinstance(first, np.ndarray):
        column = np.empty((len(order), *first.shape[1:]), first.dtype)
        for rows, piece in zip(places, pieces, strict=True):
            column[rows] = piece
        return column
    if isinstance(first, list):
        return list(itemgetter(*order.tolist())(list(chain.from_iterable(pieces))))
    if (names := _trees.labels(first)) is not None:
        columns = zip(*(_trees.children(piece, names) for piece in pieces), strict=True)
        return _trees.rebuild(first, names, [_interleaved(own, places, order) for own in columns])
    if not _trees.is_sparse(type(first)):
        return np.concatenate(pieces)[order]  # The rows of a `Ragged` join as an array's do.
    from ladle.sources.memory import sparse

    return sparse.concatenate(pieces)[order]
