"""The stages from an id to a batch, as one worker runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import ExitStack
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ladle._errors import WorkerError
from ladle._keys import AUGMENT, BATCH, BATCH_GLOBALS, SAMPLE_GLOBALS, Ids, KeyedGenerator
from ladle.fetch.failure import Failure, describe
from ladle.fetch.ownership import private_copy
from ladle.fetch.stats import Tally
from ladle.plan.timeline import Span
from ladle.sources.base import Gather, Source

if TYPE_CHECKING:
    from ladle.fetch.global_seeds import GlobalSeeds

# A beacon is two integers that a worker keeps up to date, so that others can tell how far it has
# come, even after it has died: the row that it is at, and the number of its task (0 while idle).
Beacon = MutableSequence[int]
ROW, TASK = 0, 1
ALL_ROWS = -1


class Recipe(NamedTuple):
    """All that a worker needs to know of a loader."""

    source: Source
    seed: int
    prepare: Callable[[Any], Any] | None
    augment: Callable[[Any, np.random.Generator], Any] | None
    collate: Callable[[list[Any]], Any] | None
    batch_transform: Callable[[Any, np.random.Generator], Any] | None

    @property
    def per_sample(self) -> bool:
        return self.prepare is not None or self.augment is not None

    @property
    def per_batch(self) -> bool:
        return self.collate is not None or self.batch_transform is not None

    @property
    def gathers(self) -> bool:
        """Whether batches can be read by column, since no callback looks at a sample."""
        return self.source._layout is not None and not self.per_sample and self.collate is None


class Pipeline:
    """A recipe opened for one worker. It is not thread-safe."""

    def __init__(
        self,
        recipe: Recipe,
        worker: int,
        beacon: Beacon | None = None,
        seeds: GlobalSeeds | None = None,
    ) -> None:
        self.recipe, self.tally, self._seeds = recipe, Tally(), seeds
        self.beacon = [0, 0] if beacon is None else beacon
        self._inline = beacon is None
        # In a worker even sys.exit() is the sample's fault. Inline it is the user's wish.
        self._caught = Exception if self._inline else BaseException
        self._closing = ExitStack()
        self.tasks_begun = 0
        try:
            self.source = recipe.source._opened(worker, self._closing)
        except self._caught as error:
            self._closing.close()
            raise WorkerError(
                f"Worker {worker} could not open the source: {describe(error)}. "
                "Check its open_worker method."
            ) from error
        self._bulk, self._read = self.source._bulk, self.source._reader()

    def close(self) -> None:
        self._closing.close()

    def gather(self, ids: Ids) -> Any:
        started = perf_counter()
        data = self._gather(ids)
        self.tally.seconds["read"] += perf_counter() - started
        self.tally.reads += len(ids)
        return data

    def samples(
        self,
        span: Span,
        ids: list[int],
        known: Mapping[int, Any],
        *,
        group: int | None = None,
        one_by_one: bool = False,
    ) -> Iterator[list[Any]]:
        """Yield the finished samples, `group` at a time, with a `Failure` for each bad one.

        Inline, a failure is raised at once. Rows in `known` are not read again.
        """
        bulk = self._read_bulk(span, ids) if self._bulk and not (known or one_by_one) else None
        if bulk is not None and not self.recipe.per_sample:
            yield list(bulk)
            return
        seeded = self._seeds is not None and self._seeds.needed
        keys = self._seeds.keys(SAMPLE_GLOBALS, span) if self._seeds and seeded else None
        plain = not (keys or known or self.recipe.per_sample)
        for start in range(0, len(ids), group or len(ids)):
            rows = range(len(ids))[start : start + (group or len(ids))]
            if plain:
                yield self._read_rows(ids, rows)
                continue
            samples = []
            for row in rows:
                if row in known:
                    samples.append(known[row])
                    continue
                self.beacon[ROW] = row
                if self._seeds and keys:
                    self._seeds.apply(keys[row])
                sample = self._read_rows(ids, (row,))[0] if bulk is None else bulk[row]
                samples.append(self._transform(sample, ids[row], span, row))
            yield samples

    def finish(self, rows: Any, ids: Sequence[int], span: Span) -> Any:
        """Run the callbacks on whole batches. `rows` must be private.

        They are samples if there is a custom collate, and collated data otherwise.
        """
        collate, transform = self.recipe.collate, self.recipe.batch_transform
        if self._seeds is not None:
            self._seeds.apply(self._seeds.keys(BATCH_GLOBALS, span.part(0, 1))[0])
        if collate is not None:
            rows = self._on_batch("collate", ids, collate, rows)
        if transform is not None:
            rng = self._batch_rng.at(span.pass_index, span.positions[0])
            rows = self._on_batch("batch_transform", ids, transform, rows, rng)
        return rows

    @cached_property
    def _gather(self) -> Gather:
        return self.source._gatherer()

    @cached_property
    def _sample_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.recipe.seed, AUGMENT)

    @cached_property
    def _batch_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.recipe.seed, BATCH)

    def _failed(self, index: int, stage: str, error: BaseException) -> Failure:
        failure = Failure.of_sample(index, stage, error)
        if self._inline:
            failure.throw()
        return failure

    def _read_rows(self, ids: list[int], rows: Sequence[int]) -> list[Any]:
        # With hundreds of threads on one GIL, every operation in this loop shows.
        samples, read, beacon, started = [], self._read, self.beacon, perf_counter()
        for row in rows:
            beacon[ROW] = row
            try:
                samples.append(read(ids[row]))
            except self._caught as error:
                samples.append(self._failed(ids[row], "the source", error))
        self.tally.seconds["read"] += perf_counter() - started
        self.tally.reads += len(samples)
        return samples

    def _read_bulk(self, span: Span, ids: list[int]) -> Sequence[Any] | None:
        """Read many samples in one call, or return None to have them read one by one."""
        before = None
        if self._seeds is not None:
            self._seeds.apply(self._seeds.keys(SAMPLE_GLOBALS, span.part(0, 1))[0])
            before = self._seeds.snapshot()
        started = perf_counter()
        try:
            samples = self.source._samples(ids)
        except self._caught as error:
            # Only single reads can tell which sample is at fault.
            return [self._failed(ids[0], "the source", error)] if len(ids) == 1 else None
        finally:
            self.tally.seconds["read"] += perf_counter() - started
        self.tally.reads += len(ids)
        if self._seeds is not None and self._seeds.snapshot() != before:
            # These draws depend on which ids came together, and so on the workers.
            self._bulk = False
            return None
        return samples

    def _transform(self, sample: Any, index: int, span: Span, row: int) -> Any:
        if type(sample) is Failure or not self.recipe.per_sample:
            return sample
        prepare, augment, seconds = self.recipe.prepare, self.recipe.augment, self.tally.seconds
        stage, started = "prepare", perf_counter()
        try:
            sample = private_copy(sample)
            if prepare is not None:
                sample = prepare(sample)
                prepared = perf_counter()
                seconds[stage] += prepared - started
                started = prepared
            if augment is not None:
                stage = "augment"
                # `prepare` may have returned something that it keeps, such as a row of a table.
                own = sample if prepare is None else private_copy(sample)
                sample = augment(own, self._sample_rng.at(span.pass_index, span.positions[row]))
                seconds[stage] += perf_counter() - started
        except self._caught as error:
            return self._failed(index, stage, error)
        if sample is None:
            forgotten = TypeError("it returned None, and must return the sample")
            return self._failed(index, stage, forgotten)
        return sample

    def _on_batch(
        self, stage: str, ids: Sequence[int], callback: Callable[..., Any], *arguments: Any
    ) -> Any:
        started = perf_counter()
        try:
            data = callback(*arguments)
            if data is None:
                raise TypeError("it returned None, and must return the batch")
        except self._caught as error:
            Failure.of_batch(ids, stage, error).throw()
        self.tally.seconds[stage] += perf_counter() - started
        return data
