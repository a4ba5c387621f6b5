"""The timeline of `Buckets` over a mix.

The mix's own timeline says which samples a pass holds. They are taken a pool at a time, and each
pool is sorted and cut. So in mid-pool, a source has delivered a scattered set of its positions.
When the weights change, only the size of that set counts as the source's turns so far. The source's
next turns then go to the positions that it had passed over.
"""

import zlib
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from ladle._errors import StateError
from ladle._keys import Ids
from ladle.orders import per_sample
from ladle.orders.groups import Groups, GroupSize, Taken
from ladle.orders.live_weights import LiveWeights
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import Grouping
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.buckets import BucketTimeline, Recut, load_taken, save_taken
from ladle.plan.timelines.mix.listed import MixTimeline

# The bounds of the default pool. A smaller one would need much padding, and a state holds a bit for
# each sample of one.
_LEAST_POOL, _MOST_POOL = 4096, 65_536
_MOST_BITS = 2**27


class BucketedMixTimeline(BucketTimeline):
    """Sorts the passes of a mix into groups.

    Attributes:
        mix: has only its latest weights, since the turns before those have all been taken.
        given: by a source's name, the positions that it had given when those weights began. One
            that had passed over none is left out.
    """

    steady = False

    def __init__(self, order: Any, grouping: Grouping, mix: MixTimeline) -> None:
        super().__init__(order, grouping, np.array([0, mix.samples]), mix.seed)
        self.mix, self.knows_names = mix, mix.knows_names
        self.given: dict[str, Taken] = {}
        # Of each source's lengths, by name.
        ends = pairwise(accumulate(mix.order.sizes, initial=0))
        self._checksums = {
            name: per_sample.checksum(self.sorting.lengths[start:stop])
            for name, (start, stop) in zip(mix.of_sources(mix.names), ends, strict=True)
        }
        self._derive()

    def _derive(self) -> None:
        super()._derive()
        vars(self).pop("_saved_given", None)
        given = [(name, per_sample.checksum(own.later)) for name, own in self.given.items()]
        self.version, self.state_version = (self.version, self.mix.version, *sorted(given)), 3

    @property
    def stored_name(self) -> str:
        return f"{self.mix.stored_name} in Buckets"

    @property
    def fingerprint(self) -> int:
        lengths = 0 if self.knows_names else self.grouping.checksum
        return zlib.crc32(repr((self.order, self.mix.fingerprint, lengths)).encode())

    @property
    def weights(self) -> object:
        return self.mix.weights, self.grouping.checksum, self.version

    @property
    def live_weights(self) -> LiveWeights[Any]:
        return self.mix.live_weights

    def without_groups(self) -> MixTimeline:
        return self.mix

    def with_mix(self, mix: MixTimeline) -> Self:
        return self.replaced(mix=mix)

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        if self.mix.is_synced:
            return self
        return self._reweighed(self.settled(position).recut_at(pass_index, position))

    def resized_at(self, group_size: GroupSize, pass_index: int, group: int) -> Self:
        if not group and self.mix.turn(pass_index, 0) < self.mix.changes[-1].turn:
            # The weights began later, as they may for the clone that a profile starts at pass 0.
            return self.from_the_start().resized(group_size)
        return super().resized_at(group_size, pass_index, group)

    def recut_at(self, pass_index: int, group: int) -> Recut:
        return super().recut_at(pass_index, group) if group else Recut(pass_index, 0, 0, Taken())

    def remembers(self, pass_index: int, position: int) -> bool:
        return self.mix.remembers_past and super().remembers(pass_index, position)

    def from_the_start(self) -> Self:
        return self.replaced(mix=self.mix.from_the_start(), given={}, recut=None)

    def resume(self) -> None:
        self.mix.resume()

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other.mix = self.mix.for_copy(lengths)
        if other._previous is not None:
            other._previous.mix = other.mix
        return other

    def turns_had(self, pass_index: int, group: int) -> list[int]:
        """Return how many samples each source of the `Mix` has given before a group."""
        turns = self._turns(self.settled(group).recut_at(pass_index, group))
        return list(self.mix.of_sources(tuple(own.count for own in turns)))

    def save_at(self, pass_index: int, group: int) -> dict[str, Any]:
        layout = super().save_at(pass_index, group) | self.mix.save_layout()
        layout["given_by_source"] = list(map(list, self._saved_given))
        if self.knows_names:
            # A resume without some source lacks its lengths, and so cannot make the same groups.
            layout["taken"] = list(self.recut_at(pass_index, group).saved)
            layout["lengths"] = sorted(map(list, self._checksums.items()))
        return layout

    def loaded(self, saved: Any, group_size: GroupSize) -> Self:
        mix = self.mix.with_layout(saved)
        given = {
            name: load_taken(done, text, _MOST_BITS)
            for name, done, text in saved["given_by_source"]
        }
        counts = dict(zip(mix.names, mix.changes[-1].before, strict=True))
        if any(own.count != counts[name] for name, own in given.items()):
            raise ValueError("the turns of the mix do not add up.")
        timeline = BucketTimeline.loaded(self.replaced(mix=mix, given=given), saved, group_size)
        if self.knows_names and dict(saved["lengths"]) != self._checksums:
            # Sources have come or gone, and the weights of the `Mix` take over. Or lengths differ.
            edited = dict(saved["lengths"]).keys() != self._checksums.keys()
            recut = timeline._checked_recut(*saved["taken"])  # noqa: SLF001
            if edited:
                return timeline._reweighed(recut)  # noqa: SLF001
            return timeline.replaced(recut=recut if recut.group else None)
        return timeline

    def can_restore(self, layout: Any) -> bool:
        return not self.knows_names or dict(layout["lengths"]) == self._checksums

    def refuse_other_lengths(self, saved: Mapping[str, Any]) -> None:
        for name, checksum in saved["lengths"]:
            if self._checksums.get(name, checksum) != checksum:
                raise StateError(
                    f"The source {name!r} has other lengths than when the state was saved. Give "
                    "Buckets the same ones. If the change is deliberate, set "
                    "state['order']['fingerprint'] = None."
                )

    @cached_property
    def _saved_given(self) -> list[list[Any]]:
        return [[name, *save_taken(self.given[name])] for name in sorted(self.given)]

    def _turns(self, recut: Recut) -> list[Taken]:
        """Return the turns of each source that come before a recut, in the order of `mix.names`."""
        pass_index, taken = recut.pass_index, recut.taken
        counts = self.mix.counts(pass_index, taken.done)
        turns = list(map(Taken, counts))
        for place, _, later in self.mix.deal(pass_index, taken.later):
            turns[place] = Taken(counts[place], later)
        return turns

    def _reweighed(self, recut: Recut) -> Self:
        """Return the timeline in which the present weights hold from a recut on."""
        turns, given = self._turns(recut), {}
        for name, own in zip(self.mix.names, turns, strict=True):
            if (before := self.given.get(name)) is not None:
                own = before.then(Taken(own.done - before.count, own.later - before.count))
            if len(own.later):
                given[name] = own
        mix = self.mix.going_on_from(tuple(own.count for own in turns))
        anew = Recut(recut.pass_index, recut.group, recut.position, Taken(recut.taken.count))
        return self.replaced(mix=mix, given=given, recut=anew if recut.group else None)

    def _items(self, pass_index: int) -> int:
        return self.mix.length(pass_index)

    def _divided(self, this_pass: PassInfo) -> Groups:
        recut = self.recut
        if recut is None or recut.pass_index != this_pass.index:
            recut = self.recut_at(this_pass.index, 0)
        return self._rest(this_pass, recut, self.sorting.pool or self._default_pool())

    def _default_pool(self) -> int:
        """Return a pool in which no source repeats, within bounds. Repeats would share a batch."""
        shares, sizes = self.mix.of_sources(self.mix.changes[-1].shares), self.mix.order.sizes
        pairs = zip(sizes, shares, strict=True)
        turns = min(size * sum(shares) // share for size, share in pairs if share)
        return min(max(turns, _LEAST_POOL), _MOST_POOL)

    def _ids_at(self, pass_index: int, items: Ids) -> Ids:
        ids, names = np.empty(len(items), np.int64), self.mix.names
        for place, rows, turns in self.mix.deal(pass_index, items):
            given = self.given.get(names[place])
            positions = turns if given is None else given.left(turns - given.count)
            ids[rows] = self.mix.ids_of(place, positions)
        return ids
