"""Ladle's `fit`, `evaluate`, `predict` and `train_on_batch`.

They replace Keras's loops, which peek at the data, prefetch it and fix the length of an epoch.
"""

# Keras has no public names for the private ones used here.
# ruff: noqa: SLF001

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import keras
from keras.src.utils.python_utils import pythonify_logs

from ladle._checks import instance, whole
from ladle.batch import Batch
from ladle.keras import _parts as parts
from ladle.keras._backend import backend
from ladle.keras._building import build, check_model, scope
from ladle.keras._parts import Feeder
from ladle.keras._reports import Reports
from ladle.keras._runner import Runner, epoch_logs
from ladle.loader import Loader
from ladle.steering.ledger.ledger import Ledger
from ladle.steering.loader_view import view_of
from ladle.training.epoch import EpochBatches
from ladle.training.evaluation import Evaluation
from ladle.training.looks import first_epoch
from ladle.training.micro import Cut

Verbose = Literal["auto", 0, 1, 2]
Function = Callable[..., Any]


class BatchResult(NamedTuple):
    """The result of `ladle.keras.train_on_batch`, as a named tuple.

    Attributes:

    - `logs`: the batch's loss and metrics, by name.
    - `losses`: a NumPy array of each row's unweighted loss, padding rows included. It is None if
      the model has no compiled loss that gives one value for each row.
    - `predictions`: the model's outputs for each row, as NumPy arrays.
    """

    logs: dict[str, float]
    losses: Any
    predictions: Any


def fit(
    model: Any,
    loader: Loader,
    *,
    epochs: int | None = None,
    validation: Loader | None = None,
    validation_freq: int = 1,
    micro_batch_size: int | None = None,
    ledger: Ledger | None = None,
    keep: Function | None = None,
    callbacks: Sequence[Any] | None = None,
    feed: Function | None = None,
    cut: Cut | None = None,
    class_weight: Mapping[int, float] | None = None,
    verbose: Verbose = "auto",
) -> Any:
    """Train a compiled Keras model from the loader's present position, and return a `History`.

    Each batch is taken when the model needs it. So a callback can change `loader.batch_size` for
    the very next batch, and `loader.state_dict()` is always the state after the last update.

    - `model`: a compiled `keras.Model`.
    - `loader`: the loader to train on.
    - `epochs`: train until `loader.epoch` reaches this number. By default, train to the end of the
      present epoch.
    - `validation`, `validation_freq`: another loader, whose epoch 0 is evaluated after every
      `validation_freq` epochs.
    - `micro_batch_size`: the most rows in one forward pass. A batch is still one update.
    - `ledger`: a `Ledger` that records each sample's loss and prediction.
    - `keep`: `f(predictions)`, which returns what the ledger is to store, or None for nothing. By
      default, the ledger stores a prediction that is one number or one vector.
    - `callbacks`: Keras callbacks. A callback may also define `on_train_samples` and
      `on_test_samples`, which are called with `(batch, losses, predictions)` after each batch.
    - `feed`: `f(data)`, which returns `(x, y)` or `(x, y, sample_weight)` if the batches have
      another form. A loader with draws needs it, and calls `f(data, draws)`.
    - `cut`: `f(data, rows)`, which returns some rows of a batch. It is needed for micro-batches
      after a `collate` of your own.
    - `class_weight`: a dict from each class to its weight in the training loss.
    - `verbose`: as in Keras: 0 is silent, 1 shows a progress bar, and 2 prints a line per epoch.
    """
    _check(model, compiled=True)
    feeder = _for(loader, Feeder(feed, micro_batch_size, cut, class_weight))
    view_of(loader).undo_look()
    epochs = loader.epoch + 1 if epochs is None else whole("epochs", epochs, 0)
    validation_freq = whole("validation_freq", validation_freq)
    if validation is not None:
        tester = _for(validation, Feeder(feed, micro_batch_size, cut), "validation")
        if validation is loader:
            raise ValueError("validation is the training loader itself. Pass loader.copy().")
        view_of(validation).undo_look()
    if 0 < epochs <= loader.epoch:
        warnings.warn(
            f"The loader has done {loader.epoch} epochs, so epochs={epochs} leaves none to run. "
            f"For that many more, pass epochs=loader.epoch + {epochs}.",
            stacklevel=2,
        )
    hooks = _callbacks(model, loader, callbacks, verbose, epochs, history=True)
    reports = Reports(ledger, keep, hooks.callbacks, "on_train_samples")
    test_reports = Reports(None, None, hooks.callbacks, "on_test_samples")
    build(model, lambda: feeder.peek(loader), training=True)

    model.stop_training = False
    _begin(model, loader, hooks)
    logs: dict[str, Any] = {}
    while loader.epoch < epochs and not model.stop_training:
        epoch = loader.epoch
        model.reset_metrics()
        set_steps(hooks, length(loader))
        hooks.on_epoch_begin(epoch)
        # A callback may have compiled the model again, to train more of its layers.
        build(model, lambda: feeder.peek(loader), training=True)
        logs = _epoch(model, loader, feeder, hooks, reports, "train")
        if validation is not None and (epoch + 1) % validation_freq == 0:
            with first_epoch(validation) as own:
                found = _test(model, own, tester, hooks, test_reports)
            logs |= {f"val_{name}": value for name, value in found.items()}
        hooks.on_epoch_end(epoch, logs)
    if logs and isinstance(model.optimizer, keras.Optimizer):
        model.optimizer.finalize_variable_values(model.trainable_weights)
    hooks.on_train_end(logs)
    return model.history


