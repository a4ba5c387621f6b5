"""From an id to a prepared sample: the source, `prepare` and the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ladle._keys import SAMPLE_GLOBALS
from ladle.fetch.cache.store import MISS, Store
from ladle.fetch.copying import private_copy
from ladle.fetch.pipeline.context import ROW, Desk
from ladle.fetch.samples.failure import Failure
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.fetch.samples.spec import Recipe


class Loading:
    def __init__(self, recipe: Recipe, source: Reader, desk: Desk, *, checks: bool) -> None:
        self._desk, self._source, self._prepare = desk, source, recipe.prepare
        self.bulk, self._read = source.traits.bulk, source.read_function()
        self._fan = None
        if recipe.fan is not None and recipe.fans:
            from ladle.fetch.pipeline.read_threads import Fan

            self.bulk, self._fan = True, Fan(self._read, recipe.fan[0])
        self._store = None if recipe.cache is None else Store(*recipe.cache, len(source))
        self._check = None
        if checks and (recipe.echoes or recipe.cache) and not recipe.streams:
            from ladle.fetch.pipeline.randomness_check import FrozenCheck

            self._check = FrozenCheck()

    @property
    def plain(self) -> bool:
        """Whether to load a sample is just to read it."""
        checking = self._check is not None and self._check.active
        return self._prepare is None and self._store is None and not checking

    def read_rows(self, ids: list[int], rows: Sequence[int]) -> list[Any]:
        # With hundreds of threads on one GIL, every operation in this loop shows.
        desk, read, started = self._desk, self._read, perf_counter()
        samples, beacon = [], desk.beacon
        for row in rows:
            beacon[ROW] = row
            try:
                samples.append(read(ids[row]))
            except desk.caught as error:
                samples.append(desk.failed(ids[row], "the source", error))
        desk.tally.seconds["read"] += perf_counter() - started
        desk.tally.reads += len(samples)
        return samples

    def read_together(
        self, pass_index: int, position: int, ids: list[int]
    ) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
        """Return, by row, the samples found in the cache, and those read in one call.

        Rows that are in neither are to be read one by one.
        """
        found = {}
        if self._store is not None:
            cached = enumerate(map(self._cached, ids))
            found = {row: sample for row, sample in cached if sample is not MISS}
        rows = [row for row in range(len(ids)) if row not in found]
        samples = self._read_bulk(pass_index, position, [ids[row] for row in rows]) if rows else ()
        return found, dict(zip(rows, samples, strict=False))

    def load(self, pass_index: int, ids: list[int], row: int, found: Any, raw: Any) -> Any:
        """Return one prepared sample, given it as `found` in the cache, or `raw`, or neither."""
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
            self._desk.tally.warnings["frozen"] = warning
        return sample

    def _fresh(self, ids: list[int], row: int, raw: Any) -> Any:
        sample = self.read_rows(ids, (row,))[0] if raw is MISS else raw
        if type(sample) is Failure or self._prepare is None:
            return sample
        return self._desk.on_sample("prepare", ids[row], self._prepare, sample)

    def _again(self, index: int) -> Any:
        self._desk.tally.reads += 1
        sample = private_copy(self._read(index))
        return sample if self._prepare is None else self._prepare(sample)

    def _cached(self, index: int) -> Any:
        assert self._store is not None
        tally, started = self._desk.tally, perf_counter()
        sample = self._store.get(index)
        tally.cache_hits += sample is not MISS
        tally.seconds["cache"] += perf_counter() - started
        return sample

    def _keep(self, index: int, sample: Any) -> None:
        assert self._store is not None
        tally, started = self._desk.tally, perf_counter()
        if warning := self._store.put(index, sample):
            tally.warnings["cache"] = warning
        tally.seconds["cache"] += perf_counter() - started

    def _read_bulk(self, pass_index: int, position: int, ids: list[int]) -> Sequence[Any]:
        desk, before = self._desk, None
        if desk.seeds is not None:
            desk.seeds.apply(desk.seeds.keys(SAMPLE_GLOBALS, pass_index, [position])[0])
            before = desk.seeds.snapshot()
        started = perf_counter()
        try:
            samples = self._source.read_many(ids) if self._fan is None else self._fanned(ids)
        except desk.caught as error:
            # Only single reads can tell which sample is at fault.
            return [desk.failed(ids[0], "the source", error)] if len(ids) == 1 else ()
        finally:
            desk.tally.seconds["read"] += perf_counter() - started
        desk.tally.reads += len(ids)
        if desk.seeds is not None and desk.seeds.snapshot() != before:
            # These draws depend on which ids came together, and so on the workers.
            self.bulk = False
            if self._fan is not None:
                desk.tally.warnings["fan"] = (
                    "The dataset draws from a global generator, whose values threads would make "
                    "unrepeatable. So each process reads on one thread. Draw in augment instead."
                )
            return ()
        return samples

    def _fanned(self, ids: list[int]) -> list[Any]:
        assert self._fan is not None
        samples, errors = self._fan(ids)
        for row, error in errors.items():
            samples[row] = self._desk.failed(ids[row], "the source", error)
        return samples
