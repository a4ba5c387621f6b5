"""A batch with its facts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle._checks import whole
from ladle._keys import Ids


class Converter(Protocol):
    def data(self, data: Any) -> Any: ...
    def weights(self, weights: NDArray[np.float64]) -> Any: ...


class Facts(NamedTuple):
    """What a batch shares with its micro-batches."""

    step: int
    epoch: int
    row_weight: float
    custom_collate: bool
    # Handed in, because a batch lies below the backends and may not import them.
    find_converter: Callable[[Any], Converter]


class Batch:
    """One rank's rows for one step, made by `Loader.batches()`.

    Attributes:
        data: what plain iteration yields.
        ids: the index in the source of each row, as NumPy int64.
        is_last: False for every micro-batch but the last of its step.
    """

    __slots__ = ("_converter", "_facts", "_real_rows", "data", "ids", "is_last")

    def __init__(
        self,
        data: Any,
        ids: Ids,
        real_rows: int,
        facts: Facts,
        converter: Converter | None,
        is_last: bool = True,
    ) -> None:
        self.data, self.ids, self.is_last = data, ids, is_last
        self._real_rows, self._facts, self._converter = real_rows, facts, converter

    def __len__(self) -> int:
        """The number of rows, padding included."""
        return len(self.ids)

    @property
    def step(self) -> int:
        """The number of this step, counted from 0 through all epochs."""
        return self._facts.step

    @property
    def epoch(self) -> int:
        return self._facts.epoch

    @property
    def mask(self) -> Any:
        """True for each real row, False for padding."""
        mask = self._mask()
        return mask if self._converter is None else self._converter.data(mask)

    @property
    def loss_weights(self) -> Any:
        """The weight of each row's loss, in float64.

        `(row_losses * loss_weights).sum()`, added over micro-batches and averaged over ranks,
        is the mean loss of the whole step.
        """
        weights = np.where(self._mask(), self._facts.row_weight, 0.0)
        return weights if self._converter is None else self._converter.weights(weights)

    @property
    def weight(self) -> float:
        """The sum of `loss_weights`: the factor for a mean loss over the real rows."""
        return self._real_rows * self._facts.row_weight

    def to(self, device: Any) -> Batch:
        """Return this batch on a device or in a framework. Takes what the loader's `to` takes."""
        converter = self._facts.find_converter(device)
        data = converter.data(self.data)
        return Batch(data, self.ids, self._real_rows, self._facts, converter, self.is_last)

    def microbatches(
        self, size: int, *, cut: Callable[[Any, slice], Any] | None = None
    ) -> Iterator[Batch]:
        """Yield consecutive parts of at most `size` rows, as views of this batch.

        `cut(data, rows)` returns the data of a slice of rows. It is needed after a custom
        `collate`, whose layout Ladle cannot know.
        """
        size = whole("The size of a micro-batch", size)
        if size >= len(self):
            return iter([self])
        if cut is None and self._facts.custom_collate:
            raise TypeError(
                "This batch comes from a custom collate, and Ladle does not guess how to cut it. "
                "Pass microbatches(size, cut=lambda data, rows: ...), where rows is a slice."
            )
        return (
            self._part(slice(start, min(start + size, len(self))), cut or self._cut)
            for start in range(0, len(self), size)
        )

    def _mask(self) -> NDArray[np.bool_]:
        return np.arange(len(self)) < self._real_rows

    def _part(self, rows: slice, cut: Callable[[Any, slice], Any]) -> Batch:
        real_rows = max(0, min(self._real_rows, rows.stop) - rows.start)
        is_last = self.is_last and rows.stop == len(self)
        data = cut(self.data, rows)
        return Batch(data, self.ids[rows], real_rows, self._facts, self._converter, is_last)

    def _cut(self, data: Any, rows: slice) -> Any:
        def cut_column(column: Any) -> Any:
            shape = (len(column),) if isinstance(column, list) else getattr(column, "shape", ())
            if tuple(shape[:1]) != (len(self),):
                raise ValueError(
                    f"A batch of {len(self)} rows holds a {type(column).__name__} of shape "
                    f"{tuple(shape)}, which cannot be cut by row. Pass microbatches(size, cut=...)."
                )
            return column[rows]

        return _trees.map_columns(cut_column, data)

    def __repr__(self) -> str:
        padding = len(self) - self._real_rows
        note = f", padding={padding}" if padding else ""
        return f"Batch(rows={len(self)}{note}, step={self.step}, epoch={self.epoch})"
