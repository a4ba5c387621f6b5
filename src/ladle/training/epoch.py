"""An epoch's batches, for a trainer that must know the last one when it gets it."""

from collections.abc import Iterator
from typing import Any, Self

from ladle.batch import Batch
from ladle.fetch.iterators import BatchIterator
from ladle.loader import Loader
from ladle.steering.loader_view import view_of


def batches_for(loader: Loader, device: Any) -> Iterator[Batch]:
    """Return `loader.batches()`. If a trainer's torch `device` is a GPU, they arrive there."""
    batches = loader.batches()
    if device is not None and isinstance(batches, BatchIterator):
        batches.send_to(device)
    return batches


class EpochBatches:
    """Iterates as `loader.batches()` does. `finished` is true once the last batch is taken."""

    def __init__(self, loader: Loader, device: Any = None) -> None:
        self._batches, self._view = batches_for(loader, device), view_of(loader)
        self.finished = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        try:
            batch = next(self._batches)
        except StopIteration:
            self.finished = True
            raise
        self.finished = self._view.plan.epoch != batch.epoch
        return batch
