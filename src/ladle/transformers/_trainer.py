"""A `Trainer` that takes loaders in place of datasets."""

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.ledger.ledger import Ledger
from ladle.steering.loader_view import view_of
from ladle.training.accumulation_groups import AccumulationGroups
from ladle.training.batches import (
    facts_of,
    rows_of,
)
from ladle.training.patching import patched
from ladle.transformers._evaluation import EvaluationFeed
from ladle.transformers._inputs import Inputs, as_inputs
from ladle.transformers._ranks import follow_accelerator
from ladle.transformers._run import STATE, Run

_IGNORED = -100


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Transformers' `Trainer`, for which any dataset may be a `ladle.Loader`.

        ladle.transformers.Trainer(model, args, train_dataset=loader).train()

    The loader decides the batches, their size and each rank's part, and its place is saved in each
    checkpoint. All other arguments are the parent's.

    Args:
        row_losses: `f(outputs, inputs)` returns one loss a row, or `(losses, predictions)`, in
            place of the model's own loss. The ledger and importance weights need it.
        ledger: records what `row_losses` returns in training, and is saved with checkpoints.
    """

    def __init__(
        self,
        *arguments: Any,
        row_losses: Callable[[Any, dict[str, Any]], Any] | None = None,
        ledger: Ledger | None = None,
        **options: Any,
    ) -> None:
        if row_losses is not None and not callable(row_losses):
            raise TypeError(f"row_losses is {row_losses!r:.80}. Pass a function(outputs, inputs).")
        if ledger is not None and row_losses is None:
            raise ValueError(
                "A ledger needs each row's loss, and a model returns only their mean. Pass "
                "row_losses=lambda outputs, inputs: ..."
            )
        super().__init__(*arguments, **options)
        if row_losses is not None and self.compute_loss_func is not None:
            raise ValueError("Both row_losses and compute_loss_func were given. Keep one.")
        loader = self.train_dataset
        if ledger is not None and not isinstance(loader, Loader):
            raise TypeError(
                "A ledger needs the ids of the rows. Pass train_dataset=ladle.Loader(...)."
            )
        if isinstance(loader, Loader) and self.args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size cannot change a loader. Turn it off, and set "
                "loader.batch_size."
            )
        collates = not isinstance(loader, Loader) or view_of(loader).spec.collate is not None
        if options.get("data_collator") is not None and not collates:
            warnings.warn(
                "data_collator is not applied to a loader. Pass it as Loader(..., collate=...).",
                stacklevel=2,
            )
        self._row_losses, self._ledger = row_losses, ledger
        self._follow = _Follow(self)
        # First, so that the default flow sees the right `max_steps`.
        self.callback_handler.callbacks.insert(0, self._follow)

    def _validate_args(self) -> None:
        # The parent is about to measure the loader, which fixes its shard.
        evaluated = self.eval_dataset
        evaluated = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
        for loader in (self.train_dataset, *evaluated):
            if isinstance(loader, Loader):
                self._sharded(loader)
        super()._validate_args()

    def get_train_dataloader(self) -> Any:
        self._follow.run = None
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        groups = AccumulationGroups(self._sharded(self.train_dataset), self._ledger)
        self._follow.run = Run(groups, self.args)
        return self._follow.run

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if isinstance(given, Loader):
            return self._feed(given)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._feed(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, (Run, EvaluationFeed)):
            plan = view_of(dataloader.loader).next_plan()
            return (
                plan.timeline.samples
                if plan.one_pass_epochs
                else len(dataloader) * plan.global_size()
            )
        return super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            return int(self.train_dataset.global_batch_size) * args.gradient_accumulation_steps
        return super().get_total_train_batch_size(args)

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        self._checkpoint = options.get("resume_from_checkpoint")
        try:
            return super()._inner_training_loop(*arguments, **options)
        finally:
            self._follow.group.clear()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(run := dataloader, Run):
            return super().set_initial_training_values(args, dataloader)
        folder = None if self._checkpoint is None else Path(self._checkpoint)
        saved = None if folder is None else folder / "trainer_state.json"
        state = transformers.TrainerState.load_from_json(saved) if saved else None
        if folder is None or (args.ignore_data_skip and not (folder / STATE).exists()):
            run.loader.set_epoch(int(state.epoch or 0) if state else 0)
        else:
            run.load(folder)
        epochs, *between, steps = super().set_initial_training_values(args, run)
        if args.max_steps > 0:
            # How many epochs those steps will take depends on sizes to come.
            epochs = sys.maxsize
        else:
            steps = (state.global_step if state else 0) + run.steps_left()
        run.planned = run.planned or steps
        return epochs, *between, run.planned

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        trained = super()._init_training_state(*arguments, **options)
        if self._follow.run is None:
            return trained
        self._follow.run.recount(self.state)
        return self._follow.run.loader.epoch, 0

    def _run_epoch(self, **options: Any) -> Any:
        if self._follow.run is not None:
            # As good as endless: the epoch ends when `get_batch_samples` finds nothing.
            steps = 2**40
            options["num_update_steps_per_epoch"] = steps
            options["steps_in_epoch"] = steps * self.args.gradient_accumulation_steps
            self._follow.run.groups.begin()
        return super()._run_epoch(**options)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if (run := self._follow.run) is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        run.recount(self.state)
        run.groups.take(num_batches if self.state.global_step < self.state.max_steps else 0)
        members = [(self._inputs(batch), share) for batch, share in run.groups.queue]
        run.groups.queue.clear()
        self._follow.group = deque((inputs.batch, share) for inputs, share in members)
        self.control.should_epoch_stop = not members
        counted = [_counted(inputs) for inputs, _ in members]
        items = self._get_num_items_in_batch(counted, device)
        return [inputs.arguments for inputs, _ in members], items

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if not self._follow.group:
            return super().training_step(model, inputs, *arguments, **options)
        batch, share = self._follow.group[0]
        if rows_of(batch).importance is not None and self._row_losses is None:
            raise ValueError(
                "The loader's order gives the rows unequal weights, which the model's mean loss "
                "cannot follow. Pass row_losses=lambda outputs, inputs: ... to the Trainer."
            )
        # A mean loss is divided by this. One that counts tokens over the step is left alone.
        divisor = 1 / (batch.weight * share) if batch.weight else math.inf
        scaled = self.loss_is_scaled_for_ga if batch.weight else False
        with patched(
            self,
            current_gradient_accumulation_steps=divisor,
            loss_is_scaled_for_ga=self._row_losses is not None or scaled,
        ):
            return super().training_step(model, inputs, *arguments, **options)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._row_losses is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**inputs)
        returned = self._row_losses(outputs, inputs)
        losses, predictions = returned if isinstance(returned, tuple) else (returned, None)
        batch, share = self._follow.group[0] if self._follow.group and model.training else (None, 0)
        shape = tuple(getattr(losses, "shape", ()))
        if len(shape) != 1 or (batch is not None and shape != (len(batch),)):
            raise ValueError(
                f"row_losses returned a {type(losses).__name__} of shape {shape}. Return one loss "
                "for each row: reduce over the other axes, and not over the rows."
            )
        if batch is None:
            loss = losses.mean()
            loss = loss / self.current_gradient_accumulation_steps if model.training else loss
        else:
            if self._ledger is not None:
                self._ledger.record(batch, losses, predictions)
            losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
            loss = (losses * losses.new_tensor(batch.loss_weights * share)).sum()
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(feed := dataloader, EvaluationFeed):
            return super().evaluation_loop(dataloader, *arguments, **options)
        step, count = feed.watching(self.prediction_step), self._get_num_items_in_batch

        def own_items(*arguments: Any) -> Any:
            # The parent divides by this, as if it had summed the count over all processes.
            items = count(*arguments)
            return None if items is None else items * self.get_tp_size()

        with (
            patched(self, prediction_step=step, gather_function=feed.gather),
            patched(self, _get_num_items_in_batch=own_items),
            # So that each rank's loss is a mean over its own rows, by which it is then weighed.
            patched(self.args, average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(feed, *arguments, **options)
        output = output._replace(num_samples=feed.samples)
        return feed.in_order(output) if self.args.eval_do_concat_batches else output

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._follow.run is not None:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            self._follow.run.save(folder, writes=self.args.should_save)
        super()._save_checkpoint(model, trial)

    def _feed(self, loader: Loader) -> EvaluationFeed:
        own = loader.copy() if loader is self.train_dataset else loader
        return EvaluationFeed(self._sharded(own), self.accelerator, self._inputs)

    def _sharded(self, loader: Loader) -> Loader:
        follow_accelerator(loader, self.accelerator, self.model)
        return loader

    def _inputs(self, batch: Batch) -> Inputs:
        if not self.args.remove_unused_columns:
            return as_inputs(batch, None)
        self._set_signature_columns_if_needed()
        # A collator may add what the model takes as `**kwargs`.
        return as_inputs(batch, None if facts_of(batch).custom_collate else self._signature_columns)


class _Follow(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the Trainer's state in line with the loader.

    Attributes:
        run: the present call of `train`, if it is on a loader.
        group: what is left of the present optimiser step, with each batch's share of it.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.run: Run | None = None
        self.group: deque[tuple[Batch, float]] = deque()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, scheduler = self.run, self._trainer.lr_scheduler
        if run is None or not self._trainer._created_lr_scheduler:  # noqa: SLF001
            return
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.lr_lambdas = list(map(run.paced, scheduler.lr_lambdas))

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.group:
            self.group.popleft()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.group.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (run := self.run) is not None:
            run.groups.stepped()
            run.recount(state)
            state.epoch = run.epochs_done()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self.run
        if run is not None and not run.groups.over and not control.should_training_stop:
            # A callback has ended the epoch.
            run.groups.stepped()
            run.loader.set_epoch(run.groups.view.plan.epoch + 1)


def _counted(inputs: Inputs) -> dict[str, Any]:
    """Return the inputs as their labels are to be counted: those of a padding row, not at all."""
    if inputs.real:
        return inputs.arguments
    names = inputs.arguments.keys() & {"labels", "shift_labels"}
    return {name: torch.full(inputs.arguments[name].shape, _IGNORED) for name in names}
