"""Keeps the pass lengths and snapshots of a stream, and saves them in checkpoints."""

import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from ladle._checks import whole
from ladle._errors import StateError
from ladle.fetch.copying import private_copy
from ladle.plan.plan import Plan
from ladle.sources.stream import Stream, stream_spec

# A snapshot of a stream's own state comes with a checksum of this many items that follow it.
CHECKED_ITEMS = 32


class Snapshot(NamedTuple):
    """A stream's own state (its `state_dict`), taken just before item number `item`.

    `check` is the checksum of the next `CHECKED_ITEMS` items. It is None for Ladle's own iterators,
    which are trusted, and in a version 1 checkpoint.
    """

    item: int = 0
    state: Any = None
    check: int | None = None


class StreamState:
    """What one loader has learnt about its stream while reading it.

    It survives `set_epoch`, which discards the `StreamReader`. The thread that reads the stream
    adds entries while the training thread may call `save` without a lock, so each entry is written
    whole.

    Attributes:
        borrows: whether the stream belongs to another loader, and must be copied to be read.
        lengths: the number of items in each pass that has been read to its end.
        firsts: the checksum of the first item of each pass.
        starts: for each pass, the stream's own state at the end of the pass before. Only a stream
            without `set_epoch` has any, as it may count its passes by itself.
        origin: the stream's own state before the first item that this loader read, or None.
        private: the user's iterable, and the copy of it that this loader reads instead.
        exact: whether loading the stream's own state leads back to the same items. None until that
            has been tested.
    """

    def __init__(self, stream: Stream, *, borrows: bool = False) -> None:
        self.stream, self.borrows = stream, borrows
        self.lengths: dict[int, int] = {}
        self.snapshots: dict[tuple[int, int], Snapshot] = {}  # by pass and item
        self.firsts: dict[int, int] = {}
        self.starts: dict[int, Any] = {}
        self.origin: Any = None
        self.private: tuple[Any, Any] | None = None
        self.exact: bool | None = None
        self.warnings: deque[str] = deque()
        self._told: set[str] = set()

    def apart(self) -> "StreamState":
        """Return a copy for a copy of the loader, which borrows the stream."""
        other = StreamState(self.stream)
        vars(other).update(self.__getstate__(), lengths=dict(self.lengths), borrows=True)
        return other

    def __getstate__(self) -> dict[str, Any]:
        # A deep copy gets its own iterable. But if the stream was given a function, the copy shares
        # that function and whatever it returns, so it borrows.
        return vars(self) | {
            "borrows": not isinstance(stream_spec(self.stream).make, Iterable),
            "snapshots": self.snapshots.copy(),
            "firsts": self.firsts.copy(),
            "starts": self.starts.copy(),
            "private": None,
            "warnings": deque(),
            "_told": self._told.copy(),
        }

    def tell(self, topic: str, message: str) -> None:
        """From any thread, queue a warning for `warn`. Each topic is reported only once."""
        if topic not in self._told:
            self._told.add(topic)
            self.warnings.append(message)

    def warn(self) -> None:
        while self.warnings:
            warnings.warn(self.warnings.popleft(), stacklevel=2)

    def latest(self, pass_index: int, number: int) -> Snapshot:
        """Return the last snapshot that can be checked before item `number`, or an empty one."""
        found = [
            one
            for (own, item), one in self.snapshots.copy().items()
            if own == pass_index and item + CHECKED_ITEMS * (one.check is not None) <= number
        ]
        return max(found, key=lambda one: one.item, default=Snapshot())

    def save(self, plan: Plan) -> dict[str, Any]:
        """Return the stream's entry in a checkpoint at the plan's position."""
        pass_index, position = plan.place.on_timeline
        item, state, check = self.latest(pass_index, plan.timeline.oldest_id(pass_index, position))
        known = {
            "check": check,
            # Left out at the start of a pass, where knowing it would depend on prefetching.
            "first": self.firsts.get(pass_index) if position else None,
            "start": private_copy(self.starts.get(pass_index)),
        }
        saved = {"item": item, "state": private_copy(state)}
        return saved | {key: value for key, value in known.items() if value is not None}

    def load(self, plan: Plan, saved: Any) -> None:
        pass_index = plan.place.pass_index
        try:
            item, state = whole("item", saved["item"], 0), private_copy(saved["state"])
            check, first = (
                None if saved.get(key) is None else whole(key, saved[key], 0)
                for key in ("check", "first")
            )
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(
                f"The state is damaged: its 'stream' is {saved!r}. Load an earlier checkpoint."
            ) from error
        self.snapshots = {(pass_index, item): Snapshot(item, state, check)}
        if first is not None:
            self.firsts[pass_index] = first
        if saved.get("start") is not None:
            self.starts[pass_index] = private_copy(saved["start"])
