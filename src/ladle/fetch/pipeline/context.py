"""Per-worker state: counters, a heartbeat that shows the current row, and the error policy."""

from __future__ import annotations

from collections.abc import Callable, MutableSequence, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ladle._retries import may_pass
from ladle.fetch.copying import private_copy
from ladle.fetch.samples.collate import pending_warnings
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.stats import Counters

if TYPE_CHECKING:
    from ladle.fetch.pipeline.global_seeds import GlobalSeeds

# A heartbeat is two integers that a worker keeps up to date, so that its pool can tell how far it
# got, even after it has died: the row that it is at, and the number of its task (0 while idle).
Heartbeat = MutableSequence[int]
ROW, TASK = 0, 1
ALL_ROWS = -1


class WorkerContext:
    """The state that all stages of one `Pipeline` share, and the way they call user callbacks.

    Attributes:
        seeds: seeds the global random generators, or is None where they are left alone.
        throws: whether a sample's error is raised at once, instead of returned as a `Failure`.
        caught: the exceptions that count as a failure of the sample or the batch.
    """

    def __init__(
        self, heartbeat: Heartbeat | None = None, seeds: GlobalSeeds | None = None
    ) -> None:
        """With no heartbeat, the worker is the training thread itself."""
        self.counters, self.seeds = Counters(), seeds
        self.heartbeat = [0, 0] if heartbeat is None else heartbeat
        self.tasks_begun = 0
        self.worth_retrying = False  # a sample has failed with a transient error
        self.throws = self.inline = heartbeat is None
        # In a worker even sys.exit() counts as a failed sample. Inline it ends the program.
        self.caught = Exception if self.inline else BaseException

    def failed(self, index: int, stage: str, error: BaseException) -> Failure:
        """Return a sample's failure, to be raised at its batch. With `throws`, may raise it."""
        failure = Failure.of_sample(index, stage, error)
        if may_pass(failure.cause):
            self.worth_retrying = True
        elif self.throws:
            failure.throw()
        return failure

    def on_sample(
        self, stage: str, index: int, callback: Callable[..., Any], sample: Any, *more: Any
    ) -> Any:
        """Run a callback on its own copy of a sample."""
        started = perf_counter()
        try:
            result = callback(private_copy(sample), *more)
            if result is None:
                raise TypeError("it returned None, and must return the sample")
        except self.caught as error:
            return self.failed(index, stage, error)
        self.counters.seconds[stage] += perf_counter() - started
        return result

    def on_batch(
        self, stage: str, ids: Sequence[int], callback: Callable[..., Any], *arguments: Any
    ) -> Any:
        started, outer = perf_counter(), pending_warnings.set(self.counters.warnings)
        try:
            data = callback(*arguments)
            if data is None:
                raise TypeError("it returned None, and must return the batch")
        except self.caught as error:
            Failure.of_batch(ids, stage, error, inline=self.inline).throw()
        finally:
            pending_warnings.reset(outer)
        self.counters.seconds[stage] += perf_counter() - started
        return data
