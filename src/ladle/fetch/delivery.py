"""The iterators that hand over one epoch.

They are classes and not generators, so that one goes on from the failed batch after an error.
"""

import warnings
from time import perf_counter
from typing import Any, Self

from ladle._keys import Ids
from ladle.backends import Destination
from ladle.batch import Batch, Facts
from ladle.fetch.fetcher import Fetcher
from ladle.plan.cursor import Cursor
from ladle.plan.plan import Step


class Delivery:
    """A cursor, a fetcher and a destination, put to work together."""

    def __init__(self, cursor: Cursor, fetcher: Fetcher, destination: Destination | None) -> None:
        self.cursor, self.fetcher, self.destination = cursor, fetcher, destination
        self._warned_of_padding = False

    def peek(self) -> Any:
        plan = self.cursor.coming()
        while (step := plan.next_step()) is None:
            plan.end_epoch()
        return self.convert(self.fetcher.fetch(plan, step, peek=True)[0])

    def convert(self, data: Any) -> Any:
        if self.destination is None:
            return data
        started = perf_counter()
        data = self.destination.data(data)
        self.fetcher.meter.in_loop.seconds["to"] += perf_counter() - started
        return data

    def warn_of_padding(self, step: Step) -> None:
        if not self._warned_of_padding:
            self._warned_of_padding = True
            warnings.warn(
                f"Step {step.number} has {step.width - step.rows} padding row(s), copies of real "
                "ones, which plain iteration does not mark. Iterate over loader.batches(), and "
                "use batch.mask or batch.loss_weights.",
                stacklevel=5,
            )


class _Epoch:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery, self._cursor = delivery, delivery.cursor
        self._meter = delivery.fetcher.meter
        self._loop = delivery.cursor.new_loop()

    def __iter__(self) -> Self:
        return self

    def _take(self) -> tuple[Step, Any]:
        started = perf_counter()
        step = self._cursor.next_step(self._loop)
        if step is None:
            raise StopIteration
        try:
            data, ids = self._delivery.fetcher.fetch(self._cursor.plan, step)
            item = self._wrap(step, self._delivery.convert(data), ids)
            # Only now, so that neither an error nor a checkpoint can skip a batch.
            self._cursor.commit(self._loop, step)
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
        recipe = delivery.fetcher.recipe
        self._bursts = recipe.gathers and not recipe.per_batch and not delivery.fetcher.workers
        if self._bursts:
            self._gather = recipe.source._gatherer()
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
            self._delivery.warn_of_padding(step)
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
