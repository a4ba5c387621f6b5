"""Reads a stream far enough ahead to plan the next step, and holds the items still needed."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Generator
from time import perf_counter
from typing import Any

from ladle._errors import LadleError, SampleError, StateError, WorkerError
from ladle.fetch.copying import private_copy
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.samples.stats import Counters
from ladle.fetch.streams.stream_pass import SKIPPED
from ladle.fetch.streams.stream_state import SingleStream
from ladle.fetch.workers import pool
from ladle.plan.plan import Plan
from ladle.sources.traffic import carried

# The background thread reads this many steps beyond what has been requested.
_STEPS_AHEAD = 4


class StreamReader:
    """Reads a stream from the cursor on, and holds its items until the cursor has passed them.

    `BufferedEngine` creates one, and discards it when the cursor jumps. Its public methods run on
    the training thread. With `ahead`, a background thread reads the stream. Without it, `reach`
    does. Of a stream in parts it reads only the ids of this rank's parts, which are evenly spaced.
    """

    def __init__(
        self,
        stream_state: SingleStream,
        plan: Plan,
        counters: Counters,
        *,
        ahead: bool,
        timeout: float | None,
    ) -> None:
        self._stream_state, self._counters, self._timeout = stream_state, counters, timeout
        self._notices = stream_state.notices
        self._own = stream_state.own_ids(plan)
        pass_index, position = plan.place.on_timeline
        self._floor = self._read_to = (pass_index, plan.timeline.oldest_id(pass_index, position))
        self._wanted = self._awaited = self._floor
        self._items: dict[int, dict[int, Any]] = {}
        self._reading: tuple[int, Generator[Any, None, int]] | None = None
        self._resumed_pass = pass_index if position else None
        # Pass lengths for `_read` to publish. None withdraws a length that turned out too short.
        self._ends: deque[tuple[int, int | None]] = deque()
        self._failure: Failure | None = None
        self._next = 0  # the number of the item that the reading gives next
        self._closed = False
        self._changed = threading.Condition()
        self._thread, self._ahead = None, ahead
        if ahead:
            serve = carried(self._serve)
            self._thread = threading.Thread(target=serve, name="ladle-stream", daemon=True)
            self._thread.start()

    def reach(self, plan: Plan, wait: bool) -> bool:
        """Read enough items to determine the plan's next step, and whether its epoch ends there.

        Without `wait`, only request those items. Return whether they have been read.
        """
        timeline, size = plan.timeline, plan.global_size()
        pass_index, start = plan.place.on_timeline
        position, last_pass = start + 2 * size, plan.last_pass
        while True:
            needed = timeline.horizon(pass_index, position)
            if not self._read(pass_index, needed, _STEPS_AHEAD * size, wait):
                return False
            if start >= timeline.length(pass_index):
                raise StateError(
                    f"The stream ended after {self._stream_state.lengths[pass_index]} items, "
                    "before the place that was saved. Load the state with the stream that it was "
                    "saved from."
                )
            position -= timeline.length(pass_index)
            if position < 0 or pass_index == last_pass:
                plan.refresh()
                return True
            pass_index, start = pass_index + 1, 0

    def items(self, pass_index: int, numbers: list[int]) -> list[Any]:
        items = self._items[pass_index]
        return [items[number] for number in numbers]

    def item(self, pass_index: int, number: int) -> Any:
        return self._items[pass_index][number]

    def release(self, plan: Plan) -> None:
        """Drop the items and the snapshots that the cursor has left behind."""
        pass_index, position = plan.place.on_timeline
        oldest = plan.timeline.oldest_id(pass_index, position)
        with self._changed:
            floor, self._floor = self._floor, (pass_index, oldest)
            for passed in [index for index in list(self._items) if index < pass_index]:
                del self._items[passed]
            items = self._items.get(pass_index, {})
            first = self._own.first_from(floor[1] if floor[0] == pass_index else 0)
            for number in range(first, oldest, self._own.stride):
                items.pop(number, None)
            self._stream_state.release(plan, oldest)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(pool.closing_seconds())
        if not self._ahead:
            self._stop_reading()

    def _stop_reading(self) -> None:
        reading, self._reading = self._reading, None
        if reading is not None:
            reading[1].close()

    def _read(self, pass_index: int, count: int, extra: int, wait: bool) -> bool:
        goal = (pass_index, count)
        if self._thread is None:
            while wait and self._read_to < goal and self._failure is None:
                self._read_one(Exception)
                if self._notices.waiting:
                    self._notices.warn()
        else:
            with self._changed:
                if (pass_index, count + extra) > self._wanted:
                    self._wanted = (pass_index, count + extra)
                    self._changed.notify_all()
                self._awaited = goal if wait else self._awaited
                while wait and self._read_to < goal and self._failure is None:
                    self._wait_for_an_item()
        if wait and self._read_to < goal and self._failure is not None:
            self._failure.throw()
        done = self._read_to >= goal
        # The training thread publishes the lengths, so that none changes while the plan uses it.
        while self._ends:
            ended, length = self._ends.popleft()
            if length is None:
                self._stream_state.lengths.pop(ended, None)
            else:
                self._stream_state.lengths[ended] = length
        if wait and self._notices.waiting:
            self._notices.warn()
        return done

    def _wait_for_an_item(self) -> None:
        before, limit = self._counters.reads, self._timeout or pool.PATIENCE
        if self._changed.wait(limit) or self._counters.reads != before:
            return
        number = self._own.first_from(self._read_to[1])
        item = self._stream_state.name_of(number)
        message = f"The stream has given nothing for {limit:g} s, at {item}."
        if self._timeout is not None:
            self._thread = None  # The thread cannot be stopped, so `close` must not join it.
            index = self._stream_state.id_of(number)
            raise WorkerError(f"{message} Find what it waits for, or raise the timeout.", index)
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _serve(self) -> None:
        """Run the background thread: read up to `_wanted`, and wake the caller at `_awaited`."""
        while True:
            with self._changed:
                if self._read_to >= self._awaited or self._failure is not None:
                    self._changed.notify_all()
                while not self._closed and (self._read_to >= self._wanted or self._failure):
                    self._changed.wait()
                if self._closed:
                    break
            self._read_one(BaseException)
        self._stop_reading()

    def _read_one(self, caught: type[BaseException]) -> None:
        started = perf_counter()
        pass_index, number = max(self._read_to, self._floor)
        try:
            if self._reading is None or self._reading[0] != pass_index:
                self._stop_reading()
                resumed = pass_index == self._resumed_pass
                self._next = number = self._own.first_from(number)
                items = self._stream_state.read(pass_index, number, self._own.stride, resumed)
                self._reading = (pass_index, items)
            number = self._next
            try:
                item = next(self._reading[1])
            except StopIteration as end:
                self._end(pass_index, end.value)
            else:
                self._counters.reads += 1
                if item is not SKIPPED:
                    self._keep(pass_index, number, item)
        except LadleError as error:
            self._failure = Failure(error)
        except caught as error:
            message = (
                f"The stream failed at {self._stream_state.name_of(number)}: {describe(error)}. "
                "Another try reads it again from its last saved state, or from its start."
            )
            self._failure = Failure(SampleError(message, self._stream_state.id_of(number)), error)
        self._counters.seconds["read"] += perf_counter() - started

    def _keep(self, pass_index: int, number: int, item: Any) -> None:
        self._next = number + self._own.stride
        if self._stream_state.lengths.get(pass_index) == number:
            self._notices.tell_of_new_length(self._stream_state.stream, pass_index, number, "more")
            self._ends.append((pass_index, None))
        if (pass_index, number) >= self._floor:
            # Copy the item, since a generator may go on to change what it has yielded.
            self._items.setdefault(pass_index, {})[number] = private_copy(item)
            self._read_to = (pass_index, self._next)

    def _end(self, pass_index: int, length: int) -> None:
        if not length:
            raise SampleError(
                f"The stream gave no items in pass {pass_index}. Check `keep`, and that "
                "make_iterator starts a new iterator each time that it is called."
            )
        if (before := self._stream_state.lengths.get(pass_index, length)) > length:
            self._notices.tell_of_new_length(self._stream_state.stream, pass_index, before, length)
        self._ends.append((pass_index, length))
        self._reading, self._read_to = None, (pass_index + 1, 0)
