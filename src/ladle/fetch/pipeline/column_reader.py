"""Reads batches by column, and finds the samples at fault when such a read fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._keys import Ids
from ladle.fetch.pipeline.context import WorkerContext
from ladle.fetch.samples.failure import Failure
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.fetch.samples.columnar import ColumnarSamples


class ColumnReader:
    """Gathers many rows in one call to the source, for a `Pipeline` that reads by column."""

    def __init__(self, source: Reader, context: WorkerContext) -> None:
        self._gather, self._context = source.gatherer(), context

    def __call__(self, ids: Ids) -> Any:
        counters, started = self._context.counters, perf_counter()
        data = self._gather(ids)
        counters.seconds["read"] += perf_counter() - started
        counters.reads += len(ids)
        return data

    def one(self, index: int) -> Failure | None:
        """Return the failure of a sample, if it has one."""
        return next(self._faults(np.array([index], np.int64), 0), (0, None))[1]

    def salvage(
        self, ids: Ids, tolerate: Callable[[int, Failure], Failure]
    ) -> ColumnarSamples | list[Any]:
        """Gather ids of which some fail. Each failed row holds its substitute, or a good sample."""
        ids, failed = ids.copy(), {}
        for row, failure in self._faults(ids, 0):
            failure = failed[row] = tolerate(row, failure)
            if failure.substitute_id is None:
                # The loop ends here, so what follows need not be tried.
                failed |= dict.fromkeys(range(row, len(ids)), failure)
                if row == 0:
                    return list(failed.values())
                ids[row:] = ids[0]
                break
            ids[row] = failure.substitute_id
        from ladle.fetch.samples.columnar import ColumnarSamples

        return ColumnarSamples.of_batch(self(ids))._replace(failed=failed)

    def _faults(self, ids: Ids, start: int) -> Iterator[tuple[int, Failure]]:
        """Yield each failing row with its failure, found by bisection."""
        try:
            self._gather(ids)
            return
        except self._context.caught as error:
            failure = Failure.of_sample(int(ids[0]), "the source", error)
        if len(ids) == 1:
            yield start, failure
        else:
            half = len(ids) // 2
            yield from self._faults(ids[:half], start)
            yield from self._faults(ids[half:], start + half)
