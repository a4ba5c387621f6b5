"""Reads a tuple or a dict of sources, nested to any depth, as the columns of one source."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.orders.blocks import Blocks
from ladle.sources.memory.native_gather import together
from ladle.sources.parts import Part, combined
from ladle.sources.reader import Gather, Location, Reader, Wrapper, as_parts
from ladle.sources.schema.forms import Fields, Forms
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ladle.sources.block_store import BlockRead
    from ladle.sources.schema.whole_column import ColumnRequest


class Columns(Wrapper):
    """Reads several readers of one length as the columns of one source.

    `as_reader` makes it for a tuple, a dict or a data frame. Samples and batches come in the same
    kind of container as `like`.
    """

    def __init__(self, like: Any, names: Sequence[Any], columns: list[Reader]) -> None:
        # An empty shell, so that pickling does not carry the data a second time.
        self._like = _trees.rebuild(like, names, [None] * len(names))
        self._names, self.children = names, columns
        self._is_tuple = type(like) is tuple
        structure = type(like), tuple(names)
        self.traits = Traits.side_by_side([column.traits for column in columns], structure)

    def __len__(self) -> int:
        return len(self.children[0])

    def read(self, index: int) -> Any:
        return self._shaped([column.read(index) for column in self.children])

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        rows = zip(*(column.read_many(ids) for column in self.children), strict=True)
        return [self._shaped(row) for row in rows]

    def gatherer(self) -> Gather:
        gathers = [column.gatherer() for column in self.children]
        if joint := together(gathers):
            return joint if self._is_tuple else lambda ids: self._shaped(joint(ids))
        if self._is_tuple and len(gathers) == 2:
            # Unrolled for (inputs, labels): by far the commonest source, where a loop's cost shows.
            first, second = gathers
            return lambda ids: (first(ids), second(ids))
        return lambda ids: self._shaped([gather(ids) for gather in gathers])

    def range_gatherer(self) -> Callable[[range], Any] | None:
        gathers = [own for column in self.children if (own := column.range_gatherer())]
        if len(gathers) < len(self.children):
            return None
        return lambda ids: self._shaped([gather(ids) for gather in gathers])

    def expect(self, upcoming: Upcoming) -> Reply:
        replies = [column.expect(upcoming) for column in self.children if column.traits.lookahead]
        return max(replies, default=Reply.ENOUGH)

    def stored_blocks(self) -> Blocks | None:
        from ladle.sources.block_layout import side_by_side

        return side_by_side([column.stored_blocks() for column in self.children])

    def stored_order(self) -> Ids | None:
        orders = (column.stored_order() for column in self.children)
        return next((order for order in orders if order is not None), None)

    def block_reads(self, ids: Ids) -> Iterable["BlockRead"]:
        return [read for column in self.children for read in column.block_reads(ids)]

    def segments(self) -> Ids:
        return np.unique(np.concatenate([column.segments() for column in self.children]))

    def locate(self, ids: Ids) -> Location | None:
        """Return the files and rows of the first column that has them."""
        return next(filter(None, (column.locate(ids) for column in self.children)), None)

    def shown_columns(self) -> dict[Any, str] | None:
        """Return its own named columns, and those of the tables among them."""
        from ladle.sources.memory.named_columns import type_of

        shown: dict[Any, str] = {}
        for name, column in zip(self._names, self.children, strict=True):
            if (inner := column.shown_columns()) is not None:
                shown |= {key: own for key, own in inner.items() if key not in shown}
            elif not self._is_tuple:
                shown[name] = type_of(column)
        return shown or None

    def column(self, request: "ColumnRequest", ids: Ids) -> "NDArray[Any]":
        from ladle.sources.memory.named_columns import as_column
        from ladle.sources.schema.whole_column import MissingColumn, missing

        if not self._is_tuple and request.name in self._names:
            return as_column(self.children[self._names.index(request.name)], request, ids)
        if (shown := self.shown_columns()) is None:
            return super().column(request, ids)
        # A table that shows the column comes before one that may only have it in its files.
        tables = [(own, table) for table in self.children if (own := table.shown_columns())]
        for _, table in sorted(tables, key=lambda pair: request.name not in pair[0]):
            with suppress(MissingColumn):
                return table.column(request, ids)
        raise missing("The source", request.name, shown)

    def forms(self) -> Forms:
        forms = dict(zip(self._names, (column.forms() for column in self.children), strict=True))
        return Fields(forms) if any(forms.values()) else None

    def cache_identity(self) -> list[Any]:
        return [self._like, *self.children]

    def probe(self, index: int) -> bytes:
        # Sorted, so that the order of a dict's keys does not count.
        return b"".join(sorted(column.probe(index) for column in self.children))

    def listed_parts(self) -> list[Part]:
        listed = [column.listed_parts() for column in self.children]
        if not any(listed):
            return []
        columns = [own or as_parts(one) for own, one in zip(listed, self.children, strict=True)]
        columns.sort(key=lambda parts: (len(parts), parts[0].checksum))
        return [part for parts in columns for part in parts]

    def checksum(self) -> int:
        return combined(sorted(column.checksum() for column in self.children))

    def _shaped(self, values: Sequence[Any]) -> Any:
        return tuple(values) if self._is_tuple else _trees.rebuild(self._like, self._names, values)

    def __repr__(self) -> str:
        return repr(self._shaped(self.children))
