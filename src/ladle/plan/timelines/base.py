"""The passes of an order, laid end to end."""

import copy
import zlib
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ladle._checks import whole
from ladle._keys import Ids
from ladle.orders.basic import Shuffle
from ladle.orders.blocks import BlockShuffle
from ladle.orders.protocol import PassInfo
from ladle.plan.echo import Buffer
from ladle.plan.epochs import Passes, Steps
from ladle.plan.schedules import Sizing
from ladle.plan.span import RunPosition, Span
from ladle.plan.timelines.id_cache import RunCache, SpanCache

if TYPE_CHECKING:
    from ladle.orders.live_weights import LiveWeights


class Timeline:
    """Maps the positions of every pass to sample ids, and does arithmetic across passes.

    This class serves a plain order. Echo, streams, grouped orders, mixes and feedback orders each
    have a subclass. A change of settings makes a new timeline, so plans can share one.

    A *load* is one reading of a sample, and a *use* is one appearance of it in a batch. Each
    position is one use. Without echo, each load has exactly one use.
    """

    sized = True  # lengths are known without reading
    remembers_past = True  # positions behind the cursor still mean what they did
    foreseeable = True  # the ids of later epochs are known
    steady = True  # the ids of this epoch change only by a call on the loader, or by `live_weights`
    # Two timelines of one loader with equal versions have the same ids at the same positions.
    version: Hashable = None
    factor = 0  # how often echo uses each new load, times `echo.SCALE`. It is 0 without echo
    buffer = Buffer(0)  # how many loads may be kept for a later use
    # Position p reads stripe `p % stripes`, and a rank should read only its own. 0 without stripes.
    stripes = 0
    in_parts = False  # a stream in parts is read, each part by its own ranks alone
    knows_names = False  # it is a mix whose states know each source by a name
    state_version = 2  # the first version of the state's format that can hold `save_layout`

    def __init__(self, order: Any, samples: int, seed: int) -> None:
        self.order, self.samples, self.seed = order, samples, seed
        self._uniform = not hasattr(order, "length")
        self._lengths: dict[int, int] = {}
        self._spans, self._runs = SpanCache(), RunCache()
        self._fingerprint: int | None = None

    @property
    def stored_name(self) -> str:
        """The name of the order in saved states, which must never change."""
        return type(self.order).__name__

    def name_in(self, saved: Mapping[str, Any]) -> str:
        """Return the order's name in a state's `order` entry, for a message about a mismatch."""
        return str(saved["name"])

    @property
    def weights(self) -> object:
        """Values that the ranks must agree on besides the fingerprint, such as a mix's weights."""
        return None

    @property
    def live_weights(self) -> "LiveWeights[Any] | None":
        """The weights that the user may set at any time. Ask the timeline `without_echo`."""
        return None

    @property
    def shuffles_source(self) -> bool:
        """Whether the order is the one that `shuffle=True` stands for."""
        return isinstance(self.order, (Shuffle, BlockShuffle))

    @property
    def first_equal_pass(self) -> int | None:
        """The pass from which on all passes have one length, if that is known."""
        return 0 if self._uniform else None

    def length(self, pass_index: int) -> int:
        if self._uniform:
            return self.samples
        if pass_index not in self._lengths:
            length = self.order.length(PassInfo(self.samples, self.seed, pass_index))
            name = f"The length of pass {pass_index} of {type(self.order).__name__}"
            self._lengths[pass_index] = whole(name, length)
        return self._lengths[pass_index]

    def between(self, first: int, last: int) -> int:
        """Return the number of positions from the start of one pass to the start of another."""
        if self._uniform:
            return (last - first) * self.samples
        equal = self.first_equal_pass
        equal = last if equal is None else min(max(first, equal), last)
        unequal = sum(map(self.length, range(first, equal)))
        return unequal + (last - equal and (last - equal) * self.length(equal))

    def locate(self, pass_index: int, position: int) -> tuple[int, int]:
        """Return the pass and the position in it, for a position that may lie past its pass."""
        if self._uniform:
            return pass_index + position // self.samples, position % self.samples
        while position >= (length := self.length(pass_index)):
            equal = self.first_equal_pass
            passes = 1 if equal is None or pass_index < equal else position // length
            pass_index, position = pass_index + passes, position - passes * length
        return pass_index, position

    def position_at(self, pass_index: int, numerator: int, denominator: int) -> int:
        """Return the position that lies a fraction of the way through a pass."""
        return numerator * self.length(pass_index) // denominator

    def check_epoch_length(self, length: Passes | Steps) -> None:
        """Refuse a length of epoch that this timeline cannot serve."""

    def check_batch(self, pass_index: int, size: int) -> None:
        """Refuse a global batch size that cannot be served in this pass."""

    def remembers(self, pass_index: int, position: int) -> bool:
        """Tell whether the cursor can go back to a position, and find the same samples."""
        return self.remembers_past or not self.sized

    def from_the_start(self) -> "Timeline":
        """Return the timeline of a run that had the present weights and factor all along."""
        return self

    def for_ranks(self, ranks: int) -> "Timeline":
        """Return the timeline of a run that first starts on that many ranks."""
        return self

    def stripe_windows(self) -> list[int]:
        """Under `Stripes`, return for each source the bytes of blocks that one stripe mixes."""
        return []

    def synced(self, epoch: int, pass_index: int, position: int) -> "Timeline":
        """Return the timeline from this place on, given the live weights and the epoch."""
        return self

    def synced_after(self, pass_index: int, fixed: range) -> "Timeline":
        """Like `synced`, for an endless pass. The `fixed` positions keep their ids."""
        return self

    def save_layout(self) -> dict[str, Any] | None:
        """Return what `with_layout` needs, as plain JSON values."""
        return None

    def with_layout(self, saved: Any) -> "Timeline":
        """Return the timeline that a state describes, from what `save_layout` returned."""
        return self

    def ends_passes(self, saved: Any) -> bool:
        """Tell whether this is a mix with streams, and the saved layout is that of one without."""
        return False

    def resume(self) -> None:
        """Set the live weights to those of a loaded state, once that state has been accepted."""

    def overrides(self) -> dict[str, str]:
        """Return warnings by topic, if a loaded state has replaced what the order was given."""
        return {}

    def save_fingerprint(self) -> Any:
        """Return what `recognising` needs, as plain JSON values."""
        return self.fingerprint

    def recognising(self, saved: Any) -> "Timeline | None":
        """Return the timeline that has a saved fingerprint, or None if it is another order's."""
        return self if saved in (None, self.fingerprint) else None

    def save_weights(self) -> Any:
        """Return what `with_weights` needs: any settable weights that the layout does not hold."""
        return None

    def has_weights(self, saved: Any) -> bool:
        """Tell whether `with_weights` can bring back the weights that `saved` stands for."""
        return True

    def with_weights(self, saved: Any) -> "Timeline":
        return self

    def can_restore(self, layout: Any) -> bool:
        """Tell whether a saved layout gives the ids that it gave then, with today's sources."""
        return True

    def lacks(self, layout: Any) -> list[str]:
        """Return the sources that have turns under a saved layout, and have left the mix since."""
        return []

    def with_present_sources(self) -> "Timeline":
        """Return a mix's past timeline, updated to the sources that the `Mix` has now."""
        return self

    def for_copy(self, lengths: dict[int, int]) -> Self:
        """Return this timeline for a copy of the loader, sharing nothing that use would change.

        `lengths` is where the copy's reader will put the lengths of a stream's passes.
        """
        other: Self = copy.copy(self)
        other._spans, other._runs = SpanCache(), RunCache()
        return other

    def without_echo(self) -> "Timeline":
        """Return the timeline of the loads alone."""
        return self

    def without_groups(self) -> "Timeline":
        """Return the timeline of the mix, if this one sorts a mix's samples into groups."""
        return self

    def with_loads(self, loads: "Timeline") -> "Timeline":
        """Undo `without_echo`: return `loads` under this timeline's echo, if it has any."""
        return loads

    def with_factor(self, factor: int, pass_index: int, position: int) -> "Timeline":
        """Return the timeline in which loads not yet used by `position` have another factor."""
        raise NotImplementedError("Only echo has a factor.")

    def fitted(
        self, place: RunPosition, sizing: Sizing, ranks: int, epoch_length: Passes | Steps
    ) -> "Timeline":
        """Return the timeline whose echo buffer suits the batch sizes from `place` on."""
        return self

    def suits(self, size: int, ranks: int) -> bool:
        """Tell whether echo's buffer can stay as it is, for global batches of up to `size`."""
        return True

    def save_echo(self) -> dict[str, Any] | None:
        """Return what `with_echo` needs, as plain JSON values, or None without echo."""
        return None

    def with_echo(self, saved: Mapping[str, Any]) -> "Timeline":
        """Return the timeline with the echo buffer and factors of a saved state."""
        return self

    def extra_loads(self, factor_may_rise: bool) -> int:
        """Return how many more loads to prefetch, over all ranks, to even out echo's demand."""
        return 0

    def lane_flags(self, span: Span) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
        """Under `Lanes`, return which rows of a step are real, and which begin a series."""
        return None

    def importance(self, span: Span) -> NDArray[np.float64] | None:
        """Return the factor on the loss at each position, for an order that is biased."""
        return None

    def ids(self, span: Span) -> Ids:
        """Return the ids of a span, as a view that the caller must not write to."""
        if span.positions.step == 1:
            found = self._runs.get(span, self.length(span.pass_index), self.at)
            if found is not None:
                return found
        return self._cached(span)

    def run_starts(self, span: Span) -> Ids | None:
        """Return the first id of each whole group in a span, if a group's ids are consecutive."""
        return None

    def uses(self, span: Span) -> tuple[Ids, Ids, Ids]:
        """Return, for each position, its id, its load, and 1 if it is that load's last use."""
        return self.ids(span), span.array(), np.ones(len(span.positions), np.int64)

    def first_uses(self, span: Span) -> NDArray[np.bool_] | None:
        """Under echo, tell which positions are the first use of their load, and so read it."""
        return None

    def oldest_load(self, pass_index: int, position: int) -> int:
        """Return a lower bound on the loads that are used from `position` on."""
        return position

    def oldest_id(self, pass_index: int, position: int) -> int:
        """Return a lower bound on the ids that are used from `position` on."""
        return 0

    def horizon(self, pass_index: int, position: int) -> int:
        """Return how many items of a stream must be read to know the ids up to `position`."""
        return 0

    @property
    def fingerprint(self) -> int:
        """Identify the order by how its first two passes begin, and by their lengths."""
        if self._fingerprint is None:
            words = []
            for pass_index in (0, 1):
                length = self.length(pass_index)
                words += [length, *self._compute(Span(pass_index, range(min(length, 16))))]
            self._fingerprint = zlib.crc32(np.array(words, "<i8").tobytes())
        return self._fingerprint

    def at(self, pass_index: int, positions: Ids) -> Ids:
        """Return the ids at any positions of a pass."""
        this_pass = PassInfo(self.samples, self.seed, pass_index)
        ids = np.asarray(self.order.ids(positions, this_pass))
        name = type(self.order).__name__
        if ids.shape != positions.shape or ids.dtype.kind not in "iu":
            raise ValueError(
                f"{name}.ids returned {ids.dtype} of shape {ids.shape} for {len(positions)} "
                "positions. Return one integer for each position."
            )
        low, high = ids.min(), ids.max()
        if low < 0 or high >= self.samples:
            raise ValueError(
                f"{name}.ids returned the id {low if low < 0 else high}. "
                f"Return ids from 0 to {self.samples - 1}."
            )
        return ids.astype(np.int64, copy=False)

    def _compute(self, span: Span) -> Ids:
        """Return an array whose last axis runs over the span."""
        return self.at(span.pass_index, span.array())

    def _cached(self, span: Span) -> Ids:
        return self._spans.get(span, self.length(span.pass_index), self._compute)
