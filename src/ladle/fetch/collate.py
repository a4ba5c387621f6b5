"""The default way from a list of samples to a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._errors import SampleError
from ladle.fetch.ownership import private_copy
from ladle.fetch.repair import filled, marked

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_NUMERIC = (*_NUMBERS, np.ndarray)


def collate(values: Sequence[Any], ids: Sequence[int], path: str = "sample") -> Any:
    """Stack numbers and arrays, list all else, and keep the structure around them.

    `ids` and `path` say, in an error, which samples and which field `values` are.
    """
    first = values[0]
    kinds = set(map(type, values))
    if len(kinds) == 1:
        if type(first) is int:
            return _integers(values)
        if isinstance(first, (*_NUMBERS, np.generic)):
            return np.array(values)
        if isinstance(first, (str, bytes)):
            return list(values)
        if type(first) is np.ndarray:
            return _stack(values, ids, path)
    names = range(len(first)) if _is_structure(first) else _trees.labels(first)
    if names is not None:
        return _collate_fields(values, ids, path, names)
    arrays = []
    for index, value in zip(ids, values, strict=True):
        try:
            arrays.append(as_array(value))
        except (TypeError, ValueError) as error:
            raise SampleError(
                f"In sample {index}, {path} cannot be batched. {error}", index
            ) from error
    stackable = [array is not None for array in arrays]
    if all(stackable):
        return _stack(arrays, ids, path)
    if any(stackable):
        raise _mismatch(values, ids, path, stackable.index(not stackable[0]))
    for row, value in enumerate(values):
        if _trees.labels(value) is not None or _is_structure(value):
            raise _mismatch(values, ids, path, row)
    return [private_copy(value) for value in values]


def collate_rows(samples: list[Any], ids: Sequence[int]) -> Any:
    """Collate a batch, with its samples repeated to the length of `ids` and failures dealt with."""
    samples, repair = filled(samples, ids)
    return marked(collate(samples, repair.ids if repair else ids), repair)


def as_array(value: Any) -> NDArray[Any] | None:
    """Return a number, a list of numbers or a tensor as an array, and anything else as None."""
    if isinstance(value, _NUMERIC):
        return np.asarray(value)
    if isinstance(value, list):
        first = value
        while isinstance(first, list) and first:
            first = first[0]
        if not isinstance(first, _NUMBERS):
            return None
        try:
            array = np.array(value)
        except ValueError:
            return None
        return array if array.dtype.kind in "biufc" else None
    return backends.to_numpy(value) if backends.is_tensor(value) else None


def _is_structure(value: Any) -> bool:
    """Tell a list of fields, like `[image, label]`, from a vector or a list of words."""
    return isinstance(value, list) and as_array(value) is None and _holds_numbers(value)


def _holds_numbers(node: Any) -> bool:
    return any(
        any(map(_holds_numbers, leaf))
        if isinstance(leaf, list)
        else isinstance(leaf, _NUMERIC) or backends.is_tensor(leaf)
        for leaf in _trees.leaves(node)
    )


def _integers(values: Sequence[int]) -> NDArray[Any]:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        # Left to choose, NumPy might round them to floats.
        return np.array(values, np.uint64 if min(values) >= 0 and max(values) < 2**64 else object)


def _stack(arrays: Sequence[Any], ids: Sequence[int], path: str) -> NDArray[Any]:
    shape = arrays[0].shape
    for row, array in enumerate(arrays):
        if array.shape != shape:
            raise _mismatch(arrays, ids, path, row)
    return np.array(arrays)


def _collate_fields(
    values: Sequence[Any], ids: Sequence[int], path: str, names: Sequence[Any]
) -> Any:
    first = values[0]
    columns: Any
    if isinstance(first, (tuple, list)):
        for row, value in enumerate(values):
            if not isinstance(value, (tuple, list)) or len(value) != len(first):
                raise _mismatch(values, ids, path, row)
        columns = zip(*values, strict=True)
    elif isinstance(first, Mapping):
        for row, value in enumerate(values):
            if not isinstance(value, (dict, Mapping)) or value.keys() != first.keys():
                raise _mismatch(values, ids, path, row)
        columns = ([value[name] for value in values] for name in names)
    else:
        for row, value in enumerate(values):
            if type(value) is not type(first):
                raise _mismatch(values, ids, path, row)
        columns = ([getattr(value, name) for value in values] for name in names)
    fields = [
        collate(column, ids, path + _trees.accessor(first, name))
        for name, column in zip(names, columns, strict=True)
    ]
    return _trees.rebuild(first, names, fields)


def _mismatch(values: Sequence[Any], ids: Sequence[int], path: str, row: int) -> SampleError:
    return SampleError(
        f"Rows do not stack: {path} is {_describe(values[0])} in sample {ids[0]}, and "
        f"{_describe(values[row])} in sample {ids[row]}. Make them alike in `prepare`, or pass "
        "a `collate` that pads them.",
        ids[row],
    )


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"of type {type(value).__name__}"
