"""Converts a batch to a model's keyword arguments, without its padding rows."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ladle import _trees
from ladle.batch import Batch, cut_draws
from ladle.training.batches import (
    facts_of,
    host_mask,
    rows_of,
    with_data,
    with_rows,
)
from ladle.transformers._heads import IGNORED, TokenHead


class Inputs(NamedTuple):
    """A model's keyword arguments, and a batch of the same rows that holds only the labels."""

    arguments: dict[str, Any]
    batch: Batch

    @property
    def real(self) -> int:
        return rows_of(self.batch).real

    def tokens(self, head: TokenHead) -> int:
        """Count the tokens of the real rows that the loss is a mean over."""
        return int(head.counts(self.arguments).sum()) if self.real else 0

    @property
    def counted(self) -> dict[str, Any]:
        """The arguments in which the Trainer is to count labels. A padding row's are all -100."""
        if self.real:
            return self.arguments
        names = self.arguments.keys() & {"labels", "shift_labels"}
        return {name: torch.full(self.arguments[name].shape, IGNORED) for name in names}


def as_inputs(batch: Batch, columns: Collection[str] | None) -> Inputs:
    """Keep the real rows of `columns`, or of all columns if that is None.

    A batch with no real row keeps one padding row, since every rank must run the model.
    """
    if not isinstance(batch.data, Mapping):
        raise TypeError(
            f"A Trainer needs batches that are dicts of the model's arguments, and this one is a "
            f"{type(batch.data).__name__}. Give the loader a dict of columns, or dicts as samples."
        )
    batch, mask = batch.to("torch"), host_mask(batch)
    arguments = {
        "labels" if name in ("label", "label_ids") and "labels" not in batch.data else name: column
        for name, column in batch.data.items()
        if columns is None or name in columns
    }
    draws, rows = batch.draws, np.arange(len(batch))
    if not mask.all():
        rows = np.flatnonzero(mask) if mask.any() else rows[:1]
    if len(rows) < len(batch):
        arguments = _take(arguments, rows, len(batch))
        draws = cut_draws(draws, batch.draw_ids, rows, _take, facts_of(batch).flat_draws)
    if draws is not None:
        arguments["draws"] = draws
    # With no converter, so that the labels and the weights stay on the host.
    on_host = with_data(batch, None, None, None)
    return Inputs(arguments, with_rows(on_host, rows, (None, arguments.get("labels"))))


def _take(data: Any, rows: Any, length: int) -> Any:
    def take(column: Any) -> Any:
        if isinstance(column, list) and len(column) == length:
            return [column[row] for row in rows]
        if not getattr(column, "shape", ()):
            return column
        if len(column) != length:
            raise ValueError(
                f"A batch of {length} rows holds a column of shape {tuple(column.shape)}, so its "
                "padding rows cannot be taken out. Use last='keep', or a collate that keeps rows."
            )
        return column[torch.from_numpy(rows) if torch.is_tensor(column) else rows]

    return _trees.map_columns(take, data)
