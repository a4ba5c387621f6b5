"""The arrays behind a ledger, how records enter them, and how those of several ranks merge."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._errors import StateError
from ladle._keys import Ids

# Side by side, so that a record costs one cache miss a sample. `step` orders the ranks' records.
ENTRY = np.dtype([("last", "<f4"), ("smoothed", "<f4"), ("seen", "<u4"), ("step", "<u4")])
# The bits of an outcome. The last says that the other ranks do not have it yet.
PREDICTED, RIGHT, WRONG, UNSHARED = 1, 2, 4, 8

Outcomes = NDArray[np.uint8]


class News(NamedTuple):
    """What one rank has recorded since the last merge, and a checksum of what it had then."""

    basis: tuple[int, float, int]
    ids: Ids
    entries: NDArray[Any]
    outcomes: Outcomes | None
    predictions: NDArray[Any] | None


class Book:
    def __init__(self, samples: int, smoothing: float) -> None:
        self.smoothing = smoothing
        self.entries = np.zeros(samples, ENTRY)
        self.entries["last"] = self.entries["smoothed"] = np.nan
        self.outcomes: Outcomes | None = None
        self.predictions: NDArray[Any] | None = None
        self.frozen: tuple[int, NDArray[np.float32]] | None = None
        self.mark_shared()

    def mark_shared(self) -> None:
        """Note that every rank holds what this one does."""
        self._shared_seen = self.entries["seen"].copy()
        self._shared_smoothed = self.entries["smoothed"].copy()
        if self.outcomes is not None:
            self.outcomes &= ~np.uint8(UNSHARED)

    def unshared(self) -> Ids:
        return np.flatnonzero(self.entries["seen"] != self._shared_seen)

    def enter(self, ids: Ids, losses: NDArray[np.float32], step: int) -> None:
        """Record a loss for each of some distinct ids."""
        # NumPy copies structured items field by field, and opaque ones whole.
        opaque = self.entries.view("V16")
        taken = opaque.take(ids)
        floats, counts = taken.view("<f4"), taken.view("<u4")
        before = floats[1::4]
        if np.count_nonzero(np.isfinite(losses)) == len(ids):
            after = before * self.smoothing
            after += losses * (1 - self.smoothing)
            np.copyto(after, losses, where=np.isnan(after))
        else:
            finite = np.where(np.isfinite(losses), losses, np.nan)
            after = _blend(before, finite, self.smoothing)
        floats[0::4], floats[1::4], counts[3::4] = losses, after, step & 0xFFFFFFFF
        counts[2::4] += 1
        opaque.put(ids, taken)

    def enter_repeats(self, ids: Ids, losses: NDArray[np.float32], step: int) -> None:
        """Record the losses as if one row came after another."""
        order = np.argsort(ids, kind="stable")
        ordered = ids[order]
        turns = np.arange(len(ids)) - np.searchsorted(ordered, ordered)
        for turn in range(turns.max() + 1):
            rows = order[turns == turn]
            self.enter(ids[rows], losses[rows], step)

    def enter_outcomes(self, ids: Ids, outcomes: Any, predictions: NDArray[Any] | None) -> None:
        """Replace the outcomes. Of repeated ids, the last counts."""
        if predictions is not None:
            self._room_for(predictions)[ids] = predictions
        if self.outcomes is None:
            self.outcomes = np.zeros(len(self.entries), np.uint8)
        self.outcomes.put(ids, outcomes)

    def _room_for(self, new: NDArray[Any]) -> NDArray[Any]:
        held = self.predictions
        if held is None:
            held = np.zeros((len(self.entries), *new.shape[1:]), new.dtype)
        elif held.shape[1:] != new.shape[1:] or (held.dtype.kind in "US") != (
            new.dtype.kind in "US"
        ):
            raise ValueError(
                f"Each prediction so far is {held.dtype} of shape {held.shape[1:]}, and these are "
                f"{new.dtype} of shape {new.shape[1:]}. Give them all one shape and kind."
            )
        elif held.dtype != new.dtype:
            held = held.astype(np.promote_types(held.dtype, new.dtype), copy=False)
        self.predictions = held
        return held

    def news(self) -> News:
        ids = self.unshared()
        checksum = zlib.crc32(self._shared_smoothed.data, zlib.crc32(self._shared_seen.data))
        return News(
            (len(self.entries), self.smoothing, checksum),
            ids,
            self.entries[ids],
            None if self.outcomes is None else self.outcomes[ids],
            None if self.predictions is None else self.predictions[ids],
        )

    def merge(self, ranks: list[News]) -> None:
        """Go back to the last merge, and apply the news of all ranks in order of step."""
        for rank, news in enumerate(ranks):
            if news.basis != ranks[0].basis:
                raise StateError(
                    f"The ledgers of ranks 0 and {rank} began differently: their samples, "
                    f"smoothing and checksum are {ranks[0].basis} and {news.basis}. Make the "
                    "same Ledger, or load the same file, on every rank."
                )
        self.entries["seen"], self.entries["smoothed"] = self._shared_seen, self._shared_smoothed
        ids = np.concatenate([news.ids for news in ranks])
        steps = np.concatenate([news.entries["step"] for news in ranks])
        order = np.lexsort((steps, ids))
        turns = np.empty(len(ids), np.int64)
        turns[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        by_rank = np.split(turns, np.cumsum([len(news.ids) for news in ranks])[:-1])
        for turn in range(turns.max(initial=-1) + 1):
            for news, own in zip(ranks, by_rank, strict=True):
                self._apply(news, np.flatnonzero(own == turn))
        self.mark_shared()

    def _apply(self, news: News, rows: Ids) -> None:
        ids, entries = news.ids[rows], news.entries[rows]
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
        if news.outcomes is not None:
            rows = rows[news.outcomes[rows] & UNSHARED > 0]
            predictions = None if news.predictions is None else news.predictions[rows]
            self.enter_outcomes(news.ids[rows], news.outcomes[rows], predictions)


def _blend(before: NDArray[Any], losses: NDArray[Any], smoothing: float) -> NDArray[Any]:
    """Return the moving average, or whichever of the two is not NaN."""
    after = before * smoothing + losses * (1 - smoothing)
    return np.asarray(np.where(np.isnan(after), np.fmax(before, losses), after))
