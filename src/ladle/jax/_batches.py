"""`ladle.jax.batches`: pads each batch to one of a few sizes, and places it on devices."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding

from ladle import _trees, backends
from ladle._checks import instance, whole
from ladle._keys import Ids
from ladle.batch import Batch, check_column, cut_draws, take_rows
from ladle.jax._global_placement import GlobalPlacement
from ladle.jax._placement import LocalPlacement
from ladle.loader import Loader
from ladle.plan.schedules import Tokens
from ladle.steering.loader_view import view_of
from ladle.training.batches import (
    facts_of,
    host_mask,
    with_rows,
)
from ladle.training.looks import AdapterLoop
from ladle.training.micro import Cut

Placement = LocalPlacement | GlobalPlacement


def batches(
    loader: Loader,
    sharding: Any = None,
    *,
    sizes: Iterable[int] | None = None,
    cut: Cut | None = None,
) -> Iterator[Batch]:
    """Iterate over one epoch of `Batch` objects, each padded to one of a few sizes.

    With few sizes, `jax.jit` compiles only a few times. A padding row is a copy of a real row,
    with a false `mask` and a loss weight of 0. No batch is taken from the loader in advance.

    - `loader`: the `Loader` to read. Its batch size may change between any two batches.
    - `sharding`: a `NamedSharding` whose first axis splits the rows, or a device. With `None`, the
      data stays as the loader gives it. If the sharding spans processes, each process reads the
      rows that its devices hold, and the data, the mask and the weights are global arrays.
    - `sizes`: the numbers of rows to pad this process's part to. For a larger batch, the largest
      is doubled as often as needed. By default, the loader's first size and its halves.
    - `cut`: a function `cut(data, rows)` that selects rows of the data, needed after a custom
      `collate`. `rows` is an array of row numbers.
    """
    instance("loader", loader, Loader)
    if cut is None and not view_of(loader).spec.rows_first:
        raise TypeError(
            "This loader has a custom collate, and Ladle does not guess how to pad its batches. "
            "Pass cut=lambda data, rows: ..., where rows is an array of row numbers."
        )
    placement = _placement(sharding, loader)
    multiple = 1 if placement is None else placement.multiple
    ladder = _halves(loader, multiple) if sizes is None else _checked(sizes, multiple)
    return _Epoch(loader, ladder, placement, cut)


def _placement(sharding: Any, loader: Loader) -> Placement | None:
    if sharding is None:
        return None
    if isinstance(sharding, jax.Device):
        sharding = SingleDeviceSharding(sharding)
    if not isinstance(sharding, (NamedSharding, SingleDeviceSharding)):
        raise TypeError(
            f"sharding is {sharding!r:.80}. Pass NamedSharding(mesh, PartitionSpec('data')), "
            "a device, or None."
        )
    if sharding.is_fully_addressable:
        return LocalPlacement(sharding)
    return GlobalPlacement(sharding, loader)


def _halves(loader: Loader, multiple: int) -> list[int]:
    """Return the default sizes: the loader's first batch size, and its successive halves.

    They come from the size given at construction, so that a resumed run has the same shapes.
    """
    view = view_of(loader)
    sizing, ranks = view.first_sizing, view.shard().world_size
    first = 1 if sizing.tokens else -(-sizing.over_ranks(sizing.given(0), ranks) // ranks)
    units = -(-first // multiple)
    return sorted({multiple * -(-units >> halved) for halved in range(units.bit_length() + 1)})


def _checked(sizes: Any, multiple: int) -> list[int]:
    ladder = sorted(whole("A size", size) for size in sizes) if isinstance(sizes, Iterable) else []
    if not ladder or any(size % multiple for size in ladder):
        raise ValueError(
            f"sizes is {sizes!r}, and this process's rows are split {multiple} way(s). Give a "
            f"list of multiples of {multiple}."
        )
    return ladder


class _Epoch:
    """The iterator of `batches`. Unlike a generator, it can retry a batch after an error."""

    def __init__(
        self, loader: Loader, ladder: list[int], placement: Placement | None, cut: Cut | None
    ) -> None:
        self._loader, self._batches = loader, AdapterLoop(loader)
        self._ladder, self._placement, self._cut = ladder, placement, cut

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._batches.begin()
        full = self._loader.batch_size
        batch = next(self._batches)
        # Pad to the full batch size, so that an epoch's short last batch adds no new shape.
        rows = len(batch) if isinstance(full, Tokens) else max(full, len(batch))
        if isinstance(self._placement, GlobalPlacement):
            rows = self._placement.rows_of_all(batch, rows)
        size = next((size for size in self._ladder if size >= rows), self._ladder[-1])
        while size < rows:
            size *= 2
        if size != len(batch):
            batch = _padded(batch, size, self._cut)
        return batch if self._placement is None else self._placement.place(batch)


def _padded(batch: Batch, size: int, cut: Cut | None) -> Batch:
    real = np.arange(size) < len(batch)
    rows = np.where(real, np.arange(size), host_mask(batch).argmax())

    def take(data: Any, rows: Any, length: int) -> Any:
        return _trees.map_columns(lambda column: _rows_of(check_column(column, length), rows), data)

    data = take(batch.data, rows, len(batch)) if cut is None else cut(batch.data, rows)
    draws = cut_draws(batch.draws, batch.draw_ids, rows, take, facts_of(batch).flat_draws, cut)
    draw_ids = cut_draws(batch.draw_ids, batch.draw_ids, rows, take_rows)
    return with_rows(batch, rows, data, draws, draw_ids, real=real)


def _rows_of(column: Any, rows: Ids) -> Any:
    if isinstance(column, list):
        return [column[row] for row in rows]
    if _trees.is_sparse(type(column)):
        return column.tocsr()[rows]
    # On the host, since JAX would compile a gather for each size.
    return backends.to_host(column)[rows]
