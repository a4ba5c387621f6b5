"""Turns the `same` or `other` of a `Draws` into a class for each row and for each sample."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.fetch.draws.origins import ids_in, wholes
from ladle.orders import per_sample
from ladle.orders.drawing import Classes
from ladle.sources.combine.order_values import values_named
from ladle.sources.reader import Reader


def classes(name: str, labels: Any, rows: Reader, source: Reader) -> Classes:
    """`labels` is an array, a column's name, or a pair of them for the rows and the source."""
    if _is_pair(labels, rows, source):
        of_rows, of_samples = _labels(name, labels[0], rows), _labels(name, labels[1], source)
    elif source is rows:
        of_rows = of_samples = _labels(name, labels, rows)
    elif isinstance(labels, str):
        of_rows, of_samples = _labels(name, labels, rows), _labels(name, labels, source)
    else:
        of_rows, of_samples = _of_a_whole(name, per_sample.column(name, labels), rows, source)
    return Classes.of(name, of_rows, of_samples)


def _is_pair(labels: Any, rows: Reader, source: Reader) -> bool:
    if not isinstance(labels, tuple) or len(labels) != 2:
        return False
    if all(isinstance(one, str) for one in labels):
        return source is not rows or len(rows) != 2  # Otherwise they are the labels of two samples.
    return any(map(np.ndim, labels))


def _labels(name: str, given: Any, source: Reader) -> NDArray[Any]:
    values = values_named(source, given) if isinstance(given, str) else given
    labels = per_sample.column(name, values)
    per_sample.check_count(name, len(labels), len(source))
    return labels


def _of_a_whole(
    name: str, labels: NDArray[Any], rows: Reader, source: Reader
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the labels of the rows and of `source`, given those of a source that holds both."""
    for whole in (source, rows, *wholes(source), *wholes(rows)):
        if len(whole) == len(labels):
            of_rows, of_samples = ids_in(whole, rows), ids_in(whole, source)
            if of_rows is not None and of_samples is not None:
                return labels[of_rows], labels[of_samples]
    raise TypeError(
        f"These Draws are from another source, and no source of {len(labels)} samples holds both "
        f"that one and the rows. Give {name}=(labels of the rows, labels of that source), or the "
        "name of a column that both have."
    )
