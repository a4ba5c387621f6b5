"""Reads blocks in the training process, and sends each worker process just the rows of its task.

Consecutive tasks take rows from the same blocks. If each process read for itself, every one of them
would fetch, decode and hold all of the rank's blocks.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter

import numpy as np

from ladle._keys import Ids
from ladle.fetch.cache.store import Store
from ladle.fetch.pipeline.tasks import Task
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import Counters
from ladle.fetch.workers.job_queue import Job, JobQueue
from ladle.sources.block_store import BlockRead, BlockStore, Columns, SuppliedRows
from ladle.sources.blocks.background import Background

# For each store that a task reads through: its number, some ids, and their rows.
Supplies = list[tuple[int, Ids, Columns]]


class Supplier:
    """Reads the rows of tasks on a thread of its own, so that the feeder never waits for a block.

    Only the feeder thread calls it.
    """

    def __init__(self, spec: PipelineSpec, queue: JobQueue, on_ready: Callable[[], None]) -> None:
        self._specs, self._queue, self._on_ready = (spec, *spec.draw_specs), queue, on_ready
        self._began: float | None = None  # when the running read began
        self._numbers = {store: number for number, store in enumerate(spec.block_stores())}
        self._cache = None if spec.cache is None else Store(*spec.cache, len(spec.source))
        self._thread = Background(1, "ladle-supplier")
        self._pending: deque[tuple[Job, Task, Future[Supplies]]] = deque()

    def __len__(self) -> int:
        return len(self._pending)

    def takes(self, job: Job, task: Task) -> bool:
        """If a task needs rows from blocks, begin to read them and return True."""
        if not task.reads or self._specs[task.source_index].source.traits.blocks is None:
            return False
        future = self._thread.submit(partial(self._timed_read, job, task))
        self._pending.append((job, task, future))
        future.add_done_callback(lambda _: self._on_ready())
        return True

    def busy_for(self) -> float:
        """Return the seconds that the running read has taken so far."""
        began = self._began
        return 0.0 if began is None else perf_counter() - began

    def ready(self, timeout: float | None) -> tuple[Job, Task, Supplies] | None:
        """Return the oldest pending job with its task and rows, once those rows have been read.

        While a read has run longer than `timeout`, jobs are returned without rows. Their workers
        then read the blocks themselves, and there the timeout can end the wait and name the sample.
        """
        overdue = timeout is not None and self.busy_for() > timeout
        if not self._pending or not (self._pending[0][2].done() or overdue):
            return None
        job, task, future = self._pending.popleft()
        return job, task, [] if future.cancel() or not future.done() else future.result()

    def close(self) -> None:
        for _, _, future in self._pending:
            future.cancel()
        self._pending.clear()

    def _timed_read(self, job: Job, task: Task) -> Supplies:
        counters = Counters()
        began = self._began = perf_counter()
        try:
            return self._read(job, task)
        finally:
            self._began, counters.seconds["read"] = None, perf_counter() - began
            self._queue.count(counters)

    def _read(self, job: Job, task: Task) -> Supplies:
        spec, ids = self._specs[task.source_index], list(task.ids)
        if self._cache is not None and spec.shares_cache_of(self._specs[0]):
            ids = [index for index in ids if not self._cache.holds(index)]
        reads: dict[BlockStore, BlockRead] = {}
        for read in spec.source.block_reads(np.array(ids, np.int64)) if ids and job.task else ():
            earlier = reads.get(read.store)
            reads[read.store] = (
                read._replace(ids=np.append(earlier.ids, read.ids)) if earlier else read
            )
        supplies = []
        for store, own, read_rows in reads.values():
            # After a failure the worker reads for itself, and so finds the sample at fault.
            with suppress(Exception):
                supplies.append((self._numbers[store], own, read_rows(own)))
        return supplies


@contextmanager
def supplied(stores: list[BlockStore], supplies: Supplies) -> Iterator[None]:
    """In a worker process, let the stores serve the rows that came with a task."""
    for number, ids, columns in supplies:
        stores[number].supplied = SuppliedRows(ids, columns)
    try:
        yield
    finally:
        for number, _, _ in supplies:
            stores[number].supplied = None
