"""The two things that a worker does: read some samples, and assemble a batch from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ladle._errors import LadleError
from ladle.fetch.failure import Failure
from ladle.fetch.ownership import private_copy, weigh
from ladle.fetch.pipeline import ALL_ROWS, ROW, TASK, Pipeline
from ladle.fetch.stats import Tally
from ladle.fetch.table import Layout, Part, Slab, Table, join, listed, tabulate
from ladle.plan.timeline import Span

# Samples are stored in groups: large enough to share the checks, and small enough to be in cache.
_GROUP_BYTES = 4 * 2**20


class Sealed:
    """Samples that only the worker which assembles them needs to unpack."""

    def open(self) -> Any:
        raise NotImplementedError


class Read(NamedTuple):
    span: Span
    ids: list[int]
    layout: Layout | None
    slab: Slab
    # Set for another try, after a worker was lost on this task.
    failures: Mapping[int, Failure] = {}
    one_by_one: bool = False

    def run(self, pipeline: Pipeline) -> Any:
        if pipeline.recipe.gathers:
            return Table.of_batch(pipeline.gather(np.array(self.ids, np.int64)))
        row_bytes = self.layout.row_bytes if self.layout else 0
        groups = pipeline.samples(
            self.span,
            self.ids,
            self.failures,
            group=max(1, _GROUP_BYTES // row_bytes) if row_bytes else None,
            one_by_one=self.one_by_one,
        )
        if pipeline.recipe.collate is not None:
            return list(chain(*groups))
        return tabulate(groups, len(self.ids), self.layout, self.slab)


class Assemble(NamedTuple):
    span: Span
    ids: list[int]
    parts: Sequence[Part]

    def run(self, pipeline: Pipeline) -> Any:
        started = perf_counter()
        parts = [
            part._replace(rows=part.rows.open()) if isinstance(part.rows, Sealed) else part
            for part in self.parts
        ]
        # The callbacks get copies, because after a resize these samples are assembled again.
        if pipeline.recipe.collate is None:
            rows = join(parts, self.ids, [], private=True)
        else:
            rows = list(map(private_copy, listed(parts, len(self.ids))))
        pipeline.tally.seconds["collate"] += perf_counter() - started
        return pipeline.finish(rows, self.ids, self.span)


Task = Read | Assemble


class Outcome(NamedTuple):
    value: Any
    nbytes: int
    seconds: float
    tally: Tally

    @classmethod
    def failed(cls, failure: Failure) -> Outcome:
        return cls(failure, 0, 0.0, Tally())


def perform(task: Task, pipeline: Pipeline) -> Outcome:
    """Run a task. Whatever goes wrong becomes its value."""
    pipeline.tally = Tally()
    pipeline.tasks_begun += 1
    pipeline.beacon[ROW], pipeline.beacon[TASK] = ALL_ROWS, pipeline.tasks_begun
    started = perf_counter()
    try:
        value = task.run(pipeline)
        nbytes = weigh(value.columns if isinstance(value, Table) else value)
    except LadleError as error:
        value, nbytes = Failure(error), 0
    except BaseException as error:
        value, nbytes = Failure.of_batch(task.ids, "A worker", error), 0
    pipeline.beacon[TASK] = 0
    return Outcome(value, nbytes, perf_counter() - started, pipeline.tally)
