"""Finds the tables within a source, however it wraps them."""

import copy
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

from ladle.sources.array import Array
from ladle.sources.base import Source
from ladle.sources.columns import Columns
from ladle.sources.concat import Concat
from ladle.sources.dataset import Dataset
from ladle.sources.forms import Fields, Formed, Forms, joined
from ladle.sources.subset import Subset


class _Known:
    """What has been found out about a source. Finding it takes a walk over all its columns."""

    def __init__(self, source: Source) -> None:
        self.datasets = _formatted(source)
        self.pads_by_column = _pads_by_column(source)
        self.formed: tuple[list[Any] | None, Forms] = (None, None)


_known: WeakKeyDictionary[Source, _Known] = WeakKeyDictionary()


def forms_of(source: Source) -> Forms:
    """Return the forms of a source's samples, with None for whatever is not from a table."""
    known = _known_of(source)
    # A Hugging Face dataset can be given a format or a transform at any moment.
    formats = [getattr(dataset, "format", None) for dataset in known.datasets]
    if formats != known.formed[0]:
        known.formed = formats, _forms(source)
    return known.formed[1]


def pads_by_column(source: Source) -> bool:
    """Tell whether a source has only tables and arrays of numbers, whose rows need no look."""
    return _known_of(source).pads_by_column


def _known_of(source: Source) -> _Known:
    return _known.get(source) or _known.setdefault(source, _Known(source))


def _formatted(source: Source) -> list[Any]:
    if isinstance(source, Dataset):
        return [source.dataset] if source._shortcut else []
    return [found for part in _parts(source) for found in _formatted(part)]


def _pads_by_column(source: Source) -> bool:
    if isinstance(source, Array):
        return source.array.dtype.kind in "biufcMm" and source.array.dtype.isnative
    if isinstance(source, Formed):
        # A dataset's format may change while it is read.
        return not isinstance(source, Dataset)
    return bool(parts := _parts(source)) and all(map(_pads_by_column, parts))


def keeping_offsets(source: Source) -> Source:
    """Return a copy of a source that gathers each ragged column as a `Ragged`."""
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


def _forms(source: Source) -> Forms:
    if isinstance(source, Formed):
        return source._batch_forms()
    if isinstance(source, Subset):
        return _forms(source._whole)
    if isinstance(source, Concat):
        return reduce(joined, map(_forms, source._parts)) if source._parts else None
    if isinstance(source, Columns):
        forms = dict(zip(source._names, map(_forms, source._columns), strict=True))
        return Fields(forms) if any(forms.values()) else None
    return None
