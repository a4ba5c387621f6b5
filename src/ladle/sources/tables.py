"""Finds the tables within a source, however it wraps them."""

import copy
from functools import reduce

from ladle.sources.array import Array
from ladle.sources.base import Source
from ladle.sources.columns import Columns
from ladle.sources.concat import Concat
from ladle.sources.dataset import Dataset
from ladle.sources.forms import Fields, Formed, Forms, joined
from ladle.sources.subset import Subset


def changeable(source: Source) -> list[Dataset]:
    """Return the datasets whose forms can change, because they may be given another format."""
    if isinstance(source, Dataset):
        return [source] if source._shortcut else []
    return [found for part in _parts(source) for found in changeable(part)]


def pads_by_column(source: Source) -> bool:
    """Tell whether a source has only tables and arrays of numbers, whose rows need no look."""
    if isinstance(source, Array):
        return source.array.dtype.kind in "biufcMm" and source.array.dtype.isnative
    if isinstance(source, Formed):
        # A dataset's format may change while it is read.
        return not isinstance(source, Dataset)
    return bool(parts := _parts(source)) and all(map(pads_by_column, parts))


def keeping_offsets(source: Source) -> Source:
    """Return a copy of such a source that gathers each ragged column as a `Ragged`."""
    source = copy.copy(source)
    parts = list(map(keeping_offsets, _parts(source)))
    if isinstance(source, Formed):
        source._keeps_offsets = True
    elif isinstance(source, Subset):
        (source._whole,) = parts
    elif isinstance(source, Concat):
        source._parts = parts
    elif isinstance(source, Columns):
        source._columns = parts
    return source


def _parts(source: Source) -> list[Source]:
    if isinstance(source, Subset):
        return [source._whole]
    if isinstance(source, Concat):
        return source._parts
    return source._columns if isinstance(source, Columns) else []


def forms_of(source: Source) -> Forms:
    """Return the forms of a source's samples, with None for whatever is not from a table."""
    if isinstance(source, Formed):
        return source._batch_forms()
    if isinstance(source, Subset):
        return forms_of(source._whole)
    if isinstance(source, Concat):
        return reduce(joined, map(forms_of, source._parts)) if source._parts else None
    if isinstance(source, Columns):
        forms = dict(zip(source._names, map(forms_of, source._columns), strict=True))
        return Fields(forms) if any(forms.values()) else None
    return None
