"""Reads one pass of a stream from any item on, by loading a snapshot or else by skipping items.

A stream's own state may be incomplete, so it is checked whenever it is loaded. Each snapshot has a
checksum of the items that followed it, and the same items must come again.
"""

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from ladle._errors import StateError
from ladle.fetch.streams import stream_objects as objects
from ladle.fetch.streams.item_checksum import checksum
from ladle.fetch.streams.pass_records import CHECKED_ITEMS, PassRecords, Snapshot
from ladle.sources.stream import SNAPSHOT_EVERY, Reading, has_state, is_hugging_face, stream_spec

# `SKIPPED` is yielded for each item that is read only to seek, so that the caller sees progress.
SKIPPED, _END, _NOTHING = object(), object(), object()
# `_is_exact` takes its snapshot before this item. It is a prime, so that it is unlikely to fall on
# a boundary of the stream's own batches.
_TRIAL_ITEM = 17

_Result = TypeVar("_Result")
Skipping = Generator[Any, None, _Result]


def read_pass(records: PassRecords, pass_index: int, number: int, resumed: bool) -> Skipping[int]:
    """Yield the items from `number` on, after any `SKIPPED`, and return the pass's length.

    `resumed` says that items of this pass have been delivered already.
    """
    while True:
        reader = _PassReader(records, pass_index)
        claim, ended = reader.claim, False
        try:
            with claim.lock:
                yield from reader.seek(number, resumed)
                item = reader.next()
            if item is not _END and (rest := reader.plain_rest()) is not None:
                yield item
                yield from rest
                item = _END
            while item is not _END:
                yield item
                number, resumed = number + 1, True
                with claim.lock:
                    if claim.ended:
                        break  # Another loader has moved the iterable, so find the place again.
                    item = reader.next()
            else:
                ended = True
                return reader.finish()
        finally:
            reader.close(ended)


