"""The timeline of a mix whose sources have names, or that holds streams."""

import math
import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from ladle._checks import flag, whole
from ladle._keys import MIX, Ids, derive
from ladle.orders.blocks import Blocks
from ladle.orders.mixture import Mask, Mixture, Proportions
from ladle.orders.stripes import StripedSources, block_facts
from ladle.plan.epochs import Passes, Steps, epoch_spec
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.mix.listed import MixTimeline, T
from ladle.plan.timelines.mix.turns import Dealer, WeightChange, next_positions
from ladle.plan.timelines.parts import PartsTimeline
from ladle.plan.timelines.stream import UNKNOWN

# The parts of several streams are served by their least common multiple of stripes, unless that is
# above this and above the most parts of one. A state holds a count for each stripe of each source.
_MOST_SHARED_STRIPES = 1024
_COUNTS_KEPT = 16


class StreamShape(NamedTuple):
    """The arguments of a `Stream` that decide its ids."""

    parts: int | None
    shuffle_buffer: int


class Member(NamedTuple):
    """A source that the run has had. States store it as a list."""

    name: str
    fingerprint: int  # covers what decides its order, other than the seed, name and length
    present: bool


class PassLength(NamedTuple):
    """The length of the mix's passes, from one pass on. States store it as a list."""

    pass_index: int
    turn: int  # at which that pass begins
    length: int


