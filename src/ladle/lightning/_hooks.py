"""The callback that a `DataModule` adds to its trainer."""

# Lightning has no public names for the private ones used here.
# ruff: noqa: SLF001

import math
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback

from ladle.batch import Batch
from ladle.lightning._feeds import TrainingFeed, feed_of, follow_strategy, loaders_of
from ladle.lightning._progress import settle
from ladle.steering.loader_view import view_of
from ladle.training.batches import facts_of


class Hooks(Callback):  # type: ignore[misc]
    """Keeps Lightning's counters, gradients and checkpoints in line with the loaders.

    The callback has no state, and does nothing while the trainer runs on other data loaders.
    """

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Before the module's hooks, which may measure a loader and so fix its shard.
        for loader in loaders_of(trainer.datamodule):
            follow_strategy(loader, trainer)
            view_of(loader).undo_look()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        loop = trainer.fit_loop.epoch_loop
        if (feed := _feed(trainer)) and loop.restarting:
            done = loop.batch_progress.current.ready
            feed.announce(done if loop.batch_progress.is_last_batch else feed.length(done))
            # Restore the loggers' step. Lightning will add one if a validation is due here.
            stepped = loop.batch_progress.total.ready
            stepped = trainer.global_step if module.automatic_optimization else stepped
            passes = loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
            loop._batches_that_stepped = stepped - passes

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if feed := _feed(trainer):
            feed.announce(feed.length(0))

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        feed = _feed(trainer)
        if feed and not trainer.strategy.handles_gradient_accumulation:
            factor = feed.factor
            if not math.isclose(factor, 1):
                loss.register_hook(lambda gradient: gradient * factor)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if not (feed := _feed(trainer)):
            return
        groups = feed.groups
        if groups.ledger is not None and isinstance(outputs, Mapping) and "losses" in outputs:
            predictions, correct = outputs.get("predictions"), outputs.get("correct")
            groups.ledger.record(batch, outputs["losses"], predictions, correct=correct)
        if not groups.queue:
            groups.stepped()
        self._close_epoch(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._close_epoch(trainer)

    def _close_epoch(self, trainer: Any) -> None:
        """End the loader's epoch if a limit ended Lightning's early, so checkpoints show it."""
        if (feed := _feed(trainer)) and trainer.is_last_batch:
            feed.groups.begin()

    def _weigh_logs(self, trainer: Any, module: Any, batch: Any, *indices: int) -> None:
        """Tell `self.log` the rows of the step, by which it averages over an epoch."""
        if isinstance(batch, Batch):
            trainer._results.batch_size = round(trainer.world_size / facts_of(batch).row_weight)

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _weigh_logs

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        feed = feed_of(trainer.datamodule)
        if feed is not None and feed.trainer is trainer:
            back_to = feed.first if feed.groups.unstepped else None
            settle(checkpoint["loops"]["fit_loop"], back_to, validating=trainer.validating)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        name = type(trainer.datamodule).__qualname__
        in_use = trainer.fit_loop._data_source.instance is trainer.datamodule
        if trainer.state.fn == "fit" and in_use and name not in checkpoint:
            warnings.warn(
                f"The checkpoint holds no state of a {name}, so the training loader is not "
                "restored. To resume exactly, use the class of data module that saved it.",
                stacklevel=2,
            )


def attach(trainer: Any, place: int) -> None:
    others = trainer.callbacks
    if not any(isinstance(callback, Hooks) for callback in others):
        trainer.callbacks = [*others[:place], Hooks(), *others[place:]]


def _feed(trainer: Any) -> TrainingFeed | None:
    feed = trainer.train_dataloader
    return feed if isinstance(feed, TrainingFeed) else None
