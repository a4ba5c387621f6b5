"""Chooses one type and form for a column, from its Arrow type in each file."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ladle.sources.io.files import File
from ladle.sources.schema.arrow_forms import form_of_type, form_of_values
from ladle.sources.schema.arrow_types import Path, Survey, arrow, innermost
from ladle.sources.schema.casts import FLOAT_DIGITS, has_nanoseconds
from ladle.sources.schema.column_type import PYTHON, ColumnType, column_type_of
from ladle.sources.schema.forms import LIST, Forms


class Column(NamedTuple):
    """How one column is read and batched."""

    column_type: ColumnType
    form: Forms
    # The column type for estimating its bytes. That decides ids, so no survey may change it.
    weighed: ColumnType
    # The type to cast each file's values to first, where the files count time in different units.
    unit: Any = None
    may_round: bool = False
    # Set where version 1 read other values into the same column type.
    renames_cache: bool = False


def settled(
    name: str,
    kind: Any,
    types: Collection[Any],
    column_type: ColumnType,
    wish: ColumnType | None,
    surveys: Mapping[Path, Survey],
) -> Column:
    """Build the `Column` for a column type that has already been chosen.

    `types` are the column's distinct Arrow types, and `kind` is their common type, if any. `wish`
    is the type from `dtypes`. `surveys` covers the numbers that are nested in Python values.
    """
    form: Forms = LIST
    if column_type != PYTHON:
        form = form_of_type(column_type, kind)
    elif kind is not None:
        form = form_of_values(kind, (name,), surveys, nans=wish != PYTHON)
    counted = column_type.dtype.kind in "biuf" and kind is not None and len(types) > 1
    unit = kind if counted and arrow().types.is_temporal(kind) else None
    rounds = any(_may_round(own, column_type) for own in types)
    return Column(column_type, form, column_type, unit, rounds, unit is not None)


def common_type(name: str, types: Mapping[Any, File]) -> Any:
    """Return the type that holds all of `types`. Each maps to a file that has it, for errors."""
    pa = arrow()
    (kind, first), *others = types.items()
    for other, file in others:
        try:
            pair = [pa.schema({name: comparable(one)}) for one in (kind, other)]
            kind = pa.unify_schemas(pair, promote_options="permissive").types[0]
        except pa.ArrowException:
            raise file.damage(
                None,
                f"column {name!r} is {other}, and in {first.path} it is {kind}. Give it one type "
                "in `dtypes`, or leave it out of `columns`.",
            ) from None
    return kind


def comparable(kind: Any) -> Any:
    pa = arrow()
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return views.get(kind, kind)


def as_asked(own: ColumnType | None, asked: ColumnType | None) -> ColumnType:
    """Return a column type with the dtype that `dtypes` gives it."""
    if asked is None:
        assert own is not None
        return own
    if own is None or own.dtype.hasobject or asked.dtype.hasobject:
        return asked
    return own._replace(dtype=asked.dtype)


def is_python(kind: Any) -> bool:
    return column_type_of(kind, False, ()) == PYTHON


def _may_round(kind: Any, column_type: ColumnType) -> bool:
    """Tell whether a cast to a column type can round values, as opposed to refusing them."""
    inner, types = innermost(kind)[0], arrow().types
    if column_type == PYTHON:
        return has_nanoseconds(kind)
    if column_type.dtype.kind in "Mm":
        own = column_type_of(inner, False, ()).dtype
        return not types.is_integer(inner) and not np.can_cast(own, column_type.dtype, "safe")
    return (
        column_type.dtype.kind == "f" and types.is_decimal(inner) and inner.precision > FLOAT_DIGITS
    )
