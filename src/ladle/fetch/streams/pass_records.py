"""Keeps the pass lengths and snapshots of a stream or of one part, for a later seek."""

import copy
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ladle._checks import whole
from ladle._errors import StateError
from ladle.fetch.copying import private_copy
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


class Notices:
    """Warnings about a stream, from any thread. The training thread issues each topic once."""

    def __init__(self) -> None:
        self.waiting: deque[str] = deque()
        self._told: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {"waiting": deque(), "_told": self._told.copy()}

    def tell(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self.waiting.append(message)

    def tell_of_new_length(self, stream: Stream, pass_index: int, before: int, now: object) -> None:
        self.tell(
            "length",
            f"Pass {pass_index} of {stream!r} had {before} items when it was last read, and has "
            f"{now} this time. So a saved place in it may lose or repeat items. Make the stream "
            "give the same items whenever a pass is read again.",
        )

    def warn(self) -> None:
        while self.waiting:
            warnings.warn(self.waiting.popleft(), stacklevel=2)


class PassRecords:
    """What one loader has learnt about the passes of a stream, or of one part, while reading.

    The thread that reads the stream adds entries while the training thread may call `save` without
    a lock, so each entry is written whole.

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

    def __init__(self, stream: Stream, notices: Notices, *, borrows: bool) -> None:
        self.stream, self.notices, self.borrows = stream, notices, borrows
        self.lengths: dict[int, int] = {}
        self.snapshots: dict[tuple[int, int], Snapshot] = {}  # by pass and item
        self.firsts: dict[int, int] = {}
        self.starts: dict[int, Any] = {}
        self.origin: Any = None
        self.private: tuple[Any, Any] | None = None
        self.exact: bool | None = None

    def apart(self, notices: Notices) -> "PassRecords":
        """Return a copy for a copy of the loader, which borrows the stream."""
        other = copy.copy(self)
        other.lengths, other.notices, other.borrows = dict(self.lengths), notices, True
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
        }

    def latest(self, pass_index: int, number: int) -> Snapshot:
        """Return the last snapshot that can be checked before item `number`, or an empty one."""
        found = [
            one
            for (own, item), one in self.snapshots.copy().items()
            if own == pass_index and item + CHECKED_ITEMS * (one.check is not None) <= number
        ]
        return max(found, key=lambda one: one.item, default=Snapshot())

    def release(self, pass_index: int, number: int) -> None:
        """Drop the snapshots that no seek to item `number`, or beyond it, would use."""
        needed = (pass_index, self.latest(pass_index, number).item)
        for key in [key for key in list(self.snapshots) if key < needed]:
            self.snapshots.pop(key, None)

    def forget(self, pass_index: int) -> None:
        """Drop the records of a pass. If it is read again, it is not checked against them."""
        for facts in (self.lengths, self.firsts, self.starts):
            facts.pop(pass_index, None)

    def save(self, pass_index: int, number: int, *, begun: bool) -> dict[str, Any]:
        """Return the state that restores item `number`. `begun` says the pass has given items."""
        item, state, check = self.latest(pass_index, number)
        known = {
            "check": check,
            # Left out at the start of a pass, where knowing it would depend on prefetching.
            "first": self.firsts.get(pass_index) if begun else None,
            "start": private_copy(self.starts.get(pass_index)),
        }
        saved = {"item": item, "state": private_copy(state)}
        return saved | {key: value for key, value in known.items() if value is not None}

    def load(self, pass_index: int, saved: Mapping[str, Any]) -> None:
        """Take over what `save` returned. If that is damaged, raise and change nothing."""
        item, state = whole("item", saved["item"], 0), private_copy(saved["state"])
        check, first = (
            None if saved.get(key) is None else whole(key, saved[key], 0)
            for key in ("check", "first")
        )
        self.snapshots = {(pass_index, item): Snapshot(item, state, check)}
        if first is not None:
            self.firsts[pass_index] = first
        if saved.get("start") is not None:
            self.starts[pass_index] = private_copy(saved["start"])


@contextmanager
def refusing_damage(saved: Any) -> Iterator[None]:
    """Report a failure to read `saved`, the place in a stream, as a damaged state."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(
            f"The state is damaged: its 'stream' is {saved!r:.200}. Load an earlier checkpoint."
        ) from error
