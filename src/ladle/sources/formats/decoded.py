"""Gathers a table's rows from the window at hand, while the next one is decoded."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.blocked import Waste, afresh, budget
from ladle.sources.cells import Cell
from ladle.sources.formats.ring import ABSENT, Ring

# Returns the columns of a block.
Decode = Callable[[int], Sequence[NDArray[Any]]]

# After this many gathers, no worker is still behind in the window before.
_SETTLED = 32


class Decoded:
    """Two rings that take turns. Threads share them, and they are pickled empty.

    What is foreseen only saves time: any block that is missing is decoded when it is asked for.
    """

    def __init__(self, blocks: Blocks, cells: Sequence[Cell], threads: int) -> None:
        self._blocks, self._cells, self._threads = blocks, cells, threads
        self._front, self._back = Ring(blocks, cells, threads), Ring(blocks, cells, threads)
        self._runs = Stretches(np.diff(blocks.starts))
        order = np.argsort(np.concatenate(self._front.groups)).tolist()
        self._order = None if order == sorted(order) else order
        self._windows: list[Ids] = []
        self._ahead: threading.Thread | None = None  # fills the back ring
        self._gathers = self._missed_at = self._swapped_at = 0
        self._damage: dict[int, FormatError] = {}
        self._waste, self._lock = Waste(blocks), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoded, (self._blocks, self._cells, self._threads)

    def foresee(self, windows: list[Ids]) -> None:
        """Note the blocks of each window of the pass to come."""
        if self._blocks.nbytes.sum() > budget(self._blocks):
            self._windows = windows

    def gather(self, ids: Ids, decode: Decode) -> list[NDArray[Any]]:
        """Return the columns of `ids` in new memory."""
        with self._lock:
            self._waste.asked += len(ids)
            self._gathers += 1
            places = self._runs.shifted(ids, self._front.shifts)
            if places.min() < 0:
                self._missed_at = self._gathers
                taken = self._fetch(ids, self._runs.find(ids), partial(self._decode, decode))
            else:
                taken = self._front.take(places)
                if self._gathers == self._missed_at + _SETTLED:
                    self._look_ahead(int(self._runs.find(ids)[0]), partial(self._decode, decode))
        columns = [column for group in taken for column in group]
        return columns if self._order is None else [columns[place] for place in self._order]

    def _fetch(self, ids: Ids, owners: Ids, decode: Any) -> list[NDArray[Any]]:
        """Take the rows at hand, and then the rest, from as many blocks at a time as fit."""
        parts: list[tuple[Ids, list[NDArray[Any]]]] = []
        waiting = np.ones(len(ids), bool)

        def take_from(ring: Ring) -> None:
            shifts = ring.shifts[owners]
            if (rows := np.flatnonzero(waiting & (shifts != ABSENT))).size:
                parts.append((rows, ring.take(ids[rows] + shifts[rows])))
                waiting[rows] = False

        take_from(self._front)
        self._raise_damage(owners[waiting])
        if self._ahead is not None:
            self._ahead.join()
            self._ahead = None
            if (self._back.shifts[owners[waiting]] != ABSENT).any():
                self._front, self._back, self._swapped_at = self._back, self._front, self._gathers
                take_from(self._front)
        elif self._gathers < self._swapped_at + _SETTLED:
            take_from(self._back)
        while waiting.any():
            self._raise_damage(missing := np.unique(owners[waiting]))
            nbytes = self._blocks.nbytes[missing]
            fitting = missing[np.cumsum(nbytes) - nbytes < self._blocks.window]
            self._front.load(fitting.tolist(), decode)
            take_from(self._front)
        order = np.argsort(np.concatenate([rows for rows, _ in parts]))
        groups = zip(*(taken for _, taken in parts), strict=True)
        return [np.concatenate(group, axis=1).take(order, axis=1) for group in groups]

    def _look_ahead(self, current: int, decode: Any) -> None:
        def fill(numbers: list[int]) -> None:
            # Whatever goes wrong comes up again when the block is asked for.
            with suppress(Exception):
                self._back.clear()
                self._back.load(numbers, decode)

        pairs = pairwise(self._windows)
        coming = next((later.tolist() for window, later in pairs if current in window), None)
        if coming and self._ahead is None:
            self._ahead = threading.Thread(target=fill, args=[coming], name="ladle-decode")
            self._ahead.start()

    def _decode(self, decode: Decode, number: int) -> Sequence[NDArray[Any]] | None:
        if number in self._damage:
            return None
        self._waste.count(number)
        try:
            return decode(number)
        except FormatError as error:
            self._damage[number] = afresh(error)
            return None

    def _raise_damage(self, numbers: Ids) -> None:
        if self._damage and (damaged := [n for n in numbers.tolist() if n in self._damage]):
            raise afresh(self._damage[min(damaged)])
