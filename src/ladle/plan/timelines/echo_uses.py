"""Puts the uses of an echo in order. `echo.py` explains the queues, layers, rows and tail."""

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids, derive_many
from ladle.plan.echo import MAX_FACTOR, BufferShape

# A use is sorted as one integer: its time, then its layer, its number, and whether it is the last.
_TIME_BITS, _LAYER_BITS, _USE_BITS = 16, 18, 8
_NO_USE = np.iinfo(np.int64).max


class SortedUses:
    """The uses of some consecutive layers in some queues, in the order in which each serves them.

    The methods take indices into those queues. They take only rows that these layers fill alone.
    """

    def __init__(
        self, key: int, shape: BufferShape, first: int, totals: list[int], queues: Ids
    ) -> None:
        """`totals` counts the uses before each layer from `first` on, and before the next one."""
        width, depth = shape
        # Each queue's uses before each layer. Those of a fraction are dealt to the queues in turn.
        before = (np.array(totals, np.int64) + (width - 1 - queues[:, None])) // width
        counts = np.diff(before)[:, :, None]
        layer, use = np.arange(len(totals) - 1)[:, None], np.arange(counts.max())
        counters = ((layer + first) * width + queues[:, None, None]) * MAX_FACTOR + use
        times = (derive_many(key, counters) >> np.uint64(64 - _TIME_BITS)).astype(np.int64)
        entry = times[:, :, :1]
        times[:, :, 1:] = entry + (times[:, :, 1:] * ((depth << _TIME_BITS) - entry) >> _TIME_BITS)
        keys = ((times + (layer << _TIME_BITS) << _LAYER_BITS | layer) << _USE_BITS | use) << 1
        keys[use >= counts] = -1
        keys |= keys == keys.max(axis=2, keepdims=True)
        keys[use >= counts] = _NO_USE
        self._keys = np.sort(keys.reshape(len(queues), -1))
        self._first, self._first_rows = first, before[:, 0]

    def served(self, queues: Ids, rows: Ids) -> tuple[Ids, Ids, NDArray[np.bool_]]:
        """Return the layer of each use, 1 if it is its load's last, and whether it is its first."""
        keys = self._keys[queues, rows - self._first_rows[queues]]
        return self._first + _layers(keys), keys & 1, keys >> 1 & 2**_USE_BITS - 1 == 0

    def newest(self, queues: Ids, rows: Ids) -> Ids:
        """Return the highest layer that each queue has served, up to and including a row."""
        keys = self._keys
        highest = np.maximum.accumulate(np.where(keys == _NO_USE, 0, _layers(keys)), axis=1)
        # Under a fractional factor, some queues end a row before the others.
        columns = np.minimum(rows - self._first_rows[queues], keys.shape[1] - 1)
        found: Ids = self._first + highest[queues, columns]
        return found

    def time(self, row: int) -> int:
        """Return the latest time of a row's uses, in whole layers."""
        columns = row - self._first_rows
        reaching = np.flatnonzero(columns < self._keys.shape[1])
        keys = self._keys[reaching, columns[reaching]]
        latest = int(keys[keys != _NO_USE].max())
        return self._first + (latest >> _TIME_BITS + _LAYER_BITS + _USE_BITS + 1)


def _layers(keys: Ids) -> Ids:
    layers: Ids = keys >> _USE_BITS + 1 & 2**_LAYER_BITS - 1
    return layers


def cycled(positions: Ids, start: int, loads: int, stride: int) -> tuple[Ids, Ids]:
    """Return which of a tail's loads each position uses, and the position of that load's next use.

    The tail's cycles begin at `start`. Within each, every run of `stride` loads is rotated, so that
    a load's positions equal it modulo `stride`. Only the loads after the last whole run stray.
    """
    places = (positions - start) % loads
    first, in_runs = positions - places, places < loads - loads % stride
    run = places - places % stride
    found = np.where(in_runs, run + positions % stride, places)
    following = first + loads
    return found, following + np.where(in_runs, run + (found - following) % stride, places)


def delayed(recent: NDArray[np.bool_], stride: int) -> Ids:
    """Return the order that puts the recent loads last, among those equal modulo `stride`."""
    turn, whole_runs = np.arange(len(recent)), len(recent) - len(recent) % stride
    rows = np.argsort(recent[:whole_runs].reshape(-1, stride), axis=0, kind="stable")
    turn[:whole_runs] = (rows * stride + np.arange(stride)).ravel()
    return turn
