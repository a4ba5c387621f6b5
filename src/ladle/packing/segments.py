"""Describes packed rows as segments, and writes their values.

A *segment* is the part of one document that lies in one row, or a row's padding. A row's segments
fill it exactly. `kernel/pack.h` has faster versions of these functions.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._native import kernel

# A segment is `count` stored values from `source` on, counted through all the shards. Its `size` is
# one more if an end-of-document token follows them. Padding has the document -1, and no values.
SEGMENT = np.dtype([("document", "i8"), ("source", "i8"), ("count", "i4"), ("size", "i4")])
Segments = NDArray[np.void]
# A pair: the index of each row's first segment, followed by the total; and the block's segments.
BlockLayout = tuple[Ids, Segments]

IGNORED = -100
# Values at most `_GAP` apart are fetched in one read, which spans up to about `_RUN` values.
_GAP, _RUN = 2**16, 2**22


def segments_of(rows: Ids, block_starts: Ids, layouts: Mapping[int, BlockLayout]) -> Segments:
    """Return the segments of some rows, end to end."""
    if kernel is not None:
        found = kernel.row_segments(np.ascontiguousarray(rows, np.int64), block_starts, layouts)
        return np.frombuffer(found, SEGMENT)
    blocks, parts = block_starts.searchsorted(rows, "right") - 1, [np.empty(0, SEGMENT)]
    for block, row in zip(blocks.tolist(), (rows - block_starts[blocks]).tolist(), strict=True):
        firsts, segments = layouts[block]
        parts.append(segments[firsts[row] : firsts[row + 1]])
    return np.concatenate(parts)


def places_of(segments: Segments) -> Ids:
    """Return where each segment starts, counted through all the rows."""
    places: Ids = np.cumsum(segments["size"], dtype=np.int64) - segments["size"]
    return places


def spanned(starts: Ids, lengths: NDArray[Any]) -> Ids:
    """Return `range(start, start + length)` for each pair, concatenated."""
    shifts = starts - (np.cumsum(lengths, dtype=np.int64) - lengths)
    numbers: Ids = np.repeat(shifts, lengths) + np.arange(lengths.sum())
    return numbers


def write_values(
    segments: Segments,
    shard_starts: Ids,
    read: Callable[[int, int, int], NDArray[Any]],
    out: NDArray[Any],
    closing: int,
    padding: int,
) -> None:
    """Fill a flat array with the segments' values. `read(shard, start, stop)` gives stored ones."""
    places, sizes, counts = places_of(segments), segments["size"], segments["count"]
    rest = np.where(segments["document"] < 0, padding, closing)
    out[spanned(places + counts, sizes - counts)] = np.repeat(rest, sizes - counts)
    stored = np.flatnonzero(counts)
    stored = stored[segments["source"][stored].argsort()]
    sources, counts, places = segments["source"][stored], counts[stored], places[stored]
    shards = shard_starts.searchsorted(sources, "right") - 1
    stretches = (sources - sources[:1]) // _RUN
    apart = (
        (np.diff(shards) > 0) | (np.diff(stretches) > 0) | (np.diff(sources) > counts[:-1] + _GAP)
    )
    cuts = [0, *(np.flatnonzero(apart) + 1).tolist(), len(stored)]
    for low, high in pairwise(cuts if len(stored) else ()):
        shard, lengths = int(shards[low]), counts[low:high]
        own = sources[low:high] - shard_starts[shard]
        values = read(shard, int(own[0]), int((own + lengths).max()))
        out[spanned(places[low:high], lengths)] = values[spanned(own - own[0], lengths)]


def write_marks(segments: Segments, out: Ids) -> None:
    """Given the tokens in `out[0]`, write labels, positions and document ids to `out[1:]`."""
    tokens, labels, positions, documents = out
    sizes = segments["size"]
    documents[:] = np.repeat(segments["document"], sizes)
    positions[:] = spanned(np.zeros(len(sizes), np.int64), sizes)
    labels[:] = np.where((positions == 0) | (documents < 0), IGNORED, tokens)
