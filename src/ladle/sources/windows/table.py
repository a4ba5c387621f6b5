"""Converts the `data` of a `Windows` to plain arrays, without copying arrays in memory."""

import numbers
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._casts import Loss, exact_array, promoted_type
from ladle._warnings import warn
from ladle.sources.reader import Source, reader_of
from ladle.sources.windows.clock import Clock, from_iso_text
from ladle.sources.windows.workdays import local_times

_VALUES = (numbers.Number, np.generic, str, bytes)


class Table(NamedTuple):
    """The data of a `Windows` as plain arrays, with the `by` keys and the times of its rows."""

    # The structure of the data. Each leaf is a list: its array in each of the series listed.
    columns: Any
    lengths: list[int]
    keys: list[NDArray[Any]]
    clock: Clock | None


class Wanted(NamedTuple):
    """Says which columns `read_table` is to read besides `by` and `time`, and how."""

    inputs: dict[Any, str]  # those that are asked for by name, each with the option that does so
    targets: list[Any]
    others: bool  # all the rest, too
    local: bool  # the times in their own zones, too


def read_table(data: Any, by: Any, time: Any, wanted: Wanted) -> Table:
    if not isinstance(data, list) or not data or isinstance(data[0], (*_VALUES, os.PathLike)):
        return _read_one(data, "data", by, time, wanted)
    if by is not None:
        raise ValueError(
            "data is a list of series, which are known by their places in it. Leave out by."
        )
    times = time if isinstance(time, list) else [time] * len(data)
    if len(times) != len(data):
        raise ValueError(
            f"time has {len(times)} items, and data has {len(data)} series. Give the name of a "
            "column, or a list with the times of each series."
        )
    tables = [_read_one(one, f"data[{n}]", None, times[n], wanted) for n, one in enumerate(data)]
    filled = {f"data[{n}]": table for n, table in enumerate(tables) if table.lengths[0]}
    if not filled:
        return tables[0]
    clocks = [table.clock for table in filled.values()]
    return Table(
        _join([table.columns for table in filled.values()], list(filled)),
        [table.lengths[0] for table in tables],
        [],
        None if time is None else Clock.joined(clocks),
    )


def _read_one(data: Any, name: str, by: Any, time: Any, wanted: Wanted) -> Table:
    stored = isinstance(data, Source) or _is_paths(data, by, time, wanted)
    fields = _stored_fields(data, name, by, time, wanted) if stored else _fields(data, name)
    given = [("by", key) for key in _keys(data, fields, by)]
    given += [] if time is None else [("time", time)]
    found = [_find(data, fields, name, *pair) for pair in given]
    named = [key for _, key in given if isinstance(key, _VALUES)]
    if isinstance(fields, Mapping) and (named or wanted.inputs):
        fields = _kept(data, fields, name, named, wanted)
    lengths: dict[str, int] = {}
    columns = _as_arrays(fields, name, lengths)
    (first, length), *others = lengths.items()
    for path, other in others:
        if other != length:
            raise ValueError(
                f"{first} has {length} rows, and {path} has {other}. Give every column the same "
                "length. Several series go in a list."
            )
    arrays = []
    for (option, _), column in zip(given, found, strict=True):
        arrays.append(_as_array(column, option))
        if arrays[-1].shape != (length,):
            raise ValueError(
                f"{option} has the shape {arrays[-1].shape}. Give one value for each of the "
                f"{length} rows of {name}."
            )
    if time is None:
        return Table(columns, [length], arrays, None)
    # A reader gives times in UTC, and does not say whether they had a zone.
    read = stored if isinstance(time, _VALUES) else isinstance(time, Source)
    times, column = arrays.pop(), found[-1]
    if (parsed := from_iso_text(times)) is not None:
        times = column = parsed
    clock = Clock.of(times, zoned=_has_zone(column))
    if wanted.local and length:
        clock = clock._replace(local=local_times(column, clock))
    return Table(columns, [length], arrays, clock._replace(zoned=None) if read else clock)