class _PassReader:
    """Seeks one iterable to an item of a pass, and takes snapshots as it reads on."""

    def __init__(self, records: PassRecords, pass_index: int) -> None:
        self._records, self._stream, self._pass = records, records.stream, pass_index
        self._epoch: int | None = pass_index
        self.claim = objects.Claim()
        self._moved = False  # The iterable is known to stand in mid-pass.
        self._loaded = False  # A state has been loaded into it.
        self._carries_on = False  # It began this pass from wherever the last one left it.
        self._made = self._choose_iterable()
        self._usage = objects.Usage()
        # Ladle's own iterators resume exactly, even where their samples are augmented at random.
        self._trusted = isinstance(self._made, Iterator) and type(self._made).__module__.startswith(
            "ladle."
        )
        self._reading: Reading | None = None
        self._first: Any = _NOTHING  # an item read early for a check, which `next` still owes
        self._noted: Snapshot | None = None  # a snapshot that waits for its items' checksums
        self._checksums: list[int] = []

    def _choose_iterable(self) -> Any:
        """Return the user's iterable, or a copy if that one is another loader's."""
        records, stream = self._records, self._stream
        made = stream_spec(stream).iterable()
        if records.borrows and (inner := objects.iterated_by(made)) is not None:
            made, self._epoch = inner, None
        if records.borrows and objects.is_one_iterator(stream, made):
            raise StateError(
                f"{stream!r} gives the same iterator each time, so a copy of its loader would use "
                "up the original's items. Pass Stream a function that starts a new one."
            )
        usage = objects.usage_of(made, stream) if objects.keeps_a_place(made) else objects.Usage()
        if not (records.borrows or usage.is_read):
            records.private = None
            return made
        if records.private is not None and records.private[0] is made:
            return records.private[1]
        own = objects.copied(made)
        if own is not made:
            records.private, self._moved = (made, own), usage.is_read
            own_usage = objects.usage_of(own, stream)
            own_usage.origin, own_usage.left_at = usage.origin, usage.left_at
        return own

    def seek(self, number: int, resumed: bool) -> Skipping[None]:
        """Go to just before an item, or to the end of a pass that is shorter."""
        if objects.keeps_a_place(self._made):
            self._usage = objects.usage_of(self._made, self._stream)
            self._moved |= self._usage.take(self.claim)
            if self._is_given and self._records.origin is not None:
                self._usage.origin = self._records.origin
        snapshot = self._records.latest(self._pass, number)
        if self._trusted:
            self._open(snapshot)
        elif not snapshot.item:
            if not (yield from self._start()) and resumed:
                self._tell_of_other_items()
        elif not (yield from self._restore(snapshot)):
            yield from self._go_without(snapshot)
        while self._number < number and self.next() is not _END:
            yield SKIPPED

    def next(self) -> Any:
        """Return the next item or `_END`, and take a snapshot if one is due."""
        reading = self._reading
        assert reading is not None
        if self._first is not _NOTHING:
            item, self._first = self._first, _NOTHING
            return item
        if reading.owner is not None and reading.number and not reading.number % SNAPSHOT_EVERY:
            self._note(Snapshot(reading.number, reading.state()))
        item = next(reading, _END)
        if item is _END:
            self._first = _END  # Some iterators start again when they are asked after their end.
        elif self._noted is not None:
            self._checksums.append(checksum(item))
            if len(self._checksums) == CHECKED_ITEMS:
                noted, self._noted = self._noted, None
                # Items that are all alike would pass the check from any place.
                if len(set(self._checksums)) > 1:
                    checked = noted._replace(check=checksum(self._checksums))
                    self._records.snapshots[self._pass, noted.item] = checked
        return item

    def plain_rest(self) -> Reading | None:
        """Return an iterator over the remaining items, if they need no snapshots and no lock."""
        assert self._reading is not None
        is_plain = self._reading.owner is None and not objects.keeps_a_place(self._made)
        return self._reading if is_plain else None

    def finish(self) -> int:
        """Note how the pass ended, and return its length."""
        made, records, length = self._made, self._records, self._number
        if self._is_given and has_state(made) and not hasattr(made, "set_epoch"):
            records.starts[self._pass + 1] = self._state()
            if self._carries_on and 0 < length < records.lengths.get(self._pass - 1, 0):
                records.notices.tell(
                    "shorter",
                    f"Pass {self._pass} of {self._stream!r} has {length} items, and the one before "
                    f"had {records.lengths[self._pass - 1]}. If it went on from where it "
                    "stood, make it reset its place at the end of a pass.",
                )
        return length

    def close(self, ended: bool) -> None:
        """Release the iterable. Undo any state that Ladle loaded, so it is not applied again."""
        with self.claim.lock:
            if self.claim.ended:
                return
            # This may run while another exception propagates, and must not hide it.
            with suppress(Exception):
                if self._loaded:
                    self._load_start(self._usage.origin)
                stays = not (ended or self._loaded) and self._usage.origin is not None
                self._usage.left_at = checksum(self._state()) if stays else None
            self._usage.next_pass = self._pass + 1 if ended and not self._loaded else None
            self.claim.ended, self._reading = True, None

    @property
    def _is_given(self) -> bool:
        """Whether `Stream` was given the iterable itself, which then serves every pass."""
        return isinstance(stream_spec(self._stream).make, Iterable)

    @property
    def _number(self) -> int:
        assert self._reading is not None
        return self._reading.number - (self._first is not _NOTHING and self._first is not _END)

    def _note(self, snapshot: Snapshot) -> None:
        if self._trusted:
            self._records.snapshots[self._pass, snapshot.item] = snapshot
        else:
            self._noted, self._checksums = snapshot, []

    def _state(self) -> Any:
        """Return the iterable's own state, or None if it has none outside an iteration."""
        try:
            return copy.deepcopy(self._made.state_dict())
        except Exception:
            return None

    def _open(self, snapshot: Snapshot) -> Reading:
        """Start iterating from a snapshot. If it is empty, start from the iterable's own place."""
        made, usage = self._made, self._usage
        if self._reading is not None and not has_state(made):
            # The function may have returned an iterator, which the last attempt has moved.
            made = self._made = self._choose_iterable()
        # A Hugging Face stream starts afresh by itself, whatever its state says.
        wants_origin = usage.origin is None and has_state(made) and not self._trusted
        wants_origin = wants_origin and not is_hugging_face(made)
        if wants_origin and snapshot.item:
            Reading(self._stream, made, self._epoch)
            usage.origin = self._state()
        if snapshot.item and self._is_given:
            self._records.origin = usage.origin
        self._loaded |= bool(snapshot.item) and has_state(made) and not self._trusted
        self._reading = Reading(self._stream, made, self._epoch, snapshot.item, snapshot.state)
        if wants_origin and not snapshot.item and not self._moved:
            usage.origin = self._state()
        self._moved, self._first, self._noted = True, _NOTHING, None
        return self._reading

    def _load_start(self, state: Any) -> None:
        if state is not None:
            self._made.load_state_dict(copy.deepcopy(state))
        objects.forget_loaded_states(self._made)

    def _start(self) -> Skipping[bool]:
        """Go to the first item. Return False if it differs from when the pass was last read."""
        known, fitting = self._records.firsts.get(self._pass), []
        for state in (yield from self._ways_to_start()):
            if (first := self._begin(state)) is not None:
                if known in (None, first):
                    self._records.firsts[self._pass] = first
                    return True
                fitting.append(state)
        if fitting and has_state(self._made):
            first = self._begin(fitting[0])
        if first is not None:
            self._records.firsts[self._pass] = first
        return not fitting

    def _ways_to_start(self) -> Skipping[list[Any]]:
        """Return the states from which the pass may start, likeliest first. None loads nothing."""
        usage, records = self._usage, self._records
        if not has_state(self._made) or is_hugging_face(self._made):
            return [None]
        again = self._moved or self._pass in records.firsts
        again = again or (records.origin is not None and usage.next_pass is None)
        again = again or (usage.left_at is not None and usage.left_at == checksum(self._state()))
        start = records.starts.get(self._pass)
        if start is not None and not again and usage.next_pass == self._pass:
            self._carries_on = True
            return [None, usage.origin]
        if start is not None and (yield from self._is_exact()):
            # A stream that yields nothing from its end state may reset itself in the attempt.
            return [start, None, usage.origin]
        if usage.origin is None:
            return [None]
        # Test `_moved` again, since a failed `_is_exact` has moved the iterable too.
        return [usage.origin, None] if again or self._moved else [None, usage.origin]

    def _begin(self, state: Any) -> int | None:
        """Start from a state, and return the checksum of the first item, if there is one."""
        if state is not None or self._loaded:
            self._load_start(state)
            self._loaded |= state is not None and state is not self._usage.origin
        reading, records = self._open(Snapshot()), self._records
        is_new = self._is_given and records.origin is None and self._usage.origin is not None
        before = self._state() if is_new else None
        self._first = next(reading, _END)
        if is_new and self._first is not _END:
            records.origin = self._usage.origin = before
        return None if self._first is _END else checksum(self._first)

    def _restore(self, snapshot: Snapshot) -> Skipping[bool]:
        """Load a snapshot, and return whether it can be relied on."""
        if self._records.exact is False or objects.loses_a_buffer(self._made):
            return False
        if snapshot.check is None:
            # Version 1 of a loader's state has no checksum.
            if not (yield from self._is_exact()):
                return False
            self._resume(snapshot)
            return True
        return (yield from self._gives(snapshot, CHECKED_ITEMS))

    def _resume(self, snapshot: Snapshot) -> Reading:
        """Load a snapshot, and read its first item, which is when a generator applies it."""
        reading = self._open(snapshot)
        self._first = next(reading, _END)
        if self._loaded and len(objects.hugging_face_streams(self._made)) == 1:
            objects.forget_loaded_states(self._made)
        return reading

    def _gives(self, snapshot: Snapshot, count: int) -> Skipping[bool]:
        """Load a snapshot, and return whether its checksum is that of the next `count` items."""
        try:
            reading = self._resume(snapshot)
            if reading.owner is None or objects.loses_a_buffer(reading.iterator):
                return False
            return checksum((yield from self._read(count))) == snapshot.check
        except OSError:
            raise  # Skipping would need the same files, and another try may find them.
        except Exception:
            return False

    def _read(self, count: int) -> Skipping[list[int]]:
        checksums: list[int] = []
        while len(checksums) < count and (item := self.next()) is not _END:
            checksums.append(checksum(item))
            yield SKIPPED
        return checksums

    def _is_exact(self) -> Skipping[bool]:
        """Test whether a snapshot leads back to the same items: near the start, once per loader."""
        if self._records.exact is None:
            self._begin(self._usage.origin)
            before = yield from self._read(_TRIAL_ITEM)
            assert self._reading is not None
            state = self._reading.state()
            after = yield from self._read(CHECKED_ITEMS)
            trial = Snapshot(len(before), state, checksum(after))
            self._records.exact = not after or (yield from self._gives(trial, CHECKED_ITEMS))
        return self._records.exact

    def _go_without(self, snapshot: Snapshot) -> Skipping[None]:
        """Restart the pass after a snapshot has failed its check, so that `seek` can skip items."""
        first = self._records.firsts.get(self._pass)
        if (yield from self._start()):
            self._records.exact = False
            self._records.notices.tell(
                "inexact",
                f"The state_dict of {self._stream!r} does not lead back to the same items, as "
                "when it leaves out a shuffle buffer. So the pass is read again from its start, "
                f"and over {snapshot.item} items are skipped. For a quick resume, shuffle with "
                "Stream(shuffle_buffer=n), or make the state hold all that decides the rest.",
            )
            return
        # The stream is random or has changed. Skipping would be no more reliable, so use the
        # snapshot.
        self._tell_of_other_items()
        self._resume(snapshot)
        assert first is not None
        self._records.firsts[self._pass] = first

    def _tell_of_other_items(self) -> None:
        self._records.notices.tell(
            "other items",
            f"Pass {self._pass} of {self._stream!r} begins with another item than it did before, "
            "so going on in mid-pass may lose or repeat items. Seed the stream, start it afresh "
            "for each pass, and leave random augmentation to `augment`.",
        )
