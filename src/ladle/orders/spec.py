"""The contract between an order and the plan.

`order_spec` describes any order, Ladle's or a user's. Apart from that description, the plan uses
only the order's `ids`, `length` and repr. An order is of one of four kinds:

- A plain order maps positions to ids, as `protocol.Order` describes.
- A grouped order decides whole batches. It has a `Grouping`.
- A feedback order follows the losses in a ledger. It has a `Feedback`.
- `Stripes` follows the blocks of the source. It has a `Striping`.

An order that was given a column's name also has a `Lookup`, through which the loader supplies that
column's values.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ladle._assignments import Settings
from ladle._checks import flag
from ladle._keys import ORDER, Ids, derive
from ladle.orders.groups import Groups, GroupSize
from ladle.orders.protocol import PassInfo

Losses = NDArray[np.float32]  # NaN for a sample that has not been seen
Weights = NDArray[np.float64]


class Sorting(NamedTuple):
    """The traits of `Buckets`, which takes `Tokens`, and can divide any samples into groups."""

    lengths: Ids
    column: str | None  # from which the lengths were read
    pool: int | None
    reshuffles: bool
    # Takes a pass, a size, some ids, how many groups came before them, and a pool. With a pool, the
    # ids are taken that many at a time, in turn. The groups hold indices into the ids.
    groups: Callable[[PassInfo, GroupSize, Ids, int, int | None], Groups]


class Grouping(NamedTuple):
    """The traits of an order that decides whole batches, which the plan calls groups."""

    # Divides a pass into groups. The last argument is the bounds of the source's series.
    groups: Callable[[PassInfo, GroupSize, Ids], Groups]
    checksum: int = 0  # of the arrays that the order was given
    spans_ranks: bool = False  # a group is a whole step, of which each rank takes some rows
    resizes_in_mid_pass: bool = False  # the order of the groups does not depend on their size
    sorting: Sorting | None = None


class LossSnapshots(Protocol):
    """The losses of a ledger, fixed once for each epoch so that all ranks agree on the ids."""

    def __len__(self) -> int: ...

    def freeze(self, epoch: int) -> Losses:
        """Return the smoothed losses of all ranks as they were at the first call for `epoch`."""

    def recall(self, epoch: int, fits: Callable[[Losses], bool]) -> bool:
        """Restore a snapshot of `epoch` for which `fits` is true. Return whether there was one."""

    def for_copy(self) -> "LossSnapshots":
        """Return independent snapshots of the same ledger, for a copy of a loader."""


class LossSource(ABC):
    """The parent of `ladle.Ledger`, which lies in a higher layer than the orders."""

    @abstractmethod
    def _snapshots(self) -> LossSnapshots: ...


def snapshots_of(name: str, ledger: object) -> LossSnapshots:
    """Return the snapshots of the ledger that the user gave as the argument `name`."""
    if not isinstance(ledger, LossSource):
        raise TypeError(f"{name} is a {type(ledger).__name__}. Pass a ladle.Ledger.")
    return ledger._snapshots()  # noqa: SLF001


class Arrangement(Protocol):
    """A feedback order for one snapshot of the losses."""

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids: ...

    def importance(self, ids: Ids, this_pass: PassInfo) -> Weights:
        """Return the factor on each sample's loss that undoes the bias of the order."""


class Feedback(NamedTuple):
    """The traits of an order that follows a ledger."""

    snapshots: LossSnapshots
    arrange: Callable[[Losses], Arrangement]
    # Maps a pass's index to its length. That ignores the losses, so counting needs no snapshot.
    length: Callable[[int], int]
    refreshes_in_mid_pass: bool = False  # an epoch, and so a new snapshot, may begin in mid-pass


class Striping(NamedTuple):
    """The checked arguments of `Stripes`."""

    stripes: int | None
    shuffle: bool
    deals_anew: bool  # each pass gives a stripe other blocks
    mixes_anew: bool  # each pass puts a stripe's samples in another order


class Lookup(NamedTuple):
    """An argument with a value for each sample, which only the source can supply."""

    given: Any  # a column's name, or a list or dict with a name or an array for each of a mix
    as_lengths: bool  # a column of lists stands for their lengths
    fill: Callable[[Any], Any]  # from the values to an order that has them


class OrderSpec(NamedTuple):
    """The description of an order that the plan works from. A user's order has the defaults."""

    # Takes the length of a source, and raises if the order's arguments do not fit it.
    check: Callable[[int], None] | None = None
    grouping: Grouping | None = None
    feedback: Feedback | None = None
    striping: Striping | None = None
    lookup: Lookup | None = None
    weighing: Any = None  # the `Weighing` of an order whose weights can be set

    @property
    def plain(self) -> bool:
        return self.grouping is None and self.feedback is None


class BuiltinOrder(Settings):
    """The parent of Ladle's own shuffling orders."""

    def __init__(self, reshuffle: bool) -> None:
        self._reshuffle = flag("reshuffle", reshuffle)

    def _describe(self) -> OrderSpec:
        return OrderSpec()

    def _key(self, this_pass: PassInfo) -> int:
        return this_pass.key if self._reshuffle else derive(this_pass.seed, ORDER, 0)

    def _options(self) -> list[str]:
        """Format the arguments for the repr. States hold the repr's checksum: never change it."""
        return []

    def __repr__(self) -> str:
        options = [*self._options(), *["reshuffle=False"] * (not self._reshuffle)]
        return f"{type(self).__name__}({', '.join(options)})"


class PerSampleOrder(BuiltinOrder, ABC):
    """The parent of the orders that take a value for each sample, or a column's name."""

    _wanted: Any = None  # the column name or names to look up, until the values are filled in
    _column: str | None = None

    def _take(self, values: Any) -> None:
        if isinstance(values, str):
            self._wanted = self._column = values
        else:
            self._fill(values)

    @abstractmethod
    def _fill(self, values: Any) -> None:
        """Check the values, and keep what the order needs of them."""

    def _lookup(self, *, as_lengths: bool = False) -> Lookup | None:
        return None if self._wanted is None else Lookup(self._wanted, as_lengths, self._filled)

    def _filled(self, values: Any) -> Self:
        """Return a copy with these values. The original keeps its column name for reuse."""
        other: Self = self._but(_wanted=None)
        other._fill(values)
        return other

    def _but(self, **attributes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def _refuse_unfilled(self) -> None:
        if self._wanted is not None:
            raise ValueError(
                f"{type(self).__name__} was given the name {self._column!r}, which only a Loader "
                "can look up in its source. Give an array to use the order by itself."
            )


def order_spec(order: Any) -> OrderSpec:
    """Describe an order. Any other than Ladle's own is a plain one."""
    return order._describe() if isinstance(order, BuiltinOrder) else OrderSpec()  # noqa: SLF001
