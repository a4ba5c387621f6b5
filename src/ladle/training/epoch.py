"""An epoch's batches, for a trainer that must know the last one when it gets it."""

from typing import Self

from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.loader_view import view_of


class EpochBatches:
    """Iterates as `loader.batches()` does. `finished` is true once the last batch is taken."""

    def __init__(self, loader: Loader) -> None:
        self._batches, self._view = loader.batches(), view_of(loader)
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
