"""Fetching in the caller's own thread, with no read-ahead."""

from time import perf_counter
from typing import Any

from ladle._keys import Ids
from ladle.fetch.collate import collate
from ladle.fetch.ownership import private_copy
from ladle.fetch.pipeline import Pipeline, Recipe
from ladle.fetch.stats import Meter
from ladle.plan.plan import Plan, Step


class Inline:
    usable = True

    def __init__(self, recipe: Recipe, meter: Meter) -> None:
        self._recipe = recipe
        self._pipeline = Pipeline(recipe, worker=0)
        self._pipeline.tally = meter.in_loop
        self._peeked: dict[tuple[int, int], Any] = {}

    def fetch(self, plan: Plan, step: Step, peek: bool = False) -> tuple[Any, Ids]:
        ids = plan.ids(step)
        if not self._recipe.gathers:
            return self._assemble(step, ids.tolist(), peek), ids
        data = self._pipeline.gather(ids)
        if self._recipe.per_batch:
            data = self._pipeline.finish(data, ids.tolist(), step.spans[0])
        return data, ids

    def _assemble(self, step: Step, ids: list[int], peek: bool) -> Any:
        recipe, pipeline = self._recipe, self._pipeline
        samples = self._samples(step, ids, peek)
        started = perf_counter()
        if len(samples) < step.width:
            samples = [samples[row % len(samples)] for row in range(step.width)]
        rows = list(map(private_copy, samples)) if recipe.collate else collate(samples, ids)
        pipeline.tally.seconds["collate"] += perf_counter() - started
        return pipeline.finish(rows, ids, step.spans[0])

    def forget(self) -> None:
        self._peeked.clear()

    def close(self) -> None:
        self._pipeline.close()

    def _samples(self, step: Step, ids: list[int], peek: bool) -> list[Any]:
        """Read the step's samples. Those that were peeked at are kept for their batch."""
        samples: list[Any] = []
        for span in step.spans:
            keys = []
            if peek or self._peeked:
                keys = [(span.pass_index, position) for position in span.positions]
            known = {row: self._peeked[key] for row, key in enumerate(keys) if key in self._peeked}
            start = len(samples)
            samples += next(self._pipeline.samples(span, ids[start:][: len(span.positions)], known))
            if peek:
                self._peeked.update(zip(keys, samples[start:], strict=True))
        if self._peeked and not peek:
            last = (step.spans[-1].pass_index, step.spans[-1].positions[-1])
            self._peeked = {key: sample for key, sample in self._peeked.items() if key > last}
        return samples
