"""Resolves arguments such as `lengths="tokens"` to an array with a value for each sample.

Such an argument names a column or an attribute, or has one entry for each source of a mix.
"""

from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.orders import per_sample
from ladle.orders.spec import Lookup
from ladle.sources.combine import attributes
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.combine.mix import MixSpec
from ladle.sources.combine.subset import SubsetReader
from ladle.sources.memory.columns import Columns
from ladle.sources.memory.dataset import Dataset
from ladle.sources.memory.named_columns import column_of, lengths_of
from ladle.sources.reader import Reader
from ladle.sources.schema.whole_column import MissingColumn, assembled


def looked_up(lookup: Lookup, source: Reader, mix: MixSpec | None) -> NDArray[Any]:
    """Return a value for each sample of a loader's source. A mix supports only lengths."""
    if mix is not None:
        labels = [f"lengths[{key!r}]" for key in mix.names or range(len(mix.parts))]
        return np.concatenate(list(map(_lengths, labels, _by_source(lookup.given, mix), mix.parts)))
    if not isinstance(lookup.given, str):
        raise ValueError(
            f"lengths has {len(lookup.given)} entries that are no numbers, as for the sources of a "
            "Mix, and the source is no Mix. Give one number for each sample, or a column's name."
        )
    return values_named(source, lookup.given, as_lengths=lookup.as_lengths)


def values_named(reader: Reader, name: str, *, as_lengths: bool = False) -> NDArray[Any]:
    """Return a column, or else an attribute such as the `lengths` or `labels` of the source."""
    try:
        return (lengths_of if as_lengths else column_of)(reader, name)
    except MissingColumn:
        if name not in attributes.NAMES or (values := _own(reader, name, as_lengths)) is None:
            raise
        return values


def _own(reader: Reader, name: str, as_lengths: bool) -> NDArray[Any] | None:
    """Return an attribute that has an entry for each sample, through any wrappers."""
    if isinstance(reader, SubsetReader):
        return values_named(reader.whole, name, as_lengths=as_lengths)[reader.ids]
    if isinstance(reader, ConcatReader):
        return assembled(
            [values_named(own, name, as_lengths=as_lengths) for own in reader.children]
        )
    if isinstance(reader, Columns):
        for column in reader.children:
            with suppress(MissingColumn):
                return values_named(column, name, as_lengths=as_lengths)
    values = getattr(reader.dataset if isinstance(reader, Dataset) else reader, name, None)
    if not isinstance(values, Sized) or len(values) != len(reader):
        return None
    return per_sample.as_array(name, values)


def _by_source(given: Any, mix: MixSpec) -> list[Any]:
    count = len(mix.parts)
    if isinstance(given, str):
        return [given] * count
    if not isinstance(given, Mapping):
        if len(given) != count:
            raise ValueError(
                f"lengths is for {len(given)} sources, and the Mix has {count}. Give an array or "
                "a column's name for each."
            )
        return list(given)
    if mix.names is None:
        raise TypeError(
            "lengths is a dict, and the sources of the Mix have no names. Give both as lists, or "
            "both as dicts."
        )
    if missing := [name for name in mix.names if name not in given]:
        raise ValueError(
            f"lengths lacks {missing}. Give an array or a column's name for each of "
            f"{list(mix.names)}."
        )
    return [given[name] for name in mix.names]


def _lengths(label: str, given: Any, part: Reader) -> NDArray[Any]:
    if isinstance(given, str):
        try:
            given = values_named(part, given, as_lengths=True)
        except MissingColumn as error:
            raise MissingColumn(f"{label} cannot be looked up. {error}") from None
    lengths = per_sample.numbers(label, given, least=0, whole=True)
    per_sample.check_count(label, len(lengths), len(part))
    return lengths.astype(np.int64, copy=False)
