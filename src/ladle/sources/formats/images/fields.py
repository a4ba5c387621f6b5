"""Finds the pictures, masks and boxes among the fields of a sample or a batch.

A picture is any image that is not a mask. The rules are in docs/guides/data/image-augmentation.md.
"""

import itertools
import re
from collections.abc import Callable, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ladle import _trees
from ladle._trees import MAX_DEPTH, TooDeep

_PICTURE_WORDS = {"image", "images", "img", "imgs", "jpg", "jpeg", "photo", "pixels"}
_MASK_WORDS = {
    *("mask", "masks", "seg", "segmentation", "segmentations", "annotation", "annotations"),
    *("label", "labels", "target", "targets", "depth", "trimap"),
}
_BOX_WORDS = {"box", "boxes", "bbox", "bboxes"}
_SCALARS = frozenset({int, float, bool, str, np.int32, np.int64, np.float32, np.float64})
_LEAVES = _SCALARS | {np.ndarray, bytes, type(None)}
_MOST_UNNAMED_FIELDS = 4


class Role(Enum):
    """The kind of field that a name suggests.

    `OF_PICTURE` is a name that contains a word for a picture but does not end in it, such as
    "image_left" or "image_id".
    """

    UNNAMED, OTHER, PICTURE, OF_PICTURE, MASK, BOXES = range(6)


class Field(NamedTuple):
    """A value in a sample. Its name is made of the keys that lead to it."""

    name: str
    value: Any


def fields_of(sample: Any, is_value: Callable[[Any], bool] | None = None) -> list[Field]:
    """Flatten a sample into its fields. A container for which `is_value` is true stays whole."""
    found: list[Field] = []
    _collect(sample, "", 0, found, is_value)
    return found


def with_values(sample: Any, new: Mapping[int, Any]) -> Any:
    """Rebuild a sample with some values replaced. The keys of `new` are indexes in `fields_of`."""
    places = itertools.count()

    def rebuilt(node: Any, name: str) -> Any:
        if (keys := _keys(node, name)) is None:
            return new.get(next(places), node)
        children = zip(_trees.children(node, keys), _names(node, keys, name), strict=True)
        return _trees.rebuild(node, keys, list(itertools.starmap(rebuilt, children)))

    return rebuilt(sample, "")


def lone_value(sample: Any) -> Any:
    """Return `image` for a tuple like `(image, scalar, ...)`, and any other sample unchanged.

    Such tuples are the most common samples, and need no search for masks and boxes.
    """
    if type(sample) is tuple and sample and _SCALARS.issuperset(map(type, sample[1:])):
        return sample[0]
    return sample


def with_lone_value(sample: Any, value: Any) -> Any:
    return (value, *sample[1:]) if type(sample) is tuple else value


def is_file_record(value: Any) -> bool:
    """Tell whether `value` is a dict of "bytes" and "path", as Hugging Face stores a file."""
    return isinstance(value, dict) and len(value) == 2 and "bytes" in value and "path" in value


@lru_cache(1024)
def role_of(name: str) -> Role:
    if not name:
        return Role.UNNAMED
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]
    if words[-1] in _BOX_WORDS:
        return Role.BOXES
    if not _MASK_WORDS.isdisjoint(words) and words[-2:] != ["target", "image"]:
        return Role.OTHER if "attention" in words else Role.MASK
    if words[-1] in _PICTURE_WORDS or words[-2:] in (["image", "encoded"], ["pixel", "values"]):
        return Role.PICTURE
    return Role.OTHER if _PICTURE_WORDS.isdisjoint(words) else Role.OF_PICTURE


def pictures_among(names: Mapping[int, str], size_of: Callable[[int], Any]) -> list[int]:
    """Choose the pictures among a sample's images. `names` maps each image's index to its name."""
    if len(names) == 1:
        return list(names)
    roles = {place: role_of(name) for place, name in names.items()}
    sure = [place for place, role in roles.items() if role is Role.PICTURE]
    likely = [place for place, role in roles.items() if role is Role.OF_PICTURE]
    if sure or likely:
        return sure + [one for one in likely if size_of(one) == size_of((sure or likely)[0])]
    return [next((place for place, role in roles.items() if role is not Role.MASK), min(roles))]


def _collect(node: Any, name: str, depth: int, found: list[Field], is_value: Any) -> None:
    if (is_value and is_value(node)) or (keys := _keys(node, name)) is None:
        found.append(Field(name, node))
        return
    if depth >= MAX_DEPTH:
        raise TooDeep.of()
    for child, own in zip(_trees.children(node, keys), _names(node, keys, name), strict=True):
        _collect(child, own, depth + 1, found, is_value)


def _keys(node: Any, name: str) -> Any:
    """Return the keys of a container, or None for a value."""
    if type(node) in _LEAVES:
        return None
    if not isinstance(node, (list, tuple)):
        return None if is_file_record(node) else _trees.labels(node)
    if name and role_of(name) is Role.BOXES:
        return None
    if isinstance(node, list):
        # A list of numbers is one value, at any depth. `[3, image]` is a pair of fields.
        first: Any = node
        for _ in range(MAX_DEPTH):
            if not isinstance(first, (list, tuple)) or not first:
                break
            first = first[0]
        short = 0 < len(node) <= _MOST_UNNAMED_FIELDS and first is node[0]
        if not node or (isinstance(first, (int, float, np.number)) and not short):
            return None
    return range(len(node))


def _names(node: Any, keys: Any, name: str) -> list[str]:
    if type(node) is tuple:
        # In {"image": (pixels, mask)}, the name is that of the first alone.
        rest = "" if role_of(name) is Role.PICTURE else name
        return [name, *[rest] * (len(node) - 1)][: len(node)]
    if isinstance(node, list):
        return [name] * len(node)
    return [f"{name}.{key}" if name else str(key) for key in getattr(node, "_fields", keys)]
