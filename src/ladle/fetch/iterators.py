"""The iterators that hand over one epoch.

They are classes and not generators, so that one goes on from the failed batch after an error.
"""

import warnings
from collections.abc import Callable, Sized
from time import perf_counter
from typing import Any, Self

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.backends import Destination
from ladle.batch import Batch, Facts, Rows
from ladle.fetch.fetcher import Fetched, Fetcher
from ladle.fetch.samples.stats import StatsCollector
from ladle.plan.cursor import Cursor
from ladle.plan.rank_signature import RankSignature, RankSigner
from ladle.plan.step import Step


class LoaderCore:
    """A cursor, a fetcher and a destination, put to work together."""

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

    def peek(self) -> Any:
        plan = self.cursor.next_plan()
        self.fetcher.look_ahead(plan)
        while (step := plan.next_step()) is None:
            plan.end_epoch()
            plan.sync_timeline()
            self.fetcher.look_ahead(plan, moved=False)
        return self.plain(self.fetcher.fetch(plan, step, peek=True))

    def plain(self, fetched: Fetched) -> Any:
        """Return what plain iteration yields."""
        data = self.convert(fetched.data)
        return (data, self.convert(fetched.draws)) if self.fetcher.draws else data

    def convert(self, data: Any) -> Any:
        if self.destination is None:
            return data
        started = perf_counter()
        data = self.destination.data(data)
        self.fetcher.collector.in_loop.seconds["to"] += perf_counter() - started
        return data

    def warn(self, messages: dict[str, str]) -> None:
        """Give each warning whose topic has not come up before."""
        for topic in messages.keys() - self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(messages[topic], stacklevel=4)


class DataIterator:
    """Yields the data of each batch of one epoch.

    Where a batch is one inline gather, only the first of many equal steps is planned and fetched.
    The others come from a `StepBuffer`.
    """

    def __init__(self, core: LoaderCore) -> None:
        self._core, self._cursor = core, core.cursor
        self._collector = core.fetcher.collector
        self._loop = core.cursor.new_loop()
        self._converts = core.destination is not None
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
            # Arrays in memory take microseconds a batch, so each call here counts.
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
            core.fetcher.look_ahead(cursor.plan)
            step = cursor.next_step(self._loop)
            if step is None:
                raise StopIteration
            fetched = core.fetcher.fetch(cursor.plan, step)
            rows = _rows(step, fetched)
            item = self._wrap(step, fetched, rows)
            if collector.in_loop.warnings or collector.in_workers.warnings:
                core.warn(collector.in_loop.warnings | collector.in_workers.warnings)
            # Only now, so that neither an error nor a checkpoint can skip a batch.
            cursor.commit(self._loop, step)
        finally:
            collector.waited += perf_counter() - started
        collector.samples += rows.real
        if step.repeats > 1 and self._can_repeat(rows):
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
        return self._core.plain(fetched)


class BatchIterator(DataIterator):
    """Yields each batch of one epoch with its facts."""

    # Of the last batch, for those that repeat its step.
    _number: int
    _rows: Rows
    _same_facts: tuple[int, float, bool, list[str | None], type[Destination]]
    _signature: RankSignature | None

    def __next__(self) -> Batch:
        waiting = self._waiting
        ids = waiting[-1] if waiting else None
        data = _next_data(self)
        if type(data) is Batch:
            return data
        # A repeat of the step that was planned last, whose facts differ only in their counts.
        number, signature = self._number + 1, self._signature
        if signature is not None:
            signature = self._signature = signature.after_step()
        self._number = number
        own: Any = np.arange(ids.start, ids.stop) if type(ids) is range else ids.copy()  # type: ignore[union-attr]
        facts = _new_tuple(Facts, (number, *self._same_facts, signature))
        return Batch(data, own, None, None, self._rows, facts, self._core.destination)

    def _can_repeat(self, rows: Rows) -> bool:
        # Repeats leave no time in the meter, and a profile needs two for the length of a step.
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
        signature = core.signer(plan) if plan.shard.world_size > 1 else None
        custom = not spec.rows_first
        if custom or spec.batch_transform is not None:
            self._check_rows(fetched, custom)
        self._number, self._rows, self._signature = step.number, rows, signature
        self._same_facts = step.epoch, row_weight, custom, flat, Destination
        facts = Facts(step.number, *self._same_facts, signature)
        data, drawn = core.convert(fetched.data), None
        if draws:
            drawn = core.convert(fetched.draws)
        return Batch(data, fetched.ids, drawn, fetched.draw_ids, rows, facts, core.destination)

    def _check_rows(self, fetched: Fetched, custom: bool) -> None:
        """Warn if a callback has dropped or added rows, so that the facts no longer fit them."""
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


# Bound once, since `super()` and a named tuple's own constructor would show in `__next__`.
_next_data, _new_tuple = DataIterator.__next__, tuple.__new__


def _rows(step: Step, fetched: Fetched) -> Rows:
    """Work out which rows of a batch are real, and what else the order says of each."""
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
