"""Runs `RandomCrop` on several samples: it first chooses every crop, and then decodes them all.

The kernel decodes the crops in one call, so threads seldom have to pass the GIL to one another.
"""

from time import perf_counter
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle.fetch.copying import private_copy
from ladle.fetch.pipeline.context import ROW, WorkerContext
from ladle.fetch.pipeline.images.random_crop import beginning_of
from ladle.fetch.samples.failure import Failure
from ladle.sources.formats.images import jpeg
from ladle.sources.formats.images.crops import EncodedImage, PendingCrop
from ladle.sources.formats.images.fields import lone_value

# The most file bytes for one kernel call. That takes about 10 ms, so a timeout can still name the
# right sample.
_BYTES_AT_ONCE = 2**20


class CropGroup:
    """The crops of some consecutive rows of a task. Call `begin` for each, and then `finish`."""

    def __init__(self, crop: Any, context: WorkerContext) -> None:
        self._begin, self._context = beginning_of(crop), context
        self._pending: list[tuple[PendingCrop, int, int]] = []  # with the id and the row

    def begin(self, sample: Any, index: int, rng: np.random.Generator, row: int) -> Any:
        """Return the augmented sample, or a `Failure`. `finish` fills in any pending pixels."""
        started, pending = perf_counter(), list[PendingCrop]()
        try:
            is_shared = type(lone_value(sample)) is not EncodedImage
            sample = self._begin(private_copy(sample) if is_shared else sample, rng, pending)
        except self._context.caught as error:
            return self._failed(index, error)
        self._pending += [(crop, index, row) for crop in pending]
        self._context.counters.seconds["augment"] += perf_counter() - started
        return sample

    def finish(self, samples: list[Any], first_row: int) -> None:
        """Decode the pending crops. Replace each sample that cannot be decoded with a `Failure`."""
        context, started = self._context, perf_counter()
        for some in self._runs():
            context.heartbeat[ROW] = some[0][2]
            done = jpeg.run(crop.task for crop, _, _ in some)
            for (crop, index, row), is_done in zip(some, done, strict=True):
                if not is_done:
                    context.heartbeat[ROW] = row
                    try:
                        crop.fill_slowly()
                    except context.caught as error:
                        samples[row - first_row] = self._failed(index, error)
        context.counters.seconds["augment"] += perf_counter() - started

    def _runs(self) -> list[list[tuple[PendingCrop, int, int]]]:
        runs: list[list[tuple[PendingCrop, int, int]]] = []
        room = 0
        for entry in self._pending:
            size = len(entry[0].image.data)
            if size > room:
                runs.append([])
                room = _BYTES_AT_ONCE
            runs[-1].append(entry)
            room -= size
        return runs

    def _failed(self, index: int, error: BaseException) -> Failure:
        if not isinstance(error, FormatError):
            return self._context.failed(index, "augment", error)
        # The crop decoded the image on the source's behalf, so report damage as the source's error.
        if error.path is None:
            error.args = (f"Sample {index} cannot be decoded. {error}",)
        return self._context.failed(index, "the source", error)
