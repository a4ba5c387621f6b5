"""What a worker does: read some samples, or make a batch from samples that have been read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ladle import _trees
from ladle._errors import LadleError
from ladle._keys import Ids
from ladle.fetch.basics import Sealed
from ladle.fetch.desk import ALL_ROWS, ROW, TASK
from ladle.fetch.failure import Failure
from ladle.fetch.ownership import private_copy, weigh
from ladle.fetch.pipeline import Pipeline
from ladle.fetch.stats import Tally
from ladle.fetch.table import Layout, Part, Slab, Table, failures, join, listed, tabulate
from ladle.plan.span import Span

# Samples are stored in groups: large enough to share the checks, and small enough to be in cache.
_GROUP_BYTES = 4 * 2**20
_SMALL_BYTES = 8192


class Read(NamedTuple):
    pass_index: int
    positions: Sequence[int]
    ids: list[int]
    layout: Layout | None
    slab: Slab
    items: Sequence[Any] = ()  # of a stream
    # Set for another try, after a worker was lost on this task.
    failures: Mapping[int, Failure] = {}
    one_by_one: bool = False
    lot: int = 0

    def run(self, pipeline: Pipeline) -> Any:
        pipeline = pipeline.lot(self.lot)
        recipe = pipeline.recipe
        if recipe.gathers:
            ids = np.array(self.ids, np.int64)
            return pipeline.gather_table(self.pass_index, self.positions, ids)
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
        if recipe.buffers:
            return _for_a_buffer(list(chain(*groups)), as_they_are=recipe.assembles)
        if recipe.collate is not None:
            return list(chain(*groups))
        return tabulate(groups, len(self.ids), self.layout, self.slab)


def _for_a_buffer(samples: list[Any], *, as_they_are: bool) -> Table | list[Any]:
    """Return copies, since a view of a memory map, say, would not have been loaded at all."""
    # A user's callback must see samples as they were. Large ones are freed one by one.
    if not as_they_are and weigh(samples[0]) <= _SMALL_BYTES:
        table = tabulate(iter([samples]), len(samples), None, [])
        if isinstance(table, Table):
            return table
    for row, sample in enumerate(samples):
        samples[row] = private_copy(sample)
    return samples


class Assemble(NamedTuple):
    """Makes a batch from runs of rows. After a resize they are assembled again, so they stay."""

    span: Span
    ids: list[int]
    parts: Sequence[Part]

    def given(self, results: Sequence[Any]) -> Assemble:
        return self._replace(parts=_holding(self.parts, results))

    def run(self, pipeline: Pipeline) -> Any:
        started, parts = perf_counter(), _opened(self.parts)
        if pipeline.recipe.collate is not None:
            return pipeline.batch(listed(parts), self.ids, self.span)
        data = join(parts, self.ids, [], private=True)
        pipeline.desk.tally.seconds["collate"] += perf_counter() - started
        return pipeline.finish(data, self.ids, self.span)


def _holding(parts: Sequence[Part], results: Sequence[Any]) -> list[Part]:
    return [part._replace(rows=rows) for part, rows in zip(parts, results, strict=True)]


def _opened(parts: Sequence[Part]) -> list[Part]:
    return _holding(
        parts, [rows.open() if isinstance(rows, Sealed) else rows for rows, *_ in parts]
    )


class Unreadable(NamedTuple):
    """The result of a deal in which samples have failed."""

    failures: list[Failure]


class Deal(NamedTuple):
    """Makes one draw of a step, as a batch whose first axis is then given the draw's shape."""

    lot: int
    ids: Any
    shape: tuple[int, ...]
    keys: Ids  # of each row, for its `rng`
    # What was read, and the row there of each id. Without them the ids are gathered.
    parts: Sequence[Part] = ()
    picks: Any = None

    def given(self, results: Sequence[Any]) -> Deal:
        return self._replace(parts=_holding(self.parts, results))

    def run(self, pipeline: Pipeline) -> Any:
        pipeline, parts = pipeline.lot(self.lot), _opened(self.parts)
        recipe = pipeline.recipe
        if failed := failures(parts):
            return Unreadable(list(failed.values()))
        if not parts and not recipe.assembles:
            return _trees.with_rows_as(self.shape, pipeline.gather(self.ids))
        ids = self.ids.tolist()
        spans = [Span(key, range(self.shape[-1])) for key in self.keys.view(np.uint64).tolist()]
        if recipe.echoes or recipe.collate is not None:
            read = listed(parts)
            samples = pipeline.echo([read[row] for row in self.picks], ids, spans)
            pipeline.desk.beacon[ROW] = ALL_ROWS
            if failed := failures([Part(samples, 0, len(ids))]):
                return Unreadable(list(failed.values()))
            data = pipeline.batch(samples, ids, spans[0])
        elif parts:
            data = join(parts, ids, [], private=True, picks=self.picks)
            data = pipeline.finish(data, ids, spans[0])
        else:
            data = pipeline.finish(pipeline.gather(self.ids), ids, spans[0])
        return _trees.with_rows_as(self.shape, data) if recipe.keeps_rows else data


class Pick(NamedTuple):
    """Stands for a sample that has not been read yet: a row of one of a job's inputs."""

    source: int
    row: int


class Use(NamedTuple):
    """Makes a batch from samples in a buffer."""

    spans: Sequence[Span]
    ids: list[int]
    samples: list[Any]

    def given(self, results: Sequence[Any]) -> Use:
        def picked(pick: Pick) -> Any:
            result = results[pick.source]
            return result if isinstance(result, Failure) else result[pick.row]

        samples = [picked(sample) if type(sample) is Pick else sample for sample in self.samples]
        return self._replace(samples=samples)

    def run(self, pipeline: Pipeline) -> Any:
        samples = self.samples
        if pipeline.recipe.echoes:
            samples = pipeline.echo(samples, self.ids, self.spans)
            pipeline.desk.beacon[ROW] = ALL_ROWS
        return pipeline.batch(samples, self.ids, self.spans[0])


Task = Read | Assemble | Use | Deal


class Outcome(NamedTuple):
    value: Any
    nbytes: int
    seconds: float
    tally: Tally

    @classmethod
    def of(cls, value: Any) -> Outcome:
        """Return the outcome of a task that no worker has run."""
        return cls(value, _weigh(value), 0.0, Tally())


def perform(task: Task, pipeline: Pipeline) -> Outcome:
    """Run a task. Whatever goes wrong becomes its value."""
    desk = pipeline.desk
    desk.tally = Tally()
    desk.tasks_begun += 1
    desk.beacon[ROW], desk.beacon[TASK] = ALL_ROWS, desk.tasks_begun
    started = perf_counter()
    try:
        value = task.run(pipeline)
        nbytes = _weigh(value)
    except LadleError as error:
        value, nbytes = Failure(error), 0
    except desk.caught as error:
        value, nbytes = Failure.of_batch(task.ids, "A worker", error), 0
    desk.beacon[TASK] = 0
    return Outcome(value, nbytes, perf_counter() - started, desk.tally)


def perform_seeded(task: Task, pipeline: Pipeline, outcome: Outcome | None = None) -> Outcome:
    """Run a task, unless it has an `outcome`, and again if it drew from an unseeded generator."""
    outcome, seeds = outcome or perform(task, pipeline), pipeline.desk.seeds
    while seeds is not None and seeds.missed():
        before, outcome = outcome, perform(task, pipeline)
        outcome.tally.add(before.tally)
    return outcome


def _weigh(value: Any) -> int:
    parts = value.columns if isinstance(value, Table) else value
    return sum(map(weigh, parts)) if isinstance(parts, list) else weigh(parts)
