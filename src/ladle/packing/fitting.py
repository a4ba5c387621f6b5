"""Assigns documents to rows: end to end, or by best fit. Saved states rely on the results.

Both methods take *spans*. A span is a document or a part of one. Unlike a segment, it may be
longer than a row.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from ladle._keys import Ids, derive
from ladle._native import kernel
from ladle.orders.permutation import shuffled
from ladle.packing.segments import SEGMENT, BlockLayout, Segments, spanned

# Separate purposes for `derive`, so that the two shuffles are independent.
_DOCUMENTS, _ROWS = 1, 2


class Spans(NamedTuple):
    """Documents, or parts of them. The fields are those of `SEGMENT`."""

    document: Ids
    source: Ids
    stored: Ids
    size: Ids

    def take(self, chosen: Ids) -> "Spans":
        return Spans(*(column[chosen] for column in self))

    def parts(self, owners: Ids, starts: Ids, sizes: Ids) -> "Spans":
        """Cut new spans: part `i` is `sizes[i]` tokens of span `owners[i]`, from `starts[i]`."""
        stored = np.minimum(self.stored[owners] - starts, sizes)
        return Spans(self.document[owners], self.source[owners] + starts, stored, sizes)


def joined(spans: Spans, length: int, key: int, first: int = 0, last: int = 0) -> BlockLayout:
    """Shuffle the spans, lay them end to end, and cut the result into rows.

    `first` spans at the start and `last` spans at the end keep their places.
    """
    count = len(spans.size)
    turn = np.arange(count)
    if (free := count - first - last) > 1:
        turn[first : first + free] = first + shuffled(free, derive(key, _DOCUMENTS))
    spans = spans.take(turn)
    ends = np.cumsum(spans.size)
    starts = ends - spans.size
    first_rows = starts // length
    counts = (ends - 1) // length - first_rows + 1
    owners, rows = np.repeat(np.arange(count), counts), spanned(first_rows, counts)
    low = np.maximum(starts[owners], rows * length)
    high = np.minimum(ends[owners], (rows + 1) * length)
    return _padded(spans.parts(owners, low - starts[owners], high - low), rows, length)


def fitted(spans: Spans, length: int, key: int) -> BlockLayout:
    """Pack by best fit, longest first, and shuffle the rows. Only spans over `length` are cut."""
    parts = _at_most_a_row(spans, length)
    turn = shuffled(len(parts.size), derive(key, _DOCUMENTS))
    longest_first = turn[_falling(parts.size[turn], length)]
    rows = np.empty(len(turn), np.int64)
    rows[longest_first] = _best_fit(parts.size[longest_first], length)
    rows = shuffled(int(rows.max()) + 1, derive(key, _ROWS))[rows]
    turn = turn[rows[turn].argsort(kind="stable")]
    return _padded(parts.take(turn), rows[turn], length)


def count_fitted(spans: Spans, length: int) -> int:
    """Return how many rows `fitted` makes, whatever its key."""
    full, rest = np.divmod(spans.size, length)
    rest = rest[rest > 0]
    return int(full.sum() + _best_fit(rest[_falling(rest, length)], length).max(initial=-1) + 1)


def _at_most_a_row(spans: Spans, length: int) -> Spans:
    counts = -(-spans.size // length)
    owners = np.repeat(np.arange(len(counts)), counts)
    starts = spanned(np.zeros_like(counts), counts) * length
    return spans.parts(owners, starts, np.minimum(spans.size[owners] - starts, length))


def _falling(sizes: Ids, length: int) -> Ids:
    # NumPy sorts numbers of 16 bits in linear time.
    return (length - sizes).astype(np.min_scalar_type(length)).argsort(kind="stable")


def _best_fit(sizes: Ids, length: int) -> Ids:
    """Return a row for each size: the fullest that has room (the oldest on a tie), or a new one."""
    rows = np.empty(len(sizes), np.int64)
    if kernel is not None:
        kernel.best_fit(sizes, length, rows)
        return rows
    open_rows: list[tuple[int, int]] = []
    made = 0
    for item, size in enumerate(sizes.tolist()):
        if (at := bisect_left(open_rows, (size, 0))) < len(open_rows):
            room, row = open_rows.pop(at)
        else:
            room, row, made = length, made, made + 1
        rows[item] = row
        if room > size:
            insort(open_rows, (room - size, row))
    return rows


def _padded(parts: Spans, rows: Ids, length: int) -> BlockLayout:
    """Return the layout of parts that are sorted by row, adding padding to rows that have room."""
    firsts = np.append(0, np.flatnonzero(np.diff(rows)) + 1)
    room = length - np.add.reduceat(parts.size, firsts)
    before = np.append(0, np.cumsum(room > 0))
    firsts = np.append(firsts, len(rows)) + before
    segments: Segments = np.zeros(firsts[-1], SEGMENT)
    places, padding = np.arange(len(rows)) + before[rows], firsts[1:][room > 0] - 1
    for name, column in zip(("document", "source", "count", "size"), parts, strict=True):
        segments[name][places] = column
    segments["document"][padding], segments["size"][padding] = -1, room[room > 0]
    return firsts, segments
