"""What Lightning iterates over.

Lightning measures a loader once, ends each epoch at that count, and validates only there. So a
feed corrects the count as it goes. Anyone else who iterates over a feed gets the batches of a copy
of its loader, and so moves nothing.
"""

# Lightning has no public way to do what this module does.
# ruff: noqa: SLF001

import math
from collections.abc import Callable, Iterator
from typing import Any

from ladle import backends
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.loader_view import view_of
from ladle.torch._trainer_ranks import follow_trainer
from ladle.training.accumulation_groups import AccumulationGroups
from ladle.training.callers import lightning_is_fetching
from ladle.training.looks import batches_of_a_copy, rewind


def follow_strategy(loader: Loader, trainer: Any) -> None:
    """Shard a loader as the trainer's strategy would a `DistributedSampler`."""
    # Before there is a process group, a strategy may refuse to answer.
    if backends.ranks() > 1 and (sampler := trainer.distributed_sampler_kwargs):
        device = trainer.strategy.root_device
        follow_trainer(loader, sampler["rank"], sampler["num_replicas"], device)


class _Feed:
    def __init__(self, loader: Loader, trainer: Any) -> None:
        if trainer is not None:
            follow_strategy(loader, trainer)
        self.loader, self.trainer = loader, trainer

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def _check_trainer(self) -> None:
        if self.trainer is None:
            raise ValueError(
                "This came from a DataModule that has no Trainer. Pass the DataModule itself, as "
                "in trainer.fit(model, datamodule)."
            )

    def _converted(self, batch: Batch) -> Batch:
        # Lightning moves a batch to the device, but does not look inside to set the precision.
        batch = batch.to("torch")
        if self.trainer is None:
            return batch
        convert = self.trainer.precision_plugin.convert_input
        batch.data, batch.draws = convert((batch.data, batch.draws))
        return batch


class TrainingFeed(_Feed):
    """Goes by Lightning's own count of batches, since `iter` is called too often or not at all.

    Attributes:
        first: the index in its epoch of the batch that began the present group.
        factor: turns Lightning's equal division of the present group into one by rows.
    """

    def __init__(
        self, groups: AccumulationGroups, trainer: Any, attach: Callable[..., None]
    ) -> None:
        super().__init__(groups.loader, trainer)
        self._attach = attach
        self.groups, self.first, self.factor = groups, 0, 1.0

    def __iter__(self) -> Iterator[Batch]:
        if not lightning_is_fetching():
            return map(self._converted, batches_of_a_copy(self.loader))
        if self.trainer is None:
            # An error from here would be hidden by one of Lightning's own. `__next__` raises it.
            return self
        if (fetcher := self.trainer.fit_loop._data_fetcher) is not None:
            # It would read ahead in a stream to find the last batch, which the loader knows.
            fetcher.prefetch_batches = 0
        # Only now, since a feed that was made for a look must not take the place of this one.
        if isinstance(owner := self.trainer.datamodule, FeedOwner):
            owner._feed = self
        return self

    def __next__(self) -> Batch:
        self._check_trainer()
        groups, size = self.groups, self.trainer.accumulate_grad_batches
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        if progress.is_last_batch:
            raise StopIteration
        done = progress.current.ready
        if not done:
            # Again, since the `Tuner` replaces all callbacks by one, which must stay the first.
            self._attach(self.trainer, 1)
            groups.begin()
        if not groups.queue:
            self.first = done
            groups.take(int(min(size - done % size, max(1, self.length(done) - done))))
            if not groups.queue:
                raise StopIteration
        taken = done + len(groups.queue)
        self.announce(taken if groups.over else max(taken, self.length(taken)))
        batch, share = groups.queue.popleft()
        self.factor = size * share
        return self._converted(batch)

    def length(self, taken: int) -> int | float:
        """Return the batches that Lightning is to run in this epoch."""
        return _limited(taken + self.groups.left(), self.trainer.limit_train_batches)

    def announce(self, length: int | float) -> None:
        trainer = self.trainer
        trainer.fit_loop.max_batches = length
        trainer.fit_loop._data_fetcher.length = None if length == math.inf else length
        interval = trainer.val_check_interval
        if isinstance(interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = _limited(length, interval)

    # Without these two, Lightning warns that it cannot resume. It would not load the state at the
    # end of an epoch, so the data module keeps it.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class FeedOwner:
    """The parent of `DataModule`, by which the callback finds its loaders and its latest feed."""

    _feed: TrainingFeed | None = None

    def _all_loaders(self) -> list[Loader]:
        raise NotImplementedError


def loaders_of(data_module: object) -> list[Loader]:
    return data_module._all_loaders() if isinstance(data_module, FeedOwner) else []


def feed_of(data_module: object) -> TrainingFeed | None:
    return data_module._feed if isinstance(data_module, FeedOwner) else None


class EvaluationFeed(_Feed):
    """Gives the loader's first epoch each time, whatever a sanity check or a limit left of it."""

    def __init__(self, loader: Loader, trainer: Any, index: int) -> None:
        super().__init__(loader, trainer)
        self._index = index

    def __iter__(self) -> Iterator[Batch]:
        if not lightning_is_fetching():
            return map(self._converted, batches_of_a_copy(self.loader, from_the_start=True))
        return self._batches()

    def _batches(self) -> Iterator[Batch]:
        self._check_trainer()
        rewind(self.loader)
        batches, view, sizing = self.loader.batches(), view_of(self.loader), None
        while True:
            if view.plan.sizing is not sizing and view.plan.epoch == 0:
                sizing = view.plan.sizing
                self._announce()
            if (batch := next(batches, None)) is None:
                return
            yield self._converted(batch)

    def _announce(self) -> None:
        trainer, loop = self.trainer, self.trainer._active_loop
        if loop is None or trainer.sanity_checking or not view_of(self.loader).has_length:
            return
        limit = getattr(trainer, f"limit_{trainer.state.stage.dataloader_prefix}_batches")
        # In place, since the running iterator holds the same list.
        loop.max_batches[self._index] = _limited(len(self), limit)
        if loop._data_fetcher is not None and loop._data_fetcher.length is not None:
            loop._data_fetcher.length = sum(loop.max_batches)


def _limited(length: int | float, limit: int | float) -> int | float:
    """Apply one of Lightning's limits: an int is a count, and a float a share."""
    if isinstance(limit, int):
        return min(length, limit)
    return length if length == math.inf else max(1, int(length * limit))
