"""The stages from an id to a batch, as one worker runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import ExitStack
from functools import cached_property
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ladle._errors import WorkerError
from ladle._keys import AUGMENT, BATCH, BATCH_GLOBALS, SAMPLE_GLOBALS, Ids, KeyedGenerator
from ladle.fetch.failure import Failure, describe
from ladle.fetch.ownership import private_copy
from ladle.fetch.stats import Tally
from ladle.plan.timeline import Span
from ladle.sources.base import Source

if TYPE_CHECKING:
    from ladle.fetch.global_seeds import GlobalSeeds

# A beacon is two floats that a worker keeps up to date, so that others can tell which row of
# its task it is at (or ALL_ROWS) and since when (or 0 while idle), even after it has died.
Beacon = MutableSequence[float]
ROW, SINCE = 0, 1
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
        self.beacon = [0.0, 0.0] if beacon is None else beacon
        # In a worker even sys.exit() is the sample's fault. Inline it is the user's wish.
        self._caught = Exception if beacon is None else BaseException
        self._closing = ExitStack()
        try:
            self.source = recipe.source._opened(worker, self._closing)
        except self._caught as error:
            self._closing.close()
            raise WorkerError(
                f"Worker {worker} could not open the source: {describe(error)}. "
                "Check its open_worker method."
            ) from error
        self._bulk = self.source._bulk

    def close(self) -> None:
        self._closing.close()

    def gather(self, ids: Ids) -> Any:
        started = perf_counter()
        data = self.source._gather(ids)
        self.tally.seconds["read"] += perf_counter() - started
        self.tally.reads += len(ids)
        return data

    def samples(
        self, span: Span, ids: list[int], known: Mapping[int, Any], one_by_one: bool = False
    ) -> Iterator[Any]:
        """Yield each finished sample, or a `Failure`. Rows in `known` are not read again."""
        seconds, beacon, read = self.tally.seconds, self.beacon, self.source._sample
        bulk = self._read_bulk(span, ids) if self._bulk and not (known or one_by_one) else None
        transforms = self.recipe.per_sample
        if bulk is not None and not transforms:
            yield from bulk
            return
        seeds = self._seeds
        keys = [] if seeds is None else seeds.keys(SAMPLE_GLOBALS, span)
        for row, index in enumerate(ids):
            if row in known:
                yield known[row]
                continue
            beacon[ROW], beacon[SINCE] = row, monotonic()
            if seeds is not None:
                seeds.apply(keys[row])
            if bulk is not None:
                sample = bulk[row]
            else:
                started = perf_counter()
                try:
                    sample = read(index)
                except self._caught as error:
                    yield Failure.of_sample(index, "the source", error)
                    continue
                seconds["read"] += perf_counter() - started
                self.tally.reads += 1
            yield self._transform(sample, index, span, row) if transforms else sample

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
    def _sample_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.recipe.seed, AUGMENT)

    @cached_property
    def _batch_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.recipe.seed, BATCH)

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
            return [Failure.of_sample(ids[0], "the source", error)] if len(ids) == 1 else None
        finally:
            self.tally.seconds["read"] += perf_counter() - started
        self.tally.reads += len(ids)
        if self._seeds is not None and self._seeds.snapshot() != before:
            # These draws depend on which ids came together, and so on the workers.
            self._bulk = False
            return None
        return samples

    def _transform(self, sample: Any, index: int, span: Span, row: int) -> Any:
        if type(sample) is Failure:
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
            return Failure.of_sample(index, stage, error)
        if sample is None:
            forgotten = TypeError("it returned None, and must return the sample")
            return Failure.of_sample(index, stage, forgotten)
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
