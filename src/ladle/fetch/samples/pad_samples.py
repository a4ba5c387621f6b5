"""Pads a list of samples, field by field."""

import numbers
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._casts import Loss, exact_array, exact_type, unmasked
from ladle._errors import SampleError
from ladle.fetch.samples.collate_by_form import applying, arrays_of, collate_by_form, completed
from ladle.fetch.samples.pad_rule import Padded, Rule, Sizes, fields_of
from ladle.sources.schema.forms import Fields, Form, Forms


def pad_samples(rows: Sequence[Any], forms: Forms, rule: Rule, padded: Padded) -> Any:
    """Collate one field or a container of them, and note each padded one in `padded`.

    For the rows of a table, `forms` say which fields are sequences.
    """
    forms = applying(forms, rows)
    rows = completed(forms, rows) if isinstance(forms, Fields) else rows
    first = rows[0]
    names = fields_of(first)
    rule.check_names(names)
    form = forms if isinstance(forms, Form) and not forms.natural else None
    if form:
        pads = form.is_sequence or (form.kind == "list" and _are_grids(rows, rule))
    else:
        pads = names is not None or _are_sequences(rows)
    if rule.value is None or not pads:
        return _by_default(collate_by_form, forms, rows, rule)
    if form and form.dtype is not None:
        empty = np.empty((0, *form.shape), form.dtype)
        rows = [empty if r is None else r for r in _by_default(arrays_of, form, rows, rule)]
    if names is None:
        pad = _along_first_axis if rule.first_axis else _along_axes
        batch, _ = padded[rule] = pad(_plain(rows, rule), rule)
        return batch
    for row, other in enumerate(rows):
        if (own := fields_of(other)) != names and (own is None or set(own) != set(names)):
            have = "no fields" if own is None else f"the fields {list(own)}"
            raise ValueError(
                f"{rule} has the fields {list(names)} in row 0, and {have} in row {row}. Give all "
                "samples the same fields, and sequences as lists or arrays."
            )
    columns = zip(*(_trees.children(row, names) for row in rows), strict=True)
    # A named tuple's forms go by position.
    known = forms.forms if isinstance(forms, Fields) else {}
    fields = [
        pad_samples(column, known.get(key), rule.of(name), padded)
        for key, name, column in zip(_trees.labels(first) or (), names, columns, strict=True)
    ]
    return _trees.rebuild(first, names, fields)


def _along_first_axis(rows: list[Any], rule: Rule) -> tuple[NDArray[Any], Sequence[Sizes]]:
    """Do what `_along_axes` does, in a fraction of its time for each row."""
    sizes = list(map(len, rows))
    width = rule.width(sizes)
    leads = [width - size for size in sizes] if rule.left else [0] * len(sizes)
    longest = rows[sizes.index(max(sizes))]
    if type(longest) is list and longest and type(longest[0]) is int:
        # Tokens. `struct` reads them three times as fast as NumPy, and refuses all but ints.
        with suppress(struct.error, ValueError, TypeError):
            batch = rule.filled((len(rows), width), np.dtype(np.int64))
            memory = batch.data
            for number, (row, size, lead) in enumerate(zip(rows, sizes, leads, strict=True)):
                struct.pack_into(f"{size}q", memory, 8 * (number * width + lead), *row)
            return batch, (sizes,)
    arrays, telling, dtype = _arrays(rows, rule)
    step = arrays[telling[0]].shape[1:] if telling else ()
    batch = rule.filled((len(rows), width, *step), dtype)
    for number in telling:
        array, lead = arrays[number], leads[number]
        if array.shape[1:] != step:
            raise _unlike(arrays, telling[0], number, rule)
        batch[number, lead : lead + len(array)] = array
    return batch, (sizes,)


def _along_axes(rows: list[Any], rule: Rule) -> tuple[NDArray[Any], Sequence[Sizes]]:
    arrays, telling, dtype = _arrays(rows, rule)
    first = arrays[telling[0]].shape if telling else (0,)
    shape = list((0,) * rule.least_ndim if first == (0,) else first)
    axes = rule.axes_in(tuple(shape))
    others = [axis for axis in range(len(shape)) if axis not in axes]
    fitting = {}
    for number, array in enumerate(arrays):
        if array.ndim == len(shape) and all(array.shape[axis] == shape[axis] for axis in others):
            fitting[number] = array
        elif len(array):
            raise _unlike(arrays, telling[0], number, rule)
    # The rows that do not fit are missing, or are empty lists.
    sizes = [
        [fitting[row].shape[axis] if row in fitting else 0 for row in range(len(rows))]
        for axis in axes
    ]
    for number, axis in enumerate(axes):
        shape[axis] = rule.width(sizes[number], number)
    batch = rule.filled((len(rows), *shape), dtype)
    for number, array in fitting.items():
        if array.size:
            batch[number][tuple(map(rule.place, array.shape, shape))] = array
    return batch, sizes