def _is_paths(data: Any, by: Any, time: Any, wanted: Wanted) -> bool:
    """Tell paths from data. A list of strings is a series of text, unless a column is named."""
    if not isinstance(data, list):
        return isinstance(data, (str, os.PathLike))
    if not data or not isinstance(data[0], str):
        return bool(data) and isinstance(data[0], os.PathLike)
    # A list for `by` that is as long as the data has a key for each text.
    keys = by if isinstance(by, (list, tuple)) and len(by) != len(data) else [by]
    return any(isinstance(key, str) for key in (*keys, time, *wanted.inputs, *wanted.targets))


def _stored_fields(data: Any, name: str, by: Any, time: Any, wanted: Wanted) -> Any:
    """Read paths or one of Ladle's sources, and of a table only the columns that are wanted."""
    from ladle.sources.windows import files  # here, since it imports every file format

    keys = [key for key in (by if isinstance(by, (list, tuple)) else [by]) if isinstance(key, str)]
    # Names are distinct, while the keys of rows repeat.
    names = [*(keys if len(set(keys)) == len(keys) else ()), *[time] * isinstance(time, str)]
    names = list(
        dict.fromkeys([*names, *wanted.inputs, *(() if wanted.others else wanted.targets)])
    )
    if isinstance(data, Source):
        reader = reader_of(data)
    else:
        reader = files.opened(data, None if wanted.others else names)
    if time is None and files.is_shuffled(reader):
        warn(
            f"{name} has its rows in another order than their source has, as a split gives them, "
            "and windows follow that order. Pass time= to put each series in order."
        )
    fields = files.read_all(reader, name, names, wanted.others)
    if wanted.local and isinstance(time, str) and isinstance(fields, dict) and time in fields:
        fields[time] = files.with_zone(reader, time, fields[time])
    return fields


def _kept(data: Any, fields: Any, name: str, keys: list[Any], wanted: Wanted) -> dict[Any, Any]:
    """Return the columns that samples hold. The `keys` (`by`, `time`) are kept only on request."""
    options = ({} if wanted.others else dict.fromkeys(wanted.targets, "targets")) | wanted.inputs
    for label, option in options.items():
        if label not in fields and label not in _levels(data):
            raise ValueError(
                f"{option} names {label!r}, and {name} has the columns {list(fields)!r:.300}. "
                "Give the name of one of them."
            )
    labels = [
        label for label in fields if wanted.others and (label in options or label not in keys)
    ]
    return {
        label: fields[label] if label in fields else data.index.get_level_values(label)
        for label in (*labels, *options)
    }


def _fields(data: Any, name: str) -> Any:
    """Return a data frame as a dict of columns, a source as one batch, and all else as it is."""
    if isinstance(data, Source):
        from ladle.sources.windows import files

        return files.read_all(reader_of(data), name)
    kind = type(data)
    if hasattr(kind, "columns") and hasattr(kind, "shape"):
        labels = list(data.column_names if hasattr(kind, "column_names") else data.columns)
        if len(set(labels)) < len(labels):
            raise ValueError(f"The columns of {name} are {labels}. Give each a name of its own.")
        return {label: data[label] for label in labels}
    return data


def _levels(data: Any) -> list[Any]:
    return list(data.index.names) if hasattr(type(data), "iloc") else []


def _keys(data: Any, fields: Any, by: Any) -> list[Any]:
    """Tell a list of several names or arrays from a list with one value for each row."""
    if not isinstance(by, (list, tuple)) or not by:
        return [] if by is None else [by]
    names = [*(fields if isinstance(fields, Mapping) else ()), *_levels(data)]
    several = len(by) <= len(names) + 1 and any(isinstance(k, str) and k in names for k in by)
    return list(by) if several or len(getattr(by[0], "shape", ())) else [by]


