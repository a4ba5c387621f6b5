"""`Ledger`, which keeps each sample's loss, and the snapshots of it that orders and draws read."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._checks import whole
from ladle._errors import StateError
from ladle._extras import require
from ladle._keys import Ids
from ladle.backends.rank_group import WORLD, RankGroup
from ladle.batch import Batch, internals_of
from ladle.orders.spec import Losses, LossSnapshots, LossSource
from ladle.sources.adapt import as_reader
from ladle.sources.combine.subset import Subset, SubsetReader
from ladle.steering.global_batch import own_rows
from ladle.steering.ledger import file
from ladle.steering.ledger.table import PREDICTED, RIGHT, UNSHARED, WRONG, Frozen, LedgerTable
from ladle.steering.rows import column, group_of, identify, numbers

PathLike = str | os.PathLike[str]
# The outcomes of a wrong row, a right one and an unknown one, without a prediction and with one.
_CODES = [np.array([WRONG, RIGHT, 0], np.uint8) | UNSHARED | bit for bit in (0, PREDICTED)]


class _OnClassOrInstance:
    """Makes a method callable on an instance, or on the class, where its `self` is None.

    With a classmethod, `ledger.load(path)` would silently leave `ledger` unchanged.
    """

    def __init__(self, method: Callable[..., Ledger]) -> None:
        self._method = method

    def __get__(self, ledger: Ledger | None, owner: type) -> Callable[[PathLike], Ledger]:
        bound = partial(self._method, ledger)
        bound.__doc__ = self._method.__doc__
        return bound


class Ledger(LossSource):
    """Keeps each sample's loss and latest prediction while a model trains.

    Call `record` after each step. Then ask for the `hardest` samples or the `mistakes`, or give
    the ledger to `Hardest` or `Prune`. It is not part of a loader's state, so `save` it separately.

    - `samples`: the length of the source.
    - `smoothing`: the weight of the old value in each sample's moving average of losses. It is at
      least 0 and below 1. With 0, only the latest loss counts.
    """

    _table: LedgerTable
    _step: int
    # The ranks to merge with. A recorded batch sets them, or a loader that uses this ledger.
    _group = WORLD

    def __init__(self, samples: int, *, smoothing: float = 0.5) -> None:
        if not isinstance(smoothing, Real) or not 0 <= smoothing < 1:
            raise ValueError(f"smoothing is {smoothing!r}. Use a number from 0 up to, but not, 1.")
        self._table = LedgerTable(whole("A ledger's number of samples", samples), float(smoothing))
        self._step = 0

    def __len__(self) -> int:
        return len(self._table.entries)

    def record(
        self, batch: Batch | Any, losses: Any, predictions: Any = None, *, correct: Any = None
    ) -> None:
        """Record each row's loss. Padding rows are left out, and a repeated id counts each time.

        A batch from a subset is recorded under the ids of the whole source, if the ledger is as
        long as that source. An array of ids is used as it is.

        - `batch`: a `Batch`, one of its `microbatches`, or an array of ids.
        - `losses`: one unweighted loss for each row, as an array or any framework's tensor.
        - `predictions`: one prediction for each row. They are numbers or text, all of one shape.
        - `correct`: whether each row was predicted correctly. If the batch is `(inputs, labels)`
          with integer labels, Ladle works this out from predicted labels or class scores.
        """
        ids, mask = identify(batch)
        if isinstance(batch, Batch) and (origin := internals_of(batch).facts.origin) is not None:
            ids = origin.ids_among(len(self), ids)
        losses, predictions, correct = own_rows(batch, (losses, predictions, correct))
        losses = numbers("losses", losses, len(ids))
        outcomes = None
        if predictions is not None or correct is not None:
            outcomes, predictions = _outcomes(batch, len(ids), predictions, correct)
        if mask is not None:
            ids, losses = ids[mask], losses[mask]
            outcomes = None if outcomes is None else outcomes[mask]
            predictions = None if predictions is None else predictions[mask]
        if outcomes is not None:
            self._check(ids)
            self._table.enter_outcomes(ids, outcomes, predictions)
        step = batch.step if isinstance(batch, Batch) else self._step
        if not self._table.enter(ids, losses, step):
            self._check(ids)
        self._step = step
        if (group := group_of(batch)).own is not None:
            self._group = group

    @property
    def last_loss(self) -> NDArray[np.float32]:
        """Each sample's latest loss, or NaN if it has none. A read-only array, indexed by id."""
        return _read_only(self._table.entries["last"])

    @property
    def smoothed_loss(self) -> NDArray[np.float32]:
        """The moving average of each sample's finite losses, or NaN. A read-only array, by id."""
        return _read_only(self._table.entries["smoothed"])

    @property
    def times_seen(self) -> NDArray[np.uint32]:
        """How many times each sample has been recorded. A read-only array, indexed by id."""
        return _read_only(self._table.entries["seen"])

    @property
    def predictions(self) -> np.ma.MaskedArray[Any, Any] | None:
        """Each sample's latest prediction, as a masked array by id. `None` if there is none yet."""
        values = self._table.predictions
        if values is None:
            return None
        missing = ~self._has(PREDICTED).reshape(-1, *[1] * (values.ndim - 1))
        return np.ma.MaskedArray(_read_only(values), np.broadcast_to(missing, values.shape))

    @property
    def correct(self) -> np.ma.MaskedArray[Any, Any]:
        """Whether each sample's latest prediction was right, by id. Masked where unknown."""
        return np.ma.MaskedArray(self._has(RIGHT), ~self._has(RIGHT | WRONG))

    def hardest(self, k: int) -> Ids:
        """Return the ids of the samples with the highest smoothed loss, highest first.

        - `k`: the most ids to return. Samples that have no smoothed loss are left out.
        """
        k, losses = whole("k", k, 0), self._table.entries["smoothed"]
        ids = np.flatnonzero(~np.isnan(losses))
        if 0 < k < len(ids):
            known = losses[ids]
            ids = ids[known >= np.partition(known, -k)[-k]]
        return self._hardest_first(ids)[:k]

    def mistakes(self) -> Ids:
        """Return the ids whose latest prediction was wrong, highest smoothed loss first."""
        if not self._has(RIGHT | WRONG).any() and self.times_seen.any():
            raise ValueError(
                "This ledger has not been told which predictions were right. Call "
                "record(batch, losses, predictions, correct=predictions == labels)."
            )
        return self._hardest_first(np.flatnonzero(self._has(WRONG)))

    def subset(self, source: Any, ids: Any) -> Subset:
        """Return a `Subset` of some samples, to train on them again. No data is copied.

        This ledger records the subset's batches under the samples' original ids.

        - `source`: the source whose losses were recorded.
        - `ids`: the samples to keep, such as the result of `hardest` or `mistakes`.
        """
        reader, (ids, _) = as_reader(source), identify(ids)
        if len(reader) != len(self):
            raise ValueError(
                f"The source has {len(reader)} samples, and this ledger {len(self)}. Pass the "
                "source whose losses were recorded."
            )
        self._check(ids)
        return Subset(SubsetReader(reader, ids.copy()), source)

    def merge(self) -> None:
        """Give every rank the records of all ranks. Every rank must call it.

        Merging again counts nothing twice. Without a process group, it does nothing.
        """
        if self._group.size > 1:
            self._table.merge(self._group.gather(self._table.updates()))

    def save(self, path: PathLike) -> None:
        """Write the ledger to a file. With several ranks, `merge` on all, and then save on one.

        - `path`: the `.npz` file to write. An existing file is replaced atomically.
        """
        if self._group.size > 1 and len(self._table.unshared()):
            warnings.warn(
                f"{path} will lack what the other ranks have recorded since the last merge. "
                "Call ledger.merge() on every rank before one of them saves.",
                stacklevel=2,
            )
        # The file has room for one snapshot. A copy's is kept if only copies have been run.
        table = copy.copy(self._table)
        table.frozen = table.frozen or table.frozen_by_copy
        file.write(table, Path(path))

    @_OnClassOrInstance
    def load(self: Ledger | None, path: PathLike) -> Ledger:
        """Read a saved ledger, and return it.

        `Ledger.load(path)` makes a new ledger. `ledger.load(path)` replaces the contents of an
        existing one, such as a ledger that an order already holds.

        - `path`: a file that `save` wrote. A damaged file raises `FormatError`. Loading into a
          ledger of another length raises `StateError`.
        """
        table = file.read(Path(path))
        if self is not None and len(self) != len(table.entries):
            raise StateError(
                f"{path} holds a ledger of {len(table.entries)} samples, and this one has "
                f"{len(self)}. Load the ledger that was kept for this source."
            )
        self = Ledger(1) if self is None else self
        self._table, self._step = table, int(table.entries["step"].max())
        return self

    def to_frame(self) -> Any:
        """Return the ledger as a pandas data frame, with one row for each sample, indexed by id."""
        pd = require("pandas", None, "to_frame")
        frame = pd.DataFrame(
            {name: getattr(self, name) for name in ("last_loss", "smoothed_loss", "times_seen")}
        ).rename_axis("id")
        if (values := self._table.predictions) is not None:
            cells = pd.array(values) if values.ndim == 1 else list(values.copy())
            frame["prediction"] = pd.Series(cells).where(self._has(PREDICTED))
        if self._has(RIGHT | WRONG).any():
            frame["correct"] = pd.arrays.BooleanArray(self._has(RIGHT), ~self._has(RIGHT | WRONG))
        return frame

    def __repr__(self) -> str:
        return f"<Ledger of {len(self)} samples, {np.count_nonzero(self.times_seen)} seen>"

    def _snapshots(self) -> LossSnapshots:
        return _Snapshots(self)

    def _check(self, ids: Ids) -> None:
        # Viewed as unsigned, a negative id is the largest, so one argmax finds either fault.
        if len(ids) and not 0 <= (worst := ids.item(ids.view(np.uint64).argmax())) < len(self):
            raise ValueError(
                f"The id {worst} is outside a ledger of {len(self)} "
                "samples. Make the ledger as long as the source: Ledger(len(source))."
            )

    def _has(self, bits: int) -> NDArray[np.bool_]:
        outcomes = self._table.outcomes
        return np.zeros(len(self), bool) if outcomes is None else outcomes & bits > 0

    def _hardest_first(self, ids: Ids) -> Ids:
        return ids[np.argsort(-self._table.entries["smoothed"][ids], kind="stable")]


