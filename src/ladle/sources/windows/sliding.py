"""Reads a column as sliding windows: sample `i` is the window that starts at point `i`."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.memory.array import Array
from ladle.sources.memory.native_gather import picker
from ladle.sources.reader import Gather, Reader
from ladle.sources.traits import Traits

Slicer = Callable[[range], Any]

_LARGEST_ITEM = 2**31 - 1  # of a NumPy dtype, in bytes
_VIEWS_KEPT = 1024


class Comb(NamedTuple):
    """The points of a window: `size` of them, `stride` apart, from `lead` after its start."""

    lead: int
    size: int
    stride: int

    @property
    def reach(self) -> int:
        return self.lead + (self.size - 1) * self.stride + 1

    def at(self, start: int) -> slice:
        return slice(start + self.lead, start + self.reach, self.stride)


class Sliding(Reader):
    """Reads sample `i` as the comb's points from point `i`. They must all lie within one array.

    Strided views are made only when gathering, so a pickle holds just the arrays themselves.

    Attributes:
        dtype, shape: those of a sample.
    """

    def __init__(
        self,
        arrays: list[NDArray[Any]],
        rows: Ids | None,
        comb: Comb,
        picked: int | list[int] | None = None,
    ) -> None:
        """`rows` maps each point to its row in the concatenated arrays, or is None if they match.

        `picked` selects along the second axis of the arrays.
        """
        self._arrays, self._rows, self._comb, self._picked = arrays, rows, comb, picked
        self._bounds = list(accumulate(map(len, arrays), initial=0))
        self._edges = np.array(self._bounds)  # the same, for searching many points at once
        dtypes = {array.dtype for array in arrays if len(array)}
        self.dtype = np.result_type(*dtypes) if len(dtypes) > 1 else dtypes.pop()
        point = self._pick(next(filter(len, arrays))[:0]).shape[1:]
        self.shape = (comb.size, *point)
        self.traits = Traits(layout=(self.dtype, self.shape), in_memory=True)

    def __len__(self) -> int:
        return self._bounds[-1]

    def read(self, index: int) -> Any:
        array, first = self._owner(index)
        if self._rows is None:
            window = array[self._comb.at(index - first)]
        else:
            window = array[self._rows[self._comb.at(index)] - first]
        return self._pick(window).astype(self.dtype, copy=False)

    def gatherer(self) -> Gather:
        if len(self._arrays) == 1:
            return self._within(0)
        within, bounds = lru_cache(_VIEWS_KEPT)(self._within), self._edges
        arrays, (lead, size, stride), reach = self._arrays, self._comb, self._comb.reach
        picked: Any = ... if self._picked is None else self._picked

        def gather(starts: Ids) -> Any:
            owners = bounds.searchsorted(starts, "right") - 1
            own, numbers = starts - bounds[owners], owners.tolist()
            if len(set(numbers)) == 1:
                return within(numbers[0])(own).astype(self.dtype, copy=False)
            if self._rows is None:
                spans = zip(numbers, (own + lead).tolist(), (own + reach).tolist(), strict=True)
                windows = [arrays[n][low:high:stride, picked] for n, low, high in spans]
            else:
                windows = list(map(self.read, starts.tolist()))
            batch = np.empty((len(starts), *self.shape), self.dtype)
            np.concatenate(windows, out=batch.reshape(len(starts) * size, *batch.shape[2:]))
            return batch

        return gather

    def range_gatherer(self) -> Slicer:
        array = self._arrays[0]
        plain = len(self._arrays) == 1 and self._rows is None and self._picked is None
        if plain and not array.dtype.hasobject and array[self._comb.at(0)].flags.c_contiguous:
            windows = _view(array, self._comb)
            return lambda starts: windows[starts.start : starts.stop : starts.step].copy()
        return by_range(self.gatherer())

    def take(self, points: Ids) -> NDArray[Any]:
        """Return single points, ignoring the comb. Each run within one array is read at once."""
        rows = points if self._rows is None else self._rows[points]
        if len(self._arrays) == 1:
            return self._pick(self._arrays[0][rows])
        owners = self._edges.searchsorted(points, "right") - 1
        own, heads = rows - self._edges[owners], np.flatnonzero(np.diff(owners, prepend=-1))
        runs = zip(owners[heads].tolist(), pairwise([*heads.tolist(), len(own)]), strict=True)
        pieces = [self._arrays[number][own[low:high]] for number, (low, high) in runs]
        return self._pick(np.concatenate(pieces, dtype=self.dtype))

    def _within(self, number: int) -> Gather:
        """Return the gather for starts that are counted from the beginning of one array."""
        array, picked, comb = self._arrays[number], self._picked, self._comb
        if isinstance(picked, int):
            array = array[:, picked]
        if self._rows is None:
            gather = _slider(array, comb)
        else:
            first, stop = self._bounds[number : number + 2]
            rows, take = _slider(self._rows[first:stop], comb), Array(array).gatherer()
            gather = lambda starts: take(rows(starts) - first)  # noqa: E731
        if isinstance(picked, list):
            return lambda starts: gather(starts).take(picked, axis=2)
        return gather

    def _pick(self, points: NDArray[Any]) -> NDArray[Any]:
        return points if self._picked is None else points[:, self._picked]

    def _owner(self, point: int) -> tuple[NDArray[Any], int]:
        number = bisect_right(self._bounds, point) - 1
        return self._arrays[number], self._bounds[number]

    def cache_identity(self) -> list[Any]:
        return [self._arrays, self._rows, tuple(self._comb), self._picked]

    def probe(self, index: int) -> bytes:
        window = Array(self.read(index))
        return b"%d:" % len(window) + window.probe(0) + window.probe(len(window) - 1)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def by_range(gather: Gather) -> Slicer:
    """Adapt `gather` to take a range of starts. It is used where slicing would be no faster."""
    return lambda starts: gather(np.arange(starts.start, starts.stop, starts.step))


def _view(array: NDArray[Any], comb: Comb) -> NDArray[Any]:
    step, *inner = array.strides
    shape = (len(array) - comb.reach + 1, comb.size, *array.shape[1:])
    return as_strided(array[comb.lead :], shape, (step, step * comb.stride, *inner))


def _slider(array: NDArray[Any], comb: Comb) -> Gather:
    """Return the quickest function from starts in `array` to their windows, in new memory."""
    if array.dtype.hasobject or not array.size:
        offsets = np.arange(comb.lead, comb.reach, comb.stride)
        return lambda starts: np.ascontiguousarray(array[starts[:, None] + offsets])
    if comb.stride == 1 and (picked := picker(array[comb.lead :], (comb.size, *array.shape[1:]))):
        return picked
    windows = _view(array, comb)
    # Seen as one item, a whole window, or else a whole point, moves by one memcpy. Left to
    # itself, NumPy would set up an inner loop for each.
    for axes in (1, 2)[: array.ndim]:
        unit = windows[(0,) * axes]
        if unit.flags.c_contiguous and unit.nbytes <= _LARGEST_ITEM:
            items = windows.reshape(*windows.shape[:axes], -1).view(f"V{unit.nbytes}")[..., 0]
            unpacked = np.dtype((array.dtype, unit.shape))
            return lambda starts: items[starts].getfield(unpacked)
    return lambda starts: np.ascontiguousarray(windows[starts])
