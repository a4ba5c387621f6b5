"""The default collation, which turns a list of samples into a batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._casts import Loss, exact_array, stacked, unmasked, whole_numbers
from ladle._errors import SampleError
from ladle._trees import MAX_DEPTH, TooDeep
from ladle.fetch.copying import private_copy, too_deep
from ladle.fetch.samples.on_error import filled, with_repair

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
MOST_AXES = 63  # NumPy has 64, and one is for the rows
_NUMERIC = (*_NUMBERS, np.ndarray)
# NumPy may change the values of these scalars, even when all rows have the same class.
_CHANGEABLE = (int, np.datetime64, np.timedelta64, np.flexible)

# While a loader runs a `collate`, this collects warnings by topic for the loader to issue. If
# workers issued them, each would print its own, perhaps on another machine.
pending_warnings: ContextVar[dict[str, str] | None] = ContextVar("pending_warnings", default=None)
PADDED_LABELS = "padded labels"


class OwnCollate:
    """The base of Ladle's own collators. They put rows on the first axis, and modify no sample."""


def collate(values: Sequence[Any], ids: Sequence[int], path: str = "sample", depth: int = 0) -> Any:
    """Stack numbers and arrays, put other values in lists, and keep the containers around them.

    Values never change: if no single dtype can hold them all exactly, this raises. `ids` and `path`
    name the samples and the field in errors. `depth` counts the containers around the field.
    """
    try:
        return _collate(values, ids, path, depth)
    except TooDeep:
        raise TooDeep.of(ids[next(too_deep(values, depth), 0)]) from None


def collate_rows(samples: list[Any], ids: Sequence[int]) -> Any:
    """Collate a batch: repeat its samples to the length of `ids`, and repair failed rows."""
    samples, repair = filled(samples, ids)
    return with_repair(collate(samples, repair.ids if repair else ids), repair)


def as_array(value: Any) -> NDArray[Any] | None:
    """Return a number, a list of numbers or a tensor as an array, and anything else as None.

    Raises a ValueError or a TypeError if a value would change, or a mask be lost.
    """
    if isinstance(value, _NUMBERS):
        return np.asarray(value)
    if isinstance(value, np.ndarray):
        return unmasked(value)
    if isinstance(value, list):
        first, depth = value, 0
        while isinstance(first, list) and first and depth < MAX_DEPTH:
            first, depth = first[0], depth + 1
        if not isinstance(first, _NUMBERS):
            return None
        if depth > MOST_AXES:
            raise Loss(
                f"Its numbers have {depth} axes, and the limit is {MOST_AXES}. Flatten them."
            )
        try:
            array = exact_array(value)
        except Loss:
            raise
        except (TypeError, ValueError):
            return None
        if array.dtype.kind in "biufc":
            return array
        # A whole number beyond 64 bits makes an array of objects.
        numeric = array.dtype.hasobject and all(isinstance(one, _NUMBERS) for one in array.flat)
        return array if numeric else None
    return backends.to_numpy(value) if backends.is_tensor(value) else None


def is_vector(value: list[Any]) -> bool:
    """Tell whether a list holds only numbers, even if no single dtype can hold them all."""
    try:
        return as_array(value) is not None
    except Loss:
        return True


def _collate(values: Sequence[Any], ids: Sequence[int], path: str, depth: int) -> Any:
    first = values[0]
    kinds = set(map(type, values))
    if len(kinds) == 1:
        if type(first) is int:
            return whole_numbers(values)
        if isinstance(first, _CHANGEABLE) and type(first) is not bool:
            return _checked(exact_array, list(values), ids, path)
        if isinstance(first, (*_NUMBERS, np.generic)):
            return np.array(values)
        if isinstance(first, (str, bytes)):
            return list(values)
        if type(first) is np.ndarray:
            return _stack(values, ids, path)
    names = range(len(first)) if _is_structure(first) else _trees.labels(first)
    if names is not None:
        return _collate_fields(values, ids, path, names, depth)
    arrays = []
    for index, value in zip(ids, values, strict=True):
        try:
            arrays.append(as_array(value))
        except (TypeError, ValueError) as error:
            raise _refusal(index, path, error) from error
    stackable = [array is not None for array in arrays]
    if all(stackable):
        return _stack(arrays, ids, path)
    if any(stackable):
        raise _mismatch(values, ids, path, stackable.index(not stackable[0]))
    if any(map(_trees.is_sparse, kinds)) and (rows := _sparse(values, ids, path)) is not None:
        return rows
    for row, value in enumerate(values):
        if _trees.labels(value) is not None or _is_structure(value):
            raise _mismatch(values, ids, path, row)
    return [private_copy(value, depth) for value in values]


def _is_structure(value: Any) -> bool:
    """Tell whether a list holds fields, like `[image, label]`, and is not a vector or words."""
    return isinstance(value, list) and not is_vector(value) and _holds_numbers(value, 0)


def _holds_numbers(node: Any, depth: int) -> bool:
    if not isinstance(node, list):
        names = _trees.labels(node)
        if names is None:
            return isinstance(node, _NUMERIC) or backends.is_tensor(node)
        node = _trees.children(node, names)
    if depth >= MAX_DEPTH:
        raise TooDeep.of()
    return any(map(_holds_numbers, node, repeat(depth + 1)))


def _stack(arrays: Sequence[Any], ids: Sequence[int], path: str) -> Any:
    shape, dtype = arrays[0].shape, arrays[0].dtype
    alike = not dtype.hasobject
    for row, array in enumerate(arrays):
        if array.shape != shape:
            raise _mismatch(arrays, ids, path, row)
        if array.dtype is not dtype and array.dtype != dtype:
            alike = False
    # `result_type` gives the native byte order, which NumPy would leave out for a single row.
    return (
        np.array(arrays, np.result_type(dtype)) if alike else _checked(stacked, arrays, ids, path)
    )


def _sparse(values: Sequence[Any], ids: Sequence[int], path: str) -> Any:
    """Stack the rows of a sparse source. Return None for other SciPy objects, which are listed."""
    from ladle.sources.memory import sparse

    if not sparse.has_rows(values):
        return None
    for row, value in enumerate(values):
        if not _trees.is_sparse(type(value)) or value.shape != (1, values[0].shape[-1]):
            raise _mismatch(values, ids, path, row)
    try:
        return sparse.concatenate(values)
    except Loss as loss:
        raise _refusal(ids[loss.part], path, loss) from None


def _checked(join: Callable[[Any], Any], rows: Any, ids: Sequence[int], path: str) -> Any:
    try:
        return join(rows)
    except Loss as loss:
        raise _refusal(ids[loss.row], path, loss) from None


def _refusal(index: int, path: str, error: Exception) -> SampleError:
    return SampleError(f"In sample {index}, {path} cannot be batched. {error}", index)


def _collate_fields(
    values: Sequence[Any], ids: Sequence[int], path: str, names: Sequence[Any], depth: int
) -> Any:
    if depth >= MAX_DEPTH:
        raise TooDeep.of()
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
        _collate(column, ids, path + _trees.accessor(first, name), depth + 1)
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
    if _trees.is_sparse(type(value)):
        return f"a sparse matrix of shape {value.shape}"
    with suppress(AttributeError, RuntimeError):  # A nested tensor of torch raises the second.
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"of type {type(value).__name__}"
