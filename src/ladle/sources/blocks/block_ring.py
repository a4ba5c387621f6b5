"""Stores the decoded blocks of a table so that one gather reads a batch from all of them."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.orders.blocks import Blocks
from ladle.sources.blocks import rows_kernel
from ladle.sources.schema.column_type import ColumnType

ABSENT = np.iinfo(np.int64).min
_LINE_BYTES = 64


class BlockRing:
    """The ring buffer of a `WindowCache`. The newest block overwrites the oldest.

    All blocks share the same arrays, so a gather costs the same however many blocks it touches. A
    `RecordCache` would need Python work for each block and column. Scalar columns of the same type
    share one row-major array, called a *store*, so a sample takes a few cache lines instead of one
    for each column.

    A block is first reserved, then written, and then published, which makes it readable. The cache
    calls every method under its lock, except that `write` may also run on a background thread.

    Attributes:
        room: the capacity, in decoded bytes.
        groups: the columns of each store.
        places: the row at which each reserved block starts, oldest first.
        shifts: for each block, the number that turns an id into its row in the ring when added.
            It is `ABSENT` unless the block is published.
    """

    def __init__(self, blocks: Blocks, column_types: Sequence[ColumnType], room: int) -> None:
        self._blocks, self._column_types, self.room, self._free = blocks, column_types, room, room
        self._lengths = np.diff(blocks.starts)
        groups: dict[Any, list[int]] = {}
        for number, column_type in enumerate(column_types):
            groups.setdefault(column_type if column_type.shape == () else number, []).append(number)
        self.groups = list(groups.values())
        # Allow for the most rows that can fit: those of the blocks with the fewest bytes a row.
        lightest = np.argsort(blocks.nbytes / self._lengths.clip(1))
        fitting = np.cumsum(blocks.nbytes[lightest]).searchsorted(room, "right")
        self._size = int(self._lengths[lightest[: fitting + 1]].sum())
        self._stores: list[NDArray[Any]] = []
        self.places: OrderedDict[int, int] = OrderedDict()
        self.shifts = np.full(len(self._lengths), ABSENT)
        self._head = 0

    def take(self, places: Ids) -> list[NDArray[Any]]:
        """Gather the rows at `places`. Return one array of columns for each store."""
        return [rows_kernel.take(store, places) for store in self._stores]

    def next_eviction(self, rows: int, nbytes: int) -> int | None:
        """Return the oldest block if it must be evicted to fit `rows` and `nbytes`, or None."""
        oldest, place = next(iter(self.places.items()), (None, self._head))
        return oldest if self._head + rows - place > self._size or nbytes > self._free else None

    def drop(self, number: int) -> None:
        self.shifts[number] = ABSENT
        place = self.places.pop(number)
        self._free += int(self._blocks.nbytes[number])
        for store in self._stores:
            if store.dtype.hasobject:
                store[np.arange(place, place + self._lengths[number]) % self._size] = None

    def reserve(self, number: int) -> None:
        self._stores = self._stores or [self._store(group) for group in self.groups]
        place = self._head
        self._head += int(self._lengths[number])
        self._free -= int(self._blocks.nbytes[number])
        self.places[number] = place

    def write(self, number: int, columns: Sequence[NDArray[Any]]) -> None:
        place, length = self.places[number] % self._size, len(columns[0])
        cut = min(length, self._size - place)
        for group, store in zip(self.groups, self._stores, strict=True):
            rows_kernel.put(store[place : place + cut], [columns[own][:cut] for own in group])
            if cut < length:
                rows_kernel.put(store[: length - cut], [columns[own][cut:] for own in group])

    def publish(self, number: int) -> None:
        self.shifts[number] = self.places[number] % self._size - self._blocks.starts[number]

    def is_published(self, number: int) -> bool:
        return bool(self.shifts[number] != ABSENT)

    def renew(self, number: int) -> None:
        """Copy the oldest block to the head of the ring, which makes it the newest."""
        columns, published = self._columns(number), self.is_published(number)
        self.drop(number)
        self.reserve(number)
        self.write(number, columns)
        if published:
            self.publish(number)

    def widened(self, room: int) -> "BlockRing":
        """Return a larger ring with the published blocks of this one."""
        wider = BlockRing(self._blocks, self._column_types, room)
        for number in filter(self.is_published, self.places):
            wider.reserve(number)
            wider.write(number, self._columns(number))
            wider.publish(number)
        return wider

    def _columns(self, number: int) -> list[NDArray[Any]]:
        taken = self.take(np.arange(self._lengths[number]) + self.places[number] % self._size)
        columns = {
            own: column
            for group, values in zip(self.groups, taken, strict=True)
            for own, column in zip(group, values, strict=True)
        }
        return [columns[own] for own in range(len(columns))]

    def _store(self, group: list[int]) -> NDArray[Any]:
        column_type = self._column_types[group[0]]
        if not column_type.is_fixed:
            return np.empty((self._size, 1), object)
        memory = np.empty(self._size * len(group) * column_type.nbytes + _LINE_BYTES, np.uint8)
        # From the start of a cache line, so that fewer rows straddle two.
        offset = -memory.ctypes.data % _LINE_BYTES
        return np.ndarray(
            (self._size, len(group), *column_type.shape), column_type.dtype, memory, offset
        )
