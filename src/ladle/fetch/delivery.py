"""The iterators that hand over one epoch.

They are classes and not generators, so that one goes on from the failed batch after an error.
"""

import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from ladle._keys import Ids
from ladle.backends import Destination
from ladle.batch import Batch, Facts
from ladle.fetch.fetcher import Fetcher
from ladle.fetch.stats import Meter
from ladle.plan.cursor import Cursor
from ladle.plan.plan import Step


class Delivery:
    """A cursor, a fetcher and a destination, put to work together."""

    def __init__(
        self,
        cursor: Cursor,
        fetcher: Fetcher,
        destination: Destination | None,
        steer: Callable[[Cursor, Meter], None] | None,
    ) -> None:
        """`steer` is called before each step."""
        self.cursor, self.fetcher, self.destination = cursor, fetcher, destination
        self.steer = steer
        self._warned_of: set[str] = set()

    def peek(self) -> Any:
        plan = self.cursor.coming()
        self.fetcher.look_ahead(plan)
        while (step := plan.next_step()) is None:
            plan.end_epoch()
            self.fetcher.look_ahead(plan, moved=False)
        return self.convert(self.fetcher.fetch(plan, step, peek=True)[0])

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

    def _take(self) -> tuple[Step, Any]:
        cursor, delivery, meter = self._cursor, self._delivery, self._meter
        if not cursor.begin_step(self._loop):
            raise StopIteration
        if delivery.steer is not None:
            delivery.steer(cursor, meter)
        started = perf_counter()
        try:
            delivery.fetcher.look_ahead(cursor.plan)
            step = cursor.next_step(self._loop)
            if step is None:
                raise StopIteration
            data, ids = delivery.fetcher.fetch(cursor.plan, step)
            item = self._wrap(step, delivery.convert(data), ids)
            if meter.in_loop.warnings or meter.in_workers.warnings:
                delivery.warn(meter.in_loop.warnings | meter.in_workers.warnings)
            # Only now, so that neither an error nor a checkpoint can skip a batch.
            cursor.commit(self._loop, step)
        finally:
            self._meter.waited += perf_counter() - started
        self._meter.samples += step.rows
        return step, item

    def _wrap(self, step: Step, data: Any, ids: Ids) -> Any:
        raise NotImplementedError


class DataEpoch(_Epoch):
    """Yields the data of each batch."""

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(delivery)
        self._bursts = delivery.fetcher.gathers_inline
        if self._bursts:
            self._gather = delivery.fetcher.recipe.source._gatherer()
        self._converts = delivery.destination is not None
        self._burst: list[Ids] = []

    def __next__(self) -> Any:
        burst = self._burst
        if burst:
            # Arrays in memory take microseconds a batch, so each call here counts.
            meter, started = self._meter, perf_counter()
            data = self._gather(burst[-1])
            gathered = perf_counter()
            if self._converts:
                data = self._delivery.convert(data)
                meter.waited += perf_counter() - gathered
            meter.gathered_seconds += gathered - started
            meter.gathered_rows += len(burst.pop())
            return data
        step, data = self._take()
        if self._bursts and step.repeats > 1:
            self._burst = self._cursor.burst(step)
        return data

    def _wrap(self, step: Step, data: Any, ids: Ids) -> Any:
        if step.rows < step.width:
            self._meter.in_loop.warnings["padding"] = (
                f"Step {step.number} has {step.width - step.rows} padding row(s), copies of real "
                "ones, which plain iteration does not mark. Iterate over loader.batches(), and "
                "use batch.mask or batch.loss_weights."
            )
        return data


class BatchEpoch(_Epoch):
    """Yields each batch with its facts."""

    def __next__(self) -> Batch:
        batch: Batch = self._take()[1]
        return batch

    def _wrap(self, step: Step, data: Any, ids: Ids) -> Batch:
        plan, delivery = self._cursor.plan, self._delivery
        row_weight = plan.shard.world_size / step.global_rows
        custom_collate = delivery.fetcher.recipe.collate is not None
        facts = Facts(step.number, step.epoch, row_weight, custom_collate, Destination)
        return Batch(data, ids, step.rows, facts, delivery.destination)
