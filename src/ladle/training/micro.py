"""Cuts a batch into micro-batches, and weights the losses that a loss function returns."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle.batch import Batch, check_column, cut_draws
from ladle.training.batches import (
    facts_of,
)

REDUCTIONS = ("none", "mean", "sum", "tokens")
# A single number cannot be taken apart again, so these need rows that all weigh the same.
SCALARS = ("mean", "sum")
BATCH_NORM_WARNING = (
    "The model has batch normalisation, which takes its statistics from each micro-batch, so the "
    "gradients depend on the cut. Use group or layer normalisation, or freeze those layers."
)

Cut = Callable[[Any, Any], Any]


class MicroBatch(NamedTuple):
    """The rows that `accumulate` gives to a loss function, as a named tuple that can be traced.

    Attributes:

    - `data`: the batch's data, cut to these rows.
    - `mask`: True for each real row. For a mean or a sum, it is all True.
    - `loss_weights`: each row's weight. `accumulate` applies these, so the loss function must not.
    - `rows`: the places of these rows in the batch.
    - `draws`, `draw_ids`: the draws of these rows and their ids, or None.
    - `resets`: the batch's `resets` for these rows, or None.
    """

    data: Any
    mask: Any
    loss_weights: Any
    rows: Any
    draws: Any
    draw_ids: Any
    resets: Any


class Ops(NamedTuple):
    """The few tensor operations that each framework spells in its own way."""

    widen: Callable[[Any], Any]  # to float32 at least
    like: Callable[[Any, Any], Any]  # the first, in the dtype and the place of the second
    where: Callable[[Any, Any, Any], Any]
    sum: Callable[..., Any]  # over all axes, or those given


class Weighed(NamedTuple):
    """A loss to differentiate and the gradient to start from, then each row's loss and weight.

    A mean or a sum counts as one row.
    """

    target: Any
    seed: Any
    losses: Any
    weights: Any
    outputs: Any


def bounds(weights: NDArray[Any], size: int, reduction: str) -> list[int]:
    """Return where each micro-batch starts, and where the last one stops."""
    edges = [0, len(weights)]
    if reduction in SCALARS and np.count_nonzero(weights != weights[0]):
        real = weights[weights != 0]
        if real.min() != real.max():
            raise ValueError(
                f"The rows of this batch weigh from {real.min():.3g} to {real.max():.3g}, which "
                f"a loss that is already a {reduction} cannot follow. Return one loss for each "
                "row, with reduction='none'."
            )
        edges[1:1] = (np.flatnonzero(np.diff(weights)) + 1).tolist()

    return [start for run in pairwise(edges) for start in range(*run, size)] + edges[-1:]


def finer(edges: list[int], parts: int) -> list[int]:
    """Halve the largest micro-batches until there are `parts`, or each has a single row."""
    edges = list(edges)
    while len(edges) <= min(parts, edges[-1]):
        largest = int(np.diff(edges).argmax())
        edges.insert(largest + 1, (edges[largest] + edges[largest + 1] + 1) // 2)
    return edges


def extras(batch: Batch) -> tuple[Any, Any, Any]:
    return batch.draws, batch.draw_ids, batch.resets


def from_batch(batch: Batch, weights: Any, convert: Callable[[Any], Any]) -> MicroBatch:
    """Return a whole batch as a micro-batch, with `convert` applied to each column."""
    data, others = _trees.map_columns(convert, (batch.data, extras(batch)))
    return MicroBatch(data, *map(convert, (weights != 0, weights, np.arange(len(batch)))), *others)


def check_columns(batch: Batch) -> None:
    """Refuse data that cannot be cut along the first axis of each column."""
    facts_of(batch).check_cut(None)
    _trees.map_columns(lambda column: check_column(column, len(batch)), batch.data)


def select(whole: MicroBatch, rows: Any, cut: Cut | None, flat: Sequence[Any]) -> MicroBatch:
    """Return the part of a batch that a slice, or an array of rows, stands for."""
    data, mask, weights, places, draws, draw_ids, resets = whole
    return MicroBatch(
        _take(data, rows) if cut is None else cut(data, rows),
        mask[rows],
        weights[rows],
        places[rows],
        cut_draws(draws, draw_ids, rows, _take, flat, cut),
        cut_draws(draw_ids, draw_ids, rows, _take),
        None if resets is None else resets[rows],
    )


def _take(data: Any, rows: Any, length: int | None = None) -> Any:
    """Unchecked, since a graph may not know the lengths. `check_columns` has seen them."""
    return _trees.map_columns(lambda column: None if column is None else column[rows], data)


def weigh(ops: Ops, reduction: str, returned: Any, weights: Any) -> Weighed:
    """Check and weigh what a loss function returned."""
    target, *token_weights, outputs = _unpack(reduction, returned, weights.shape[0])
    target = ops.widen(target)
    weights = ops.like(weights, target)
    if reduction == "none":
        return Weighed(target, weights, target, weights, outputs)
    if reduction in SCALARS:
        weight = ops.sum(weights) if reduction == "mean" else weights[0]
        return Weighed(target, weight, target[None], weight[None], outputs)
    counts, axes = ops.like(token_weights[0], target), tuple(range(1, len(target.shape)))
    seed = counts * weights[(slice(None), *(None for _ in axes))]
    sums = ops.where(counts != 0, target, 0.0) * counts
    if axes:
        sums, counts = ops.sum(sums, axes), ops.sum(counts, axes)
    losses = sums / ops.where(counts != 0, counts, 1.0)
    return Weighed(target, seed, losses, counts * weights, outputs)


def totals(ops: Ops, losses: Any, weights: Any) -> tuple[Any, Any]:
    """Return the weighted sum of the losses, and the sum of the weights."""
    return ops.sum(ops.where(weights != 0, losses, 0.0) * weights), ops.sum(weights)


def _unpack(reduction: str, returned: Any, rows: int | None) -> tuple[Any, ...]:
    """Return the losses, the tokens' weights if there are any, and the outputs or None."""
    count = 2 if reduction == "tokens" else 1
    parts = returned if isinstance(returned, tuple) else (returned,)
    if len(parts) == count:
        parts = (*parts, None)
    shapes = [getattr(part, "shape", None) for part in parts[:count]]
    if len(parts) != count + 1 or any(shape is None for shape in shapes):
        fits = False
    elif reduction in SCALARS:
        fits = len(parts[0].shape) == 0
    elif reduction == "none":
        fits = _agree(shapes[0], (rows,))
    else:
        fits = _agree(parts[0].shape[:1], (rows,)) and _agree(*shapes)
    if not fits:
        wanted = {
            "none": "one loss for each row",
            "tokens": "losses and their weights, both of one shape that begins with the rows",
        }.get(reduction, "a scalar")
        raise ValueError(
            f"With reduction={reduction!r} the loss function must return {wanted}, and then any "
            f"outputs as one more value. For {rows or 'some'} rows it returned "
            f"{_trees.map_leaves(_describe, returned)}."
        )
    if parts[-1] is not None:
        for output in _trees.leaves(parts[-1]):
            if not _agree(getattr(output, "shape", ())[:1], (rows,)):
                raise ValueError(
                    f"For {rows or 'some'} rows the loss function gave the output "
                    f"{_describe(output)}. Outputs must be tensors with one entry for each row."
                )
    return parts


def _agree(left: Any, right: Any) -> bool:
    """Compare shapes, in which None is a length that a graph does not know yet."""
    return len(left) == len(right) and all(
        one is None or other is None or one == other for one, other in zip(left, right, strict=True)
    )


def _describe(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