def _table_of(ledger: Ledger) -> LedgerTable:
    return ledger._table  # noqa: SLF001


def merge_over(snapshots: LossSnapshots, group: RankGroup) -> None:
    """Make the ledger behind `snapshots` merge over `group`, unless that is the default group."""
    assert isinstance(snapshots, _LedgerSnapshots)
    if group.own is not None:
        snapshots.group = group


class _LedgerSnapshots:
    """The base of `_Snapshots` and `_SnapshotsOfCopy`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __len__(self) -> int:
        return len(self._ledger)

    @property
    def group(self) -> RankGroup:
        return self._ledger._group  # noqa: SLF001

    @group.setter
    def group(self, group: RankGroup) -> None:
        self._ledger._group = group  # noqa: SLF001

    def _snapshot(self, epoch: int, merged: LedgerTable) -> Frozen:
        # Ranks that take the same rows may have recorded losses that differ in their last bits.
        return epoch, _read_only(self.group.first_of_mesh(merged.entries["smoothed"].copy()))


class _Snapshots(_LedgerSnapshots):
    """Gives orders and draws one snapshot of the losses an epoch. It is saved with the ledger."""

    def freeze(self, epoch: int) -> Losses:
        table = _table_of(self._ledger)
        if table.frozen is None or table.frozen[0] != epoch:
            self._ledger.merge()
            table.frozen = self._snapshot(epoch, table)
        return table.frozen[1]

    def recall(self, epoch: int, fits: Callable[[Losses], bool]) -> bool:
        table = _table_of(self._ledger)
        found = _find(epoch, fits, table.frozen, table.frozen_by_copy)
        table.frozen = found or table.frozen
        return found is not None

    def for_copy(self) -> LossSnapshots:
        return _SnapshotsOfCopy(self._ledger, _table_of(self._ledger).frozen)


class _SnapshotsOfCopy(_LedgerSnapshots):
    """Gives a copy of a loader snapshots of the same ledger, and leaves the original's intact."""

    def __init__(self, ledger: Ledger, frozen: Frozen | None) -> None:
        super().__init__(ledger)
        self._own, self._table = frozen, _table_of(ledger)

    def freeze(self, epoch: int) -> Losses:
        table = self._present_table()
        found = _find(epoch, lambda _: True, self._own, table.frozen)
        if found is None:
            merged = table
            if self.group.size > 1:
                # Merge a copy. Merging rounds the losses, which would change the original's run.
                merged = copy.deepcopy(table)
                merged.merge(self.group.gather(merged.updates()))
            found = self._snapshot(epoch, merged)
        self._own = table.frozen_by_copy = found
        return found[1]

    def recall(self, epoch: int, fits: Callable[[Losses], bool]) -> bool:
        table = self._present_table()
        found = _find(epoch, fits, self._own, table.frozen, table.frozen_by_copy)
        self._own = found or self._own
        return found is not None

    def for_copy(self) -> LossSnapshots:
        self._present_table()
        return _SnapshotsOfCopy(self._ledger, self._own)

    def _present_table(self) -> LedgerTable:
        if self._table is not _table_of(self._ledger):
            # `Ledger.load` has replaced the losses that the snapshot was taken of.
            self._own, self._table = None, _table_of(self._ledger)
        return self._table


