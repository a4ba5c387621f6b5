"""The rows last decoded from a table's blocks, stored so that a batch is one gather."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.blocked import Waste, afresh, budget
from ladle.sources.cells import Cell

# Returns the columns of a block.
Decode = Callable[[int], Sequence[NDArray[Any]]]

_ABSENT = np.iinfo(np.int64).min
# Columns are turned into rows this many bytes at a time, which stay in the cache.
_STRIP_BYTES = 2**20
_LINE_BYTES = 64


class Ring:
    """Blocks lie end to end, and the newest overwrites the oldest. It is pickled empty.

    A `BlockCache` costs Python work for each block that a batch touches, and each column. Here
    the cost is the same for any number of blocks, and numbers of one type share a row of one
    matrix, so that a sample is a few cache lines and not one for each column.
    """

    def __init__(self, blocks: Blocks, cells: Sequence[Cell], threads: int) -> None:
        self._blocks, self._cells, self._threads = blocks, cells, threads
        self._lengths = np.diff(blocks.starts)
        self._find = Stretches(self._lengths).find
        groups: dict[Any, list[int]] = {}
        for number, cell in enumerate(cells):
            groups.setdefault(cell if cell.shape == () else number, []).append(number)
        self._groups = list(groups.values())
        order = np.argsort(np.concatenate(self._groups)).tolist()
        self._order = None if order == sorted(order) else order
        self._stores: list[NDArray[Any]] = []
        # As many rows as the budget holds if they are the lightest.
        self._room = budget(blocks)
        lightest = np.argsort(blocks.nbytes / self._lengths.clip(1))
        fitting = np.cumsum(blocks.nbytes[lightest]).searchsorted(self._room, "right")
        self._size = int(self._lengths[lightest[: fitting + 1]].sum())
        self._shifts = np.full(len(self._lengths), _ABSENT)  # from an id to its place
        self._queue: deque[tuple[int, int]] = deque()  # blocks and their places, oldest first
        self._head = 0
        self._damage: dict[int, FormatError] = {}
        self._waste, self._lock = Waste(blocks), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ring, (self._blocks, self._cells, self._threads)

    def gather(self, ids: Ids, decode: Decode) -> list[NDArray[Any]]:
        """Return the columns of `ids` in new memory."""
        owners = self._find(ids)
        with self._lock:
            self._waste.asked += len(ids)
            shifts = self._shifts.take(owners)
            if shifts.min() == _ABSENT:
                taken = self._fetch(ids, owners, decode)
            else:
                taken = self._take(ids + shifts)
        columns: list[NDArray[Any]] = []
        for rows in taken:
            columns.extend(rows[None, :, 0] if rows.shape[1] == 1 else rows.T.copy())
        return columns if self._order is None else [columns[place] for place in self._order]

    def _take(self, places: Ids) -> list[NDArray[Any]]:
        return [store.take(places, axis=0, mode="wrap") for store in self._stores]

    def _blank(self, rows: int) -> list[NDArray[Any]]:
        return [_matrix(rows, len(group), self._cells[group[0]]) for group in self._groups]

    def _fetch(self, ids: Ids, owners: Ids, decode: Decode) -> list[NDArray[Any]]:
        """Take the rows at hand, and then the rest, from as many blocks at a time as fit."""
        waiting = self._shifts[owners] == _ABSENT
        missing = np.unique(owners[waiting]).tolist()
        self._raise_damage(missing)
        self._stores = self._stores or self._blank(self._size)
        taken, rows, turns = self._blank(len(ids)), ~waiting, self._turns(missing)
        while True:
            places = ids[rows] + self._shifts[owners[rows]]
            for out, part in zip(taken, self._take(places), strict=True):
                out[rows] = part
            if not (numbers := next(turns, None)):
                return taken
            self._load(numbers, decode)
            rows = np.isin(owners, numbers)

    def _turns(self, numbers: list[int]) -> Iterator[list[int]]:
        nbytes = self._blocks.nbytes[numbers]
        turns = (np.cumsum(nbytes) - nbytes) // self._blocks.window
        for turn in np.split(np.array(numbers), np.flatnonzero(np.diff(turns)) + 1):
            yield turn.tolist()

    def _load(self, numbers: list[int], decode: Decode) -> None:
        def load(number: int, place: int) -> None:
            try:
                self._write(decode(number), place)
            except FormatError as error:
                self._damage[number] = afresh(error)
            else:
                self._shifts[number] = place - self._blocks.starts[number]

        places = list(map(self._reserve, numbers))
        if len(numbers) == 1:
            load(numbers[0], places[0])
        else:
            with ThreadPoolExecutor(self._threads, "ladle-decode") as pool:
                list(pool.map(load, numbers, places))
        self._raise_damage(numbers)

    def _raise_damage(self, numbers: list[int]) -> None:
        for number in numbers:
            if number in self._damage:
                raise afresh(self._damage[number])

    def _reserve(self, number: int) -> int:
        """Return the place for a block, from which older ones have been dropped."""
        self._waste.count(number)
        place = self._head
        self._head += int(self._lengths[number])
        self._room -= int(self._blocks.nbytes[number])
        self._queue.append((number, place))
        while self._room < 0 or self._head - self._queue[0][1] > self._size:
            oldest, start = self._queue.popleft()
            self._shifts[oldest] = _ABSENT
            self._room += int(self._blocks.nbytes[oldest])
            for store in self._stores:
                if store.dtype.hasobject:
                    store[np.arange(start, start + self._lengths[oldest]) % self._size] = None
        return place % self._size

    def _write(self, columns: Sequence[NDArray[Any]], place: int) -> None:
        length = len(columns[0])
        for group, store in zip(self._groups, self._stores, strict=True):
            strip = length if len(group) == 1 else max(256, _STRIP_BYTES // store[0].nbytes)
            row = 0
            while row < length:
                start = (place + row) % self._size
                count = min(strip, length - row, self._size - start)
                parts = [columns[number][row : row + count] for number in group]
                if len(parts) == 1:
                    store[start : start + count, 0] = parts[0]
                else:
                    store[start : start + count] = np.array(parts).T
                row += count


def _matrix(rows: int, columns: int, cell: Cell) -> NDArray[Any]:
    """Return room for rows that starts on a cache line, so that fewer of them straddle two."""
    if not cell.is_fixed:
        return np.empty((rows, 1), object)
    memory = np.empty(rows * columns * cell.nbytes + _LINE_BYTES, np.uint8)
    offset = -memory.ctypes.data % _LINE_BYTES
    return np.ndarray((rows, columns, *cell.shape), cell.dtype, memory, offset)
