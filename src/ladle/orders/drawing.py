"""Chooses the extra samples that `Draws` gives each row, as a pure function of a key."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._casts import exact_type
from ladle._keys import Ids, below, derive_rows, fractions
from ladle.orders import per_sample
from ladle.orders.feedback import chances
from ladle.orders.groups import firsts
from ladle.orders.spec import LossSnapshots

_REDRAWS = 32


class Classes:
    """The samples to draw from, sorted by class, and the class of each row."""

    def __init__(self, name: str, of_rows: NDArray[Any], of_samples: NDArray[Any]) -> None:
        joined, both = of_rows, [of_rows, of_samples]
        if of_rows is not of_samples:
            # Left to NumPy, signed beside unsigned labels would be rounded to floats, and merge.
            whole = {of_rows.dtype.kind, of_samples.dtype.kind} == {"i", "u"}
            joined = np.concatenate(
                both, dtype=exact_type(both) if whole else None, casting="unsafe"
            )
        self.labels, codes = per_sample.classes(name, joined)
        self.of_rows, own = codes[: len(of_rows)], codes[-len(of_samples) :]
        self.members = np.argsort(own, kind="stable")
        self.sizes = np.bincount(own, minlength=len(self.labels))
        self.starts = firsts(self.sizes)


class _Choice(NamedTuple):
    """For each row, the `size` places from `start` on, less `gap` places from `gap_start` on."""

    start: Any
    size: Any
    gap_start: Any
    gap: Any


class Drawing(NamedTuple):
    """The rules by which one `Draws` chooses `each` of `samples` ids for a row.

    It picks *places*: indices into the samples sorted by class, or plain ids without classes.
    """

    each: int
    samples: int
    replace: bool
    # Where each row stands among the samples, if it is not to be drawn.
    own_places: Ids | range | None
    classes: Classes | None
    same_class: bool
    ledger: LossSnapshots | None

    def choices(self, rows: Ids) -> Any:
        """Return how many samples each row has to draw from."""
        choice = self._choice(rows)
        return choice.size - choice.gap

    def edges(self, epoch: int) -> NDArray[np.float64] | None:
        """With a ledger, return the cumulative weights of the places, which follow their losses."""
        if self.ledger is None:
            return None
        due = chances(self.ledger.freeze(epoch))
        return np.cumsum(np.append(0, due if self.classes is None else due[self.classes.members]))

    def ids(
        self, keys: Ids, rows: Ids, edges: NDArray[np.float64] | None, unreadable: Collection[int]
    ) -> Ids:
        """Return `each` ids for a row. One that is `unreadable` is drawn again."""
        choice = self._choice(rows[:, None])
        drawn = self._attempt(keys, choice, edges, 0)
        for attempt in range(1, _REDRAWS if unreadable else 1):
            wrong = np.isin(drawn, list(unreadable))
            if not wrong.any():
                break
            fresh = self._attempt(keys, choice, edges, attempt)
            if not self.replace:
                wrong &= [~np.isin(new, old) for new, old in zip(fresh, drawn, strict=True)]
            drawn[wrong] = fresh[wrong]
        return drawn

    def _choice(self, rows: Ids) -> _Choice:
        start: Any = 0
        size: Any = self.samples
        places = self.own_places
        if self.classes is not None:
            codes = self.classes.of_rows[rows]
            if not self.same_class:
                return _Choice(0, size, self.classes.starts[codes], self.classes.sizes[codes])
            start, size = self.classes.starts[codes], self.classes.sizes[codes]
        if places is None:
            return _Choice(start, size, start, 0)
        return _Choice(start, size, rows if isinstance(places, range) else places[rows], 1)

    def _attempt(
        self, keys: Ids, choice: _Choice, edges: NDArray[np.float64] | None, attempt: int
    ) -> Ids:
        start, size, gap_start, gap = choice
        words = derive_rows(attempt, keys, self.each)
        if edges is not None:
            places = _by_width(fractions(words), choice, edges)
        elif self.replace:
            places = below(words, size - gap)
        else:
            # Each is a rank among the places that the earlier ones have left.
            places = below(words, size - gap - np.arange(self.each))
            ranks = places.T.copy()
            for column in range(self.each - 2, -1, -1):
                ranks[column + 1 :] += ranks[column + 1 :] >= ranks[column]
            places[:] = ranks.T
        if self.classes is not None:
            places += start
        if isinstance(gap, np.ndarray) or gap:
            places += (places >= gap_start) * gap
        return places if self.classes is None else self.classes.members[places]


def _by_width(points: NDArray[np.float64], choice: _Choice, edges: NDArray[np.float64]) -> Ids:
    """Pick places by weight. Count them from the start of each choice, leaving out its gap."""
    start, size, gap_start, gap = choice
    gap_width = edges[gap_start + gap] - edges[gap_start]
    points = edges[start] + points * (edges[start + size] - edges[start] - gap_width)
    beyond = points >= edges[gap_start]
    places = edges.searchsorted(points + beyond * gap_width, "right") - 1 - beyond * gap
    # Rounding may have carried a point over the last edge.
    clipped: Ids = np.clip(places - start, 0, size - gap - 1)
    return clipped
