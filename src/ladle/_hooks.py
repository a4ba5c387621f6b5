"""Lists the methods and attributes that Ladle looks for on a user's objects.

Users inherit from nothing: Ladle finds each hook by its name. These protocols are the one list of
the hooks and their types, and `docs/extending/writing.md` is the same list for users.

Import this module only under `TYPE_CHECKING`, because creating the protocols would slow down
`import ladle`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from ladle.orders.protocol import Order, PassInfo


class Indexable(Protocol):
    """A source: all that a loader needs of a user's dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class ReadsMany(Indexable, Protocol):
    """A source that reads many samples in one call."""

    def __getitems__(self, ids: list[int], /) -> Sequence[Any]:
        """Return one sample for each id. The ids may repeat, and are not sorted."""


class OpensPerWorker(Protocol):
    """A source with handles. Each worker calls the hook on a shallow copy of its own."""

    def open_worker(self, worker: int, /) -> None: ...


class ClosesPerWorker(Protocol):
    """A source that releases its handles when a worker stops."""

    def close_worker(self) -> None: ...


class ThreadSafe(Protocol):
    """A source or callback that `workers="auto"` may run on threads, if this is True."""

    thread_safe: bool


class HasCacheKey(Protocol):
    """A source or a `prepare` that says itself when a disk cache is out of date."""

    def cache_key(self) -> Any:
        """Return a value that identifies the disk cache, in place of the object's attributes."""


class HasEpoch(Protocol):
    """A stream's iterable that is told which pass it is about to give."""

    def set_epoch(self, pass_index: int, /) -> None: ...


class Resumable(Protocol):
    """A stream's iterable or iterator that can resume without rereading the earlier items."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class OrderWithLength(Order, Protocol):
    """An order whose passes need not have one position for each sample."""

    def length(self, this_pass: PassInfo, /) -> int: ...


class ScheduleWithChanges(Protocol):
    """A schedule that says when it next changes, so that steps can be counted many at a time."""

    def __call__(self, samples: int, /) -> int: ...

    def next_change(self, samples: int, /) -> int | None:
        """Return the next count of samples at which the size may change, or None for never."""
