"""Gives adapters access to the internals of a batch. No function here changes a batch."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.backends import Destination
from ladle.batch import Batch, Converter, Cut, Facts, Rows, internals_of, slice_batch


def facts_of(batch: Batch) -> Facts:
    return internals_of(batch).facts


def rows_of(batch: Batch) -> Rows:
    return internals_of(batch).rows


def host_mask(batch: Batch) -> NDArray[np.bool_]:
    """Return `batch.mask` as a NumPy array, without a trip to the batch's device."""
    return rows_of(batch).full_mask(len(batch))


def host_weights(batch: Batch) -> NDArray[np.float64]:
    """Return `batch.loss_weights` as a NumPy array, without a trip to the batch's device."""
    rows, facts, _ = internals_of(batch)
    return rows.weights(len(batch), facts.row_weight)


def is_sent(batch: Batch) -> bool:
    """Tell whether a batch is on a torch device, and its mask and weights went there with it."""
    rows, _, converter = internals_of(batch)
    return rows.sent is not None and rows.sent.converter is converter


def as_gpu(device: Any) -> Any:
    """Return a torch device if copies to it can run during a step, and otherwise None."""
    destination = Destination(device)
    return device if destination.sends and destination.transfer.overlaps(device) else None


def sent_like(batch: Batch, data: Any, gpu: Any) -> Any:
    """Move data that was made from a batch by its loader's transfer. With no GPU, return it."""
    return data if gpu is None else facts_of(batch).find_converter(gpu).data(data)


def is_even(batch: Batch) -> bool:
    """Tell whether all rows are real and weigh the same."""
    rows = rows_of(batch)
    return rows.real == len(batch) and rows.importance is None


def with_scaled_weights(batch: Batch, factor: float) -> Batch:
    rows, facts, converter = internals_of(batch)
    facts = facts._replace(row_weight=facts.row_weight * factor)
    return Batch(
        batch.data, batch.ids, batch.draws, batch.draw_ids, rows, facts, converter, batch.is_last
    )


def among_replicas(batch: Batch, replicas: int, cut: Cut | None) -> list[Batch]:
    """Cut a batch into even runs of rows, weighted as if the replicas were ranks.

    If there are fewer rows than replicas, some of the runs are empty. The first never is.
    """
    if replicas == 1:
        return [batch]
    if cut is None and facts_of(batch).custom_collate:
        raise TypeError(
            "The batches come from a custom collate, and Ladle does not guess how to cut them "
            "among replicas. Pass cut=lambda data, rows: ..., where rows is a slice."
        )
    edges = [-(-len(batch) * replica // replicas) for replica in range(replicas + 1)]
    batch = with_scaled_weights(batch, replicas)
    return [slice_batch(batch, slice(*rows), cut) for rows in pairwise(edges)]


def with_data(batch: Batch, data: Any, draws: Any, converter: Converter | None) -> Batch:
    """Return the same rows with other data. `converter` will place their mask and weights."""
    rows, facts, _ = internals_of(batch)
    return Batch(data, batch.ids, draws, batch.draw_ids, rows, facts, converter, batch.is_last)


def with_rows(
    batch: Batch,
    rows: Ids,
    data: Any,
    draws: Any = None,
    draw_ids: Any = None,
    *,
    real: NDArray[np.bool_] | bool = True,
) -> Batch:
    """Return a batch of the rows numbered `rows`, given their data, which it converts.

    Rows may repeat. Those where `real` is false become padding.
    """
    own, facts, converter = internals_of(batch)
    if converter is not None:
        data, draws = converter.data((data, draws))
    chosen = own._replace(mask=host_mask(batch)).part(rows, real)
    return Batch(data, batch.ids[rows], draws, draw_ids, chosen, facts, converter)
