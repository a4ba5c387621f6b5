"""`Batch`: the data of one step with its ids, mask and loss weights, and its micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle._checks import whole
from ladle._keys import Ids

Cut = Callable[[Any, slice], Any]


class Converter(Protocol):
    """Turns NumPy arrays into a framework's tensors."""

    def data(self, data: Any) -> Any: ...
    def weights(self, weights: NDArray[np.float64]) -> Any: ...


class Facts(NamedTuple):
    """The values that a batch shares with its micro-batches."""

    step: int
    epoch: int
    row_weight: float
    custom_collate: bool
    flat_draws: list[str | None]  # the draws to which a custom collate gave no axis of rows
    # The loader's `Destinations` and `RankGroup`. This module may not import the backends.
    find_converter: Callable[[Any], Any]
    group: Any
    origin: Any  # an `Origin`, if the source holds subsets. It knows their ids in the whole
    signature: tuple[int, ...] | None  # what all ranks must have in common, if there are several

    def check_cut(self, cut: object) -> None:
        if cut is None and self.custom_collate:
            raise TypeError(
                "This batch comes from a custom collate, and Ladle does not guess how to cut it. "
                "Pass cut=lambda data, rows: ..., which returns the data of those rows."
            )


class SentRows(NamedTuple):
    """The tensors that went to a device with a batch, so that reading them needs no other copy."""

    converter: Converter
    device: Any
    mask: Any
    importance: Any  # the loss weights before the factor `row_weight`, with 0 for padding
    resets: Any

    def part(self, rows: slice) -> SentRows:
        resets = None if self.resets is None else self.resets[rows]
        return SentRows(self.converter, self.device, self.mask[rows], self.importance[rows], resets)

    def as_padding(self) -> SentRows:
        return self._replace(mask=self.mask & False, importance=self.importance * 0)


class Rows(NamedTuple):
    """Which rows of a batch are real, and how much each weighs.

    Without a mask, the real rows come first and weigh the same.
    """

    real: int
    mask: NDArray[np.bool_] | None = None
    importance: NDArray[np.float64] | None = None
    resets: NDArray[np.bool_] | None = None
    widest: int = 0  # the most rows that any rank has of this step, if there are several ranks
    sent: SentRows | None = None

    @classmethod
    def of(cls, mask: NDArray[np.bool_], *rest: Any) -> Rows:
        return cls(int(np.count_nonzero(mask)), mask, *rest)

    def part(self, rows: Any, real: Any = True) -> Rows:
        """Return a slice of the rows. With a stored mask, `rows` may also be an index array."""
        sent = None
        if self.sent is not None and isinstance(rows, slice) and real is True:
            sent = self.sent.part(rows)
        if self.mask is None:
            return Rows(max(0, min(self.real, rows.stop) - rows.start), None, None, None, 0, sent)
        rest = (
            None if values is None else values[rows] for values in (self.importance, self.resets)
        )
        return Rows.of(self.mask[rows] & real, *rest, 0, sent)

    def full_mask(self, length: int) -> NDArray[np.bool_]:
        """Return a new mask for a batch of `length` rows, whether or not one is stored."""
        if self.mask is not None:
            return self.mask.copy()
        mask = np.zeros(length, bool)
        mask[: self.real] = True
        return mask

    def weights(self, length: int, row_weight: float) -> NDArray[np.float64]:
        """Return the loss weights of a batch of `length` rows."""
        if self.mask is None:
            weights = np.zeros(length)
            weights[: self.real] = row_weight
            return weights
        importance = 1.0 if self.importance is None else self.importance
        return np.where(self.mask, row_weight * importance, 0.0)


class Internals(NamedTuple):
    """The part of a batch that users do not see."""

    rows: Rows
    facts: Facts
    converter: Converter | None


