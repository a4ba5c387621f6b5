"""Decoded blocks of a table, stored so that a batch is one gather."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.orders.blocks import Blocks
from ladle.sources.blocked import budget
from ladle.sources.cells import Cell
from ladle.sources.formats import rows_kernel

# Returns the columns of a block, or None to leave it out.
Decode = Callable[[int], Sequence[NDArray[Any]] | None]

ABSENT = np.iinfo(np.int64).min
_LINE_BYTES = 64


class Ring:
    """Blocks lie end to end, and the newest overwrites the oldest. It is not thread-safe.

    A `BlockCache` costs Python work for each block that a batch touches, and each column. Here
    the cost is the same for any number of blocks, and numbers of one type share a row of one
    store, so that a sample is a few cache lines and not one for each column.

    Attributes:
        groups: the columns of each store.
        shifts: for each block, what to add to an id for its place, or `ABSENT`.
    """

    def __init__(self, blocks: Blocks, cells: Sequence[Cell], threads: int) -> None:
        self._blocks, self._cells, self._threads = blocks, cells, threads
        self._lengths = np.diff(blocks.starts)
        groups: dict[Any, list[int]] = {}
        for number, cell in enumerate(cells):
            groups.setdefault(cell if cell.shape == () else number, []).append(number)
        self.groups = list(groups.values())
        # As many rows as the budget holds if they are the lightest.
        self._room = budget(blocks)
        lightest = np.argsort(blocks.nbytes / self._lengths.clip(1))
        fitting = np.cumsum(blocks.nbytes[lightest]).searchsorted(self._room, "right")
        self._size = int(self._lengths[lightest[: fitting + 1]].sum())
        self._stores: list[NDArray[Any]] = []
        self.shifts = np.full(len(self._lengths), ABSENT)
        self._queue: deque[tuple[int, int]] = deque()  # blocks and their places, oldest first
        self._head = 0

    def take(self, places: Ids) -> list[NDArray[Any]]:
        """Return, for each group, an array of its columns."""
        return [rows_kernel.take(store, places) for store in self._stores]

    def load(self, numbers: list[int], decode: Decode) -> None:
        """Decode blocks side by side. Together they must fit the budget."""

        def load(number: int, place: int) -> None:
            if (columns := decode(number)) is not None:
                self._write(columns, place)
                self.shifts[number] = place - self._blocks.starts[number]

        self._stores = self._stores or [self._store(group) for group in self.groups]
        places = list(map(self._reserve, numbers))
        if len(numbers) == 1:
            load(numbers[0], places[0])
        else:
            with ThreadPoolExecutor(self._threads, "ladle-decode") as pool:
                list(pool.map(load, numbers, places))

    def clear(self) -> None:
        """Drop all blocks, and start again in the memory that has been touched already."""
        while self._queue:
            self._drop_oldest()
        self._head = 0

    def _store(self, group: list[int]) -> NDArray[Any]:
        cell = self._cells[group[0]]
        if not cell.is_fixed:
            return np.empty((self._size, 1), object)
        memory = np.empty(self._size * len(group) * cell.nbytes + _LINE_BYTES, np.uint8)
        # From the start of a cache line, so that fewer rows straddle two.
        offset = -memory.ctypes.data % _LINE_BYTES
        return np.ndarray((self._size, len(group), *cell.shape), cell.dtype, memory, offset)

    def _reserve(self, number: int) -> int:
        """Return the place for a block, from which older ones have been dropped."""
        place = self._head
        self._head += int(self._lengths[number])
        self._room -= int(self._blocks.nbytes[number])
        self._queue.append((number, place))
        while self._room < 0 or self._head - self._queue[0][1] > self._size:
            self._drop_oldest()
        return place % self._size

    def _drop_oldest(self) -> None:
        number, place = self._queue.popleft()
        self.shifts[number] = ABSENT
        self._room += int(self._blocks.nbytes[number])
        for store in self._stores:
            if store.dtype.hasobject:
                store[np.arange(place, place + self._lengths[number]) % self._size] = None

    def _write(self, columns: Sequence[NDArray[Any]], place: int) -> None:
        length = len(columns[0])
        cut = min(length, self._size - place)
        for group, store in zip(self.groups, self._stores, strict=True):
            rows_kernel.put(store[place : place + cut], [columns[own][:cut] for own in group])
            if cut < length:
                rows_kernel.put(store[: length - cut], [columns[own][cut:] for own in group])
