"""Predictions and metrics that do not depend on the batch size or the number of ranks."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle._checks import flag
from ladle._keys import Ids
from ladle.backends.rank_group import WORLD
from ladle.batch import Batch
from ladle.steering import agreement
from ladle.steering.global_batch import own_rows
from ladle.steering.rows import column, group_of, identify, numbers
from ladle.training.batches import (
    facts_of,
)


class Evaluated(NamedTuple):
    """The result of an `Evaluation`, as a named tuple.

    Attributes:

    - `ids`: the ids of the samples that were added, each once, in ascending order.
    - `predictions`: the predictions for those ids in the same order, or None.
    - `metrics`: a dict with each metric's mean over those samples.
    """

    ids: Ids
    predictions: Any
    metrics: dict[str, float]


class _Part(NamedTuple):
    """The real rows of one call to `Evaluation.add`."""

    ids: Ids
    predictions: Any
    # For each row, the weighted sum of a metric and the sum of its weights.
    metrics: dict[str, NDArray[np.float64]]


class Evaluation:
    """Collects predictions and metrics for each row, and returns them in the source's order.

    Call `add` for each batch, and `result` at the end. Padding rows are left out and each sample
    counts once, so the result does not depend on the batch size or the number of ranks.
    """

    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self._signature: tuple[int, ...] | None = None
        self._group = WORLD

    def add(self, batch: Batch | Any, predictions: Any = None, **metrics: Any) -> None:
        """Record copies of the predictions and metrics for some rows.

        - `batch`: a batch, a micro-batch or an array of ids. It says which sample each row is, and
          which rows are padding.
        - `predictions`: an array or a tensor with one entry for each row, or a tuple or dict of
          those.
        - `**metrics`: for each name, one number for each row, or `(values, weights)` with one of
          each for every token.
        """
        ids, mask = identify(batch)
        predictions, metrics = own_rows(batch, (predictions, metrics))
        real = np.arange(len(ids)) if mask is None else np.flatnonzero(mask)
        if predictions is not None:
            predictions = _trees.map_leaves(
                lambda leaf: column("A prediction", leaf, len(ids))[real], predictions
            )
        sums = {name: _sums(name, values, len(ids))[real] for name, values in metrics.items()}
        part = _Part(ids[real], predictions, sums)
        _check_alike([*self._parts[:1], part])
        self._parts.append(part)
        if self._signature is None and isinstance(batch, Batch):
            self._signature, self._group = facts_of(batch).signature, group_of(batch)

    def result(self, *, gather: bool = True) -> Evaluated:
        """Return `(ids, predictions, metrics)`, with each sample as it was first added.

        - `gather`: if true, every rank of the loader's process group must call this, and each gets
          the rows of all ranks. If false, the result has only this rank's rows.
        """
        parts = self._parts
        if flag("gather", gather):
            signatures, by_rank = zip(*self._group.gather((self._signature, parts)), strict=True)
            if all(signatures):
                agreement.compare(np.array(signatures, np.float64)[:, : agreement.LASTING])
            parts = [part for own in by_rank for part in own]
        if not parts:
            raise ValueError("This evaluation is empty. Call add(batch, ...) for each batch first.")
        _check_alike(parts)
        parts = [part for part in parts if len(part.ids)] or parts
        ids, rows = np.unique(np.concatenate([part.ids for part in parts]), return_index=True)
        metrics = {}
        for name in parts[0].metrics:
            total, weight = np.concatenate([part.metrics[name] for part in parts])[rows].sum(0)
            metrics[name] = float(total) / float(weight) if weight else math.nan
        predictions = parts[0].predictions
        if predictions is not None:
            columns = zip(*(_trees.leaves(part.predictions) for part in parts), strict=True)
            predictions = _trees.map_leaves(lambda _: _take(next(columns), rows), predictions)
        return Evaluated(ids, predictions, metrics)


def _sums(name: str, values: Any, rows: int) -> NDArray[np.float64]:
    if not isinstance(values, tuple):
        return np.stack([numbers(name, values, rows), np.ones(rows)], 1, dtype=np.float64)
    arrays = [column(name, part, rows).astype(np.float64) for part in values]
    if len(arrays) != 2 or arrays[0].shape != arrays[1].shape:
        raise ValueError(
            f"{name} has the shapes {[array.shape for array in arrays]}. Give (values, weights), "
            "both of one shape."
        )
    values, weights = arrays
    weighted = np.where(weights != 0, values, 0) * weights
    axes = tuple(range(1, weights.ndim))
    return np.stack([weighted.sum(axes), weights.sum(axes)], 1)


def _check_alike(parts: list[_Part]) -> None:
    def layout(part: _Part) -> Any:
        shape = _trees.map_leaves(lambda leaf: None if leaf is None else "array", part.predictions)
        return repr(shape), sorted(part.metrics)

    first = layout(parts[0])
    for other in map(layout, parts[1:]):
        if other != first:
            raise ValueError(
                f"One batch gave the predictions and metrics {first}, and another {other}. Give "
                "the same ones for every batch."
            )


def _take(parts: tuple[NDArray[Any], ...], rows: Ids) -> Any:
    """Return some rows of the joined parts: a list, if batches were padded to unequal widths."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)[rows]
    every = [row for part in parts for row in part]
    return [every[row] for row in rows]
