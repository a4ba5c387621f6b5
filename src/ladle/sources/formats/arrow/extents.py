"""Finds where each column lies in a record batch, so that only wanted columns are fetched."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ladle._keys import Ids
from ladle.sources.formats.arrow.messages import Message, buffers_of
from ladle.sources.schema.arrow_types import arrow

# Ranges with fewer bytes between them are fetched in one request.
GAP_BYTES = 2**16


def extents_of(batch: Message, kinds: Sequence[Any]) -> list[tuple[int, int]]:
    """Return the byte ranges of an undamaged batch: its header first, and then each column."""
    body, (buffers, variadic) = batch.start + len(batch.header), buffers_of(batch)
    extra = iter(variadic)
    counts = [_count(kind, extra) for kind in kinds]
    if sum(counts) != len(buffers):  # as in the unions of an early version
        return [(batch.start, batch.stop)] * (1 + len(kinds))
    extents, waiting = [(batch.start, body)], iter(buffers)
    for count in counts:
        ends = [end for at, size in islice(waiting, count) if size for end in (at, at + size)]
        extents.append((body + min(ends, default=0), body + max(ends, default=0)))
    return extents


def _count(kind: Any, variadic: Iterator[int]) -> int:
    """Count the buffers that a batch lists for a type. A view takes a number from `variadic`."""
    types, kind = arrow().types, getattr(kind, "storage_type", kind)
    count: int = kind.num_buffers
    if types.is_null(kind) or types.is_union(kind) or types.is_run_end_encoded(kind):
        count -= 1  # They have no validity bits.
    if types.is_string_view(kind) or types.is_binary_view(kind):
        count += next(variadic, 0)
    return count + sum(_count(kind.field(at).type, variadic) for at in range(kind.num_fields))


def requests(ranges: Ids) -> list[tuple[int, int]]:
    """Join the `(start, stop)` ranges that lie close together."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges.tolist()):
        if joined and start - joined[-1][1] < GAP_BYTES:
            start, end = joined.pop()
            stop = max(stop, end)
        joined.append((start, stop))
    return joined
