"""Reads the columns that `Windows` needs from paths and from Ladle's own sources, into memory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ladle import _trees
from ladle.sources.adapt import as_reader
from ladle.sources.combine.subset import SubsetReader
from ladle.sources.formats import opening
from ladle.sources.formats.columnar.reader import ColumnarReader
from ladle.sources.formats.file_reader import FileReader
from ladle.sources.formats.npy import NpyReader
from ladle.sources.memory.columns import Columns
from ladle.sources.reader import Reader, Wrapper
from ladle.sources.schema.arrow_types import arrow
from ladle.sources.schema.whole_column import ColumnRequest, as_values, assembled

# Rows gathered at one time, which bounds what a reader holds besides the columns.
_ROWS_AT_ONCE = 2**17


def opened(paths: Any, names: list[Any] | None) -> Reader:
    """Open files with only the named columns, so that the others cost no time and cannot fail."""
    if names is not None:
        with suppress(TypeError):  # The reader takes no `columns`.
            return as_reader(opening.open(paths, columns=names))
    return as_reader(opening.open(paths))


def read_all(reader: Reader, path: str, names: Sequence[Any] = (), others: bool = True) -> Any:
    """Return all of a reader's rows as one batch of arrays. `path` names the reader in errors.

    From a table, read the columns in `names`. If `others` is set, also read every column that the
    reader's samples hold.
    """
    if (own := _column_names(reader)) is None:
        return _whole(reader, path)
    wanted = list(dict.fromkeys([*(own if others else ()), *names]))
    if set(wanted) != set(own) and isinstance(reader, FileReader):
        reader, own = reader.with_columns(wanted) or reader, wanted
    if set(wanted) == set(own) and reader.traits.layout is not None and len(reader):
        # All at once, or a CSV file would be parsed again for each column.
        return _whole(reader, path)
    # A damaged row must raise. Replacing it would put another row's values into the windows.
    requests = {name: ColumnRequest(name, as_values, stand_ins=False) for name in wanted}
    return {name: reader.column(own, np.arange(len(reader))) for name, own in requests.items()}


def is_shuffled(reader: Reader) -> bool:
    """Tell whether a reader takes the rows of another in a new order, as a split may."""
    subsets = (own for own in _within(reader) if isinstance(own, SubsetReader))
    return any((np.diff(subset.ids) < 0).any() for subset in subsets)


def with_zone(reader: Reader, name: str, times: Any) -> Any:
    """Convert a column of times from UTC, as readers give it, to the zone of the first file."""
    tables = (own for own in reader.leaves() if isinstance(own, ColumnarReader) and len(own))
    table = next(tables, None)
    if table is None or _column_names(reader) is None or times.dtype.kind != "M":
        return times
    owner, block = table.in_file(0)
    stored = table.read_block(list(table.all_files())[owner], owner, block, [name])
    if (zone := getattr(stored[name].type, "tz", None)) is None or times.dtype == "M8[D]":
        return times
    # Arrow has no unit between a day and a second.
    plain = arrow().array(times.astype(np.promote_types(times.dtype, "M8[s]")))
    return plain.cast(arrow().timestamp(plain.type.unit, zone))


def _column_names(reader: Reader) -> list[Any] | None:
    """Return the column names of a reader's samples, or None if it is not a flat table."""
    if isinstance(reader, Columns):
        if any(column.shown_columns() for column in reader.children):
            return None
    elif isinstance(reader, Wrapper):
        each = list(map(_column_names, dict.fromkeys(reader.children)))
        names = [name for own in each for name in own or ()]
        return list(dict.fromkeys(names)) if names and all(each) else None
    return list(reader.shown_columns() or ()) or None


def _whole(reader: Reader, path: str) -> Any:
    if not len(reader):
        return np.empty(0)
    if isinstance(reader, NpyReader) and reader.shown_columns() is None:
        file, *more = reader.all_files()
        if not more and file.remote is None and file.path.lower().endswith(".npy"):
            return np.load(file.path, mmap_mode="r")
    if reader.traits.layout is None:
        raise TypeError(
            f"{path} is {reader!r:.200}, whose samples are no rows of one type. Pass a table or "
            "arrays, or make windows of ids, as in Windows(np.arange(len(source)), size), and read "
            "their samples in `prepare`."
        )
    gather, ids = reader.gatherer(), np.arange(len(reader))
    return _joined([gather(own) for own in np.split(ids, ids[_ROWS_AT_ONCE::_ROWS_AT_ONCE])])


def _joined(batches: Sequence[Any]) -> Any:
    if (names := _trees.labels(batches[0])) is None:
        return assembled(list(map(as_values, batches)))
    columns = zip(*(_trees.children(batch, names) for batch in batches), strict=True)
    return _trees.rebuild(batches[0], names, list(map(_joined, columns)))


def _within(reader: Reader) -> Iterator[Reader]:
    yield reader
    for child in dict.fromkeys(reader.children) if isinstance(reader, Wrapper) else ():
        yield from _within(child)
