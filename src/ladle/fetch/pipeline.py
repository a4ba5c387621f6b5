"""The stages from an id to a batch, as one worker runs them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from time import perf_counter
from typing import Any

from ladle._errors import WorkerError
from ladle._keys import (
    AUGMENT,
    BATCH,
    BATCH_GLOBALS,
    SAMPLE_GLOBALS,
    USE_GLOBALS,
    Ids,
    KeyedGenerator,
)
from ladle.fetch.cache import MISS
from ladle.fetch.collate import collate, padded
from ladle.fetch.desk import ROW, Desk
from ladle.fetch.failure import Failure, describe
from ladle.fetch.loading import Loading
from ladle.fetch.ownership import private_copy
from ladle.fetch.recipe import Recipe
from ladle.plan.timeline import Span
from ladle.sources.base import Gather


class Pipeline:
    """A recipe opened for one worker. It is not thread-safe."""

    def __init__(self, recipe: Recipe, worker: int, desk: Desk) -> None:
        self.recipe, self.desk = recipe, desk
        self._closing = ExitStack()
        try:
            self._source = recipe.source._opened(worker, self._closing)
        except desk.caught as error:
            self._closing.close()
            raise WorkerError(
                f"Worker {worker} could not open the source: {describe(error)}. "
                "Check its open_worker method."
            ) from error
        self._loading = Loading(recipe, self._source, desk, worker)
        self._augments_loads = recipe.augment is not None and not recipe.echoes

    def close(self) -> None:
        self._closing.close()

    def gather(self, ids: Ids) -> Any:
        tally, started = self.desk.tally, perf_counter()
        data = self._gather(ids)
        tally.seconds["read"] += perf_counter() - started
        tally.reads += len(ids)
        return data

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
        """Yield samples, `group` at a time, with a `Failure` for each bad one.

        They are augmented, unless they are to be echoed. Rows in `known` are taken from there.
        A stream's `items` are not read, only prepared.
        """
        loading, seeds = self._loading, self.desk.seeds
        found: Mapping[int, Any] = {}
        raw: Mapping[int, Any] = dict(enumerate(items))
        if loading.bulk and not (known or one_by_one):
            found, raw = loading.read_together(pass_index, positions[0], ids)
        plain = loading.plain and not (known or self._augments_loads)
        if plain and len(raw) == len(ids):
            yield list(raw.values())
            return
        keys = seeds.keys(SAMPLE_GLOBALS, pass_index, positions) if seeds and seeds.needed else None
        for start in range(0, len(ids), group or len(ids)):
            rows = range(len(ids))[start : start + (group or len(ids))]
            if plain and not keys and not raw:
                yield loading.read_rows(ids, rows)
                continue
            samples = []
            for row in rows:
                if row in known:
                    samples.append(known[row])
                    continue
                self.desk.beacon[ROW] = row
                if seeds and keys:
                    seeds.apply(keys[row])
                sample = loading.load(
                    pass_index, ids, row, found.get(row, MISS), raw.get(row, MISS)
                )
                if self._augments_loads:
                    # Anew where loading may or may not have drawn, depending on the cache.
                    if seeds and keys and self.recipe.cache:
                        seeds.apply(seeds.keys(USE_GLOBALS, pass_index, [positions[row]])[0])
                    sample = self._augment(sample, ids[row], pass_index, positions[row])
                samples.append(sample)
            yield samples

    def echo(self, samples: list[Any], ids: list[int], spans: Sequence[Span]) -> list[Any]:
        """Augment the samples of a step, which stand at the positions of `spans`."""
        seeds = self.desk.seeds
        used: list[Any] = []
        for pass_index, positions in spans:
            keys = seeds.keys(USE_GLOBALS, pass_index, positions) if seeds and seeds.needed else ()
            for number, position in enumerate(positions):
                row = self.desk.beacon[ROW] = len(used)
                if seeds and keys:
                    seeds.apply(keys[number])
                used.append(self._augment(samples[row], ids[row], pass_index, position))
        return used

    def batch(self, samples: list[Any], ids: list[int], span: Span) -> Any:
        """Make the batch of `ids` from samples, which are repeated as padding and left intact."""
        started = perf_counter()
        samples = padded(samples, len(ids))
        rows = list(map(private_copy, samples)) if self.recipe.collate else collate(samples, ids)
        self.desk.tally.seconds["collate"] += perf_counter() - started
        return self.finish(rows, ids, span)

    def finish(self, rows: Any, ids: Sequence[int], span: Span) -> Any:
        """Run the callbacks on whole batches. `rows` must be private.

        They are samples if there is a custom collate, and collated data otherwise.
        """
        desk, recipe = self.desk, self.recipe
        if desk.seeds is not None:
            desk.seeds.apply(desk.seeds.keys(BATCH_GLOBALS, span.pass_index, span.positions[:1])[0])
        if recipe.collate is not None:
            rows = desk.on_batch("collate", ids, recipe.collate, rows)
        if recipe.batch_transform is not None:
            rng = self._batch_rng.at(span.pass_index, span.positions[0])
            rows = desk.on_batch("batch_transform", ids, recipe.batch_transform, rows, rng)
        return rows

    @cached_property
    def _gather(self) -> Gather:
        return self._source._gatherer()

    @cached_property
    def _sample_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.recipe.seed, AUGMENT)

    @cached_property
    def _batch_rng(self) -> KeyedGenerator:
        return KeyedGenerator(self.recipe.seed, BATCH)

    def _augment(self, sample: Any, index: int, pass_index: int, position: int) -> Any:
        if type(sample) is Failure or self.recipe.augment is None:
            return sample
        rng = self._sample_rng.at(pass_index, position)
        return self.desk.on_sample("augment", index, self.recipe.augment, sample, rng)
