"""Iterates over a user's dataset or sampler, and saves and restores the states that it has.

The protocol is torchdata's: an object, or its iterator, has `state_dict` and `load_state_dict`.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, repeat
from typing import Any, NamedTuple

from ladle import backends
from ladle._errors import StateError
from ladle.fetch.streams.stream_objects import forget_loaded_states, loses_a_buffer
from ladle.sources.stream import is_hugging_face

# Where nothing is read ahead, `state_dict` asks the objects themselves. Snapshots then serve only
# a state that is taken in the middle of a read, so one in this many batches is enough.
SELDOM = 64
_SKIP_CHUNK = 4096


class Snapshot(NamedTuple):
    """The states of a dataset or sampler and of its iterator, at one position of an epoch."""

    states: bytes | None  # both, pickled, so that later reads cannot change them
    at: int = 0  # the items that the iterator had given. A resume skips those after it
    ended: bool = False  # the iterator had raised StopIteration
    earlier: bool = False  # taken before this epoch's iterator was made
    moves: bool = False  # the states have been seen to change within an epoch
    pending: bool = False  # still to be loaded into the objects
    loaded: bool = False  # loaded into the objects, which have not been read since
    fault: str | None = None  # why `states` is None

    def for_next_epoch(self) -> "Snapshot":
        return self._replace(at=0, earlier=True)

    def inherited(self) -> "Snapshot":
        """Return what the next epoch needs to know, given that it goes on with the same objects."""
        if self.pending or (self.loaded and (self.ended or self.earlier)):
            return self.for_next_epoch()
        return Snapshot(None, moves=self.moves)


def has_state(value: Any) -> bool:
    # A `__getattr__` that forwards to a dict raises KeyError for a name that it lacks.
    with suppress(Exception):
        return callable(value.state_dict) and callable(value.load_state_dict)
    return False


class _Pickler(pickle.Pickler):
    """Pickles equal states to equal bytes, also if they hold tensors."""

    def reducer_override(self, value: Any) -> Any:
        # Torch's own pickle of a tensor holds its address, so equal states would differ.
        return backends.reduce_tensor(value)


def freeze(owner_state: Any, iterator_state: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, 5).dump((owner_state, iterator_state))
    return file.getvalue()


class Tracker:
    """Reads one dataset or sampler, counts the items, and takes snapshots of its state.

    Args:
        owner: the dataset or sampler.
        start: makes its iterator. None for a map-style dataset.
        every: `periodic_snapshot` takes one on every so many calls.
        calls_iter: call `iter` on the iterator for each batch, as torch's `BatchSampler` does.
        loads_twice: an owner that is its own iterator gets its state before `iter` and after it,
            as torchdata does for samplers. Otherwise it gets it only after.
    """

    def __init__(
        self,
        owner: Any,
        start: Callable[[], Any] | None,
        every: int = 1,
        *,
        calls_iter: bool = False,
        loads_twice: bool = False,
    ) -> None:
        self._owner, self._start, self._every = owner, start, every
        self._calls_iter, self._loads_twice = calls_iter, loads_twice
        self.stateful, self._moves = has_state(owner), False
        self._lossy = self.stateful and start is not None and loses_a_buffer(owner)
        self._items: Iterator[Any] = iter(())
        self._reset()

    def _reset(self) -> None:
        self.iterator: Any = None
        self.count, self.ended, self._calls = 0, False, 0
        self._loaded: Snapshot | None = None
        self._unmoved: list[bytes] = []  # the states at the epoch's start

    def begin(self, saved: Snapshot | None) -> Snapshot | None:
        """Begin an epoch, or go on with a saved one. Return the snapshot of that moment."""
        self._reset()
        if saved is not None:
            self._moves |= saved.moves
            if saved.states is not None:
                self._loaded = self.load(saved) if saved.pending else saved
        loaded = self._loaded
        if loaded is None or loaded.earlier:
            self._open()
        else:
            self.count, self.ended = loaded.at, loaded.ended
            self._moves |= loaded.at > 0 and not loaded.ended
        if not self.stateful:
            return None
        first = self._snapshot_now()
        if self._start is not None:
            self._unmoved = [one.states for one in (loaded, first) if one and one.states]
        # Many objects set up their state only at the first read, so a fault here means nothing.
        return loaded or first._replace(fault=None)

    def load(self, saved: Snapshot) -> Snapshot:
        """Give the objects their states, in torchdata's order: owner, `iter`, iterator."""
        assert saved.states is not None
        owner_state, iterator_state = pickle.loads(saved.states)
        if owner_state is not None:
            _load_state(self._owner, owner_state)
        if saved.ended or not saved.earlier:
            self._open()
            if iterator_state is not None:
                _load_state(self.iterator, iterator_state)
        return saved._replace(pending=False, loaded=True)

    def take(self, items: list[Any], count: int) -> None:
        """Append up to `count` items. Those that came before an error stay in the list."""
        loaded, self._loaded, before = self._loaded, None, len(items)
        try:
            items.extend(islice(self._items, count))
            if loaded is not None and is_hugging_face(self._owner):
                forget_loaded_states(self._owner)
            if loaded is not None and not self.count and len(items) == before:
                # The state was that of the last epoch's end, and this iterator has only finished
                # that epoch.
                self._open()
                items.extend(islice(self._items, count))
        finally:
            self.count += len(items) - before
        self.ended = len(items) - before < count

    def skip_to(self, position: int) -> None:
        while self.count < position and not self.ended:
            self.take([], min(position - self.count, _SKIP_CHUNK))

    def note_read(self) -> None:
        """Record that a map-style dataset has been read."""
        self._loaded = None

    def periodic_snapshot(self) -> Snapshot | None:
        due = self.ended or not self._calls % self._every
        self._calls += 1
        return self.snapshot() if due else None

    def snapshot(self) -> Snapshot:
        # Until it is read, an object may only have put a loaded state aside, and report another.
        if self._loaded is not None:
            return self._loaded
        now = self._snapshot_now()
        if self.ended or self._moves or not self._unmoved or now.states is None:
            return now
        if now.states in self._unmoved:
            # This state holds no position (an epoch number, say), so a resume must skip.
            return now._replace(at=0)
        self._moves = True
        return now._replace(moves=True)

    def _snapshot_now(self) -> Snapshot:
        name = type(self._owner).__name__
        if self._lossy:
            # A stream's state is only a position, which skipping finds. A wrapper's may be more.
            fault = f"{name}, because no state holds the buffer of its Hugging Face shuffle"
            return Snapshot(None, fault=None if is_hugging_face(self._owner) else fault)
        once = self.iterator is self._owner and not self._loads_twice
        try:
            states = freeze(None if once else _state_of(self._owner), _state_of(self.iterator))
        except Exception as error:
            # Torch's loader never asks for a state, so the loop must go on without one.
            remedy = "It must take no arguments, and return values that can be pickled"
            return Snapshot(None, fault=f"{name}: {error!r}. {remedy}")
        return Snapshot(states, self.count, self.ended, moves=self._moves)

    def _open(self) -> None:
        if self._start is None:
            return
        self.iterator = iterator = self._start()
        self.stateful = has_state(self._owner) or has_state(iterator)
        # `islice` calls `iter` on what it is given, which may restart an iterator or be missing.
        direct = self._calls_iter and is_separate(iterator, self._owner)
        self._items = iterator if direct else map(next, repeat(iterator))


def is_separate(iterator: Any, owner: Any) -> bool:
    """Say whether `iter(iterator)` works without starting the owner's epoch again."""
    return iterator is not owner and hasattr(type(iterator), "__iter__")


def _state_of(value: Any) -> Any:
    return value.state_dict() if has_state(value) else None


def _load_state(value: Any, state: Any) -> None:
    if not has_state(value):
        raise StateError(
            f"The state holds the state_dict of a dataset, a sampler or an iterator, and "
            f"{type(value).__name__} has no load_state_dict. Build the loader as it was when saved."
        )
    value.load_state_dict(state)
