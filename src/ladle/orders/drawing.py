"""Chooses the extra samples that `Draws` gives each row, as a pure function of a key."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._casts import exact_type
from ladle._keys import Ids, below, derive_rows, fractions
from ladle.orders import per_sample
from ladle.orders.feedback import chances
from ladle.orders.spec import LossSnapshots, Weights

_REDRAWS = 32
# A sample's *origin* is its id in the data that the rows and the source of the draws share. Equal
# origins mean the same sample. Samples outside that shared data all have this origin instead.
NO_ORIGIN = np.iinfo(np.int64).max
VACANT = -1  # stands for an id that is yet to be drawn


@dataclass(frozen=True)
class Classes:
    """The distinct labels, and the index into them of each row and of each sample to draw from."""

    labels: NDArray[Any]
    of_rows: Ids
    of_samples: Ids

    @classmethod
    def of(cls, name: str, of_rows: NDArray[Any], of_samples: NDArray[Any]) -> "Classes":
        joined, both = of_rows, [of_rows, of_samples]
        if of_rows is not of_samples:
            # NumPy would join signed and unsigned labels as floats, and rounding could merge some.
            whole = {of_rows.dtype.kind, of_samples.dtype.kind} == {"i", "u"}
            joined = np.concatenate(
                both, dtype=exact_type(both) if whole else None, casting="unsafe"
            )
        labels, codes = per_sample.classes(name, joined)
        return cls(labels, codes[: len(of_rows)], codes[-len(of_samples) :])


class Places:
    """The samples to draw from, sorted by class and then by origin. A *place* is an index in that.

    So each class is one run of places, and so are the copies of one sample.

    Attributes:
        members: the id at each place, or None if each id equals its place.
        origins: the origins of all places in rising order, or None if a sample's origin is its id.
    """

    def __init__(
        self, ids: Ids | int, classes: Ids | None, origins: Ids | None, *, finds_origins: bool
    ) -> None:
        """`ids` may be an int `n`, for `range(n)`. `classes` and `origins` have one entry an id."""
        keys = [key for key in (origins, classes) if key is not None]
        self.members = turn = np.lexsort(keys) if keys else None
        if isinstance(ids, int):
            self.count = ids
        else:
            self.count, self.members = len(ids), ids if turn is None else ids[turn]
        self._classes = None if classes is None else classes[turn]
        self.origins = self._by_origin = self._class_starts = None
        # A table is quicker than a search, unless these are a few samples of very many classes.
        if self._classes is not None and (last := self._classes[-1]) < self.count:
            self._class_starts = self._classes.searchsorted(np.arange(last + 2))
        if origins is not None:
            self._by_origin = origins[turn].argsort(kind="stable")
            self.origins = origins[turn][self._by_origin]
        elif finds_origins and turn is not None:
            self._by_origin = turn.argsort()

    def of_classes(self, classes: Ids) -> tuple[Ids, Ids]:
        """Return the first place of each class, and how many it has."""
        if (table := self._class_starts) is not None:
            starts = table.take(classes, mode="clip")
            return starts, table.take(classes + 1, mode="clip") - starts
        assert self._classes is not None
        starts = self._classes.searchsorted(classes)
        return starts, self._classes.searchsorted(classes, "right") - starts

    def of_origins(self, origins: Ids) -> tuple[Ids, Ids]:
        """Return the first place of each origin, and how many it has."""
        if self.origins is None:
            counts = (origins < self.count).astype(np.int64)
            index = origins * counts
        else:
            index = self.origins.searchsorted(origins)
            counts = (self.origins.searchsorted(origins, "right") - index) * (origins != NO_ORIGIN)
            index *= counts > 0
        return index if self._by_origin is None else self._by_origin[index], counts

    def copies_at_odds(self) -> Ids:
        """Return the ids of the samples that have an earlier copy in another class."""
        origins, places, classes = self.origins, self._by_origin, self._classes
        if origins is None or places is None or classes is None or self.members is None:
            return np.zeros(0, np.int64)
        copy = (np.diff(origins) == 0) & (origins[1:] != NO_ORIGIN)
        ids: Ids = self.members[places[1:][copy & (np.diff(classes[places]) != 0)]]
        return ids


class _Choice(NamedTuple):
    """The places that each row may draw: `size` of them from `start`, except for sorted `gaps`."""

    start: Any
    size: Any
    gaps: tuple[tuple[Ids, Ids], ...] = ()  # the first place of each, and how many it has

    @property
    def left(self) -> Any:
        return self.size - sum(gap for _, gap in self.gaps)


class Drawing(NamedTuple):
    """The rules by which one `Draws` chooses `each` ids for a row. It picks among `places`."""

    each: int
    places: Places
    replace: bool
    origins_of: Callable[[Ids], Ids] | None  # of the rows, if a row is not to draw itself
    classes: Classes | None
    same_class: bool
    ledger: LossSnapshots | None

    def among(self, ids: Ids) -> "Drawing":
        """Return the same rules, drawing only from some distinct `ids` of the rows' own source."""
        classes = None if self.classes is None else self.classes.of_samples[ids]
        excludes = self.origins_of is not None
        places = Places(ids, classes, ids if excludes else None, finds_origins=excludes)
        return self._replace(places=places)

    def choices(self, rows: Ids) -> Ids:
        """Return how many samples each row has to draw from."""
        return np.broadcast_to(self._choice(rows).left, rows.shape)

    def weights(self, epoch: int) -> Weights | None:
        """With a ledger, return the weight of each sample of the source, which follows its loss."""
        return None if self.ledger is None else chances(self.ledger.freeze(epoch))

    def edges(self, weights: Weights | None) -> Weights | None:
        """Turn the samples' `weights` into the cumulative weights of the places."""
        if weights is None:
            return None
        members = self.places.members
        return np.cumsum(np.append(0, weights if members is None else weights[members]))

    def ids(self, keys: Ids, rows: Ids, edges: Weights | None, unreadable: Collection[int]) -> Ids:
        """Return `each` ids for a row. One that is `unreadable` is drawn again."""
        choice = self._choice(rows[:, None])
        drawn = self._attempt(keys, choice, edges, 0, self.each)
        for attempt in range(1, _REDRAWS if unreadable else 1):
            wrong = np.isin(drawn, list(unreadable))
            if not wrong.any():
                break
            fresh = self._attempt(keys, choice, edges, attempt, self.each)
            if not self.replace:
                wrong &= [~np.isin(new, old) for new, old in zip(fresh, drawn, strict=True)]
            drawn[wrong] = fresh[wrong]
        return drawn

    def fill(
        self,
        drawn: Ids,
        keys: Ids,
        rows: Ids,
        edges: Weights | None,
        unreadable: Collection[int],
        attempt: int,
    ) -> None:
        """Fill the `VACANT` entries that end the rows of `drawn`, while suitable samples remain.

        A row's key and `attempt` fix its list of candidates, and the row takes the first readable
        ones. So the result does not depend on when a sample was found to be unreadable.
        """
        short = np.flatnonzero(drawn[:, -1] == VACANT)
        if not short.size:
            return
        before, count, choices = drawn.copy(), self.each, self.choices(rows)
        had, short = np.count_nonzero(before != VACANT, axis=1), short[choices[short] > 0]
        while short.size and count <= _REDRAWS * self.each:
            found = self._attempt(
                keys[short], self._choice(rows[short, None]), edges, attempt, count
            )
            fits = np.ones(found.shape, bool)
            if unreadable:
                fits = ~np.isin(found, list(unreadable))
            if not self.replace:
                fits &= np.arange(count) < choices[short, None]
                for number in np.flatnonzero(had[short]):
                    fits[number] &= ~np.isin(found[number], before[short[number]])
            slots = had[short, None] + fits.cumsum(axis=1) - 1
            taken = np.nonzero(fits & (slots < self.each))
            drawn[short[taken[0]], slots[taken]] = found[taken]
            has_more = self.replace | (count < choices[short])
            short, count = short[(drawn[short, -1] == VACANT) & has_more], 2 * count

    def _choice(self, rows: Ids) -> _Choice:
        places = self.places
        own = None if self.origins_of is None else places.of_origins(self.origins_of(rows))
        if self.classes is None:
            return _Choice(0, places.count, () if own is None else (own,))
        start, size = of_class = places.of_classes(self.classes.of_rows[rows])
        if own is None:
            return (
                _Choice(start, size) if self.same_class else _Choice(0, places.count, (of_class,))
            )
        # The labels of the source may put a row in another class than the rows' labels do.
        inside = (start <= own[0]) & (own[0] < start + size)
        if self.same_class:
            return _Choice(start, size, ((own[0], own[1] * inside),))
        own, leads = (own[0], own[1] * ~inside), own[0] < start
        first, second = np.where(leads, own, of_class), np.where(leads, of_class, own)
        return _Choice(0, places.count, ((first[0], first[1]), (second[0], second[1])))

    def _attempt(
        self, keys: Ids, choice: _Choice, edges: Weights | None, attempt: int, count: int
    ) -> Ids:
        """Return the first `count` candidates of each row.

        Without replacement, the entries beyond a row's number of choices are meaningless.
        """
        words, left = derive_rows(attempt, keys, count), choice.left
        if edges is not None:
            places = _by_width(fractions(words), choice, edges)
        elif self.replace:
            places = below(words, left)
        else:
            # Each is a rank among the places that the earlier ones have left.
            ranks = below(words, np.maximum(left - np.arange(count), 1)).T.copy()
            for column in range(count - 2, -1, -1):
                ranks[column + 1 :] += ranks[column + 1 :] >= ranks[column]
            places = np.minimum(ranks.T, left - 1, order="C")
        if self.classes is not None:
            places += choice.start
        for gap_start, gap in choice.gaps:
            places += (places >= gap_start) * gap
        return places if self.places.members is None else self.places.members[places]


def _by_width(points: Weights, choice: _Choice, edges: Weights) -> Ids:
    """Pick places by weight. Count them from the start of each choice, leaving out its gaps."""
    start, size, gaps = choice
    widths = [edges[gap_start + gap] - edges[gap_start] for gap_start, gap in gaps]
    points = edges[start] + points * (edges[start + size] - edges[start] - sum(widths))
    skipped: Any = start
    for (gap_start, gap), width in zip(gaps, widths, strict=True):
        beyond = points >= edges[gap_start]
        points, skipped = points + beyond * width, skipped + beyond * gap
    # Rounding may have carried a point over the last edge.
    clipped: Ids = np.clip(edges.searchsorted(points, "right") - 1 - skipped, 0, choice.left - 1)
    return clipped
