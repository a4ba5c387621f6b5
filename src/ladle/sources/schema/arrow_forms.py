"""Chooses the form of a column from its Arrow type and a survey of its values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ladle.sources.schema.arrow_types import (
    Path,
    Survey,
    arrow,
    bare,
    field_at,
    innermost,
    is_exact,
    is_number,
    paths_of,
    record_fields,
    survey,
)
from ladle.sources.schema.column_type import TEXT, ColumnType
from ladle.sources.schema.forms import LIST, RECORDS, Fields, Form, Forms

_FLOAT = np.dtype(np.float64)


def form_of_type(column_type: ColumnType, kind: Any = None) -> Form:
    """Return the form of a column that is read as arrays or as text. `kind` is its Arrow type."""
    if column_type == TEXT:
        return Form("list", natural=True)
    if not column_type.is_fixed:
        return Form("ragged", column_type.dtype)
    null = kind is not None and arrow().types.is_null(kind) and column_type == ColumnType(_FLOAT)
    return Form("null" if null else "array", column_type.dtype, column_type.shape, natural=True)


def number_paths(kind: Any, path: Path) -> dict[Path, Any]:
    """Return the fields, by path, whose form depends on a survey: numbers and their lists."""
    found = paths_of(kind, path).items()
    return {key: own for key, own in found if is_number(innermost(own, views=True)[0])}


def form_of_column(column: Any) -> Forms:
    """Return the form of an Arrow column whose rows are read as Python values."""
    paths = number_paths(column.type, ())
    surveys = {path: survey(field_at(column, path), magnitudes=True) for path in paths}
    return form_of_values(column.type, (), surveys)


def form_of_values(
    kind: Any, path: Path, surveys: Mapping[Path, Survey], *, nans: bool = True
) -> Forms:
    """Return the form of an Arrow type that is read as Python values.

    With `nans`, a missing number becomes NaN. Otherwise it stays None.
    """
    pa = arrow()
    if fields := record_fields(kind):
        forms = {
            name: form_of_values(own, (*path, name), surveys, nans=nans)
            for name, own in fields.items()
        }
        return Fields(forms, is_record=True)
    inner, depth = innermost(kind, views=True)
    if pa.types.is_map(inner) or (depth and pa.types.is_struct(inner)):
        return RECORDS
    if not is_number(inner):
        return Form("null") if pa.types.is_null(bare(kind)) else LIST
    seen = surveys[path]
    if seen.gaps and (seen.large or not nans):
        return LIST
    dtype: np.dtype[Any] = _FLOAT
    if is_exact(inner) and not seen.gaps:
        is_bool = inner == pa.bool_() or "arrow.bool8" in str(kind)
        dtype = np.dtype(bool if is_bool else np.uint64 if inner == pa.uint64() else np.int64)
    if (shape := seen.shape()) is not None:
        return Form("array", dtype, shape)
    if (step := seen.shape(1)) is not None:
        return Form("steps" if step else "ragged", dtype, step)
    return LIST
