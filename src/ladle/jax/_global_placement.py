"""Joins the rows that several processes have read into global arrays."""

import zlib
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._errors import StateError
from ladle.backends import _jax
from ladle.batch import Batch
from ladle.jax._placement import each_draw, first_axes, row_parts
from ladle.jax._teams import Teams
from ladle.loader import Loader
from ladle.plan.rank_signature import RankSignature
from ladle.plan.shard import Shard
from ladle.steering import agreement
from ladle.steering.global_batch import GlobalConverter
from ladle.steering.loader_view import LoaderView, view_of
from ladle.training.batches import facts_of, with_data


def spans_processes(leaf: Any) -> bool:
    known = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return known and not leaf.is_fully_addressable


class GlobalPlacement:
    """Makes a loader read the rows that this process's devices hold, and places its batches.

    Attributes:

    - `multiple`: this process's number of rows must be a multiple of this.
    """

    def __init__(self, sharding: Any, loader: Loader) -> None:
        self._sharding, self._teams = sharding, Teams.holding(sharding)
        self.ranks, view = self._teams.size, view_of(loader)
        self.multiple = row_parts(sharding) // self.ranks
        _shard_over(view, self._teams)
        self._destinations: dict[int, Any] = {}
        # Whether the ranks' batches may differ in shape at any step. The plan cannot tell that.
        spec = view.spec
        self._irregular = view.plan.grouped or bool(spec.collate or spec.batch_transform)
        self._view, self._compared = view, False

    def rows_of_all(self, batch: Batch, rows: int) -> int:
        """Return the most rows that any process needs room for. This process needs `rows`."""
        if self._compared:
            # Avoid a collective if possible: it would wait for the devices to finish the last step.
            if self.ranks == 1:
                return rows
            signature = RankSignature(*facts_of(batch).signature or ())
            if not (self._irregular or signature.shares):
                return -(-signature.size // self.ranks)
        # Compare all processes, since the processes within one rank must agree too.
        forms, gather = _forms(batch), self._teams.gather_numbers_over_mesh
        own = [rows, zlib.crc32(repr(forms).encode())]
        needed, checksums = agreement.exchange(self._view.rank_signature(), own, gather)
        if (checksums != checksums[0]).any():
            found = list(dict.fromkeys(map(", ".join, self._teams.gather(forms))))
            raise ValueError(
                f"A global array needs rows of one shape and dtype, and at step {batch.step} the "
                f"ranks have {found!s:.400}. Pad sequences to one length, as "
                "Pad(length=longest) does."
            )
        self._compared = True
        return int(needed.max())

    def place(self, batch: Batch) -> Batch:
        converter = _Converter(self, len(batch))
        data = _trees.map_columns(lambda column: self._column(column, len(batch)), batch.data)
        draws = each_draw(batch, lambda draws, ids: self._draws(draws, shared=ids.ndim == 1))
        return with_data(batch, data, draws, converter)

    def destination(self, axes: int) -> Any:
        """Return the destination for arrays with `axes` axes. With 0, arrays are replicated."""
        if axes not in self._destinations:
            target = _jax.GlobalRows(first_axes(self._sharding, axes), self.ranks if axes else 1)
            self._destinations[axes] = backends.Destination("jax", sharding=target)
        return self._destinations[axes]

    def own_rows(self, array: Any) -> Any:
        """Return this process's rows of a global array, however that is laid out."""
        if not spans_processes(array) or not array.ndim or len(array) % row_parts(self._sharding):
            return array
        array = jax.device_put(array, first_axes(self._sharding, 1))
        parts = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
        return np.concatenate([parts[start] for start in sorted(parts)])

    def _draws(self, draws: Any, *, shared: bool) -> Any:
        if shared:
            return self.destination(0).data(draws)
        return _trees.map_columns(lambda column: self._column(column, None), draws)

    def _column(self, column: Any, rows: int | None) -> Any:
        """Make a column global. It has `rows` rows, or with None any number that divides evenly."""
        if not _is_array(column):
            return column
        shape = tuple(column.shape)
        if shape and rows in (None, shape[0]) and not shape[0] % self.multiple:
            return self.destination(len(shape)).data(column)
        if self.ranks > 1:
            raise ValueError(
                f"The batch holds an array of shape {shape}, whose first axis is not its rows, so "
                "it cannot be joined with those of other processes. Put the rows first in each "
                "array, and compute the others in the step."
            )
        return self.destination(0).data(column)


class _Converter(GlobalConverter):
    """Places the mask, the weights and the resets of a batch that has `rows` rows on each rank."""

    def __init__(self, placement: GlobalPlacement, rows: int) -> None:
        self._placement, self._rows = placement, rows

    def data(self, data: Any) -> Any:
        return self._for(data).data(data)

    def weights(self, weights: NDArray[np.float64]) -> Any:
        # A rank's weights assume a mean over ranks, but the loss of a global array is a sum.
        return self._for(weights).weights(weights / self._placement.ranks)

    def own_rows(self, values: Any) -> Any:
        return _trees.map_columns(self._placement.own_rows, values)

    def _for(self, by_row: NDArray[Any]) -> Any:
        if len(by_row) != self._rows:
            raise ValueError(
                "A batch of global arrays has no micro-batches, since each process knows only its "
                "own rows. Use ladle.jax.accumulate, or cut the arrays within the step."
            )
        return self._placement.destination(1)


def _shard_over(view: LoaderView, teams: Teams) -> None:
    needed = Shard(teams.rank, teams.size)
    rule = f"The sharding makes process {jax.process_index()} {needed}"
    try:
        view.shard_over(teams)
    except StateError:
        raise StateError(
            f"{rule}, and the loader was first used as {view.plan.shard}. Call "
            "ladle.jax.batches(loader, sharding) before len(loader) or total_steps. That takes "
            "no batch."
        ) from None
    if view.shard() != needed:
        raise ValueError(
            f"{rule}, and the loader is {view.shard()}. Leave out the loader's shard=, so that it "
            "follows the sharding."
        )


def _is_array(column: Any) -> bool:
    return isinstance(column, np.ndarray) or backends.is_tensor(column)


def _forms(batch: Batch) -> list[str]:
    """Describe one row of each array that goes to the devices."""
    forms: list[str] = []

    def note(column: Any) -> None:
        on_host = isinstance(column, np.ndarray) and column.dtype.kind in "OUSTMm"
        if _is_array(column) and not on_host:
            forms.append(f"{column.dtype}{list(column.shape[1:])}")

    _trees.map_columns(note, (batch.data, batch.draws))
    return forms