def _find(data: Any, fields: Any, name: str, option: str, key: Any) -> Any:
    """Return the values that `by` or `time` stands for."""
    if not isinstance(key, _VALUES):
        return _fields(key, option) if isinstance(key, Source) else key
    if isinstance(fields, Mapping) and key in fields:
        return fields[key]
    if key in _levels(data):
        return data.index.get_level_values(key)
    known = f"the columns {list(fields)!r:.300}" if isinstance(fields, Mapping) else "no names"
    raise ValueError(
        f"{option} is {key!r}, and {name} has {known}. Give the name of a column, or an array "
        "with one value for each row."
    )


def _as_arrays(node: Any, path: str, lengths: dict[str, int]) -> Any:
    node = _fields(node, path)
    if not isinstance(node, (tuple, Mapping)):
        array = _as_array(node, path)
        lengths[path] = len(array)
        return [array]
    names = _trees.labels(node)
    if not names:
        raise ValueError(f"{path} has no column to make windows of. Give it at least one.")
    children = zip(names, _trees.children(node, names), strict=True)
    arrays = [_as_arrays(child, path + _trees.accessor(node, n), lengths) for n, child in children]
    return _trees.rebuild(node, names, arrays)


def _as_array(column: Any, path: str) -> NDArray[Any]:
    if isinstance(column, np.ndarray) and hasattr(column, "filled"):
        raise TypeError(f"{path} is a masked array, whose mask would be lost. Use .filled(value).")
    if backends.is_tensor(column):
        column = backends.to_numpy(column)
    elif getattr(getattr(column, "dtype", None), "tz", None) is not None:
        # Left to choose, pandas would make an object of each time.
        column = column.to_numpy(column.dtype.base)
    elif not (isinstance(column, (np.ndarray, list, tuple, range)) or hasattr(column, "to_numpy")):
        raise TypeError(
            f"{path} is a {type(column).__name__}. Windows reads arrays, memory maps, tensors, "
            "data frames, Ladle's readers, tuples and dicts of columns, and lists of series. "
            "Within a tuple or a dict, pass a path as ladle.open(path)."
        )
    try:
        array = exact_array(column)
    except Loss as loss:
        raise ValueError(f"{path} cannot be read as it is. {loss}") from None
    except ValueError as error:
        raise ValueError(f"{path} makes no array: {error} Give all its points one shape.") from None
    if array.ndim == 0:
        raise ValueError(f"{path} is the scalar {array}. Pass an array with one row a point.")
    return array


def _has_zone(column: Any) -> bool:
    kind = getattr(column, "dtype", None) or getattr(column, "type", None)
    return any(getattr(kind, name, None) is not None for name in ("tz", "time_zone"))


def _join(nodes: list[Any], paths: list[str]) -> Any:
    """Merge the columns of several series."""
    first, expected = nodes[0], _describe(nodes[0])
    for node, path in zip(nodes, paths, strict=True):
        if _describe(node) != expected:
            raise ValueError(
                f"{paths[0]} holds {expected}, and {path} holds {_describe(node)}. Give all "
                "series the same columns, with time along the first axis."
            )
    names = _trees.labels(first)
    if names is None:
        arrays = [node[0] for node in nodes]
        try:
            promoted_type(arrays)
        except Loss as loss:
            raise ValueError(f"{paths[loss.part]} does not fit the other series. {loss}") from None
        return arrays
    joined = [
        _join([node[name] for node in nodes], [f"{path}[{name!r}]" for path in paths])
        for name in names
    ]
    return _trees.rebuild(first, names, joined)


def _describe(node: Any) -> str:
    if isinstance(node, list):
        dtype = node[0].dtype
        kind = "numbers" if dtype.kind in "biuf" else "text" if dtype.kind == "U" else dtype
        return f"{kind} with points of shape {node[0].shape[1:]}"
    return f"the columns {', '.join(sorted(map(repr, _trees.labels(node) or ())))}"
