"""Times torch's `DataLoader` on the loader's work, as a dataset and a `collate_fn`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ladle.fetch.copying import private_copy
from ladle.fetch.samples.collate import collate
from ladle.fetch.samples.spec import PipelineSpec
from ladle.plan.plan import Plan
from ladle.profiling import timing
from ladle.sources.reader import Reader


def load() -> Any:
    """Import the backend, or return None if torch is not installed."""
    return import_module("ladle.backends._torch_loader") if find_spec("torch") else None


def worker_counts(processes: int) -> list[int]:
    # Elsewhere, forking is not safe.
    return [processes, 0] if sys.platform == "linux" else [0]


def rate(
    backend: Any, spec: PipelineSpec, plan: Plan, workers: int, seconds: float, timeout: float
) -> tuple[float, float]:
    dataset = _Dataset(spec, backend.default_collate)
    batches = backend.batches(dataset, _ids(plan), dataset.collate, workers, timeout)
    with dataset.closing, closing(batches):
        return timing.steady_rate(lambda: next(batches)[0], seconds)


def _ids(plan: Plan) -> Iterator[list[int]]:
    return (step.ids().tolist() for step in plan.upcoming() if step is not None)


class _Dataset:
    """A loader's source and callbacks, wrapped as a torch dataset."""

    def __init__(self, spec: PipelineSpec, default_collate: Any) -> None:
        self._spec, self._collate = spec, spec.collate or default_collate
        self._rng = np.random.default_rng(spec.seed)
        self._source: Reader | None = None
        self.closing = ExitStack()

    def __getitems__(self, ids: list[int]) -> list[Any]:
        spec = self._spec
        if self._source is None:
            self._source = spec.source.open(0, self.closing)
        source = self._source
        samples = list(
            source.read_many(ids) if source.traits.bulk else map(source.read_function(), ids)
        )
        if spec.prepare or spec.augment or spec.collate:
            # A callback may write to what it is given, which may be a view of the user's arrays.
            samples = list(map(private_copy, samples))
        if spec.prepare is not None:
            samples = list(map(spec.prepare, samples))
        if spec.augment is not None:
            samples = [spec.augment(sample, self._rng) for sample in samples]
        return samples

    def collate(self, samples: list[Any]) -> tuple[int, Any]:
        transform = self._spec.batch_transform
        if transform is None:
            return len(samples), self._collate(samples)
        # It was written for Ladle's batches, which hold arrays and not tensors.
        data = (
            self._spec.collate(samples)
            if self._spec.collate
            else collate(samples, range(len(samples)))
        )
        return len(samples), transform(data, self._rng)
