"""Computes statistics of one block's column, like Parquet's: missing values, size and bounds."""

import math
from typing import Any

from ladle.sources.schema.arrow_types import (
    Path,
    Survey,
    arrow,
    bare,
    field_at,
    innermost,
    is_list,
    is_number,
    is_text,
    plain,
    survey,
)

# A column with longer texts gets no bounds.
_BOUND_BYTES = 64


def surveyed(column: Any, names: Path, kind: Any) -> Survey:
    """Survey a field of the type `kind`, as far as its form can depend on its values."""
    inner = innermost(kind, views=True)[0]
    if is_text(inner) or inner.num_fields:
        return Survey()
    return survey(field_at(column, names), magnitudes=True)


def content_bytes(array: Any) -> int:
    """Estimate an array's decoded bytes. They decide ids, so pyarrow's own count is not used."""
    types = arrow().types
    array = array.storage if hasattr(array.type, "storage_type") else array
    kind = array.type
    if is_text(kind):
        return int(arrow("compute").binary_length(plain(array)).sum().as_py() or 0)
    if types.is_struct(kind):
        return sum(content_bytes(array.field(at)) for at in range(kind.num_fields))
    if types.is_map(kind) or is_list(kind, views=True):
        return content_bytes(array.values)
    return len(array) * (max(1, int(kind.bit_width) // 8) if is_number(kind) else 8)


def bounds_of(column: Any) -> list[Any] | None:
    """Return the least and the greatest value as JSON values, and whether any is missing."""
    pa, compute, kind = arrow(), arrow("compute"), bare(column.type)
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        column = plain(column)
        if (compute.max(compute.binary_length(column)).as_py() or 0) > _BOUND_BYTES:
            return None
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        column = plain(column).cast(f"int{kind.bit_width}")
    elif is_number(kind) and kind != pa.float16():
        column = plain(column)
    else:
        return None
    ends = list(compute.min_max(column).as_py().values())
    if any(end is None or (isinstance(end, float) and not math.isfinite(end)) for end in ends):
        return None
    return [*ends, column.null_count > 0]


def guarantee(field: Any, kind: Any, bounds: list[Any] | None) -> Any:
    """Return an expression that is true of every row within `bounds`.

    `field` has the column's common type over all files, and `kind` is its type in this file.
    """
    pa, compute = arrow(), arrow("compute")
    if bounds is None:
        return compute.scalar(True)
    kind = pa.large_string() if is_text(bare(kind)) else bare(kind)
    low, high = pa.array(bounds[:2], kind).cast(field.type)
    column = compute.field(field.name)
    if bounds[2]:
        # Pyarrow understands `is_null` only when it is joined to a single comparison.
        return ((column >= low) | column.is_null()) & ((column <= high) | column.is_null())
    return column == low if bounds[0] == bounds[1] else (column >= low) & (column <= high)