def evaluate(
    model: Any,
    loader: Loader,
    *,
    micro_batch_size: int | None = None,
    ledger: Ledger | None = None,
    keep: Function | None = None,
    callbacks: Sequence[Any] | None = None,
    feed: Function | None = None,
    cut: Cut | None = None,
    verbose: Verbose = "auto",
) -> dict[str, float]:
    """Return a dict of the model's loss and metrics over the loader's epoch 0.

    Padding rows do not count, and the loader keeps its position.

    - `model`: a compiled `keras.Model`.
    - `loader`: the loader to evaluate on.
    - `micro_batch_size`: the most rows in one forward pass.
    - `ledger`, `keep`: a `Ledger` that records each sample's loss and prediction, and a function
      that chooses what it stores of the predictions, as in `fit`.
    - `callbacks`: Keras callbacks, which may also define
      `on_test_samples(batch, losses, predictions)`.
    - `feed`, `cut`, `verbose`: as in `fit`.
    """
    _check(model, compiled=True)
    feeder = _for(loader, Feeder(feed, micro_batch_size, cut))
    with first_epoch(loader) as own:
        hooks = _callbacks(model, own, callbacks, verbose)
        reports = Reports(ledger, keep, hooks.callbacks, "on_test_samples")
        return _test(model, own, feeder, hooks, reports)


def predict(
    model: Any,
    loader: Loader,
    *,
    return_ids: bool = False,
    micro_batch_size: int | None = None,
    callbacks: Sequence[Any] | None = None,
    feed: Function | None = None,
    cut: Cut | None = None,
    verbose: Verbose = "auto",
) -> Any:
    """Return the model's outputs for the loader's next epoch, as NumPy arrays.

    Each sample comes once, in the order of the source, and padding rows are left out.

    - `model`: a `keras.Model`, which need not be compiled.
    - `loader`: the loader to read from.
    - `return_ids`: return `(ids, outputs)`. Without it, an epoch that does not hold the whole
      source gets a warning.
    - `micro_batch_size`: the most rows in one forward pass.
    - `callbacks`: Keras callbacks.
    - `feed`, `cut`, `verbose`: as in `fit`.
    """
    _check(model, compiled=False)
    feeder = _for(loader, Feeder(feed, micro_batch_size, cut))
    view_of(loader).undo_look()
    hooks, evaluation = _callbacks(model, loader, callbacks, verbose), Evaluation()
    if not all(layer.built for layer in model._flatten_layers()):
        x = parts.placed(parts.unpack(feeder.peek(loader))[0])
        with scope(model), keras.StatelessScope():
            model(x)
    runner = Runner(model, feeder, training=False, reports=False)
    model.stop_predicting = False
    hooks.on_predict_begin()
    with runner.running():
        for number, batch in _numbered(loader, hooks.on_predict_batch_begin):
            outputs = runner.predict(batch)
            evaluation.add(batch, tuple(keras.tree.flatten(outputs)))
            hooks.on_predict_batch_end(number, {"outputs": outputs})
            if model.stop_predicting:
                break
    hooks.on_predict_end()
    ids, columns, _ = evaluation.result()
    outputs = keras.tree.pack_sequence_as(outputs, list(columns))
    if return_ids:
        return ids, outputs
    if len(ids) < max(ids.max(initial=-1) + 1, len(view_of(loader).spec.source)):
        warnings.warn(
            f"This epoch held {len(ids)} of the source's samples and not all, so the predictions "
            "do not line up with it. Pass return_ids=True.",
            stacklevel=2,
        )
    return outputs


