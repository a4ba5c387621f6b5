"""Forwards attributes such as `labels` and `classes` from sources to a subset or a `Concat`.

Attributes are recognised by name, so a user's dataset needs no parent class. A new source should
use these names, or add its own to a list here.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle._warnings import warn
from ladle.orders.blocks import Stretches
from ladle.orders.per_sample import as_array
from ladle.sources.memory.dataset import Dataset
from ladle.sources.reader import Reader, Source, checked_ids
from ladle.sources.schema.whole_column import assembled

# These have an entry for each sample. `targets` is torchvision's name for the labels.
_PER_SAMPLE = ("labels", "targets", "lengths", "rates")
# Methods whose first argument is an id.
_BY_ID = ("path",)
_SHARED = ("classes", "class_to_idx", "rate")

NAMES = (*_PER_SAMPLE, *_BY_ID, *_SHARED)


def owner(source: Any, reader: Reader) -> Any:
    """Return the object that has a source's attributes. None for arrays, frames and tuples."""
    if isinstance(reader, Dataset):
        return reader.dataset
    return source if isinstance(source, Source) else None


def kept(whole: Any, name: str, in_whole: Callable[[Any], Ids], samples: int) -> Any:
    """Return an attribute of `whole` for a subset of that many `samples`.

    `in_whole` turns ids of the subset into those of `whole`.
    """
    value = getattr(whole, name)
    if name in _BY_ID and callable(value):
        return lambda index, *rest, **options: value(in_whole(index).tolist(), *rest, **options)
    if not _is_per_sample(whole, name, value):
        return value
    ids = in_whole(np.arange(samples))
    if hasattr(value, "shape"):
        return getattr(value, "iloc", value)[ids]
    return [value[index] for index in ids.tolist()]


def joined(owners: Sequence[Any], name: str, runs: Stretches) -> Any:
    """Return an attribute of concatenated sources. `runs` has the range of ids of each source."""
    try:
        values = [getattr(own, name) for own in owners]
    except AttributeError as error:
        problem = f"This Concat has no {name}, because one of its sources has none."
        raise AttributeError(problem) from error
    if name in _BY_ID and all(map(callable, values)):

        def by_id(index: int, *rest: Any, **options: Any) -> Any:
            number, own = runs.locate(checked_ids(index, runs.total).item())
            return values[number](own, *rest, **options)

        return by_id
    if all(_is_per_sample(own, name, value) for own, value in zip(owners, values, strict=True)):
        if all(hasattr(value, "shape") for value in values):
            return assembled([as_array(name, value) for value in values])
        return list(chain.from_iterable(values))
    for value in values[1:]:
        if not np.array_equal(value, values[0]):
            raise AttributeError(
                f"This Concat has no {name}, because its sources differ: {values[0]!r:.80} and "
                f"{value!r:.80}. Give them the same, or ask each source."
            )
    return values[0]


def _is_per_sample(source: Any, name: str, value: Any) -> bool:
    # A dataset may instead use `labels` for the names of its classes, or set it to None.
    return name in _PER_SAMPLE and hasattr(value, "__len__") and len(value) == len(source)


def warn_of_clashes(parts: Sequence[Reader]) -> None:
    """Warn if joined readers number their classes differently, or inferred other audio rates."""
    readers = [next(part.leaves()) for part in parts]
    rates = sorted({rate for reader in readers if (rate := getattr(reader, "rate", None))})
    if len(rates) > 1 and any(getattr(reader, "infers_rate", False) for reader in readers):
        warn(
            f"Audio at {rates[0]:,} Hz is joined with audio at {rates[-1]:,} Hz. Give each "
            "source the same rate=."
        )
    names: dict[int, str] = {}
    for reader in dict.fromkeys(readers):
        for label, name in enumerate(getattr(reader, "classes", None) or ()):
            # A folder without subfolders has the one class "".
            if name and names.setdefault(label, name) != name:
                warn(
                    f"Sources are joined in which the label {label} stands for {names[label]!r} "
                    f"and for {name!r}. Give each the same classes=, with the names of them all."
                )
                return
