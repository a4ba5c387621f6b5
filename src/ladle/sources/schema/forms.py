"""Defines forms: the container that each column of a table takes in every batch.

A `ColumnType` says how a column is read. When rows are read one by one, a form says how they are
collated. Forms come from the whole table, because a single batch cannot show whether a list holds
words or fields, or whether a column is ragged.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

_FLOAT = np.dtype(np.float64)


class Form(NamedTuple):
    """How one column is collated. `Reader.forms` gives it to collation and to `Pad`.

    Attributes:
        kind: one of these.
            "array": one array.
            "ragged": an object array with an array for each row.
            "list": a Python value for each row.
            "steps": like "list", but each value is a list of equal arrays, which `Pad` can pad.
            "records": like "list", but each value is a list of records, or a map.
            "null": only missing values.
        dtype: the type of the numbers. None leaves them as they come.
        shape: the shape of a row of an "array", or of one step of a sequence.
        natural: whether default collation gives this form too.
    """

    kind: Literal["array", "ragged", "list", "steps", "records", "null"]
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    natural: bool = False

    @property
    def is_sequence(self) -> bool:
        """Whether `Pad` pads it."""
        return self.kind in ("ragged", "steps") or (self.kind == "array" and self.shape != ())


class Fields(NamedTuple):
    """The forms of a table's columns, or of a record's fields.

    Unlike a table's row, a record may be missing or lack some fields.
    """

    forms: Mapping[Any, "Forms"]
    is_record: bool = False


# None stands for data that is not from a table, and is left to default collation.
Forms = Form | Fields | None

LIST, RECORDS = Form("list"), Form("records")
# Records that user code may have changed. They become a list only if they are still records.
IF_RECORDS = Form("records", shape=(-1,))


def is_natural(forms: Forms) -> bool:
    """Tell whether default collation gives these forms by itself."""
    if isinstance(forms, Fields):
        return not forms.is_record and all(map(is_natural, forms.forms.values()))
    return forms is None or forms.natural


def loosened(forms: Forms) -> Forms:
    """Return the forms that still apply after user code has made or changed the samples."""
    if isinstance(forms, Fields):
        kept = {name: own for name, form in forms.forms.items() if (own := loosened(form))}
        return Fields(kept) if kept else None
    return IF_RECORDS if forms is not None and forms.kind == "records" else None


def joined(one: Forms, two: Forms) -> Forms:
    """Return the form that holds the rows of two tables."""
    if one is None or two is None:
        return loosened(one or two)
    if isinstance(one, Fields) and isinstance(two, Fields):
        is_record = one.is_record and two.is_record
        absent = Form("null") if is_record else None
        names = {**one.forms, **two.forms}
        forms = {n: joined(one.forms.get(n, absent), two.forms.get(n, absent)) for n in names}
        return Fields(forms, is_record)
    if _same(one, two):
        return one
    for null, other in ((one, two), (two, one)):
        if isinstance(null, Form) and null.kind == "null":
            return _with_gaps(other)
    if isinstance(one, Fields) or isinstance(two, Fields):
        return None
    return _promoted(one, two)


def _same(one: Form | Fields, two: Form | Fields) -> bool:
    # Compare as text, because NumPy treats the dtype None as equal to float64.
    return repr(one) == repr(two)


def _with_gaps(forms: Forms) -> Forms:
    if isinstance(forms, Fields):
        return forms._replace(forms={name: _with_gaps(own) for name, own in forms.forms.items()})
    if forms is None:
        return None
    if forms.kind != "array" or forms.dtype is None:
        return forms._replace(natural=False)
    if forms.shape:
        return Form("steps" if forms.shape[1:] else "ragged", forms.dtype, forms.shape[1:])
    return Form("array", _FLOAT if forms.dtype.kind in "biu" else forms.dtype)


def _promoted(one: Form, two: Form) -> Form | None:
    if one.dtype is None or two.dtype is None:
        if IF_RECORDS in (one, two):
            return IF_RECORDS
        kinds = {one.kind, two.kind}
        return RECORDS if "records" in kinds else one if kinds == {"ragged"} else LIST
    numbers = one.dtype.kind in "biufc" and two.dtype.kind in "biufc"
    if not numbers and one.dtype.kind != two.dtype.kind:
        return LIST
    dtype = np.result_type(one.dtype, two.dtype)
    if one.kind == two.kind == "array" and one.shape == two.shape:
        return Form("array", dtype, one.shape)
    steps = {own.shape[1:] if own.kind == "array" else own.shape for own in (one, two)}
    if len(steps) > 1 or any(own.kind == "array" and not own.shape for own in (one, two)):
        return LIST
    step = steps.pop()
    return Form("steps" if step else "ragged", dtype, step)
