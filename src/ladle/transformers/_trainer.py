"""A `Trainer` that takes loaders in place of datasets."""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers

from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.ledger.ledger import Ledger
from ladle.steering.loader_view import view_of
from ladle.training.accumulation_groups import AccumulationGroups
from ladle.training.batches import facts_of
from ladle.training.patching import patched
from ladle.transformers._evaluation import EvaluationFeed, TokenMean
from ladle.transformers._heads import TokenHead
from ladle.transformers._inputs import Inputs, as_inputs
from ladle.transformers._objective import PASS_ROW_LOSSES, Objective
from ladle.transformers._packed import is_packed, keep_apart, parameters_of
from ladle.transformers._ranks import follow_accelerator, forget_evaluation
from ladle.transformers._run import STATE, Run


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Transformers' `Trainer`, in which any dataset may be a `ladle.Loader`.

    ```py
    ladle.transformers.Trainer(model, args, train_dataset=loader).train()
    ```

    The loader decides the batches, their size and each rank's rows, and its state is saved in each
    checkpoint. A batch must be a dict of the model's arguments.

    - `*arguments`, `**options`: those of `transformers.Trainer`. `train_dataset` and `eval_dataset`
      may be loaders, and so may the datasets given to `evaluate` and `predict`.
    - `row_losses`: `f(outputs, inputs)`, which replaces the model's own loss. It returns one loss
      for each row, or `(losses, predictions)`. If there is a ledger and `f` only repeats a language
      model's own token losses, its values are recorded and the loss stays the mean over tokens.
    - `ledger`: a `Ledger` that records each row's training loss, and is saved in checkpoints. It
      needs `row_losses`, unless the model is one of Transformers' language models or classifiers.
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
        super().__init__(*arguments, **options)
        self._objective = Objective(self, row_losses, ledger)
        if ledger is not None and row_losses is None and self._objective.head is None:
            raise ValueError(
                f"A ledger needs each row's loss, and a {type(self._objective.model).__name__} "
                f"returns only their mean. {PASS_ROW_LOSSES}"
            )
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
        self._ledger, self._follow = ledger, _Follow(self, self._objective)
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
        if self.is_in_train and self._follow.run is not None:
            return self._follow.run  # for a callback that looks at the batches
        self._follow.run = None
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        forget_evaluation(self)
        groups = AccumulationGroups(self._sharded(self.train_dataset), self._ledger)
        groups.device = self.args.device
        self._follow.run = Run(groups, self.args, self._inputs)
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
        self._checkpoint, self._follow.run = options.get("resume_from_checkpoint"), None
        try:
            return super()._inner_training_loop(*arguments, **options)
        finally:
            self._objective.step.clear()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(run := dataloader, Run):
            return super().set_initial_training_values(args, dataloader)
        folder = None if self._checkpoint is None else Path(self._checkpoint)
        saved = None if folder is None else folder / "trainer_state.json"
        state = transformers.TrainerState.load_from_json(saved) if saved else None
        if folder is None or (args.ignore_data_skip and not (folder / STATE).exists()):
            run.groups.view.undo_look()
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
            # Practically endless. The epoch ends when `get_batch_samples` finds no more batches.
            steps = 2**40
            options["num_update_steps_per_epoch"] = steps
            batches = steps * self.args.gradient_accumulation_steps
            options["steps_in_epoch"] = _EpochLength(batches, self._objective)
            self._follow.run.groups.begin()
        return super()._run_epoch(**options)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if (run := self._follow.run) is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        run.recount(self.state)
        run.groups.take(num_batches if self.state.global_step < self.state.max_steps else 0)
        members = [(self._inputs(batch), share) for batch, share in run.groups.queue]
        run.groups.queue.clear()
        self._objective.begin_step(members)
        self.control.should_epoch_stop = not members
        with self._counting():
            items = self._get_num_items_in_batch([inputs.counted for inputs, _ in members], device)
        return [inputs.arguments for inputs, _ in members], items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not self._objective.step:
            return super().training_step(model, inputs, num_items_in_batch)
        with self._objective.training(num_items_in_batch):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        result = self._objective.loss(super().compute_loss, model, inputs, num_items_in_batch)
        return result if return_outputs else result[0]

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(feed := dataloader, EvaluationFeed):
            return super().evaluation_loop(dataloader, *arguments)
        mean = TokenMean(self._objective, finite_only=self.args.logging_nan_inf_filter)
        step, count = feed.watching(self.prediction_step, mean), self._get_num_items_in_batch

        def own_items(*arguments: Any) -> Any:
            # The parent would divide by these sizes, as if it had summed the count over all
            # processes, and older releases round the result down.
            with patched(self, get_tp_size=lambda: 1, get_cp_size=lambda: 1):
                items = count(*arguments)
            return None if items is None else items / self.get_cp_size()

        with (
            patched(self, prediction_step=step, gather_function=feed.gather),
            patched(self, _get_num_items_in_batch=own_items),
            # So that each rank's loss is a mean over its own batch, by which it is then weighed.
            patched(self.args, average_tokens_across_devices=False),
            self._counting(),
        ):
            output = super().evaluation_loop(feed, *arguments)
        if (loss := mean.over_ranks()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        output = output._replace(num_samples=feed.samples)
        return feed.in_order(output) if self.args.eval_do_concat_batches else output

    def _counting(self) -> AbstractContextManager[None]:
        """Tell the parent whether this model shifts its labels, which it misjudges for some."""
        head = self._objective.head
        return (
            patched(self, _loss_shifts_labels=head.shifts)
            if isinstance(head, TokenHead)
            else nullcontext()
        )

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
        model, columns = self._objective.model, None
        # A collator may add what the model takes as `**kwargs`.
        if self.args.remove_unused_columns and not facts_of(batch).custom_collate:
            self._set_signature_columns_if_needed()
            columns = self._signature_columns
            if is_packed(batch.data) and parameters_of(type(model))[1]:
                columns = [*columns, "position_ids"]
        inputs = as_inputs(batch, columns)
        keep_apart(inputs.arguments, is_packed(batch.data), model, self)
        return inputs


class _EpochLength(int):
    """A number of batches that compares equal to any count at the last batch of an optimiser step.

    Before release 5.27, the parent updates the weights after a short group of batches only if its
    count of batches equals the epoch's length. Steering can change that length at any step.
    """

    _objective: Objective

    def __new__(cls, batches: int, objective: Objective) -> "_EpochLength":
        length = super().__new__(cls, batches)
        length._objective = objective
        return length

    def __eq__(self, other: object) -> bool:
        return len(self._objective.step) == 1

    __hash__ = int.__hash__


class _Follow(transformers.TrainerCallback):  # type: ignore[misc]
    """A callback that keeps the Trainer's state in line with the loader.

    Attributes:

    - `run`: the present call of `train`, or None if that is not on a loader.
    """

    def __init__(self, trainer: Trainer, objective: Objective) -> None:
        self._trainer, self._objective = trainer, objective
        self.run: Run | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, scheduler = self.run, self._trainer.lr_scheduler
        if run is None or not self._trainer._created_lr_scheduler:  # noqa: SLF001
            return
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.lr_lambdas = list(map(run.paced, scheduler.lr_lambdas))

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._objective.step:
            self._objective.step.popleft()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._objective.step.clear()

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