def _find(epoch: int, fits: Callable[[Losses], bool], *snapshots: Frozen | None) -> Frozen | None:
    return next((one for one in snapshots if one and one[0] == epoch and fits(one[1])), None)


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def _outcomes(batch: Any, rows: int, predictions: Any, correct: Any) -> tuple[Any, Any]:
    """Return each row's outcome, and the predictions as an array."""
    codes = _CODES[predictions is not None]
    if predictions is not None:
        predictions = column("predictions", predictions, rows)
        if predictions.dtype.kind not in "fiubcUS":
            raise TypeError(
                f"predictions has the dtype {predictions.dtype}. Give an array of numbers or text."
            )
    if correct is None:
        correct = _judged(batch, predictions)
    else:
        correct = numbers("correct", correct, rows)
        if correct.dtype != bool and not np.isin(correct, (0, 1)).all():
            raise ValueError(f"correct holds {correct!r:.80}. Give True or False for each row.")
        correct = correct.astype(bool, copy=False)
    if correct is None:
        return codes[2:].repeat(rows), predictions
    return codes.take(correct), predictions


def _judged(batch: Any, predictions: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Tell which rows of an `(inputs, labels)` batch were predicted right, or None if unknown."""
    data = batch.data if isinstance(batch, Batch) else None
    if not isinstance(data, (tuple, list)) or len(data) != 2:
        return None
    rows, labels = len(predictions), own_rows(batch, data[1])
    if tuple(getattr(labels, "shape", ())) not in ((rows,), (rows, 1)):
        return None
    labels = backends.to_host(labels).ravel()
    if labels.dtype.kind not in "iub":
        return None
    right: NDArray[np.bool_] | None = None
    if predictions.dtype.kind in "iub" and predictions.size == rows:
        right = predictions.ravel() == labels
    elif predictions.dtype.kind == "f" and predictions.ndim == 2 and predictions.shape[1] > 1:
        right = (predictions.argmax(1) == labels) & ~np.isnan(predictions).any(1)
    return right
