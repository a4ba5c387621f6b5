"""The base class of the two engines that prefetch through a pool."""

from abc import abstractmethod
from typing import Any

from ladle.fetch.copying import private_copy, size_in_bytes
from ladle.fetch.engines.engine import Engine
from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.workers.job_queue import Job
from ladle.fetch.workers.pool import Pool
from ladle.sources.reader import Reader

# One fetch schedules at most this many further steps, so that no call is slow.
STEPS_SCHEDULED_AT_ONCE = 64
_DRAWS_AHEAD = 3


class PooledEngine(Engine):
    """An engine that posts all its reading as jobs to a pool, within the limits of `policy`.

    `PrefetchEngine` and `BufferedEngine` extend it.
    """

    def __init__(self, pool: Pool, policy: PrefetchPolicy, collector: StatsCollector) -> None:
        self._pool, self._queue, self._policy, self._collector = pool, pool.queue, policy, collector

    @property
    def pool(self) -> Pool:
        return self._pool

    @property
    def reader(self) -> Reader | None:
        return self._pool.reader

    @property
    def workers(self) -> int:
        return self._policy.workers

    @property
    def usable(self) -> bool:
        return self._pool.usable

    @property
    def all_started(self) -> bool:
        return all(self._pool.started())

    def begin_step(self) -> None:
        self._pool.begin_step()

    def steps_ahead(self, value: Any) -> int:
        return (
            min(_DRAWS_AHEAD, self._policy.budget // size_in_bytes(value))
            * self._policy.reads_ahead
        )

    def forget(self) -> None:
        self._queue.clear()
        self._policy.rows_since_jump = 0
        self._reset()

    def recover(self) -> None:
        # Drop everything, so that a retry reads the samples again and starts from consistent state.
        self.forget()

    def abort(self, failure: Failure) -> None:
        self._queue.fail(failure)

    def close(self) -> None:
        try:
            self.forget()
        finally:
            self._pool.close()

    @abstractmethod
    def _reset(self) -> None:
        """Reset the subclass's own state. The queue has already been cleared."""

    def _assembled(self, assembly: Job, rows: int, peek: bool) -> Any:
        """Wait for the job that builds a batch, and return the batch."""
        outcome = self._pool.result(assembly)
        if isinstance(outcome.value, Failure):
            outcome.value.throw()
        self._policy.measure_assembly(outcome, rows)
        if peek:
            return private_copy(outcome.value)
        self._queue.release(assembly)
        return outcome.value
