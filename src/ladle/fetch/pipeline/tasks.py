"""The tasks that workers run: read samples, or assemble a batch from samples already read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle._errors import LadleError, WorkerError
from ladle._keys import Ids
from ladle.fetch.copying import private_copy, size_in_bytes
from ladle.fetch.pipeline.context import ALL_ROWS, ROW, TASK
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.samples.columnar import (
    ColumnarSamples,
    Layout,
    Part,
    Slab,
    failures,
    join,
    listed,
    tabulate,
)
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.stats import Counters
from ladle.fetch.transport.basics import LazyResult
from ladle.plan.span import Span
from ladle.sources import traffic

# Samples are stored in groups: large enough to amortise the checks, and small enough to stay in the
# CPU's cache.
_GROUP_BYTES = 4 * 2**20
_SMALL_BYTES = 8192


class Task(ABC):
    """A piece of work for any worker. It is never modified, so that it can be run again.

    Attributes:
        ids: the samples that it reads or assembles, by row.
        source_index: their source: 0 for the loader's own, and from 1 for those of draws.
        verb: how errors and warnings describe the work, such as "reading".
        returns_samples: True if the result has a sample or a failure for each id, and False if the
            result is a batch.
        slab: memory allocated in advance for the columns of the result, which `layout` describes.
    """

    ids: Sequence[int]
    source_index: int
    verb = "assembling"
    returns_samples = False
    layout: Layout | None = None
    slab: Sequence[NDArray[Any] | None] = ()

    @abstractmethod
    def run(self, pipeline: Pipeline) -> Any: ...

    @property
    def reads(self) -> bool:
        """Whether it reads its ids from the source."""
        return self.returns_samples

    def with_inputs(self, results: Sequence[Any]) -> Task:
        """Return the task with the results of the jobs that it has waited for."""
        return self

    def plain_fields(self) -> tuple[int, Sequence[int], list[int]] | None:
        """Return the pass, positions and ids, if those and the slab are enough to rebuild it."""
        return None

    def after_worker_lost(self, row: int, error: str | None) -> Task | None:
        """Return the task to retry after its worker was lost, or None if the whole task fails.

        `row` is the row that the worker had reached. `error` is the message after a timeout or the
        last try, and None while there are tries left.
        """
        return self if error is None else None


@dataclass
class ReadSamples(Task):
    """Reads and prepares one chunk: a run of samples that need not line up with a batch.

    Samples that match `layout` are written straight into the slab.
    """

    verb = "reading"
    returns_samples = True

    pass_index: int
    positions: Sequence[int]
    ids: list[int]
    layout: Layout | None = field()
    slab: Slab = field()
    items: Sequence[Any] = ()  # of a stream
    # Set for another try, after a worker was lost on this task.
    failures: Mapping[int, Failure] = field(default_factory=dict)
    one_by_one: bool = False
    source_index: int = 0

    def plain_fields(self) -> tuple[int, Sequence[int], list[int]] | None:
        if self.failures or self.one_by_one or self.items or self.source_index:
            return None
        return self.pass_index, self.positions, self.ids

    def after_worker_lost(self, row: int, error: str | None) -> ReadSamples | None:
        # The next try has no slab, since a thread that timed out may yet wake and write to it.
        if error is None or row == ALL_ROWS:
            hopeless = error is not None and self.one_by_one
            return None if hopeless else replace(self, slab=[], one_by_one=True)
        if (failure := self.failures.get(row)) is None:
            failure = Failure(WorkerError(error, self.ids[row]))
        else:
            failure.fatal_substitutes += 1
        return replace(self, slab=[], failures={**self.failures, row: failure})

    def run(self, pipeline: Pipeline) -> Any:
        pipeline = pipeline.for_source(self.source_index)
        spec = pipeline.spec
        if spec.reads_by_column:
            ids = np.array(self.ids, np.int64)
            return pipeline.gather_columnar(self.pass_index, self.positions, ids)
        row_bytes = self.layout.row_bytes if self.layout else 0
        groups = pipeline.samples(
            self.pass_index,
            self.positions,
            self.ids,
            self.failures,
            items=self.items,
            group=max(1, _GROUP_BYTES // row_bytes) if row_bytes else None,
            one_by_one=self.one_by_one,
        )
        if spec.uses_sample_buffer:
            return _for_a_buffer(list(chain(*groups)), as_they_are=spec.needs_assembly)
        if spec.collate is not None:
            return list(chain(*groups))
        if pipeline.row_writer is not None:
            return pipeline.row_writer.table(groups, self.ids, self.layout, self.slab)
        return tabulate(groups, len(self.ids), self.layout, self.slab)


def _for_a_buffer(samples: list[Any], *, as_they_are: bool) -> ColumnarSamples | list[Any]:
    """Copy samples for the sample buffer. A view of a memory map would not have been read yet."""
    # Keep whole samples if a user's callback will see them, or if they are large and so should be
    # freed one by one. Otherwise store them by column.
    if not as_they_are and size_in_bytes(samples[0]) <= _SMALL_BYTES:
        table = tabulate(iter([samples]), len(samples), None, [])
        if isinstance(table, ColumnarSamples):
            return table
    for row, sample in enumerate(samples):
        samples[row] = private_copy(sample)
    return samples


@dataclass
class AssembleBatch(Task):
    """Makes a batch from parts of chunks. `span` holds the batch's positions in its pass.

    It leaves the parts unchanged, since a change of batch size assembles them again.
    """

    span: Span
    ids: list[int]
    parts: Sequence[Part]
    source_index = 0

    def with_inputs(self, results: Sequence[Any]) -> AssembleBatch:
        return AssembleBatch(self.span, self.ids, _holding(self.parts, results))

    def run(self, pipeline: Pipeline) -> Any:
        started, parts = perf_counter(), _opened(self.parts)
        if pipeline.spec.collate is not None:
            return pipeline.batch(listed(parts), self.ids, self.span)
        data = join(parts, self.ids, [], private=True)
        pipeline.context.counters.seconds["collate"] += perf_counter() - started
        return pipeline.finish(data, self.ids, self.span)


def _holding(parts: Sequence[Part], results: Sequence[Any]) -> list[Part]:
    return [part._replace(rows=rows) for part, rows in zip(parts, results, strict=True)]


def _opened(parts: Sequence[Part]) -> list[Part]:
    held = (part.rows for part in parts)
    return _holding(parts, [rows.open() if isinstance(rows, LazyResult) else rows for rows in held])


class Unreadable(NamedTuple):
    """The result of an `AssembleDraws` task in which samples have failed."""

    failures: list[Failure]


@dataclass
class AssembleDraws(Task):
    """Builds one draw of a step as a flat batch, and reshapes its first axis to `shape`."""

    source_index: int
    ids: Any
    shape: tuple[int, ...]
    keys: Ids  # of each row, for its `rng`
    # The samples that were read, and the row of each id among them. If there are no parts, the task
    # gathers its ids from the source.
    parts: Sequence[Part] = ()
    picks: Any = None

    @property
    def reads(self) -> bool:
        return not self.parts

    def with_inputs(self, results: Sequence[Any]) -> AssembleDraws:
        parts = _holding(self.parts, results)
        return AssembleDraws(self.source_index, self.ids, self.shape, self.keys, parts, self.picks)

    def run(self, pipeline: Pipeline) -> Any:
        pipeline, parts = pipeline.for_source(self.source_index), _opened(self.parts)
        spec = pipeline.spec
        if failed := failures(parts):
            return Unreadable(list(failed.values()))
        if not parts and not spec.needs_assembly:
            return _trees.with_rows_as(self.shape, pipeline.gather(self.ids))
        ids = self.ids.tolist()
        spans = [Span(key, range(self.shape[-1])) for key in self.keys.view(np.uint64).tolist()]
        if spec.echoes or spec.collate is not None:
            read = listed(parts)
            samples = pipeline.echo([read[row] for row in self.picks], ids, spans)
            pipeline.context.heartbeat[ROW] = ALL_ROWS
            if failed := failures([Part(samples, 0, len(ids))]):
                return Unreadable(list(failed.values()))
            data = pipeline.batch(samples, ids, spans[0])
        elif parts:
            data = join(parts, ids, [], private=True, picks=self.picks)
            data = pipeline.finish(data, ids, spans[0])
        else:
            data = pipeline.finish(pipeline.gather(self.ids), ids, spans[0])
        return _trees.with_rows_as(self.shape, data) if spec.rows_first else data


class Pick(NamedTuple):
    """A placeholder for a sample that is still being read: a row of one of the job's inputs."""

    source: int
    row: int


