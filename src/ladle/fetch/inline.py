"""Fetching in the caller's own thread, with no read-ahead."""

from contextlib import closing
from typing import Any

from ladle._keys import Ids
from ladle.fetch.desk import Desk
from ladle.fetch.ownership import weigh
from ladle.fetch.pipeline import Pipeline
from ladle.fetch.recipe import Recipe
from ladle.fetch.stats import Meter
from ladle.plan.plan import Plan, Step

_WEIGHED_SAMPLES = 8


def largest_sample(recipe: Recipe, meter: Meter) -> int:
    """Prepare a few evenly spread samples, and return the bytes of the largest."""
    last = len(recipe.source) - 1
    ids = sorted({last * turn // (_WEIGHED_SAMPLES - 1) for turn in range(_WEIGHED_SAMPLES)})
    with closing(Pipeline(recipe._replace(augment=None, echoes=False), 0, Desk())) as pipeline:
        pipeline.desk.tally = meter.in_loop
        return max(
            weigh(group[0]) for group in pipeline.samples(0, ids, ids, {}, group=1, one_by_one=True)
        )


class Inline:
    usable = True

    def __init__(self, recipe: Recipe, meter: Meter) -> None:
        self._gathers, self._assembles = recipe.gathers, recipe.assembles
        self._pipeline = Pipeline(recipe, 0, Desk())
        self._pipeline.desk.tally = meter.in_loop
        self._peeked: dict[tuple[int, int], Any] = {}

    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        ids, pipeline = plan.ids(step), self._pipeline
        if not self._gathers:
            listed = ids.tolist()
            return pipeline.batch(self._samples(step, listed, peek), listed, step.spans[0]), ids
        data = pipeline.gather(ids)
        return pipeline.finish(data, ids.tolist(), step.spans[0]) if self._assembles else data, ids

    def forget(self) -> None:
        self._peeked.clear()

    def close(self) -> None:
        self._pipeline.close()

    def _samples(self, step: Step, ids: list[int], peek: bool) -> list[Any]:
        """Read the step's samples. Those that were peeked at are kept for their batch."""
        samples: list[Any] = []
        for pass_index, positions in step.spans:
            keys = [(pass_index, position) for position in positions if peek or self._peeked]
            known = {row: self._peeked[key] for row, key in enumerate(keys) if key in self._peeked}
            own = ids[len(samples) :][: len(positions)]
            read = next(self._pipeline.samples(pass_index, positions, own, known))
            samples += read
            if peek:
                self._peeked.update(zip(keys, read, strict=True))
        if self._peeked and not peek:
            last = (step.spans[-1].pass_index, step.spans[-1].positions[-1])
            self._peeked = {key: sample for key, sample in self._peeked.items() if key > last}
        return samples
