"""Finds the samples that two sources share because `split` or `subset` made both from one source.

A sample's *origin* is its number in that common source. Samples with equal origins are the same.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.orders.blocks import Stretches
from ladle.orders.drawing import NO_ORIGIN
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.combine.subset import SubsetReader
from ladle.sources.memory.array import Array
from ladle.sources.memory.columns import Columns
from ladle.sources.memory.dataset import Dataset
from ladle.sources.reader import Reader, fingerprint

# Maps ids of any shape to their origins. It is pickled with a loader, so it must not be a closure.
Trace = Callable[[Ids], Ids]
MOST_LISTED = 100_000_000


class Origins(NamedTuple):
    """The origins of a loader's rows, and of the samples that are drawn from.

    `of_samples` is None if each sample's origin equals its id.
    """

    of_rows: Trace
    of_samples: Ids | None


def origins(rows: Reader, source: Reader) -> Origins | None:
    """Return the origins of both sources' samples, or None if the sources are unrelated."""
    if rows is source:
        return Origins(np.asarray, None)
    ours, theirs = ({_identity(one) for one in _within(own)} for own in (rows, source))
    shared, offsets = ours & theirs, dict[Hashable, range]()
    if not shared and _equal(_whole(rows), whole := _whole(source)):
        shared = {_identity(_whole(rows)), _identity(whole)}
        offsets = dict.fromkeys(shared, range(len(whole)))
    # The source comes first, so that it is numbered from 0.
    of_samples, of_rows = (_trace(own, shared, offsets) for own in (source, rows))
    if of_rows is None or of_samples is None:
        return None
    if not isinstance(source, SubsetReader) and _identity(source) in shared:
        return Origins(of_rows, None)
    if len(source) > MOST_LISTED:
        raise ValueError(
            f"To find the rows in a part of {len(source):,} samples, Draws would list them all, "
            f"and the limit is {MOST_LISTED:,}. Draw from the whole, or from a smaller part."
        )
    return Origins(of_rows, of_samples(np.arange(len(source))))


def ids_in(whole: Reader, part: Reader) -> Ids | None:
    """Return the id in `whole` of each sample of `part`, or None if it lacks any."""
    if (found := origins(part, whole)) is None:
        return None
    wanted = found.of_rows(np.arange(len(part)))
    if found.of_samples is None:
        return wanted if (wanted < len(whole)).all() else None
    turn = found.of_samples.argsort(kind="stable")
    ids = turn[np.minimum(found.of_samples.searchsorted(wanted, sorter=turn), len(turn) - 1)]
    return ids if ((found.of_samples[ids] == wanted) & (wanted != NO_ORIGIN)).all() else None


def wholes(reader: Reader) -> list[Reader]:
    """Return the sources that a reader's splits and subsets were taken from, the nearest first."""
    return [one.whole for one in _within(reader) if isinstance(one, SubsetReader)]


def _within(reader: Reader) -> Iterator[Reader]:
    yield reader
    if isinstance(reader, (SubsetReader, Columns, ConcatReader)):
        for child in reader.children:
            yield from _within(child)


def _whole(reader: Reader) -> Reader:
    while isinstance(reader, SubsetReader):
        reader = reader.whole
    return reader


def _identity(reader: Reader) -> Hashable:
    """Return a key that is equal for all readers of one dataset. A dataset may have several."""
    if isinstance(reader, Array):
        array = reader.array
        return array.ctypes.data, array.shape, array.strides, array.dtype
    if isinstance(reader, (Columns, ConcatReader)):
        return isinstance(reader, Columns), *map(_identity, reader.children)
    return id(reader.dataset if isinstance(reader, Dataset) else reader)


def _equal(one: Reader, other: Reader) -> bool:
    """Compare by content, for a frame whose columns were converted twice, or files opened twice."""
    if type(one) is not type(other) or len(one) != len(other):
        return False
    from ladle.fetch.cache.key import content_key
    from ladle.fetch.cache.walk import UnknownContentError

    try:
        alike = fingerprint(one) == fingerprint(other)
        return alike and content_key(one, os.devnull) == content_key(other, os.devnull)
    except UnknownContentError:
        return False


def _trace(reader: Reader, shared: set[Hashable], offsets: dict[Hashable, range]) -> Trace | None:
    """Follow a reader down to the `shared` ones, each of which gets a range of origins."""
    if isinstance(reader, SubsetReader):
        inner = _trace(reader.whole, shared, offsets)
        return inner and partial(_of_subset, reader, inner)
    if (identity := _identity(reader)) in shared:
        if identity not in offsets:
            end = next(reversed(offsets.values()), range(0)).stop
            offsets[identity] = range(end, end + len(reader))
        return partial(np.add, offsets[identity].start)
    if not isinstance(reader, (Columns, ConcatReader)):
        return None
    traces = [_trace(child, shared, offsets) for child in reader.children]
    if not any(traces):
        return None
    if isinstance(reader, ConcatReader):
        return partial(_of_concat, reader.runs, traces)
    return partial(_of_columns, list(filter(None, traces)))


def _of_subset(reader: SubsetReader, whole: Trace, ids: Ids) -> Ids:
    return whole(reader.whole_ids(ids.ravel()).reshape(ids.shape))


def _of_columns(columns: Sequence[Trace], ids: Ids) -> Ids:
    # Take the lowest origin, so that two sources agree even if their columns are in another order.
    return reduce(np.minimum, (column(ids) for column in columns))


def _of_concat(runs: Stretches, parts: Sequence[Trace | None], ids: Ids) -> Ids:
    found = np.full(ids.size, NO_ORIGIN)
    for number, rows, own in runs.divide(ids.ravel()):
        if (part := parts[number]) is not None:
            found[rows] = part(own)
    return found.reshape(ids.shape)
