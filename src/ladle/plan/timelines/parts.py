"""The timeline of a stream in parts. The parts take turns, and a pass has no end."""

import zlib
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.plan.epochs import Passes, Steps, epoch_spec
from ladle.plan.span import Span
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.stream import TIME_BITS, UNKNOWN, BufferShuffle, delays

# A window has at least this many rows, and at least this many positions over all parts.
_WINDOW_ROWS, _WINDOW_POSITIONS = 64, 4096
_WINDOWS_KEPT = 4


class PartsTimeline(Timeline):
    """Position `p` holds an item of part `p % count`. A *row* is one position of each part.

    Item `n` of part `k` has the id `n * count + k`, where `n` runs on through the part's own
    passes. So no id depends on where a part ends, which only its own ranks can know. Each part is
    shuffled by itself, as `StreamTimeline` shuffles, within an equal share of the buffer.
    """

    sized = remembers_past = False
    in_parts = True

    def __init__(self, count: int, shuffle_buffer: int, seed: int) -> None:
        super().__init__(BufferShuffle(max(1, shuffle_buffer)), UNKNOWN, seed)
        self.stripes = count
        self._share = max(2, -(-shuffle_buffer // count)) if shuffle_buffer > 1 else 1
        self._window = max(self._share, _WINDOW_ROWS, _WINDOW_POSITIONS // count)
        # By pass and window: the ids of each part, and which parts have been filled in.
        self._windows: dict[tuple[int, int], tuple[Ids, NDArray[np.bool_]]] = {}

    @property
    def stored_name(self) -> str:
        return f"Parts({self.stripes})"

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(np.array([self.stripes, self._share], "<i8").tobytes())

    def check_epoch_length(self, length: Passes | Steps) -> None:
        if epoch_spec(length).passes is not None:
            raise ValueError(
                f"A stream in parts cannot have an epoch_length of {length!r}, since no rank sees "
                "where the others' parts end. Use epoch_length=Steps(n), or Passes(math.inf)."
            )

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other._windows = {}
        return other

    def ids(self, span: Span) -> Ids:
        return self.at(span.pass_index, span.array())

    def at(self, pass_index: int, positions: Ids) -> Ids:
        if self._share == 1:
            return positions
        rows, parts = np.divmod(positions, self.stripes)
        windows, rows = np.divmod(rows, self._window)
        ids = np.empty_like(positions)
        for window in range(windows.min(), windows.max() + 1):
            inside = windows == window
            table = self._sorted(pass_index, window, parts[inside])
            ids[inside] = table[parts[inside], rows[inside]]
        return ids

    # An item moves by less than its part's share of the buffer. A closer bound would take the
    # shuffles of all parts, and a rank works out only its own.

    def oldest_id(self, pass_index: int, position: int) -> int:
        return max(0, position - (self._share - 1) * self.stripes)

    def horizon(self, pass_index: int, position: int) -> int:
        return 1 + position + (self._share - 1) * self.stripes

    def _sorted(self, pass_index: int, window: int, parts: Ids) -> Ids:
        """Return the ids of one window by part and row, filled in at least for `parts`."""
        if (key := (pass_index, window)) not in self._windows:
            self._windows = dict(list(self._windows.items())[1 - _WINDOWS_KEPT :])
            table = np.empty((self.stripes, self._window), np.int64)
            self._windows[key] = table, np.zeros(self.stripes, bool)
        table, filled = self._windows[key]
        if (parts := parts[~filled[parts]]).size:
            parts, start = np.unique(parts), window * self._window
            first = max(0, start - self._share + 1)
            items = np.arange(first, start + self._window + self._share)
            ids = items * self.stripes + parts[:, None]
            times = (items - first << TIME_BITS) + delays(self.seed, pass_index, ids, self._share)
            order = np.argsort(times, kind="stable")[:, start - first :][:, : self._window]
            table[parts], filled[parts] = np.take_along_axis(ids, order, 1), True
        return table