class Batch:
    """One rank's rows for one step, with their ids, mask and loss weights.

    `Loader.batches()` yields these. `len(batch)` is the number of rows, padding rows included.

    Attributes:

    - `data`: what a plain `for` loop over the loader yields, without the draws.
    - `ids`: each row's index in the source, as a NumPy array of int64.
    - `draws`: the extra samples of the loader's `Draws`, or None. With several, a dict by name.
    - `draw_ids`: the ids of those samples, as NumPy arrays of int64, or None.
    - `is_last`: False for a micro-batch that is not the last of its step, and otherwise True.
    """

    __slots__ = ("_converter", "_facts", "_rows", "data", "draw_ids", "draws", "ids", "is_last")

    def __init__(
        self,
        data: Any,
        ids: Ids,
        draws: Any,
        draw_ids: Any,
        rows: Rows,
        facts: Facts,
        converter: Converter | None,
        is_last: bool = True,
    ) -> None:
        self.data, self.ids, self.draws, self.draw_ids = data, ids, draws, draw_ids
        self._rows, self._facts, self._converter, self.is_last = rows, facts, converter, is_last

    def __len__(self) -> int:
        """The number of rows, padding included."""
        return len(self.ids)

    @property
    def step(self) -> int:
        """The number of this step, counted from 0 through all epochs."""
        return self._facts.step

    @property
    def epoch(self) -> int:
        """The number of this batch's epoch, counted from 0."""
        return self._facts.epoch

    @property
    def mask(self) -> Any:
        """A boolean for each row: True for a real row, and False for a padding row."""
        if (sent := self._rows.sent) and sent.converter is self._converter:
            return sent.mask.clone()
        return self._converted(self._rows.full_mask(len(self.ids)))

    @property
    def resets(self) -> Any:
        """Under `Lanes`, a boolean for each row, and under other orders None.

        A row is True if it does not continue the same row of the batch before. Reset a recurrent
        model's state for those rows.
        """
        if (sent := self._rows.sent) and sent.converter is self._converter:
            return None if sent.resets is None else sent.resets.clone()
        resets = self._rows.resets
        return None if resets is None else self._converted(resets.copy())

    @property
    def loss_weights(self) -> Any:
        """The weight of each row's loss, in float64. A padding row has 0.

        `(row_losses * loss_weights).sum()`, added over micro-batches and averaged over ranks,
        is the mean loss of the whole step.
        """
        if (sent := self._rows.sent) and sent.converter is self._converter:
            return sent.importance * self._facts.row_weight
        weights = self._rows.weights(len(self.ids), self._facts.row_weight)
        return weights if self._converter is None else self._converter.weights(weights)

    @property
    def weight(self) -> float:
        """The sum of `loss_weights`. Multiply a mean loss over the real rows by it."""
        if self._rows.importance is not None:
            return float(self._rows.weights(len(self.ids), self._facts.row_weight).sum())
        return self._rows.real * self._facts.row_weight

    def to(self, device: Any) -> Batch:
        """Return a batch of the same rows in a framework or on a device.

        The draws, mask, resets and loss weights follow the data, and the ids stay NumPy arrays.
        A copy to CUDA goes through the loader's pinned buffers and side stream.

        - `device`: `"torch"`, `"jax"`, `"tensorflow"`, or a torch or JAX device such as `"cuda:0"`.
        """
        converter = self._facts.find_converter(device)
        if converter.sends:
            return send_batch(self, converter)
        data, draws = converter.data((self.data, self.draws))
        rest = self._rows, self._facts, converter, self.is_last
        return Batch(data, self.ids, draws, self.draw_ids, *rest)

    def microbatches(
        self, size: int, *, cut: Callable[[Any, slice], Any] | None = None
    ) -> Iterator[Batch]:
        """Yield consecutive parts of this batch, each a `Batch` whose data is a view of this one's.

        All ranks get the same number of parts, as FSDP needs. A rank with fewer rows gets smaller
        parts. If it has fewer rows than parts, each remaining part is one padding row.

        - `size`: the most rows in a part.
        - `cut`: `cut(data, rows)` returns the data for a slice of rows. It is needed after a
          custom `collate`, whose layout Ladle cannot know.
        """
        size = whole("The size of a micro-batch", size)
        return _parts(self, size, cut, self._rows.widest)

    def _converted(self, flags: NDArray[np.bool_]) -> Any:
        return flags if self._converter is None else self._converter.data(flags)

    def _repr_html_(self) -> str | None:
        """Show a batch of images as a grid, in a notebook."""
        # By name, because the report lies above this module.
        html: str | None = import_module("ladle.report.grid").batch_html(self)
        return html

    def __repr__(self) -> str:
        from ladle._outline import outline  # Imported here, to keep `import ladle` quick.

        padding = len(self) - self._rows.real
        note = f", padding={padding}" if padding else ""
        draws = "" if self.draws is None else f", draws={outline(self.draws)}"
        return (
            f"Batch(rows={len(self)}{note}, step={self.step}, epoch={self.epoch}, "
            f"data={outline(self.data)}{draws})"
        )


def internals_of(batch: Batch) -> Internals:
    return Internals(batch._rows, batch._facts, batch._converter)  # noqa: SLF001


def send_batch(batch: Batch, destination: Any) -> Batch:
    """Move a batch to a torch device, together with its mask, weights and resets."""
    rows, facts, _ = internals_of(batch)
    device, sent = destination.device(), rows.sent
    if sent is not None and sent.device == device:
        own = sent.mask, sent.importance, sent.resets
    else:
        importance = destination.host_weights(rows.weights(len(batch), 1.0))
        own = rows.full_mask(len(batch)), importance, rows.resets
    data, draws, own = destination.data((batch.data, batch.draws, own))
    rows = rows._replace(sent=SentRows(destination, device, *own))
    return Batch(data, batch.ids, draws, batch.draw_ids, rows, facts, destination, batch.is_last)


