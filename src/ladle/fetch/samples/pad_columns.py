"""Pads the columns that were gathered from tables, as `pad_samples.py` would pad their rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle.fetch.samples.pad_rule import Padded, Rule, fields_of
from ladle.sources.schema.ragged import Ragged


def pad_columns(data: Any, rule: Rule, padded: Padded) -> Any:
    """Pad one column or a container of them, and note each padded one in `padded`."""
    # A batch takes only microseconds, so test for the commonest cases without a function call.
    kind = type(data)
    if rule.by_field:
        rule.check_names(fields_of(data))
    if rule.value is None:
        return _trees.map_leaves(lambda c: c.objects() if isinstance(c, Ragged) else c, data)
    if kind is Ragged:
        sizes = data.lengths
        if not rule.first_axis:
            rule.axes_in((sizes.item(0),))
        width = rule.width(sizes)
        batch = rule.filled((len(sizes), width), data.dtype)
        if width:
            places = np.arange(0, batch.size, width, dtype=np.int64)
            data.copy_to(batch, places + (width - sizes) if rule.left else places)
        padded[rule] = batch, (sizes,)
        return batch
    if kind is dict and not rule.by_field:
        batch = data.copy()
        for name, column in data.items():
            if type(column) is not np.ndarray or column.ndim > 1:
                batch[name] = pad_columns(column, rule.of(name), padded)
        return batch
    if kind is not np.ndarray and (names := fields_of(data)) is not None:
        fields = [
            pad_columns(column, rule.of(name), padded)
            for name, column in zip(names, _trees.children(data, names), strict=True)
        ]
        return _trees.rebuild(data, names, fields)
    if isinstance(data, list) or data.ndim == 1:
        return data
    return _pad_array(data, rule, padded)


def _pad_array(data: NDArray[Any], rule: Rule, padded: Padded) -> NDArray[Any]:
    """Pad a column whose rows all have one shape. It is copied only if it has to grow."""
    own, shape, sizes = data.shape, list(data.shape), []
    for number, axis in enumerate((0,) if rule.first_axis else rule.axes_in(own[1:])):
        sizes.append([own[axis + 1]] * own[0])
        shape[axis + 1] = rule.width([own[axis + 1]], number)
    if tuple(shape) == own:
        # Even so, a value that the column cannot hold is refused, as it is by sample.
        rule.filled((0,), data.dtype)
        batch = data
    else:
        batch = rule.filled(shape, data.dtype)
        batch[tuple(map(rule.place, own, shape))] = data
    padded[rule] = batch, sizes
    return batch
