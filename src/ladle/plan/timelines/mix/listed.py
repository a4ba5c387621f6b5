"""The timeline of a mix without streams, whose sources are identified by their index in a list."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from ladle._checks import whole
from ladle._keys import MIX, Ids, derive
from ladle.orders.live_weights import LiveWeights
from ladle.orders.mixture import MOST_TURNS, SHUFFLED, Mixture, Proportions
from ladle.orders.stripes import StripedSources
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.mix.turns import Dealer, WeightChange

T = TypeVar("T")
# Echo may need the weights of the last pass, of this one and of the next.
_CHANGES_KEPT = 3


class MixTimeline(Timeline):
    """Gives each turn to one of the sources, by weights that may change at any turn.

    Attributes:
        changes: the weights that may still be needed, by rising turn.
        striped: the sources' stripes, under the order `Stripes`.
    """

    steady = False
    order: Mixture

    def __init__(self, order: Mixture, seed: int, striped: StripedSources | None) -> None:
        super().__init__(order, sum(order.sizes), seed)
        self._uniform = False
        self._stripe(striped)
        self.changes: tuple[WeightChange, ...] = (self._first_change(),)
        self._derive()

    def replaced(self, **attributes: Any) -> Self:
        """Return a timeline that differs in some attributes."""
        other: Self = super().for_copy({})
        vars(other).update(attributes)
        if other.striped is not self.striped:
            other._stripe(other.striped)
        other._derive()
        return other

    def _stripe(self, striped: StripedSources | None) -> None:
        self.striped = striped
        if striped is not None:
            self.order = self.order.with_orders(striped.orders, repr(striped))
            self.stripes = striped.count or 1

    def _derive(self) -> None:
        """Set the attributes that follow from the others."""
        self.version, self.remembers_past = self.changes, not self.changes[-1].turn
        self._dealer = Dealer(self.seed, skips_paused=False)
        # The weights in force. While the `Mix` still has these, `synced` has nothing to do.
        self._in_force: Proportions | None = self.of_sources(self.changes[-1].shares)

    @property
    def stored_name(self) -> str:
        return "Mixture"

    def name_in(self, saved: Mapping[str, Any]) -> str:
        # States store one name for a mix, whether it is in stripes or not.
        in_stripes = "Mixture" in saved["name"] and "stripes" in (saved.get("layout") or ())
        return super().name_in(saved) + " in Stripes" * in_stripes

    @property
    def weights(self) -> object:
        return self.changes[-1].shares

    @property
    def live_weights(self) -> LiveWeights[Proportions]:
        return self.order.weights

    @property
    def is_synced(self) -> bool:
        """Whether the latest change has the present weights of the `Mix`."""
        return self.order.weights.shares == self._in_force

    @property
    def names(self) -> tuple[str, ...]:
        """The name that states use for each source, in the order in which a change lists them."""
        return tuple(map(str, range(len(self.order.sizes))))

    @property
    def fingerprint(self) -> int:
        order = (self.order,) if self.striped is None else ("Stripes", self.striped.fingerprint)
        return zlib.crc32(repr((*order, self.order.sizes, self.order.length)).encode())

    @property
    def shuffles_source(self) -> bool:
        return repr(self.order) == SHUFFLED

    @property
    def first_equal_pass(self) -> int:
        return 0

    def length(self, pass_index: int) -> int:
        assert self.order.length is not None
        return self.order.length

    def turn(self, pass_index: int, position: int) -> int:
        return pass_index * self.length(pass_index) + position

    def from_the_start(self) -> Self:
        return self.replaced(changes=(self._first_change(),))

    def for_ranks(self, ranks: int) -> Self:
        if self.striped is None or self.striped.count:
            return self
        return self.replaced(striped=self.striped.with_count(ranks)).from_the_start()

    def stripe_windows(self) -> list[int]:
        return [] if self.striped is None else self.striped.windows(self.seed)

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        if self.is_synced:
            return self
        changes = self._changed_at(self.turn(pass_index, position))
        return self.replaced(changes=changes[-1 if position else -_CHANGES_KEPT :])

    def save_layout(self) -> dict[str, Any]:
        layout: dict[str, Any] = {"stages": list(map(self._saved, self.changes))}
        return layout if self.striped is None else layout | {"stripes": self.striped.count}

    def with_layout(self, saved: Any) -> Self:
        loaded = self._with_stripes_of(saved)
        stages = [
            [turn, shares, before, loaded.stripes] for turn, shares, before in saved["stages"]
        ]
        return loaded.replaced(changes=loaded.checked_changes(saved, stages, len(self.order.sizes)))

    def resume(self) -> None:
        self.order.weights.restore(self.of_sources(self.changes[-1].shares))

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other.order = self.order.for_copy()
        return other

    def at(self, pass_index: int, positions: Ids) -> Ids:
        turns = positions + self.turn(pass_index, 0)
        if len(self.changes) == 1:
            return self._ids(self.changes[0], turns)
        numbers = np.searchsorted([change.turn for change in self.changes[1:]], turns, "right")
        ids = np.empty(len(turns), np.int64)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            rows = numbers == number
            ids[rows] = self._ids(self.changes[number], turns[rows])
        return ids

    def turns_had(self, pass_index: int, position: int) -> list[int]:
        """Return how many turns each source of the `Mix` has had before a position."""
        return list(self.of_sources(self.counts(pass_index, position)))

    def counts(self, pass_index: int, position: int) -> tuple[int, ...]:
        """Like `turns_had`, but in the order in which a `WeightChange` lists the sources."""
        turn = self.turn(pass_index, position)
        return tuple(self._dealer.counts(self.changes_from(turn)[0], turn).sum(axis=1).tolist())

    def deal(self, pass_index: int, positions: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """Do as `Dealer.deal` does, for positions that lie under the latest change."""
        return self._dealer.deal(self.changes[-1], positions + self.turn(pass_index, 0))

    def going_on_from(self, counts: tuple[int, ...]) -> Self:
        """Return a timeline whose current weights begin after each source's `counts` of turns."""
        return self.replaced(changes=(WeightChange(sum(counts), self._shares(), counts, 0),))

    def changes_from(self, turn: int) -> tuple[WeightChange, ...]:
        """Return the change that is in force at a turn, and the later ones."""
        return self.changes[sum(change.turn <= turn for change in self.changes[1:]) :]

    def _changed_at(self, turn: int) -> tuple[WeightChange, ...]:
        """Return the changes before `turn`, and one from there on with the present weights."""
        kept = [change for change in self.changes if change.turn < turn]
        last = kept[-1] if kept else self.changes[0]
        return (*kept, self._dealer.changed(last, turn, self._shares(), self._stripes_dealt()))

    def _first_change(self) -> WeightChange:
        return WeightChange.first(self._shares(), self._stripes_dealt())

    def _shares(self) -> Proportions:
        """Return the present weights of the `Mix`, in the order in which changes hold them."""
        return self.order.weights.shares

    def of_sources(self, values: tuple[T, ...]) -> tuple[T, ...]:
        """Reorder values from the order of a `WeightChange` to that of the `Mix`'s sources."""
        return values

    def _stripes_dealt(self) -> int:
        return self.stripes

    def _ids(self, change: WeightChange, turns: Ids) -> Ids:
        ids = np.empty(len(turns), np.int64)
        for source, rows, positions in self._dealer.deal(change, turns):
            ids[rows] = self.ids_of(source, positions)
        return ids

    def ids_of(self, source: int, positions: Ids) -> Ids:
        """Return the mix's ids at some positions of a source. `source` is its index in a change."""
        own = self.order.own_ids(source, positions, derive(self.seed, MIX, 1, source))
        return self.order.ids.of(source, own)

    def _saved(self, change: WeightChange) -> list[Any]:
        return [change.turn, [*change.shares], [*change.before]]

    def _with_stripes_of(self, saved: Any) -> Self:
        if self.striped is None or saved["stripes"] is None:
            return self
        return self.replaced(striped=self.striped.loaded(saved["stripes"]))

    def checked_changes(self, saved: Any, stages: Any, sources: int) -> tuple[WeightChange, ...]:
        """Check the stages of the layout `saved`, which mix that many sources."""
        if self.striped is not None and saved["stripes"] is None:
            # No step has been taken, so only the weights count.
            zeros = [0] * (sources * self.stripes)
            stages = [[turn, shares, zeros, self.stripes] for turn, shares, _, _ in stages]
        changes = tuple(
            WeightChange(
                whole("a turn", turn, 0),
                _counts(shares, sources),
                _counts(before, sources * (whole("a count of stripes", stripes, 0) or 1)),
                int(stripes),
            )
            for turn, shares, before, stripes in stages
        )
        if not changes or not all(
            0 < sum(shares) <= MOST_TURNS and sum(before) == turn
            for turn, shares, before, _ in changes
        ):
            raise ValueError("the turns of the mix do not add up.")
        return changes


def _counts(saved: Any, wanted: int) -> tuple[int, ...]:
    if len(saved) != wanted:
        raise ValueError(f"it mixes {len(saved)} sources, not {wanted}.")
    return tuple(whole("a count of turns", count, 0) for count in saved)
