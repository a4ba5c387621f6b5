"""The iterators that yield the batches of one epoch.

They are classes and not generators, so that an iterator can retry the failed batch after an error.
"""

import warnings
from collections.abc import Callable, Sized
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.backends import Destination, Destinations
from ladle.backends.rank_group import RankGroup
from ladle.batch import Batch, Facts, Rows, send_batch
from ladle.fetch.fetcher import Fetched, Fetcher
from ladle.fetch.samples.collate import PADDED_LABELS
from ladle.fetch.samples.stats import StatsCollector
from ladle.plan.cursor import Cursor
from ladle.plan.rank_signature import RankSignature, RankSigner
from ladle.plan.step import Step
from ladle.plan.widths import widest

if TYPE_CHECKING:
    from ladle.fetch.samples.budget import BudgetCheck


class LoaderCore:
    """The parts of a loader that its iterators share, on the training thread.

    The cursor says which step is next, the fetcher reads it, and the destination converts it for a
    framework and device. `Loader` builds one, and so does the profiler for each clone.
    """

    def __init__(
        self,
        cursor: Cursor,
        fetcher: Fetcher,
        destination: Destination | None,
        steer: Callable[[Cursor, StatsCollector, RankSigner], None] | None,
    ) -> None:
        """`steer` is called before each step."""
        self.cursor, self.fetcher, self.destination = cursor, fetcher, destination
        self.steer, self.signer = steer, RankSigner(fetcher.contents)
        self._warned_of: set[str] = set()
        self._use_own_transfer()

    def _use_own_transfer(self) -> None:
        """Bind the destination to this loader's transfer. A copy is given its original's."""
        if self.destination is not None and self.destination.sends:
            self.destination = self.fetcher.destinations(self.destination.to)

    @cached_property
    def origin(self) -> Any:
        """The `Origin` of the source's subsets, or None if it has none."""
        from ladle.sources.combine.origin import origin_of

        follows_ledger = not self.cursor.plan.timeline.foreseeable
        return origin_of(self.fetcher.spec.source, follows_ledger=follows_ledger)

    def undo_look(self) -> None:
        if self.cursor.undo_look():
            self.fetcher.forget()

    def peek(self) -> Any:
        """Return the next batch without moving the cursor, even if it is in the next epoch."""
        if self.cursor.dropped_look():
            self.undo_look()
        plan = self.cursor.next_plan()
        self.fetcher.read_stream_ahead(plan)
        while (step := plan.next_step()) is None:
            plan.end_epoch()
            plan.sync_timeline()
            self.fetcher.read_stream_ahead(plan, moved=False)
        fetched, collector = self.fetcher.fetch(plan, step, peek=True), self.fetcher.collector
        pending = collector.in_loop.warnings | collector.in_workers.warnings
        if PADDED_LABELS in pending:
            self.warn({PADDED_LABELS: pending[PADDED_LABELS]})
        return self.plain(fetched)

    def plain(self, fetched: Fetched) -> Any:
        """Return what `for batch in loader` yields: the data, or the pair `(data, draws)`."""
        data = self.convert(fetched.data)
        return (data, self.convert(fetched.draws)) if self.fetcher.draws else data

    def convert(self, data: Any) -> Any:
        if self.destination is None:
            return data
        started = perf_counter()
        data = self.destination.data(data)
        self.fetcher.collector.in_loop.seconds["to"] += perf_counter() - started
        return data

    @cached_property
    def budget_check(self) -> "BudgetCheck":
        """The check of a loader under `Tokens`."""
        from ladle.fetch.samples.budget import BudgetCheck

        timeline: Any = self.cursor.plan.timeline
        warnings = self.fetcher.collector.in_loop.warnings
        return BudgetCheck(self.fetcher.spec, timeline.sorting, warnings)

    def __getstate__(self) -> dict[str, Any]:
        # A copy's fetcher has a new collector, to which its own check must report.
        return {name: own for name, own in vars(self).items() if name != "budget_check"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use_own_transfer()

    def warn(self, messages: dict[str, str]) -> None:
        """Issue the warnings, which are keyed by topic. Each topic is reported only once."""
        for topic in [topic for topic in messages if topic not in self._warned_of]:
            self._warned_of.add(topic)
            warnings.warn(messages[topic], stacklevel=4)


class DataIterator:
    """Yields the data of each batch of one epoch, for `iter(loader)`.

    It has a fast path for batches that are a single inline gather (one indexing call on the
    source). Of many equal steps, only the first is planned and fetched. The ids of the others wait
    in a `StepBuffer`, and `__next__` gathers them directly.
    """

    def __init__(self, core: LoaderCore) -> None:
        self._core, self._cursor = core, core.cursor
        self._collector = core.fetcher.collector
        if core.cursor.dropped_look():
            core.undo_look()
        self._loop = core.cursor.new_loop()
        self._converts = core.destination is not None
        # Set if batches go to a device. They then take no fast path, and are copied ahead.
        self._sender = core.destination if core.destination and core.destination.sends else None
        self._waiting: list[Ids] | list[range] = []
        self._take_waiting: Callable[[], Sized] = self._waiting.pop
        self._gather: Any = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        """Count the steps of the epoch, as `len(loader)` does."""
        return self._cursor.next_plan().steps_in_epoch()

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        waiting = self._waiting
        while waiting:
            # A batch from arrays in memory takes microseconds, so every function call here counts.
            collector, started = self._collector, perf_counter()
            try:
                data = self._gather(waiting[-1])
            except Exception:
                # The normal path reads this batch again, and reports which sample failed.
                break
            gathered = perf_counter()
            if self._converts:
                data = self._core.convert(data)
                collector.waited += perf_counter() - gathered
            collector.gathered_seconds += gathered - started
            collector.gathered_rows += len(self._take_waiting())
            return data
        return self._take()

    def _take(self) -> Any:
        """Plan the next step, fetch it, and move the cursor past it."""
        cursor, core, collector = self._cursor, self._core, self._collector
        if not cursor.begin_step(self._loop):
            raise StopIteration
        if core.steer is not None:
            core.steer(cursor, collector, core.signer)
        started = perf_counter()
        try:
            core.fetcher.read_stream_ahead(cursor.plan)
            step = cursor.next_step(self._loop)
            if step is None:
                raise StopIteration
            fetched = core.fetcher.fetch(cursor.plan, step)
            rows, over, measured = _rows(step, fetched), False, False
            if cursor.plan.sizing.tokens:
                budget = cursor.plan.global_size() // cursor.plan.shard.world_size
                if measured := core.budget_check.must_see(budget):
                    over = rows.real > 0 and core.budget_check.is_over(
                        fetched.data, fetched.ids, budget
                    )
            item = self._wrap(step, fetched, rows)
            if collector.in_loop.warnings or collector.in_workers.warnings:
                core.warn(collector.in_loop.warnings | collector.in_workers.warnings)
            if self._sender is not None:
                core.fetcher.send_ahead(cursor.plan, step, self._sender)
            # Move the cursor last, so that neither an error nor a checkpoint can skip a batch.
            jumped = cursor.commit(self._loop, step)
        finally:
            collector.waited += perf_counter() - started
        collector.samples += rows.real
        if jumped:
            core.fetcher.pass_over()
        if measured:
            collector.over_budget += over
        elif step.repeats > 1 and self._sender is None and self._can_repeat(rows):
            self._buffer_repeats(step)
        return item

    def _can_repeat(self, rows: Rows) -> bool:
        return True

    def _buffer_repeats(self, step: Step) -> None:
        if (gatherers := self._core.fetcher.gatherers()) is None:
            return
        by_ids, by_range = gatherers
        steps = self._cursor.buffer_repeats(step, ranges=by_range is not None)
        self._gather = by_range if steps.waiting and type(steps.waiting[0]) is range else by_ids
        self._take_waiting, self._waiting = steps.take, steps.waiting

    def _wrap(self, step: Step, fetched: Fetched, rows: Rows) -> Any:
        if rows.real < len(fetched.ids):
            self._collector.in_loop.warnings["padding"] = (
                f"Step {step.number} has {len(fetched.ids) - rows.real} padding row(s), copies of "
                "real ones, which plain iteration does not mark. Iterate over loader.batches(), "
                "and use batch.mask or batch.loss_weights."
            )
        if rows.importance is not None:
            self._collector.in_loop.warnings["importance"] = (
                f"{step.timeline.order!r} biases the loss unless its rows are weighted. Iterate "
                "over loader.batches(), and use batch.loss_weights."
            )
        if self._sender is not None:
            started = perf_counter()
            fetched = fetched._replace(
                data=self._core.fetcher.sent_data(step, fetched, self._sender)
            )
            self._collector.in_loop.seconds["to"] += perf_counter() - started
        return self._core.plain(fetched)


class BatchIterator(DataIterator):
    """Yields a `Batch` (data, ids, mask and weights) for each step, for `loader.batches()`."""

    # These describe the latest batch. The fast path reuses them for the repeats of its step.
    _number: int
    _rows: Rows
    _same_facts: tuple[int, float, bool, list[str | None], Destinations, RankGroup, Any]
    _signature: RankSignature | None

    def send_to(self, device: Any) -> None:
        """Deliver on a trainer's GPU, unless the loader has a device. Call it before any batch."""
        if self._sender is None and (found := self._core.fetcher.destinations(device)).sends:
            self._sender = found if found.transfer.overlaps(device) else None

    def __next__(self) -> Batch:
        waiting = self._waiting
        ids = waiting[-1] if waiting else None
        data = _next_data(self)
        if type(data) is Batch:
            return data
        # The fast path returned bare data. It repeats the step that was planned last, so only the
        # counts in its `Facts` differ.
        number, signature = self._number + 1, self._signature
        if signature is not None:
            signature = self._signature = signature.after_step()
        self._number = number
        own: Any = np.arange(ids.start, ids.stop) if type(ids) is range else ids.copy()  # type: ignore[union-attr]
        facts = _new_tuple(Facts, (number, *self._same_facts, signature))
        return Batch(data, own, None, None, self._rows, facts, self._core.destination)

    def _can_repeat(self, rows: Rows) -> bool:
        # The fast path records no timestamps in the stats collector, and a profile needs two to
        # measure the duration of a step.
        return (
            rows.mask is None
            and self._collector.last_progress is not self._collector.first_progress
        )

    def _wrap(self, step: Step, fetched: Fetched, rows: Rows) -> Batch:
        plan, core = self._cursor.plan, self._core
        row_weight = plan.shard.world_size / step.global_rows
        spec, draws = core.fetcher.spec, core.fetcher.draws
        flat = [
            draw.name for draw in draws if not spec.draw_specs[draw.source_index - 1].rows_first
        ]
        signature = None
        if plan.shard.world_size > 1:
            signature, rows = core.signer(plan), rows._replace(widest=widest(plan, step))
        custom = not spec.rows_first
        if custom or spec.batch_transform is not None:
            self._check_rows(fetched, custom)
        self._number, self._rows, self._signature = step.number, rows, signature
        group, find = self._cursor.group, core.fetcher.destinations
        self._same_facts = step.epoch, row_weight, custom, flat, find, group, core.origin
        facts = Facts(step.number, *self._same_facts, signature)
        if self._sender is not None:
            started = perf_counter()
            data = core.fetcher.sent_data(step, fetched, self._sender)
            batch = Batch(data, fetched.ids, fetched.draws, fetched.draw_ids, rows, facts, None)
            batch = send_batch(batch, self._sender)
            self._collector.in_loop.seconds["to"] += perf_counter() - started
            return batch
        data, drawn = core.convert(fetched.data), None
        if draws:
            drawn = core.convert(fetched.draws)
        return Batch(data, fetched.ids, drawn, fetched.draw_ids, rows, facts, core.destination)

    def _check_rows(self, fetched: Fetched, custom: bool) -> None:
        """Warn if a callback dropped or added rows, so that ids and mask do not match the data."""
        rows, shapes = len(fetched.ids), _trees.column_shapes(fetched.data)
        lengths = {shape[0] for shape in shapes}
        # The rows may have moved to another axis.
        if not lengths or any(rows in shape for shape in shapes):
            return
        # A custom collate may also pack them all into one.
        packed = (shape[0] > rows or shape[:-1] == (1,) for shape in shapes)
        if custom and (len(lengths) > 1 or any(packed)):
            return
        self._collector.in_loop.warnings["rows"] = (
            f"{'collate' if custom else 'batch_transform'} made {min(lengths)} rows of {rows} "
            "samples, and the batch's ids, mask and loss_weights are still those of the samples. "
            "Keep one row for each on the first axis, and set the loss of unwanted rows to 0."
        )


# Bound once, since `super()` and a named tuple's own constructor would slow `__next__` down.
_next_data, _new_tuple = DataIterator.__next__, tuple.__new__


def _rows(step: Step, fetched: Fetched) -> Rows:
    """Work out which rows of a batch are real, their importance, and which begin a series."""
    timeline, repair = step.timeline, fetched.repair
    flags = timeline.lane_flags(step.spans[0])
    importance = timeline.importance(step.spans[0])
    if flags is None and importance is None and repair is None:
        return Rows(step.rows)
    mask, resets = np.arange(step.width) < step.rows, None
    if flags is not None:
        resets = np.ones(step.width, bool)
        mask[: step.rows], resets[: step.rows] = flags
    if importance is not None:
        later: Any = map(timeline.importance, step.spans[1:])
        importance = step.padded([importance, *later])
    rows = Rows.of(mask, importance, resets)
    return rows if repair is None else rows.part(repair.places, real=repair.real)
