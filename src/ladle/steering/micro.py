"""Where a step is cut, what a loss function is given, and how its answer is weighed."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle.batch import Batch

REDUCTIONS = ("none", "mean", "sum", "tokens")
# A single number cannot be taken apart again, so these need rows that all weigh the same.
SCALARS = ("mean", "sum")

Cut = Callable[[Any, Any], Any]


class MicroBatch(NamedTuple):
    """Some rows of a batch, in a form that can be traced. `rows` are their places in the batch."""

    data: Any
    mask: Any
    loss_weights: Any
    rows: Any
    draws: Any
    draw_ids: Any
    resets: Any


class Ops(NamedTuple):
    """The little that the frameworks spell differently."""

    widen: Callable[[Any], Any]  # to float32 at least
    like: Callable[[Any, Any], Any]  # the first, in the dtype and the place of the second
    where: Callable[[Any, Any, Any], Any]
    sum: Callable[..., Any]  # over all axes, or those given


class Weighed(NamedTuple):
    """A micro-batch's share of the loss and of the tokens, and what it says about each row."""

    loss: Any
    tokens: Any
    losses: Any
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


def from_batch(batch: Batch, weights: NDArray[Any], convert: Callable[[Any], Any]) -> MicroBatch:
    """Return a whole batch as a micro-batch, with `convert` applied to each column."""
    extras = (getattr(batch, name, None) for name in ("draws", "draw_ids", "resets"))
    return MicroBatch(
        _trees.map_columns(convert, batch.data),
        *map(convert, (backends.to_host(batch.mask), weights, np.arange(len(batch)))),
        *(None if extra is None else _trees.map_columns(convert, extra) for extra in extras),
    )


def select(whole: MicroBatch, rows: Any, cut: Cut | None) -> MicroBatch:
    """Return the part of a batch that a slice, or an array of rows, stands for."""

    def take(data: Any) -> Any:
        return _trees.map_columns(lambda column: column[rows], data)

    def drawn(draws: Any, ids: Any) -> Any:
        if isinstance(ids, dict):
            return {name: drawn(draws[name], ids[name]) for name in ids}
        # A pool that the whole batch shares has no axis of rows.
        return take(draws) if ids is not None and len(ids.shape) == 2 else draws

    data, mask, weights, places, draws, draw_ids, resets = whole
    return MicroBatch(
        take(data) if cut is None else cut(data, rows),
        mask[rows],
        weights[rows],
        places[rows],
        drawn(draws, draw_ids),
        drawn(draw_ids, draw_ids),
        None if resets is None else resets[rows],
    )


def weigh(ops: Ops, reduction: str, returned: Any, weights: Any, masked: bool = True) -> Weighed:
    """Weigh what a loss function returned. `masked` says that some weights may be zero."""
    rows = weights.shape[0]
    losses, *token_weights, outputs = _unpack(reduction, returned, rows)
    losses, tokens = ops.widen(losses), None
    weights = ops.like(weights, losses)
    if reduction in SCALARS:
        weight = ops.sum(weights) if reduction == "mean" else weights[0]
        loss = ops.where(weight != 0, losses, 0.0) if masked else losses
        return Weighed(loss * weight, None, None, outputs)
    sums = losses
    if reduction == "tokens":
        counts = ops.like(token_weights[0], losses)
        sums = ops.where(counts != 0, losses, 0.0) * counts
        if axes := tuple(range(1, len(losses.shape))):
            sums, counts = ops.sum(sums, axes), ops.sum(counts, axes)
        tokens, losses = ops.sum(counts * weights), sums / ops.where(counts != 0, counts, 1.0)
    if masked:
        sums = ops.where(weights != 0, sums, 0.0)
    return Weighed(ops.sum(sums * weights), tokens, losses, outputs)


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
