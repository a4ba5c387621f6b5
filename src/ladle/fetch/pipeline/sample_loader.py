"""Turns an id into a prepared sample, through the cache, the source and `prepare`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ladle._keys import SAMPLE_GLOBALS
from ladle.fetch.cache.options import MISS
from ladle.fetch.copying import private_copy
from ladle.fetch.pipeline.context import ROW, WorkerContext
from ladle.fetch.samples.failure import Failure
from ladle.sources.memory.dataset import Dataset
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.fetch.samples.spec import PipelineSpec


class SampleLoader:
    """The first stage of a `Pipeline`: takes a sample from the cache, or reads and prepares it.

    With `checks`, it warns if echo or a cache would freeze randomness. `bulk` says whether to try
    `read_together` before reading samples one by one.
    """

    def __init__(
        self, spec: PipelineSpec, source: Reader, context: WorkerContext, *, checks: bool
    ) -> None:
        self._context, self._prepare = context, spec.in_turn(spec.prepare)
        self.bulk, self._read = source.traits.bulk, source.read_function()
        self._read_many = source.read_many
        if spec.lock is not None and any(map(_is_users, source.leaves())):
            self._read, self._read_many = spec.in_turn(self._read), spec.in_turn(self._read_many)
        self._read_threads = None
        if spec.read_threads is not None and spec.can_use_read_threads:
            from ladle.fetch.pipeline.read_threads import ReadThreads

            self.bulk, self._read_threads = True, ReadThreads(self._read, spec.read_threads[0])
        self._store = None
        if spec.cache is not None:
            from ladle.fetch.cache.store import Store

            self._store = Store(*spec.cache, len(source))
        self._check = None
        if checks and (spec.echoes or spec.cache) and not spec.streams:
            from ladle.fetch.pipeline.randomness_check import RandomnessCheck

            self._check = RandomnessCheck()

    @property
    def plain(self) -> bool:
        """Whether loading is only reading, with no `prepare`, cache or randomness check."""
        checking = self._check is not None and self._check.active
        return self._prepare is None and self._store is None and not checking

    def read_rows(self, ids: list[int], rows: Sequence[int]) -> list[Any]:
        # Keep this loop lean: with hundreds of threads on one GIL, every operation costs
        # throughput.
        context, read, started = self._context, self._read, perf_counter()
        samples, heartbeat = [], context.heartbeat
        for row in rows:
            heartbeat[ROW] = row
            try:
                samples.append(read(ids[row]))
            except context.caught as error:
                samples.append(context.failed(ids[row], "the source", error))
        context.counters.seconds["read"] += perf_counter() - started
        context.counters.reads += len(samples)
        return samples

    def read_together(
        self, pass_index: int, position: int, ids: list[int], items: Mapping[int, Any]
    ) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
        """Return, by row, the samples found in the cache, and those read in one call.

        A stream's `items` count as read. Rows that are in neither are to be read one by one.
        """
        found = {}
        if self._store is not None:
            cached = enumerate(map(self._cached, ids))
            found = {row: sample for row, sample in cached if sample is not MISS}
        rows = [row for row in range(len(ids)) if row not in found and row not in items]
        samples = self._read_bulk(pass_index, position, [ids[row] for row in rows]) if rows else ()
        return found, dict(zip(rows, samples, strict=False)) | dict(items)

    def load(self, pass_index: int, ids: list[int], row: int, found: Any, raw: Any) -> Any:
        """Return one prepared sample.

        `found` is the sample from the cache, and `raw` the sample as read, if the caller already
        has either. Otherwise they are `MISS`.
        """
        check = self._check if self._check is not None and self._check.active else None
        if check is not None:
            check.before()
        sample = found
        if sample is MISS and raw is MISS and self._store is not None:
            sample = self._cached(ids[row])
        if sample is MISS:
            sample = self._fresh(ids, row, raw)
            if self._store is not None and type(sample) is not Failure:
                self._keep(ids[row], sample)
        if (
            check is not None
            and type(sample) is not Failure
            and (
                warning := check.after(pass_index, ids[row], sample, lambda: self._again(ids[row]))
            )
        ):
            self._context.counters.warnings["frozen"] = warning
        return sample

    def _fresh(self, ids: list[int], row: int, raw: Any) -> Any:
        sample = self.read_rows(ids, (row,))[0] if raw is MISS else raw
        if type(sample) is Failure or self._prepare is None:
            return sample
        return self._context.on_sample("prepare", ids[row], self._prepare, sample)

    def _again(self, index: int) -> Any:
        self._context.counters.reads += 1
        sample = private_copy(self._read(index))
        return sample if self._prepare is None else self._prepare(sample)

    def _cached(self, index: int) -> Any:
        assert self._store is not None
        counters, started = self._context.counters, perf_counter()
        sample = self._store.get(index)
        counters.cache_hits += sample is not MISS
        counters.seconds["cache"] += perf_counter() - started
        return sample

    def _keep(self, index: int, sample: Any) -> None:
        assert self._store is not None
        counters, started = self._context.counters, perf_counter()
        if warning := self._store.put(index, sample):
            counters.warnings["cache"] = warning
        counters.seconds["cache"] += perf_counter() - started

    def _read_bulk(self, pass_index: int, position: int, ids: list[int]) -> Sequence[Any]:
        context, before = self._context, None
        if context.seeds is not None:
            context.seeds.apply(context.seeds.keys(SAMPLE_GLOBALS, pass_index, [position])[0])
            before = context.seeds.snapshot()
        started = perf_counter()
        try:
            samples = (
                self._read_many(ids) if self._read_threads is None else self._read_on_threads(ids)
            )
        except context.caught as error:
            # Only single reads can tell which sample is at fault.
            return [context.failed(ids[0], "the source", error)] if len(ids) == 1 else ()
        finally:
            context.counters.seconds["read"] += perf_counter() - started
        context.counters.reads += len(ids)
        if context.seeds is not None and context.seeds.snapshot() != before:
            # The bulk read drew random numbers. Those depend on which ids were read together, and
            # so on the workers. Discard it, and read one sample at a time from now on.
            self.bulk = False
            if self._read_threads is not None:
                context.counters.warnings["threads"] = (
                    "The dataset draws from a global generator, whose values threads would make "
                    "unrepeatable. So each process reads on one thread. Draw in augment instead."
                )
            return ()
        return samples

    def _read_on_threads(self, ids: list[int]) -> list[Any]:
        assert self._read_threads is not None
        samples, errors = self._read_threads(ids)
        for row, error in errors.items():
            samples[row] = self._context.failed(ids[row], "the source", error)
        return samples


def _is_users(leaf: Reader) -> bool:
    return isinstance(leaf, Dataset) and type(leaf.dataset) not in (list, range)