def train_on_batch(
    model: Any,
    batch: Batch,
    *,
    micro_batch_size: int | None = None,
    ledger: Ledger | None = None,
    keep: Function | None = None,
    feed: Function | None = None,
    cut: Cut | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> BatchResult:
    """Update the model once, and return a `BatchResult` of `(logs, losses, predictions)`.

    - `model`: a compiled `keras.Model`.
    - `batch`: a `Batch`, from `loader.batches()`.
    - `micro_batch_size`: the most rows in one forward pass.
    - `ledger`, `keep`: a `Ledger` that records each sample's loss and prediction, and a function
      that chooses what it stores of the predictions, as in `fit`.
    - `feed`, `cut`, `class_weight`: as in `fit`.
    """
    _check(model, compiled=True)
    if not isinstance(batch, Batch):
        raise TypeError(f"batch is a {type(batch).__name__}. Iterate over loader.batches().")
    feeder, reports = (
        Feeder(feed, micro_batch_size, cut, class_weight),
        Reports(ledger, keep, [], ""),
    )
    build(model, lambda: feeder.data(batch.data, batch.draws), training=True)
    runner = Runner(model, feeder, training=True, reports=True)
    model.reset_metrics()
    with runner.running():
        result = runner.step(batch)
    reports.send(model, batch, result)
    return BatchResult(pythonify_logs(result.logs), result.losses, result.predictions)


def length(loader: Loader) -> int | None:
    return len(loader) if view_of(loader).has_length else None


def _check(model: Any, *, compiled: bool) -> None:
    check_model(model, compiled=compiled)
    backend.check(model, compiled)


def _for(loader: Loader, feeder: Feeder, name: str = "loader") -> Feeder:
    instance(name, loader, Loader)
    return replace(feeder, pads=view_of(loader).plan.last == "pad")


def _callbacks(
    model: Any, loader: Loader, given: Any, verbose: Verbose, epochs: int = 1, history: bool = False
) -> Any:
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"verbose is {verbose!r}. Use 'auto', 0, 1 or 2.")
    given = getattr(given, "callbacks", given)
    callbacks = keras.tree.flatten(given) if given else []
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(
                f"callbacks holds {callback!r:.80}. Pass keras.callbacks.Callback objects."
            )
    return keras.callbacks.CallbackList(
        callbacks,
        add_history=history,
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=length(loader),
    )


def _begin(model: Any, loader: Loader, hooks: Any) -> None:
    """Call `on_train_begin`, and move the loader to any epoch that `BackupAndRestore` restores."""
    before, model._initial_epoch = model._initial_epoch, None
    try:
        hooks.on_train_begin()
        if (model._initial_epoch or 0) > loader.epoch:
            loader.set_epoch(model._initial_epoch)
    finally:
        model._initial_epoch = before


def _test(
    model: Any, loader: Loader, feeder: Feeder, hooks: Any, reports: Reports
) -> dict[str, Any]:
    build(model, lambda: feeder.peek(loader), training=False)
    model.stop_evaluating = False
    hooks.on_test_begin()
    model.reset_metrics()
    logs = _epoch(model, loader, feeder, hooks, reports, "test")
    hooks.on_test_end(logs)
    return logs


def _epoch(
    model: Any, loader: Loader, feeder: Feeder, hooks: Any, reports: Reports, kind: str
) -> dict[str, Any]:
    training, logs = kind == "train", {}
    runner = Runner(model, feeder, training=training, reports=reports.wanted)
    begin, end = (getattr(hooks, f"on_{kind}_batch_{edge}") for edge in ("begin", "end"))
    resized = (lambda: set_steps(hooks, length(loader))) if training else None
    with runner.running():
        for number, batch in _numbered(loader, begin, resized):
            result = runner.step(batch)
            reports.send(model, batch, result)
            end(number, logs := result.logs)
            if model.stop_training if training else model.stop_evaluating:
                break
    return dict(pythonify_logs(epoch_logs(model, logs, view_of(loader).group)))


def _numbered(
    loader: Loader, begin: Function, resized: Function | None = None
) -> Iterator[tuple[int, Batch]]:
    """Yield an epoch's batches and their numbers. Each is taken only after `begin(number)`."""
    view = view_of(loader)
    loop, number, sizing = EpochBatches(loader), view.steps_taken(), None
    while not loop.finished:
        begin(number)
        if resized is not None and sizing is not (sizing := view.plan.sizing):
            resized()
        batch = next(loop, None)
        view.mark_look(False)
        if batch is not None:
            yield number, batch
            number += 1


def set_steps(hooks: Any, steps: int | None) -> None:
    """Tell the callbacks how long this epoch is."""
    hooks.params["steps"] = steps
    for callback in hooks.callbacks:
        if isinstance(callback, keras.callbacks.ProgbarLogger):
            callback.target = steps
            if callback.progbar is not None:
                callback.progbar.target = steps
