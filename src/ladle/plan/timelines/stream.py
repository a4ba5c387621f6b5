"""The passes of a stream, whose lengths are learnt by reading. An id is an item's number."""

from typing import Self

import numpy as np

from ladle._keys import ORDER, Ids, derive, derive_many
from ladle.plan.epochs import Passes, Steps, epoch_spec
from ladle.plan.span import Span
from ladle.plan.timelines.base import Timeline

# The length of a pass whose end has not been seen.
UNKNOWN = 2**48
TIME_BITS = 16
_WINDOWS_KEPT = 4


class BufferShuffle:
    """A shuffle within a sliding buffer: each item is held back for a random part of it."""

    def __init__(self, buffer: int) -> None:
        self.buffer = buffer

    def __repr__(self) -> str:
        return f"shuffle_buffer={self.buffer}" if self.buffer > 1 else "in order"


def delays(seed: int, pass_index: int, ids: Ids, buffer: int) -> Ids:
    """Return a random delay of less than `buffer` items for each id, times `2**TIME_BITS`."""
    chance = derive_many(derive(seed, ORDER, pass_index), ids)
    return (chance >> np.uint64(64 - TIME_BITS)).astype(np.int64) * buffer


class StreamTimeline(Timeline):
    """The timeline of a stream. A pass counts as endless until its end has been read.

    To shuffle, each item gets a *time*: its number plus a random delay of less than the buffer.
    Items are delivered in order of time.
    """

    sized = remembers_past = False

    def __init__(self, shuffle_buffer: int, seed: int, lengths: dict[int, int]) -> None:
        """Whoever reads the stream fills in `lengths`, and must keep ahead of `horizon`."""
        self._buffer = max(1, shuffle_buffer)
        super().__init__(BufferShuffle(self._buffer), UNKNOWN, seed)
        self._known, self._uniform = lengths, False
        self._window = max(1024, self._buffer)
        self._windows: dict[tuple[int, int, int], Ids] = {}

    @property
    def stored_name(self) -> str:
        return "Sliding"

    @property
    def fingerprint(self) -> int:
        return self._buffer

    def check_epoch_length(self, length: Passes | Steps) -> None:
        if (passes := epoch_spec(length).passes) is not None and passes.denominator > 1:
            raise ValueError(
                f"{length!r} cannot be measured on a stream, whose length is unknown. "
                "Use whole passes, or Steps(n)."
            )

    def length(self, pass_index: int) -> int:
        return self._known.get(pass_index, UNKNOWN)

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other._known, other._windows = lengths, {}
        return other

    def ids(self, span: Span) -> Ids:
        return self.at(span.pass_index, span.array())

    def at(self, pass_index: int, positions: Ids) -> Ids:
        if self._buffer == 1:
            return positions
        windows, rows = np.divmod(positions, self._window)
        ids = np.empty_like(positions)
        for window in range(windows.min(), windows.max() + 1):
            inside = windows == window
            ids[inside] = self._sorted(pass_index, window)[0, rows[inside]]
        return ids

    def oldest_id(self, pass_index: int, position: int) -> int:
        if self._buffer == 1 or position == 0:
            return position
        return max(0, min(position, self._due(pass_index, position) - self._buffer + 1))

    def horizon(self, pass_index: int, position: int) -> int:
        return 1 + (position if self._buffer == 1 else self._due(pass_index, position))

    def _due(self, pass_index: int, position: int) -> int:
        """Return the time of a position in an endless stream. No later item can come before it."""
        window, row = divmod(position, self._window)
        return int(self._sorted(pass_index, window, UNKNOWN)[1, row])

    def _sorted(self, pass_index: int, window: int, length: int | None = None) -> Ids:
        """Return the ids and the times of one window of positions."""
        start = window * self._window
        stop = min(start + self._window + self._buffer, length or self.length(pass_index))
        key = (pass_index, window, stop)
        if key not in self._windows:
            first = max(0, start - self._buffer + 1)
            items = np.arange(first, stop)
            times = (items - first << TIME_BITS) + delays(
                self.seed, pass_index, items, self._buffer
            )
            order = np.argsort(times, kind="stable")[start - first :][: self._window]
            self._windows = dict(list(self._windows.items())[1 - 2 * _WINDOWS_KEPT :])
            self._windows[key] = np.stack([order, times[order] >> TIME_BITS]) + first
        return self._windows[key]
