"""Checks a user's columns of paths and labels, and converts them to lists and arrays."""

import zlib
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._casts import exact_array
from ladle.sources.formats.images.class_folders import listed


def is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or any(
        hasattr(type(value), name) for name in ("columns", "column_names")
    )


def as_list(column: Any) -> list[Any]:
    for method in ("to_pylist", "to_list"):
        if hasattr(column, method):
            return list(getattr(column, method)())
    return list(column)


def label_array(labels: Any, count: int, classes: list[str] | None) -> NDArray[Any]:
    """Return a user's labels as a new array with a row for each file: of numbers, or of objects."""
    if isinstance(labels, (str, bytes, Set)) or is_table(labels) or not _has_rows(labels):
        raise TypeError(
            f"labels is a {type(labels).__name__}. Give a list, an array or a table's column, "
            "with one label for each file. For several columns, load the tuple (source, table)."
        )
    array = _as_array(backends.to_numpy(labels) if backends.is_tensor(labels) else labels)
    if len(array) != count:
        raise ValueError(f"There are {count:,} files and {len(array):,} labels. Give one for each.")
    if array.ndim == 1 and array.dtype.kind in "fO":
        values = enumerate(array.tolist())
        if (row := next((row for row, label in values if _is_missing(label)), None)) is not None:
            raise ValueError(f"Row {row} of labels is missing. Fill it, or leave that file out.")
    return array if classes is None else _numbered(array, classes)


def _has_rows(labels: Any) -> bool:
    return isinstance(labels, Iterable) and getattr(labels, "shape", None) != ()


def _is_missing(label: Any) -> bool:
    is_nan = isinstance(label, float) and label != label
    return label is None or is_nan or type(label).__name__ == "NAType"


def _as_array(labels: Any) -> NDArray[Any]:
    labels = labels if hasattr(labels, "__array__") else list(labels)
    # NumPy would make each text as long as the longest.
    if not (isinstance(labels, list) and any(isinstance(one, (str, bytes)) for one in labels)):
        with suppress(ValueError, TypeError):
            if (array := exact_array(labels)).dtype.kind in "biufc":
                return array.copy()
    values = labels.tolist() if isinstance(labels, np.ndarray) else as_list(labels)
    return np.fromiter(values, object, len(values))


def _numbered(labels: NDArray[Any], classes: list[str]) -> NDArray[Any]:
    """Return each label's index in `classes`. An integer label is taken to be that index."""
    is_numbered = labels.dtype.kind in "iu"
    known: dict[Any, int] = {
        place if is_numbered else name: place for place, name in enumerate(classes)
    }
    values = labels.tolist()
    for row, label in enumerate(values):
        if not isinstance(label, (str, int)) or label not in known:
            raise ValueError(
                f"Row {row} of labels is {label!r:.80}, which is none of the classes "
                f"{listed(classes)}. Give a class's name or its place in the list."
            )
    return np.array([known[label] for label in values], np.int64)


def label_checksum(labels: NDArray[Any] | None) -> int:
    """Return a checksum of numeric or text labels. Saved states hold it, so it must not change."""
    if labels is None:
        return 0
    if not labels.dtype.hasobject:
        return zlib.crc32(labels.real.astype("<f8").tobytes())
    texts = (label if isinstance(label, str) else "" for label in labels.flat)
    return zlib.crc32("\0".join(texts).encode(errors="surrogatepass"))