def _arrays(rows: list[Any], rule: Rule) -> tuple[list[NDArray[Any]], list[int], np.dtype[Any]]:
    """Return the rows as arrays, the indices of the rows that decide the shape, and the dtype."""
    arrays = [row if type(row) is np.ndarray else _as_array(row, rule) for row in rows]
    # Empty rows do not decide the dtype or the shape. If all are empty, the first array decides.
    telling = [number for number, row in enumerate(rows) if len(row)] or [
        number for number, row in enumerate(rows) if isinstance(row, np.ndarray)
    ][:1]
    told = [arrays[number] for number in telling]
    dtypes = {array.dtype for array in told} or {np.asarray(rule.value).dtype}
    if len(dtypes) == 1:
        return arrays, telling, np.result_type(*dtypes)
    # A list of empty lists does not decide the dtype either.
    told = [array for array in told if array.size] or told
    if len({array.dtype.kind in "US" for array in told}) > 1:
        raise ValueError(f"{rule} holds both text and numbers. Give it one of them.")
    try:
        return arrays, telling, exact_type(told)
    except Loss as loss:
        raise ValueError(f"{rule} cannot be padded. {loss}") from None


def _unlike(arrays: list[NDArray[Any]], one: int, other: int, rule: Rule) -> ValueError:
    return ValueError(
        f"{rule} has the shape {arrays[one].shape} in row {one}, and {arrays[other].shape} in row "
        f"{other}. Pad fills only {'the first axis' if rule.first_axis else f'axis {rule.axis}'}, "
        "so name each axis that varies in axis=, and give all rows as many axes."
    )


def _are_sequences(rows: Sequence[Any]) -> bool:
    """Tell whether rows are sequences, from the first that is neither None nor an empty list."""
    for row in rows:
        if row is None:
            continue
        if not isinstance(row, list):
            return len(row.shape) > 0 if _is_array(row) else isinstance(row, range)
        while isinstance(row, (list, tuple)) and row:
            row = row[0]
        if not isinstance(row, list):
            return isinstance(row, (numbers.Number, np.bool_)) or _is_array(row)
    return any(row is not None for row in rows)


def _are_grids(rows: Sequence[Any], rule: Rule) -> bool:
    """Tell whether a table's column of Python values holds lists of lists that `axis` pads.

    A numeric column is stored as Python lists when an axis other than the first varies in length.
    """
    if rule.first_axis or rule.by_field:
        return False
    held = [row for row in rows if not (row is None or (type(row) is list and not row))]
    if not held:
        # Empty rows could as well be lists of words, so pad only if `axis` was given by field.
        return rule.named_axis
    nested = all(type(row) is list and isinstance(row[0], (list, np.ndarray)) for row in held)
    return nested and _are_sequences(held)


def _is_array(value: Any) -> bool:
    """Tell whether a value is an array, a tensor, or a series of a data frame."""
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _plain(rows: Sequence[Any], rule: Rule) -> list[Any]:
    """Return the sequences of a field as lists and NumPy arrays."""
    plain = []
    for number, row in enumerate(rows):
        if row is None:
            row = []
        elif not isinstance(row, (list, np.ndarray)) and _is_array(row):
            row = backends.to_numpy(row) if backends.is_tensor(row) else np.asarray(row)
        if not (row.ndim if isinstance(row, np.ndarray) else isinstance(row, (list, range))):
            raise ValueError(
                f"{rule} is a sequence in some rows, and {row!r:.40} in row {number}. "
                "Give an empty list where there is nothing."
            )
        plain.append(row)
    return plain


def _as_array(row: Sequence[Any], rule: Rule) -> NDArray[Any]:
    try:
        if isinstance(row, np.ndarray):
            return unmasked(row)
        if (array := exact_array(row)).dtype.kind not in "OUS":
            return array
    except Loss as loss:
        raise ValueError(f"{rule} cannot be padded. {loss}") from None
    except ValueError:
        pass
    raise ValueError(
        f"{rule} is the list {row!r:.80}, which makes no array of numbers. Pad takes a "
        "list for a sequence, so give a sample's fields as a tuple or a dict."
    )


def _by_default(join: Callable[..., Any], forms: Forms, rows: Sequence[Any], rule: Rule) -> Any:
    # A collator is not told the ids, so its errors count rows.
    places: Any = [f"{row} of the batch" for row in range(len(rows))]
    try:
        return join(forms, rows, places, str(rule))
    except SampleError as error:
        raise ValueError(str(error)) from error.__cause__
