"""Collates the rows of tables, so that a column's type decides how it appears in a batch.

That appearance is the column's *form*. See `sources/schema/forms.py`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._errors import SampleError
from ladle.fetch.copying import private_copy
from ladle.fetch.samples.collate import collate
from ladle.sources.schema.arrow_types import EXACT_UP_TO
from ladle.sources.schema.casts import retimed
from ladle.sources.schema.forms import IF_RECORDS, Fields, Form, Forms, is_natural


def collate_by_form(
    forms: Forms, rows: Sequence[Any], ids: Sequence[Any], path: str = "sample"
) -> Any:
    """Collate as by default, except for the fields that have a form."""
    forms = applying(forms, rows)
    if forms is None or is_natural(forms):
        return collate(rows, ids, path)
    if isinstance(forms, Form):
        return column_of(forms, rows, ids, path)
    rows = completed(forms, rows)
    first, names = rows[0], _trees.labels(rows[0])
    if names is None or any(set(_trees.labels(row) or ()) != set(names) for row in rows):
        # Default collation says which samples differ.
        return collate(rows, ids, path)
    columns = zip(*(_trees.children(row, names) for row in rows), strict=True)
    fields = [
        collate_by_form(forms.forms.get(name), column, ids, path + _trees.accessor(first, name))
        for name, column in zip(names, columns, strict=True)
    ]
    return _trees.rebuild(first, names, fields)


def applying(forms: Forms, rows: Sequence[Any]) -> Forms:
    """Return `forms`, or None if the rows do not have the structure that the forms describe."""
    if isinstance(forms, Fields):
        # An extension type may give objects of its own for its records.
        plain = not forms.is_record or all(isinstance(r, Mapping) or _is_missing(r) for r in rows)
        return forms if plain else None
    return None if forms == IF_RECORDS and not all(map(_holds_records, rows)) else forms


def completed(fields: Fields, rows: Sequence[Any]) -> Sequence[Any]:
    """Fill in the missing fields of records with None. A missing record gets None in every one."""
    if not fields.is_record:
        return rows
    blank = dict.fromkeys(fields.forms)
    return [blank if _is_missing(row) else {**blank, **row} for row in rows]


def column_of(form: Form, rows: Sequence[Any], ids: Sequence[Any], path: str) -> Any:
    """Return one column of a batch, in new memory."""
    if form.dtype is not None and form.kind in ("array", "null"):
        try:
            column = _array(rows, form.dtype)
            if column.shape[1:] == form.shape:
                return column
        except (TypeError, ValueError, OverflowError):
            pass
        return np.array(arrays_of(form, rows, ids, path))
    if form.kind == "ragged":
        return np.fromiter(arrays_of(form, rows, ids, path), object, len(rows))
    # A list that held arrays would be taken for a list of columns.
    return [None if type(row) is np.float64 and _is_missing(row) else _listed(row) for row in rows]


def arrays_of(form: Form, rows: Sequence[Any], ids: Sequence[Any], path: str) -> list[Any]:
    """Return a new array for each row, and None for a missing sequence."""
    arrays, fixed = [], form.kind in ("array", "null")
    for index, row in zip(ids, rows, strict=True):
        try:
            if not fixed and _is_missing(row):
                array = None
            elif form.dtype is None:
                array = private_copy(backends.to_numpy(row) if backends.is_tensor(row) else row)
            else:
                array = _array(row, form.dtype)
                if not fixed and not len(array):
                    array = array.reshape(0, *form.shape)
                if array.shape[0 if fixed else 1 :] != form.shape:
                    raise ValueError(f"it has the shape {array.shape}, unlike the other rows")
        except (TypeError, ValueError, OverflowError) as error:
            raise SampleError(
                f"In sample {index}, {path} does not fit its column of {form.dtype}: {error}. Give "
                "the column one type in all the tables. For Parquet, give it object in `dtypes`.",
                index,
            ) from None
        arrays.append(array)
    return arrays


def _array(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert numbers or times. NumPy by itself would round some, and take None for False."""
    if dtype.kind in "Mm":
        if isinstance(values, (list, tuple)):
            return np.array([_array(value, dtype) for value in values], dtype)
        times = np.array("NaT", dtype) if _is_missing(values) else np.array(values)
        return retimed(times, dtype, _refuse)
    if dtype.kind == "b":
        numbers = np.array(values, np.float32)
        if np.isnan(numbers).any():
            raise ValueError("a value is missing")
        return numbers.astype(dtype)
    array = np.array(values, dtype)
    if dtype == np.float64 and (large := np.abs(array) >= EXACT_UP_TO).any():
        for value in np.array(values, object)[large]:
            if isinstance(value, (int, np.integer)) and int(float(value)) != int(value):
                raise ValueError(f"{value} would be rounded")
    return array


def _refuse(loss: str) -> None:
    raise ValueError(loss)


def _listed(row: Any) -> Any:
    if isinstance(row, np.ndarray) and row.dtype.kind in "biuf":
        return row.tolist()
    if isinstance(row, dict):
        return {name: _listed(value) for name, value in row.items()}
    if isinstance(row, list) and _trees.holds_arrays(row):
        return list(map(_listed, row))
    if backends.is_tensor(row):
        return backends.to_numpy(row).tolist()
    return list(map(_listed, row)) if isinstance(row, np.ndarray) else private_copy(row)


def _is_missing(row: Any) -> bool:
    """Tell whether a value is None or NaN. A column that holds only nulls gives NaN."""
    return row is None or (isinstance(row, float) and math.isnan(row))


def _holds_records(row: Any) -> bool:
    """Tell whether a value is a list, at any depth, of plain dicts or tuples. None counts too."""
    if not isinstance(row, list):
        return row is None
    return all(
        _holds_records(item) or (type(item) in (dict, tuple) and not _trees.holds_arrays(item))
        for item in row
    )
