"""Runs `Normalize` on each crop while writing it into its batch, which saves a copy."""

from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.fetch.pipeline.context import WorkerContext
from ladle.fetch.pipeline.images.normalize import FLOAT, scaling_of
from ladle.fetch.samples.columnar import (
    ColumnarSamples,
    Layout,
    Part,
    Slab,
    Unwritten,
    join,
    tabulate,
    written,
)
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.on_error import filled, with_repair
from ladle.sources.formats.images.fields import lone_value, with_lone_value, with_values

_STAGE = "batch_transform"


class RowWriter:
    """Replaces collation and the `batch_transform` when the pipeline's spec `normalizes_rows`.

    `Normalize` treats each row on its own and draws no random numbers, so the batches are the same.
    They need no assembly task, and several workers can fill one batch.
    """

    def __init__(self, normalize: Any, context: WorkerContext) -> None:
        self._scaling, self._context = scaling_of(normalize), context

    def table(
        self, groups: Iterator[list[Any]], ids: list[int], layout: Layout | None, slab: Slab
    ) -> ColumnarSamples | list[Any]:
        """Like `tabulate`, but normalise each sample as it is written."""
        remaining = iter(ids)
        deferred = ([self._deferred(one, next(remaining)) for one in group] for group in groups)
        return tabulate(deferred, len(ids), layout, slab, unwritten=True)

    def batch(self, samples: list[Any], ids: Sequence[int]) -> Any:
        """Make the normalised batch of `ids`, as `Pipeline.batch` would."""
        samples, repair = filled(samples, ids)
        own = list(repair.ids if repair else ids)
        rows = self.table(iter([samples]), own, None, [])
        return with_repair(join([Part(rows, 0, len(own))], own, [], private=False), repair)

    def _deferred(self, sample: Any, index: int) -> Any:
        """Return a sample whose pictures are `Unwritten`, or a failure."""
        if type(sample) is Failure:
            if sample.substitute is None:
                return sample
            substitute = self._deferred(sample.substitute, index)
            if type(substitute) is Failure:
                return substitute
            return sample.tolerated(sample.handling, sample.substitute_id, written(substitute))
        try:
            if type(pixels := lone_value(sample)) is np.ndarray:
                return with_lone_value(sample, self._unwritten(pixels[None]))
            pictures = self._scaling.pictures(sample, is_row=True).items()
            return with_values(sample, {place: self._unwritten(rows) for place, rows in pictures})
        except self._context.caught as error:
            # Report it as a failure of the batch, which `on_error` never skips.
            return Failure.of_batch([index], _STAGE, error, inline=self._context.inline)

    def _unwritten(self, rows: NDArray[Any]) -> Unwritten:
        return Unwritten(FLOAT, self._scaling.shape(rows)[1:], partial(self._write, rows))

    def _write(self, rows: NDArray[Any], out: NDArray[Any]) -> None:
        started = perf_counter()
        self._scaling.write(rows, out[None])
        self._context.counters.seconds[_STAGE] += perf_counter() - started
