"""Batches of P classes with K samples each, for metric learning and for rare classes."""

from functools import cached_property
from typing import Any

import numpy as np

from ladle._checks import whole
from ladle._keys import Ids, derive
from ladle.orders import per_sample
from ladle.orders.groups import Groups, GroupSize, firsts, ragged
from ladle.orders.permutation import reshuffled, sorted_at_random
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import Grouping, OrderSpec, PerSampleOrder


class ClassBalanced(PerSampleOrder):
    """Fills each batch with `batch_size / per_class` classes, and `per_class` rows of each.

    A pass has as many batches as it would under `Shuffle`. All classes come equally often, so the
    samples of a small class repeat, and a large class gives only a random part of its samples.

    - `labels`: the class of each sample, or the name of the source's column that holds it.
    - `per_class`: how many rows of a batch each class gets. They hold distinct samples if the class
      is large enough. Each rank's batch size must be a multiple of this.
    - `reshuffle`: with `False`, every pass repeats the first.
    """

    _checksum = 0

    def __init__(self, labels: Any, *, per_class: int, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)
        self._per_class = whole("per_class", per_class)
        self._take(labels)

    def _fill(self, values: Any) -> None:
        _, self._codes = per_sample.classes("labels", per_sample.column("labels", values))
        self._members = np.argsort(self._codes, kind="stable")
        self._sizes = np.bincount(self._codes)
        self._checksum = per_sample.checksum(self._codes)

    def _describe(self) -> OrderSpec:
        return OrderSpec(self._check, Grouping(self._groups, self._checksum), lookup=self._lookup())

    def _check(self, samples: int) -> None:
        per_sample.check_count("ClassBalanced's labels", len(self._codes), samples)

    def _groups(self, this_pass: PassInfo, group_size: GroupSize, segments: Ids) -> Groups:
        each, classes = self._per_class, len(self._sizes)
        if group_size.size % each or group_size.size > classes * each:
            raise ValueError(
                f"A batch of {group_size.size} rows cannot hold {each} samples each of some of the "
                f"{classes} classes. Give each rank a multiple of {each}, up to {classes * each}."
            )
        return _Balanced(self._members, self._sizes, each, group_size.size, self._key(this_pass))

    def _options(self) -> list[str]:
        return [f"per_class={self._per_class}"]


class _Balanced(Groups):
    """One pass. Each batch has slots of `per_class` rows, and each slot holds one class."""

    def __init__(self, members: Ids, sizes: Ids, per_class: int, width: int, key: int) -> None:
        """`members` are the ids sorted by class, and `sizes` are the sizes of the classes."""
        self._members, self._sizes, self._per_class = members, sizes, per_class
        self.width, self._key = width, key
        self.count = -(-len(members) // width)
        self.rows = self.count * width

    def ids(self, groups: Ids) -> Ids:
        return self._table[groups]

    def _classes(self) -> Ids:
        """Return the class of each slot. Classes come in rounds, and never twice in a batch."""
        classes, slots = len(self._sizes), self.width // self._per_class
        rounds = -(-self.count * slots // classes)
        turns = reshuffled(np.arange(rounds * classes), classes, derive(self._key, 1))
        recent = np.zeros(classes, bool)
        for start in range(classes, len(turns), classes) if classes % slots else ():
            # Where a batch runs into a new round, put off the classes that it already has.
            if filled := start % slots:
                recent[:] = False
                recent[turns[start - filled : start]] = True
                head = turns[start : start + slots]
                head[:] = head[np.argsort(recent[head], kind="stable")]
        return turns[: self.count * slots]

    @cached_property
    def _table(self) -> Ids:
        classes, sizes, each = self._classes(), self._sizes, self._per_class
        counts = np.bincount(classes, minlength=len(sizes))
        visits = np.empty_like(classes)
        visits[np.argsort(classes, kind="stable")] = ragged(counts)[1]
        # Each class is dealt like a deck of cards: in a random order, which is shuffled anew when
        # too few samples are left to fill a slot.
        per_deck = np.maximum(1, sizes // each)
        decks = -(-counts // per_deck)
        owners = ragged(decks)[0]
        deck_of_card, numbers = ragged(sizes[owners])
        cards = self._members[firsts(sizes)[owners][deck_of_card] + numbers]
        cards = cards[sorted_at_random(deck_of_card, derive(self._key, 2))]
        deck, slot = np.divmod(visits, per_deck[classes])
        starts = firsts(sizes[owners])[firsts(decks)[classes] + deck]
        dealt = (slot[:, None] * each + np.arange(each)) % sizes[classes, None]
        return np.reshape(cards[starts[:, None] + dealt], (self.count, self.width))
