"""Stores a ledger's arrays, updates them with new records, and merges them across ranks."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._errors import StateError
from ladle._keys import Ids
from ladle.steering.ledger import kernel
from ladle.steering.ledger.kernel import ENTRY

# The bits of an outcome. The last says that the other ranks do not have it yet.
PREDICTED, RIGHT, WRONG, UNSHARED = 1, 2, 4, 8

_FLOAT32 = np.dtype(np.float32)
Outcomes = NDArray[np.uint8]
Frozen = tuple[int, NDArray[np.float32]]  # an epoch, and the losses that it is arranged by


class Updates(NamedTuple):
    """One rank's records since the last merge. `basis` identifies its ledger at that merge."""

    basis: tuple[int, float, int]
    ids: Ids
    entries: NDArray[Any]
    outcomes: Outcomes | None
    predictions: NDArray[Any] | None


class LedgerTable:
    """The arrays of a ledger, with one entry for each sample."""

    def __init__(self, samples: int, smoothing: float) -> None:
        self.smoothing = smoothing
        self.entries = np.zeros(samples, ENTRY)
        self.entries["last"] = self.entries["smoothed"] = np.nan
        self.outcomes: Outcomes | None = None
        self.predictions: NDArray[Any] | None = None
        # The snapshot that a loader last took, and the one that a copy of a loader last took.
        self.frozen: Frozen | None = None
        self.frozen_by_copy: Frozen | None = None
        self.mark_shared()

    def mark_shared(self) -> None:
        """Note that all ranks now hold these entries, so the next merge sends only newer ones."""
        self._shared_seen = self.entries["seen"].copy()
        self._shared_smoothed = self.entries["smoothed"].copy()
        if self.outcomes is not None:
            self.outcomes &= ~np.uint8(UNSHARED)

    def unshared(self) -> Ids:
        return np.flatnonzero(self.entries["seen"] != self._shared_seen)

    def enter(self, ids: Ids, losses: NDArray[Any], step: int) -> bool:
        """Record a loss for each id. If an id is out of range, record nothing and return False."""
        if losses.dtype != _FLOAT32:
            with np.errstate(over="ignore"):
                losses = losses.astype(np.float32)
        ids, losses = np.ascontiguousarray(ids), np.ascontiguousarray(losses)
        return kernel.enter(self.entries.view(np.uint8), ids, losses, step, self.smoothing)

    def enter_outcomes(self, ids: Ids, outcomes: Any, predictions: NDArray[Any] | None) -> None:
        """Replace the outcomes and predictions of `ids`. If an id repeats, its last row wins."""
        if predictions is not None:
            self._room_for(predictions)[ids] = predictions
        if self.outcomes is None:
            self.outcomes = np.zeros(len(self.entries), np.uint8)
        self.outcomes[ids] = outcomes

    def _room_for(self, new: NDArray[Any]) -> NDArray[Any]:
        held = self.predictions
        if held is None:
            held = np.zeros((len(self.entries), *new.shape[1:]), new.dtype)
        elif held.shape[1:] != new.shape[1:] or _is_text(held) != _is_text(new):
            raise ValueError(
                f"Each prediction so far is {held.dtype} of shape {held.shape[1:]}, and these are "
                f"{new.dtype} of shape {new.shape[1:]}. Give them all one shape and kind."
            )
        elif held.dtype != new.dtype:
            held = held.astype(np.promote_types(held.dtype, new.dtype), copy=False)
        self.predictions = held
        return held

    def updates(self) -> Updates:
        ids = self.unshared()
        checksum = zlib.crc32(self._shared_smoothed.data, zlib.crc32(self._shared_seen.data))
        return Updates(
            (len(self.entries), self.smoothing, checksum),
            ids,
            self.entries[ids],
            None if self.outcomes is None else self.outcomes[ids],
            None if self.predictions is None else self.predictions[ids],
        )

    def merge(self, ranks: list[Updates]) -> None:
        """Go back to the last merge, and apply the updates of all ranks in order of step."""
        for rank, updates in enumerate(ranks):
            if updates.basis != ranks[0].basis:
                raise StateError(
                    f"The ledgers of ranks 0 and {rank} began differently: their samples, "
                    f"smoothing and checksum are {ranks[0].basis} and {updates.basis}. Make the "
                    "same Ledger, or load the same file, on every rank."
                )
        self.entries["seen"], self.entries["smoothed"] = self._shared_seen, self._shared_smoothed
        ids = np.concatenate([updates.ids for updates in ranks])
        steps = np.concatenate([updates.entries["step"] for updates in ranks])
        turns = kernel.turns(ids, np.lexsort((steps, ids)))
        by_rank = np.split(turns, np.cumsum([len(updates.ids) for updates in ranks])[:-1])
        for turn in range(turns.max(initial=-1) + 1):
            for updates, own in zip(ranks, by_rank, strict=True):
                self._apply(updates, np.flatnonzero(own == turn))
        self.mark_shared()

    def _apply(self, updates: Updates, rows: Ids) -> None:
        ids, entries = updates.ids[rows], updates.entries[rows]
        now, shared = self.entries[ids], self._shared_smoothed[ids]
        times = entries["seen"] - self._shared_seen[ids]
        # Smoothing is linear, so a rank's records can be moved onto another starting value.
        theirs = entries["smoothed"]
        start = np.where(np.isnan(shared), theirs, shared)
        moved = theirs + self.smoothing**times * (now["smoothed"] - start)
        nothing_new = np.isnan(theirs) | ((times == 1) & ~np.isfinite(entries["last"]))
        entries["smoothed"] = np.select(
            [nothing_new, np.isnan(moved)], [now["smoothed"], theirs], moved
        )
        entries["seen"] = now["seen"] + times
        self.entries[ids] = entries
        if updates.outcomes is not None:
            rows = rows[updates.outcomes[rows] & UNSHARED > 0]
            predictions = None if updates.predictions is None else updates.predictions[rows]
            self.enter_outcomes(updates.ids[rows], updates.outcomes[rows], predictions)


def _is_text(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "US"
