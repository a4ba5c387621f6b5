"""Turns what a user passes as a source into a `Reader`."""

import os
from collections.abc import Mapping
from itertools import repeat
from typing import Any, cast

import numpy as np

from ladle import _trees, backends
from ladle.orders.permutation import MAX_SAMPLES
from ladle.sources.memory.array import Array
from ladle.sources.memory.columns import Columns
from ladle.sources.memory.dataset import Dataset
from ladle.sources.memory.frames import frame_columns, is_a, series_column
from ladle.sources.reader import Reader, Source, reader_of
from ladle.sources.stream import Stream


def as_reader(data: Any, name: str = "source", depth: int = 0) -> Reader:
    """Return a reader of `data`, without copying it.

    `name` is what errors call it, such as "source['x']". `depth` counts the tuples and dicts around
    it.
    """
    if isinstance(data, Reader):
        return data
    if isinstance(data, Source):
        return reader_of(cast(Source[Reader], data))
    if isinstance(data, np.ndarray) or backends.is_tensor(data):
        return _array(data, name)
    kind = type(data)
    if _trees.is_sparse(kind):
        return _sparse(data, name)
    if isinstance(data, (tuple, Mapping)):
        return _columns(data, name, depth=depth)
    if isinstance(data, Stream):
        raise TypeError(f"{name} is a Stream, which has no ids. Give it to a Loader on its own.")
    if is_a(data, "ladle", "Mix"):
        raise TypeError(
            f"{name} is a Mix, which has an order of its own. Give it to a Loader alone."
        )
    if isinstance(data, (str, bytes, os.PathLike)):
        raise TypeError(
            f"{name} is the {kind.__name__} {data!r:.80}, not a collection of samples. Pass "
            "arrays, a list of samples, a dataset, or ladle.open(path). A tuple or a dict holds "
            "columns."
        )
    if (columns := frame_columns(data, name)) is not None:
        return _columns(columns, name, _Polars if is_a(data, "polars", "DataFrame") else Columns)
    if is_a(data, "pandas", "Series"):
        return series_column(data, name)
    if is_a(data, "polars", "LazyFrame"):
        raise TypeError(f"{name} is a LazyFrame, which has no rows yet. Call its collect method.")
    if hasattr(kind, "iloc"):
        raise TypeError(
            f"{name} is a {kind.__name__}, which indexes by label and not by position. Pass "
            "series.to_numpy(), or {column: frame[column].to_numpy() for column in frame}."
        )
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise TypeError(
            f"{name} is a {kind.__name__}, which lacks __len__ or __getitem__. Pass arrays, a "
            "list of samples, or an object with both methods. Wrap an iterable in ladle.Stream."
        )
    return Dataset(data)


def as_whole_reader(data: Any) -> Reader:
    """Return a reader of `data`, and raise if it is empty or too long for an order."""
    source = as_reader(data)
    if len(source) == 0:
        raise ValueError(
            f"The source {source!r} is empty. Check the path or the filter that made it."
        )
    if len(source) > MAX_SAMPLES:
        raise ValueError(f"The source has {len(source)} samples. Use at most 2**62.")
    return source


def _array(data: Any, name: str) -> Array:
    if type(data) is not np.ndarray and hasattr(data, "filled"):
        raise TypeError(f"{name} is a masked array, whose mask would be lost. Use .filled(value).")
    try:
        array = np.asarray(data) if isinstance(data, np.ndarray) else backends.to_numpy(data)
    except TypeError as error:
        raise TypeError(
            f"{name} is a tensor that NumPy cannot hold. Convert it to a plain tensor or a SciPy "
            "matrix, or pass list(tensor) and a `collate` of your own, such as torch.stack."
        ) from error
    if array.ndim == 0:
        raise ValueError(f"{name} is the scalar {array}. Pass an array with one row a sample.")
    return Array(array)


def _sparse(matrix: Any, name: str) -> Reader:
    from ladle.sources.memory.sparse import Sparse

    if matrix.ndim != 2:
        raise ValueError(
            f"{name} is a sparse array of shape {matrix.shape}. Reshape it to two axes, with one "
            "row a sample."
        )
    return Sparse(matrix)


class _Polars(Columns):
    """A Polars frame. For compatibility with saved states, only its length identifies it."""

    def probe(self, index: int) -> bytes:
        return b"%d:" % index


def _columns(data: Any, name: str, kind: type[Columns] = Columns, depth: int = 0) -> Columns:
    if depth >= _trees.MAX_DEPTH:
        raise ValueError(
            f"{name:.40}... is nested more than {_trees.MAX_DEPTH} levels deep, which is the "
            "limit, or contains itself. Flatten it."
        )
    names = _trees.labels(data)
    if not names:
        raise ValueError(f"{name} is an empty {type(data).__name__}. Give it at least one column.")
    paths = [name + _trees.accessor(data, label) for label in names]
    columns = list(map(as_reader, _trees.children(data, names), paths, repeat(depth + 1)))
    for path, column in zip(paths, columns, strict=True):
        if len(column) != len(columns[0]):
            raise ValueError(
                f"{paths[0]} has {len(columns[0])} rows, and {path} has {len(column)}. "
                "Give every column the same length."
            )
    return kind(data, names, columns)
