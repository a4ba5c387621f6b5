"""Runs the stages from an id to a batch, within one worker."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._errors import WorkerError
from ladle._keys import (
    AUGMENT,
    BATCH,
    BATCH_GLOBALS,
    REPLACE,
    SAMPLE_GLOBALS,
    USE_GLOBALS,
    Ids,
    KeyedGenerator,
    below,
    derive,
    derive_many,
)
from ladle.fetch.cache.options import MISS
from ladle.fetch.copying import private_copy
from ladle.fetch.pipeline.collation import Collation
from ladle.fetch.pipeline.column_reader import ColumnReader
from ladle.fetch.pipeline.context import ROW, WorkerContext
from ladle.fetch.pipeline.retry import retried, retry_rows
from ladle.fetch.pipeline.sample_loader import SampleLoader
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.samples.on_error import filled, split_repair, with_repair
from ladle.fetch.samples.spec import PipelineSpec
from ladle.plan.span import Span
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.fetch.pipeline.images.crop_group import CropGroup
    from ladle.sources.block_store import BlockStore

_SUBSTITUTES = 32


class Pipeline:
    """A `PipelineSpec` opened for one worker: it reads, prepares, augments and collates.

    Each worker has its own, which its tasks call. So has the training thread when it reads inline.
    It is not thread-safe.
    """

    def __init__(
        self, spec: PipelineSpec, worker: int, context: WorkerContext, main: Pipeline | None = None
    ) -> None:
        """`main` is the loader's own pipeline, if this one reads a source of draws."""
        if main is not None:
            spec = spec._replace(lock=main.spec.lock)
        self.spec: PipelineSpec = spec
        self.context = context
        context.throws &= spec.on_error == "raise"
        self.closing: ExitStack = ExitStack() if main is None else main.closing
        if main is not None and spec.reads_as(main.spec):
            self.source: Reader = main.source
            if spec.shares_cache_of(main.spec):
                spec = spec._replace(cache=main.spec.cache)
        else:
            self.source = self._open(worker)
        self._collation = Collation(self.spec)
        self.spec = self._collation.spec
        self._sample_loader = SampleLoader(
            spec, self.source, context, checks=worker == 0 and main is None
        )
        self._augments_loads = spec.augment is not None and not spec.echoes
        self._crops = spec.crops
        transform = spec.batch_transform
        self._batch_transform = transform if spec.normalizes else spec.in_turn(transform)
        self.row_writer = None
        if spec.normalizes_rows:
            from ladle.fetch.pipeline.images.row_writer import RowWriter

            self.row_writer = RowWriter(transform, context)
        self._draw_pipelines = [Pipeline(own, worker, context, self) for own in spec.draw_specs]

    @cached_property
    def block_stores(self) -> list[BlockStore]:
        return self.spec.block_stores()

    def for_source(self, number: int) -> Pipeline:
        """Return the pipeline of a source: 0 is the loader's own, and from 1 those of draws."""
        return self._draw_pipelines[number - 1] if number else self

    def close(self) -> None:
        self.closing.close()

    @cached_property
    def gather(self) -> ColumnReader:
        return ColumnReader(self._collation.to_gather(self.source), self.context)

    def gather_columnar(self, pass_index: int, positions: Sequence[int], ids: Ids) -> Any:
        """Read ids by column into `ColumnarSamples`, which record any rows that fail."""
        with suppress(self.context.caught):
            from ladle.fetch.samples.columnar import ColumnarSamples

            return ColumnarSamples.of_batch(retried(partial(self.gather, ids), self.spec.retries))
        return self.gather.salvage(
            ids, lambda row, failure: self._tolerate(failure, pass_index, positions[row], row)
        )

    def samples(
        self,
        pass_index: int,
        positions: Sequence[int],
        ids: list[int],
        known: Mapping[int, Any],
        *,
        items: Sequence[Any] = (),
        group: int | None = None,
        one_by_one: bool = False,
    ) -> Iterator[list[Any]]:
        """Yield samples, `group` at a time, with a `Failure` in place of each bad one.

        Samples are augmented here, except under echo. Rows in `known` are taken from that mapping.
        Ids from `len(source)` up stand for a stream's `items`, which are prepared without a read.
        """
        context, start, retries = self.context, 0, self.spec.retries
        read = partial(self._samples, pass_index, positions, ids, items=items)
        for samples in read(known, group=group, one_by_one=one_by_one):
            if context.worth_retrying:
                retry_rows(samples, start, len(ids), read, retries)
            if context.worth_retrying or self.spec.on_error != "raise":
                context.worth_retrying = False
                for row, sample in enumerate(samples, start):
                    if type(sample) is Failure and sample.handling == "raise":
                        if context.throws:
                            sample.throw()
                        sample = self._tolerate(sample, pass_index, positions[row], row)
                        samples[row - start] = sample
                        # This failure will end the loop, so stop retrying. On a dead mount, each
                        # later sample would wait in vain.
                        retries *= sample.handling != "raise"
            start += len(samples)
            yield samples

    def _samples(
        self,
        pass_index: int,
        positions: Sequence[int],
        ids: list[int],
        known: Mapping[int, Any],
        items: Sequence[Any] = (),
        group: int | None = None,
        one_by_one: bool = False,
    ) -> Iterator[list[Any]]:
        sample_loader, seeds = self._sample_loader, self.context.seeds
        found: Mapping[int, Any] = {}
        raw: Mapping[int, Any] = {}
        if items:
            stored = len(self.source)
            streamed = (row for row, index in enumerate(ids) if index >= stored)
            raw = dict(zip(streamed, items, strict=True))
        if sample_loader.bulk and not (known or one_by_one):
            found, raw = sample_loader.read_together(pass_index, positions[0], ids, raw)
        plain = sample_loader.plain and not (known or self._augments_loads)
        if plain and len(raw) == len(ids):
            yield [raw[row] for row in range(len(ids))] if items else list(raw.values())
            return
        keys = seeds.keys(SAMPLE_GLOBALS, pass_index, positions) if seeds and seeds.needed else None
        for start in range(0, len(ids), group or len(ids)):
            rows = range(len(ids))[start : start + (group or len(ids))]
            if plain and not keys and not raw:
                yield sample_loader.read_rows(ids, rows)
                continue
            samples, crops = [], self._new_crops()
            for row in rows:
                if row in known:
                    samples.append(known[row])
                    continue
                self.context.heartbeat[ROW] = row
                if seeds and keys:
                    seeds.apply(keys[row])
                sample = sample_loader.load(
                    pass_index, ids, row, found.get(row, MISS), raw.get(row, MISS)
                )
                if self._augments_loads:
                    # Reseed before `augment`. A cache hit skips any random draws in loading, so a
                    # hit and a miss would otherwise augment differently.
                    if seeds and keys and self.spec.cache:
                        seeds.apply(seeds.keys(USE_GLOBALS, pass_index, [positions[row]])[0])
                    place = pass_index, positions[row]
                    sample = self._augment(sample, ids[row], *place, crops, row)
                samples.append(sample)
            if crops:
                crops.finish(samples, start)
            yield samples

    def echo(self, samples: list[Any], ids: list[int], spans: Sequence[Span]) -> list[Any]:
        """Augment a step's buffered samples, each seeded by its position in `spans`."""
        seeds, crops = self.context.seeds, self._new_crops()
        used: list[Any] = []
        for pass_index, positions in spans:
            keys = seeds.keys(USE_GLOBALS, pass_index, positions) if seeds and seeds.needed else ()
            for number, position in enumerate(positions):
                row = self.context.heartbeat[ROW] = len(used)
                if seeds and keys:
                    seeds.apply(keys[number])
                used.append(self._augment(samples[row], ids[row], pass_index, position, crops, row))
        if crops:
            crops.finish(used, 0)
        if Failure in map(type, used):
            places = ((span.pass_index, position) for span in spans for position in span.positions)
            for row, place in enumerate(places):
                if type(used[row]) is Failure:
                    used[row] = self._tolerate(used[row], *place, row, augment=True)
        return used

    def batch(self, samples: list[Any], ids: list[int], span: Span) -> Any:
        """Make the batch of `ids`. Too few samples are repeated as padding. None is modified."""
        if self.row_writer is not None:
            return self.row_writer.batch(samples, ids)
        started = perf_counter()
        samples, repair = filled(samples, ids)
        rows = self._collation.begin(samples, repair.ids if repair else ids)
        self.context.counters.seconds["collate"] += perf_counter() - started
        return self.finish(with_repair(rows, repair), ids, span)

    def finish(self, rows: Any, ids: Sequence[int], span: Span) -> Any:
        """Run `collate` and `batch_transform`. They may modify `rows`, so pass a private copy.

        `rows` is a list of samples if there is a custom collate, and collated data otherwise.
        """
        context, (rows, repair) = self.context, split_repair(rows)
        if context.seeds is not None:
            context.seeds.apply(
                context.seeds.keys(BATCH_GLOBALS, span.pass_index, span.positions[:1])[0]
            )
        if self._collation.callback is not None:
            rows = context.on_batch("collate", ids, self._collation.callback, rows)
        if self._batch_transform is not None:
            rng = self._batch_rng.at(span.pass_index, span.positions[0])
            rows = context.on_batch("batch_transform", ids, self._batch_transform, rows, rng)
        return with_repair(rows, repair)

    def _open(self, worker: int) -> Reader:
        try:
            return self.spec.source_to_read().open(worker, self.closing)
        except self.context.caught as error:
            self.closing.close()
            raise WorkerError(
                f"Worker {worker} could not open the source: {describe(error)}. "
                "Check its open_worker method."
            ) from error

    def _tolerate(
        self, failure: Failure, pass_index: int, position: int, row: int, *, augment: bool = False
    ) -> Failure:
        """Find a substitute for a failed sample, if `on_error` allows. The position picks it."""
        spec, context, heartbeat = self.spec, self.context, self.context.heartbeat
        if spec.on_error == "raise" or failure.id is None:
            return failure
        if spec.streams:
            return failure.tolerated(spec.on_error)
        key = derive(spec.seed, REPLACE, pass_index, position)
        tries = np.arange(failure.fatal_substitutes, _SUBSTITUTES)
        # Hold the heartbeat at the failed row, so that it is blamed for a crash or a timeout.
        heartbeat[ROW], context.heartbeat = row, [0, 0]
        try:
            for index in below(derive_many(key, tries), len(spec.source)).tolist():
                if index == failure.id:
                    continue
                if spec.reads_by_column:
                    sample = self.gather.one(index)
                else:
                    (sample,) = next(self._samples(key, [index], [index], {}))
                    sample = self._augment(sample, index, key, index) if augment else sample
                if type(sample) is not Failure:
                    return failure.tolerated(spec.on_error, index, private_copy(sample))
        finally:
            context.heartbeat = heartbeat
        failure.error.add_note(f"No other sample could be read either, in {_SUBSTITUTES} tries.")
        return failure.tolerated("raise")

    @cached_property
    def _sample_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.spec.seed, AUGMENT)

    @cached_property
    def _batch_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.spec.seed, BATCH)

    def _new_crops(self) -> CropGroup | None:
        if not self._crops:
            return None
        from ladle.fetch.pipeline.images.crop_group import CropGroup

        return CropGroup(self.spec.augment, self.context)

    def _augment(
        self,
        sample: Any,
        index: int,
        pass_index: int,
        position: int,
        crops: CropGroup | None = None,
        row: int = 0,
    ) -> Any:
        """Run `augment`. With `crops`, the sample is not ready until `crops.finish` has run."""
        if type(sample) is Failure or self.spec.augment is None:
            return sample
        rng = self._sample_rng.at(pass_index, position)
        if crops:
            return crops.begin(sample, index, rng, row)
        return self.context.on_sample("augment", index, self.spec.augment, sample, rng)
