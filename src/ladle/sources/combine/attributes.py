"""Lets a subset keep such attributes of its whole source as `labels`, `classes` and `path`.

They are known by their names, so a user's dataset takes part with no parent class. A new source
joins by using these names, or by adding its own to a list here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._keys import Ids

# With an entry for each sample. `targets` is torchvision's name for the labels.
_PER_SAMPLE = ("labels", "targets", "lengths", "rates")
# Methods whose first argument is an id.
_BY_ID = ("path",)
_SHARED = ("classes", "class_to_idx", "rate")

NAMES = (*_PER_SAMPLE, *_BY_ID, *_SHARED)


def kept(whole: Any, name: str, in_whole: Callable[[Any], Ids], samples: int) -> Any:
    """Return an attribute of `whole` for a subset of that many `samples`.

    `in_whole` turns ids of the subset into those of `whole`.
    """
    value = getattr(whole, name)
    if name in _BY_ID and callable(value):
        return lambda index, *rest, **options: value(in_whole(index).tolist(), *rest, **options)
    # A dataset may also use `labels` for the names of its classes, or set it to None.
    if name not in _PER_SAMPLE or not hasattr(value, "__len__") or len(value) != len(whole):
        return value
    ids = in_whole(np.arange(samples))
    if hasattr(value, "shape"):
        return getattr(value, "iloc", value)[ids]
    return [value[index] for index in ids.tolist()]
