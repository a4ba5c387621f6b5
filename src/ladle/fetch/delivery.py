"""The iterators that hand over one epoch.

They are classes and not generators, so that one goes on from the failed batch after an error.
"""

import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.backends import Destination
from ladle.batch import Batch, Facts, Rows
from ladle.fetch.fetcher import Fetched, Fetcher
from ladle.fetch.stats import Meter
from ladle.plan.cursor import Cursor
from ladle.plan.rank_signature import RankSigner
from ladle.plan.step import Step


class Delivery:
    """A cursor, a fetcher and a destination, put to work together."""

    def __init__(
        self,
        cursor: Cursor,
        fetcher: Fetcher,
        destination: Destination | None,
        steer: Callable[[Cursor, Meter, RankSigner], None] | None,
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
        self.fetcher.meter.in_loop.seconds["to"] += perf_counter() - started
        return data

    def warn(self, messages: dict[str, str]) -> None:
        """Give each warning whose topic has not come up before."""
        for topic in messages.keys() - self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(messages[topic], stacklevel=4)


class _Epoch:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery, self._cursor = delivery, delivery.cursor
        self._meter = delivery.fetcher.meter
        self._loop = delivery.cursor.new_loop()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        """Count the steps of the epoch, as `len(loader)` does."""
        return self._cursor.next_plan().steps_in_epoch()

    def __bool__(self) -> bool:
        return True

    def _take(self) -> tuple[Step, Any]:
        cursor, delivery, meter = self._cursor, self._delivery, self._meter
        if not cursor.begin_step(self._loop):
            raise StopIteration
        if delivery.steer is not None:
            delivery.steer(cursor, meter, delivery.signer)
        started = perf_counter()
        try:
            delivery.fetcher.look_ahead(cursor.plan)
            step = cursor.next_step(self._loop)
            if step is None:
                raise StopIteration
            fetched = delivery.fetcher.fetch(cursor.plan, step)
            rows = _rows(step, fetched)
            item = self._wrap(step, fetched, rows)
            if meter.in_loop.warnings or meter.in_workers.warnings:
                delivery.warn(meter.in_loop.warnings | meter.in_workers.warnings)
            # Only now, so that neither an error nor a checkpoint can skip a batch.
            cursor.commit(self._loop, step)
        finally:
            self._meter.waited += perf_counter() - started
        self._meter.samples += rows.real
        return step, item

    def _wrap(self, step: Step, fetched: Fetched, rows: Rows) -> Any:
        raise NotImplementedError


class DataEpoch(_Epoch):
    """Yields the data of each batch."""

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(delivery)
        self._gather: Any = None
        self._converts = delivery.destination is not None
        self._burst: list[Ids] | list[range] = []

    def __next__(self) -> Any:
        burst = self._burst
        while burst:
            # Arrays in memory take microseconds a batch, so each call here counts.
            meter, started = self._meter, perf_counter()
            try:
                data = self._gather(burst[-1])
            except Exception:
                break  # The long way finds the sample at fault.
            gathered = perf_counter()
            if self._converts:
                data = self._delivery.convert(data)
                meter.waited += perf_counter() - gathered
            meter.gathered_seconds += gathered - started
            meter.gathered_rows += len(burst.pop())
            return data
        step, data = self._take()
        if step.repeats > 1 and self._delivery.fetcher.gathers_inline:
            self._refill(step)
        return data

    def _refill(self, step: Step) -> None:
        # A source may have a quicker way to read a range of ids.
        source: Any = self._delivery.fetcher.recipe.source
        burst = self._burst = self._cursor.burst(step, ranges=hasattr(source, "_slicer"))
        if burst and self._gather is None:
            self._gather = source._slicer() if type(burst[0]) is range else source._gatherer()
        if foresee := getattr(self._gather, "foresee", None):
            foresee(burst)

    def _wrap(self, step: Step, fetched: Fetched, rows: Rows) -> Any:
        if rows.real < len(fetched.ids):
            self._meter.in_loop.warnings["padding"] = (
                f"Step {step.number} has {len(fetched.ids) - rows.real} padding row(s), copies of "
                "real ones, which plain iteration does not mark. Iterate over loader.batches(), "
                "and use batch.mask or batch.loss_weights."
            )
        if rows.importance is not None:
            self._meter.in_loop.warnings["importance"] = (
                f"{step.timeline.order!r} biases the loss unless its rows are weighted. Iterate "
                "over loader.batches(), and use batch.loss_weights."
            )
        return self._delivery.plain(fetched)


class BatchEpoch(_Epoch):
    """Yields each batch with its facts."""

    def __next__(self) -> Batch:
        batch: Batch = self._take()[1]
        return batch

    def _wrap(self, step: Step, fetched: Fetched, rows: Rows) -> Batch:
        plan, delivery = self._cursor.plan, self._delivery
        row_weight = plan.shard.world_size / step.global_rows
        recipe, draws = delivery.fetcher.recipe, delivery.fetcher.draws
        flat = [draw.name for draw in draws if not recipe.lots[draw.lot - 1].keeps_rows]
        signature = delivery.signer(plan) if plan.shard.world_size > 1 else None
        custom = not recipe.keeps_rows
        if custom or recipe.batch_transform is not None:
            self._check_rows(fetched, custom)
        facts = Facts(step.number, step.epoch, row_weight, custom, flat, Destination, signature)
        data, drawn = delivery.convert(fetched.data), None
        if draws:
            drawn = delivery.convert(fetched.draws)
        return Batch(data, fetched.ids, drawn, fetched.draw_ids, rows, facts, delivery.destination)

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
        self._meter.in_loop.warnings["rows"] = (
            f"{'collate' if custom else 'batch_transform'} made {min(lengths)} rows of {rows} "
            "samples, and the batch's ids, mask and loss_weights are still those of the samples. "
            "Keep one row for each on the first axis, and set the loss of unwanted rows to 0."
        )


def _rows(step: Step, fetched: Fetched) -> Rows:
    """Work out which rows of a batch are real, and what else the order says of each."""
    timeline, repair = step.timeline, fetched.repair
    marks = timeline.lane_flags(step.spans[0])
    importance = timeline.importance(step.spans[0])
    if marks is None and importance is None and repair is None:
        return Rows(step.rows)
    mask, resets = np.arange(step.width) < step.rows, None
    if marks is not None:
        resets = np.ones(step.width, bool)
        mask[: step.rows], resets[: step.rows] = marks
    if importance is not None:
        later: Any = map(timeline.importance, step.spans[1:])
        importance = step.padded([importance, *later])
    rows = Rows.of(mask, importance, resets)
    return rows if repair is None else rows.part(repair.places, real=repair.real)