@dataclass
class AssembleFromBuffer(Task):
    """Makes a batch from samples of the sample buffer, and augments them first under echo."""

    spans: Sequence[Span]
    ids: list[int]
    samples: list[Any]
    source_index = 0

    def with_inputs(self, results: Sequence[Any]) -> AssembleFromBuffer:
        def picked(pick: Pick) -> Any:
            result = results[pick.source]
            return result if isinstance(result, Failure) else result[pick.row]

        samples = [picked(sample) if type(sample) is Pick else sample for sample in self.samples]
        return AssembleFromBuffer(self.spans, self.ids, samples)

    def run(self, pipeline: Pipeline) -> Any:
        samples = self.samples
        if pipeline.spec.echoes:
            samples = pipeline.echo(samples, self.ids, self.spans)
            pipeline.context.heartbeat[ROW] = ALL_ROWS
        return pipeline.batch(samples, self.ids, self.spans[0])


class Outcome(NamedTuple):
    """The result of a task or its `Failure`, with its size and the work that it took."""

    value: Any
    nbytes: int
    seconds: float
    counters: Counters

    @classmethod
    def of(cls, value: Any) -> Outcome:
        """Return the outcome of a task that no worker has run."""
        return cls(value, _size_in_bytes(value), 0.0, Counters())


def perform(task: Task, pipeline: Pipeline) -> Outcome:
    """Run a task. An exception becomes a `Failure` in the outcome's value."""
    context = pipeline.context
    context.counters = Counters()
    context.tasks_begun += 1
    context.heartbeat[ROW], context.heartbeat[TASK] = ALL_ROWS, context.tasks_begun
    started = perf_counter()
    try:
        value = task.run(pipeline)
        nbytes = _size_in_bytes(value)
    except LadleError as error:
        value, nbytes = Failure(error), 0
    except context.caught as error:
        value, nbytes = Failure.of_batch(task.ids, "A worker", error), 0
    context.heartbeat[TASK] = 0
    context.counters.bytes_fetched = traffic.take_unclaimed()
    return Outcome(value, nbytes, perf_counter() - started, context.counters)


def perform_seeded(task: Task, pipeline: Pipeline, outcome: Outcome | None = None) -> Outcome:
    """Run a task, unless it has an `outcome`, and again if it drew from an unseeded generator."""
    outcome, seeds = outcome or perform(task, pipeline), pipeline.context.seeds
    while seeds is not None and seeds.missed():
        before, outcome = outcome, perform(task, pipeline)
        outcome.counters.add(before.counters)
    return outcome


def _size_in_bytes(value: Any) -> int:
    parts = value.columns if isinstance(value, ColumnarSamples) else value
    return sum(map(size_in_bytes, parts)) if isinstance(parts, list) else size_in_bytes(parts)
