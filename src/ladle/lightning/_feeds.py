"""Feeds: the iterables that Lightning takes for data loaders.

Lightning measures a data loader once, ends each epoch at that length, and validates only there. So
a feed corrects the length whenever the batch size changes. Any other code that iterates over a
feed gets the batches of a copy, and does not move the loader.
"""

# Lightning has no public names for the private ones used here.
# ruff: noqa: SLF001

import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden

from ladle import backends
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.loader_view import view_of
from ladle.torch._trainer_ranks import follow_trainer
from ladle.training.accumulation_groups import AccumulationGroups
from ladle.training.callers import lightning_is_fetching
from ladle.training.epoch import batches_for
from ladle.training.looks import batches_of_a_copy, rewind


def follow_strategy(loader: Loader, trainer: Any) -> None:
    """Shard a loader as the trainer's strategy would a `DistributedSampler`."""
    # Before there is a process group, a strategy may refuse to answer.
    if backends.ranks() > 1 and (sampler := trainer.distributed_sampler_kwargs):
        device = trainer.strategy.root_device
        follow_trainer(loader, sampler["rank"], sampler["num_replicas"], device)


class _Feed:
    """Shards a loader for a trainer, and converts its batches to the trainer's precision."""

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

    def _device(self) -> Any:
        """Return the device to copy batches to ahead, or None if a hook wants them on the host."""
        owners = self.trainer.lightning_module, self.trainer.datamodule
        hooks = "on_before_batch_transfer", "transfer_batch_to_device"
        if any(is_overridden(hook, owner) for hook in hooks for owner in owners):
            return None
        return self.trainer.strategy.root_device

    def _converted(self, batch: Batch) -> Batch:
        # Lightning moves a batch to the device, but does not look inside to set the precision.
        batch = batch.to("torch")
        if self.trainer is None:
            return batch
        convert = self.trainer.precision_plugin.convert_input
        batch.data, batch.draws = convert((batch.data, batch.draws))
        return batch


class TrainingFeed(_Feed):
    """The training batches, taken from the loader one optimiser step at a time.

    The feed finds the start of an epoch from Lightning's count of batches. It cannot rely on
    `iter`, which Lightning calls twice for some epochs and not at all for others.

    Attributes:

    - `first`: the index within the epoch of the present optimiser step's first batch.
    - `factor`: scales the present batch's gradient to its share of the step's rows. Lightning
      alone would weigh the step's batches equally.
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
            # Lightning would read ahead in a stream to find the last batch. The feed tells it.
            fetcher.prefetch_batches = 0
        self.groups.device = self._device()
        # Not in the constructor, or a feed that the user made to look at would replace this one.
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
        """Tell Lightning the epoch's length, and move any validation that depends on it."""
        trainer = self.trainer
        trainer.fit_loop.max_batches = length
        trainer.fit_loop._data_fetcher.length = None if length == math.inf else length
        interval = trainer.val_check_interval
        if isinstance(interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = _limited(length, interval)

    # Without these two methods, Lightning warns that it cannot resume. The data module keeps the
    # real state, because Lightning does not load a feed's state that was saved at an epoch's end.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class FeedOwner:
    """The base of `DataModule`. The callback reaches its loaders and its latest feed through it."""

    _feed: TrainingFeed | None = None

    def _all_loaders(self) -> list[Loader]:
        raise NotImplementedError


def loaders_of(data_module: object) -> list[Loader]:
    return data_module._all_loaders() if isinstance(data_module, FeedOwner) else []


def feed_of(data_module: object) -> TrainingFeed | None:
    return data_module._feed if isinstance(data_module, FeedOwner) else None


class EvaluationFeed(_Feed):
    """Yields the loader's epoch 0 from its start, even if the last run stopped halfway."""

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
        batches = batches_for(self.loader, self._device())
        view, sizing = view_of(self.loader), None
        while True:
            if view.plan.sizing is not sizing and view.plan.epoch == 0:
                sizing = view.plan.sizing
                self._announce()
            if (batch := next(batches, None)) is None:
                return
            yield self._converted(batch)

    def _announce(self) -> None:
        trainer = self.trainer
        if not (trainer.evaluating or trainer.predicting) or not view_of(self.loader).has_length:
            return
        if trainer.state.fn == "fit":
            loop = trainer.fit_loop.epoch_loop.val_loop
        else:
            loop = getattr(trainer, f"{trainer.state.fn.value}_loop")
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