def own_microbatches(batch: Batch, size: int, cut: Cut | None) -> Iterator[Batch]:
    """Like `microbatches`, but in as few parts as this rank needs."""
    return _parts(batch, size, cut, 0)


def _parts(batch: Batch, size: int, cut: Cut | None, widest: int) -> Iterator[Batch]:
    """Cut a batch into as many parts as one of `widest` rows has."""
    if size >= max(len(batch), widest):
        return iter([batch])
    if len(batch) > 1:
        internals_of(batch).facts.check_cut(cut)
    if widest:
        return _parts_in_lockstep(batch, size, cut, max(len(batch), widest))
    return (
        slice_batch(batch, slice(start, min(start + size, len(batch))), cut)
        for start in range(0, len(batch), size)
    )


def _parts_in_lockstep(batch: Batch, size: int, cut: Cut | None, widest: int) -> Iterator[Batch]:
    limits = [min(size, widest - start) for start in range(0, widest, size)]
    start, part = 0, batch
    for number, length in enumerate(_lengths(len(batch), limits)):
        if length and len(batch) > 1:
            part = slice_batch(batch, slice(start, start + length), cut)
        rows, facts, converter = internals_of(part)
        if not length:
            sent = rows.sent and rows.sent.as_padding()
            rows = rows._replace(real=0, mask=np.zeros(1, bool), sent=sent)
        # With its limit, a part can be cut in lockstep again.
        rest = rows._replace(widest=limits[number]), facts, converter
        is_last = batch.is_last and number == len(limits) - 1
        yield Batch(part.data, part.ids, part.draws, part.draw_ids, *rest, is_last)
        start += length


def _lengths(rows: int, limits: list[int]) -> list[int]:
    """Divide rows among parts, of which only the last may have a smaller limit than the others."""
    full = limits[0] * (len(limits) - 1)
    if rows > full:
        return [*limits[:-1], rows - full]
    last = min(limits[-1], rows // len(limits))
    each, extra = divmod(rows - last, len(limits) - 1)
    return [*(each + (number < extra) for number in range(len(limits) - 1)), last]


def slice_batch(batch: Batch, rows: slice, cut: Cut | None) -> Batch:
    """Return consecutive rows as a view. Without `cut`, each column is cut on its first axis."""
    own, facts, converter = internals_of(batch)
    length, draws, draw_ids = len(batch), batch.draws, batch.draw_ids
    cut = cut or (lambda data, rows: take_rows(data, rows, length))
    if draw_ids is not None:
        draws = cut_draws(draws, draw_ids, rows, take_rows, facts.flat_draws, cut)
        draw_ids = cut_draws(draw_ids, draw_ids, rows, take_rows)
    rest = own.part(rows), facts, converter, batch.is_last and rows.stop == length
    return Batch(cut(batch.data, rows), batch.ids[rows], draws, draw_ids, *rest)


def check_column(column: Any, length: int) -> Any:
    """Return a column, unless its first axis is not the `length` rows of its batch."""
    shape = (len(column),) if isinstance(column, list) else tuple(getattr(column, "shape", ()))
    if shape[:1] != (length,):
        raise ValueError(
            f"A batch of {length} rows holds a {type(column).__name__} of shape {shape}, which "
            "cannot be cut by row. Pass cut=lambda data, rows: ..."
        )
    return column


def take_rows(data: Any, rows: Any, length: int) -> Any:
    return _trees.map_columns(lambda column: check_column(column, length)[rows], data)


def cut_draws(
    draws: Any,
    ids: Any,
    rows: Any,
    take: Callable[[Any, Any, int], Any],
    flat: Collection[str | None] = (),
    cut: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """Return the draws that belong to a slice, or an array, of a batch's rows.

    `take(data, rows, length)` cuts columns of that length. Draws named in `flat` are `rows * k`
    samples in the layout of a custom collate, and go to `cut` if there is one.
    """

    def of_one(name: str | None, draws: Any, ids: Any) -> Any:
        # A pool that the whole batch shares has no axis of rows.
        if ids is None or len(ids.shape) == 1:
            return draws
        length, k = ids.shape
        if name not in flat:
            return take(draws, rows, length)
        if isinstance(rows, slice):
            samples = slice(rows.start * k, rows.stop * k)
        else:
            samples = (rows[:, None] * k + np.arange(k)).ravel()
        return take(draws, samples, length and length * k) if cut is None else cut(draws, samples)

    if isinstance(ids, dict):
        return {name: of_one(name, draws[name], ids[name]) for name in ids}
    return of_one(None, draws, ids)
