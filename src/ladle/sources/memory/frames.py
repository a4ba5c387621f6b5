"""Turns data frames and Arrow tables into a dict of column readers."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from ladle.sources.reader import Reader


def is_a(data: Any, module: str, *names: str) -> bool:
    """Tell whether `data` is of one of a library's classes, without importing the library."""
    return isinstance(data, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def frame_columns(data: Any, name: str) -> dict[Any, Reader] | None:
    """Return the columns of a frame or a table, and None for anything else."""
    if not (
        is_a(data, "polars", "DataFrame")
        or is_a(data, "pandas", "DataFrame")
        or is_a(data, "pyarrow", "Table", "RecordBatch")
    ):
        return None
    # Imported here, to keep `import ladle` quick.
    from ladle.sources.memory.frame_columns import arrow_column, polars_column

    convert: Callable[[Any, str], Reader]
    if is_a(data, "polars", "DataFrame"):
        pairs, convert = [(column.name, column) for column in data], polars_column
    elif is_a(data, "pandas", "DataFrame"):
        pairs, convert = list(data.items()), series_column
    else:
        pairs, convert = list(zip(data.column_names, data.columns, strict=True)), arrow_column
    for label, count in Counter(label for label, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name} has two columns called {label!r}. Rename one.")
    return {label: convert(column, f"{name}[{label!r}]") for label, column in pairs}


def series_column(column: Any, name: str) -> Reader:
    """Read a pandas Series by position, whatever its index."""
    from ladle.sources.memory.frame_columns import pandas_column

    return pandas_column(column, name)