class NamedMixTimeline(MixTimeline):
    """Identifies each source by its name. In a list with streams, that is its number as text.

    A *member* is any source that the run has had, and each `WeightChange` has an entry for every
    member. A removed source keeps its count of turns, at a weight of 0, so it can come back.

    A mix with streams has endless passes, as a stream in parts has. Only a jump such as `set_epoch`
    begins another pass. That is called a *lap*, and every source then starts afresh.

    Attributes:
        sources: the members that are in the `Mix` now, by name.
        members: all members, sorted by name, so that the order of the user's dict does not matter.
        passes: the lengths of the passes, by rising pass. A mix with streams has none.
        lap: the lap in which the changes count their turns.
    """

    knows_names, state_version = True, 3

    def __init__(
        self,
        order: Mixture,
        seed: int,
        striped: StripedSources | None,
        shapes: dict[str, Blocks | StreamShape | None],
    ) -> None:
        """`shapes` has each source by name, with any blocks that its order follows."""
        names = list(shapes)
        streams = {n: one for n, one in enumerate(shapes.values()) if isinstance(one, StreamShape)}
        self._numbers = {name: number for number, name in enumerate(names)}
        self._seeds = [derive(seed, MIX, 2, _crc(name)) for name in names]
        self._streams = {
            number: PartsTimeline(parts or 1, buffer, self._seeds[number])
            for number, (parts, buffer) in streams.items()
        }
        self._parts = sorted((one.parts for one in streams.values() if one.parts), reverse=True)
        self.in_parts = bool(self._parts)
        self.sources = {name: Member(name, _fingerprint(one), True) for name, one in shapes.items()}
        self.members = tuple(sorted(self.sources.values()))
        self.passes: tuple[PassLength, ...] = (
            () if order.length is None else (PassLength(0, 0, order.length),)
        )
        self.lap, self.changes = 0, ()
        super().__init__(order, seed, striped)

    def _derive(self) -> None:
        places = {member.name: place for place, member in enumerate(self.members)}
        self._places = [places[name] for name in self._numbers]
        super()._derive()
        last, self.sized = self.changes[-1], bool(self.passes)
        self.version = self.changes, self.passes, self.lap
        self.remembers_past &= self.passes == ((0, 0, self.order.length),) and not self.lap
        self._dealer = Dealer(self.seed, skips_paused=True)
        self._counts: dict[int, Ids] = {}
        if sum(self._in_force or ()) != sum(last.shares) or last.stripes != self._stripes_dealt():
            self._in_force = None

    @property
    def stored_name(self) -> str:
        return "Named Mixture" if self.order.names else "Mixture with streams"

    @property
    def weights(self) -> object:
        return self.changes[-1].shares, self.members, self.passes[-1:]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.members)

    @property
    def fingerprint(self) -> int:
        return _crc(repr(self.order if self.striped is None else self.striped.arguments))

    @property
    def first_equal_pass(self) -> int:
        return self.passes[-1].pass_index if self.passes else 0

    def length(self, pass_index: int) -> int:
        return self._pass_length(pass_index).length if self.passes else UNKNOWN

    def turn(self, pass_index: int, position: int) -> int:
        if not self.passes:
            return position
        first, turn, length = self._pass_length(pass_index)
        return turn + (pass_index - first) * length + position

    def check_epoch_length(self, length: Passes | Steps) -> None:
        if self._streams and epoch_spec(length).passes is not None:
            raise ValueError(
                f"A Mix with streams cannot have an epoch_length of {length!r}, since a stream "
                "that ends starts again by itself. Use epoch_length=Steps(n), or Passes(math.inf)."
            )

    def remembers(self, pass_index: int, position: int) -> bool:
        if self.sized:
            return self.remembers_past
        return self.in_lap(pass_index).changes[0].turn <= position

    def from_the_start(self) -> Self:
        passes = (PassLength(0, 0, self.passes[-1].length),) if self.passes else ()
        return self.replaced(changes=(self._first_change(),), passes=passes, lap=0)

    def in_lap(self, pass_index: int) -> Self:
        """Return the timeline whose changes count the turns of that pass."""
        if self.sized or pass_index == self.lap:
            return self
        return self.replaced(changes=(self._first_change(),), lap=pass_index)

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        if self.sized:
            return super().synced(epoch, pass_index, position)
        return self.synced_after(pass_index, range(position, position))

    def synced_after(self, pass_index: int, fixed: range) -> Timeline:
        if pass_index != self.lap or self.is_synced:
            return self.in_lap(pass_index)
        mix = self.replaced(changes=self._changed_at(fixed.stop))
        return mix.replaced(changes=mix.changes_from(fixed.start))

    def at(self, pass_index: int, positions: Ids) -> Ids:
        return MixTimeline.at(self.in_lap(pass_index), pass_index, positions)

    def turns_had(self, pass_index: int, position: int) -> list[int]:
        return MixTimeline.turns_had(self.in_lap(pass_index), pass_index, position)

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other._streams = {n: stream.for_copy(lengths) for n, stream in self._streams.items()}
        other._counts = {}
        return other

    # Methods for `one_stream.py`. `source` is the source's number in the `Mix`.

    def stream(self, source: int) -> PartsTimeline:
        return self._streams[source]

    def changes_with(self, source: int) -> list[WeightChange]:
        """Return the changes under which a source has turns."""
        return [change for change in self.changes if change.shares[self._places[source]]]

    def next_positions(self, source: int, turn: int) -> Ids:
        """Return the position of a source that each stripe takes next, from a turn on."""
        if (counts := self._counts.get(turn)) is None:
            counts = self._dealer.counts(self.changes_from(turn)[0], turn)
            self._counts = dict([*self._counts.items()][1 - _COUNTS_KEPT :]) | {turn: counts}
        return next_positions(counts[self._places[source]])

    def save_layout(self) -> dict[str, Any]:
        return super().save_layout() | {
            "sources": list(map(list, self.members)),
            "passes": list(map(list, self.passes)),
            "lap": self.lap,
        }

    def with_layout(self, saved: Any) -> Self:
        """Return the timeline as it was saved. New sources are members, but are not yet present."""
        old = [
            Member(name, whole("a fingerprint", fingerprint, 0), flag("present", present))
            for name, fingerprint, present in saved["sources"]
        ]
        names = [member.name for member in old]
        if names != sorted(set(names)):
            raise ValueError("the names of the mix are out of order.")
        new = [self.sources[name]._replace(present=False) for name in {*self.sources} - {*names}]
        members, loaded = tuple(sorted(old + new)), self._with_stripes_of(saved)
        known = np.array([member not in new for member in members])
        changes = loaded.checked_changes(saved, saved["stages"], len(old))
        return loaded.replaced(
            members=members,
            changes=tuple(_widened(change, known) for change in changes),
            passes=tuple(_pass_length(*row) for row in saved["passes"]),
            lap=whole("lap", saved["lap"], 0),
        )

    def lacks(self, layout: Any) -> list[str]:
        names, (_, shares, *_) = [name for name, *_ in layout["sources"]], layout["stages"][-1]
        pairs = zip(names, shares, strict=True)
        return [name for name, share in pairs if share and name not in self.sources]

    def with_present_sources(self) -> Self:
        members = [self.sources.get(one.name, one._replace(present=False)) for one in self.members]
        return self.replaced(members=tuple(members))

    def ends_passes(self, saved: Any) -> bool:
        return not self.sized and bool(saved["passes"])

    def _saved(self, change: WeightChange) -> list[Any]:
        return [*super()._saved(change), change.stripes]

    def _shares(self) -> Proportions:
        shares, numbers = self.order.weights.shares, self._numbers
        return tuple(shares[numbers[name]] if name in numbers else 0 for name, _, _ in self.members)

    def of_sources(self, values: tuple[T, ...]) -> tuple[T, ...]:
        return tuple(values[place] for place in self._places)

    def _stripes_dealt(self) -> int:
        """Return the count of `Stripes`, or else one at which each part stays in one stripe."""
        if self.stripes:
            return self.stripes
        stripes = self.changes[-1].stripes if self.changes else 0
        for parts in self._parts:
            both = math.lcm(stripes or 1, parts)
            if both <= max(_MOST_SHARED_STRIPES, self._parts[0]):
                stripes = both
        return stripes

    def ids_of(self, place: int, positions: Ids) -> Ids:
        if (source := self._numbers.get(self.members[place].name)) is None:
            # Echo looks at the end of the last pass, when a source that has left had turns.
            return np.full(len(positions), -1)
        if source in self._streams:
            own = self._streams[source].at(self.lap, positions)
        else:
            own = self.order.own_ids(source, positions, derive(self._seeds[source], self.lap))
        return self.order.ids.of(source, own)

    def _pass_length(self, pass_index: int) -> PassLength:
        return self.passes[sum(one.pass_index <= pass_index for one in self.passes[1:])]


def _crc(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def _fingerprint(shape: Blocks | StreamShape | None) -> int:
    if shape is None:
        return 0
    if isinstance(shape, StreamShape):
        return PartsTimeline(shape.parts or 1, shape.shuffle_buffer, 0).fingerprint
    return zlib.crc32(np.concatenate(block_facts(shape)).astype("<i8").tobytes())


def _pass_length(pass_index: Any, turn: Any, length: Any) -> PassLength:
    return PassLength(
        whole("a pass", pass_index, 0), whole("a turn", turn, 0), whole("a length", length)
    )


def _widened(change: WeightChange, known: Mask) -> WeightChange:
    """Give a change an entry of 0 for each member that is not `known` to it."""
    table = np.zeros((len(known), 1 + (change.stripes or 1)), np.int64)
    table[known, 0], table[known, 1:] = change.shares, change.table()
    shares, before = table[:, 0].tolist(), table[:, 1:].ravel().tolist()
    return change._replace(shares=tuple(shares), before=tuple(before))
