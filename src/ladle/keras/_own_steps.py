"""Checks and corrections for Keras's own loops, which mishandle padding and unequal replicas."""

# Keras has no public names for the private ones used here.
# ruff: noqa: SLF001

from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask

from ladle.batch import Batch
from ladle.training.batches import rows_of

_ROW_MEANS, _SUMS = {"mean", "sum_over_batch_size"}, {"sum", "none", None}


def is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in model._flatten_layers())


def has_fixed_rows(model: Any) -> bool:
    """Tell whether the model takes only batches of one number of rows."""
    # A `Sequential` may have its inputs from the first batch that it saw.
    inputs = None if isinstance(model, keras.Sequential) else getattr(model, "inputs", None)
    return is_stateful(model) or any(tuple(one.shape[:1]) != (None,) for one in inputs or ())


def has_norms(model: Any) -> bool:
    return any(isinstance(one, keras.layers.BatchNormalization) for one in model._flatten_layers())


def only_sums(model: Any) -> bool:
    reductions = _reductions(model)
    return bool(reductions) and reductions <= _SUMS


def differs_on_replicas(model: Any) -> str | None:
    """Return a warning if `train_step` on replicas cannot give the update of one device."""
    strategy = getattr(model, "_distribute_strategy", None)
    if strategy is None or strategy.num_replicas_in_sync == 1:
        return None
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    clips = ("clipnorm", "global_clipnorm", "clipvalue")
    masks = map(get_keras_mask, getattr(model, "outputs", None) or [])
    if any(getattr(optimizer, name, None) for name in clips):
        cause = "clips the gradient"
    elif any(mask is not None for mask in masks):
        cause = "takes the mean over unmasked tokens"
    elif not (_reductions(model) <= _ROW_MEANS or only_sums(model)):
        cause = "reduces the losses"
    else:
        return None
    return (
        f"The model's own fit {cause} on each replica apart, so its updates differ from those on "
        "one device. Under MirroredStrategy, ladle.keras.fit gives those."
    )


def check_one_worker(strategy: Any) -> None:
    """Refuse a strategy under which Keras's own `fit` and `evaluate` fail obscurely."""
    if strategy is not None and strategy.extended._in_multi_worker_mode():
        raise ValueError(
            f"Keras's own fit and evaluate cannot run under {type(strategy).__name__}, whatever "
            "the data. Use ladle.keras.fit under MirroredStrategy, or write a loop of your own "
            "over ladle.tensorflow.dataset(loader, strategy=strategy)."
        )


def check_divides(batch: Batch) -> None:
    """Refuse a batch that Keras's own loops on JAX cannot divide among this process's devices."""
    distribution = keras.distribution.distribution()
    if distribution is None or distribution.num_processes > 1:
        return
    mesh = distribution.device_mesh
    devices = mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)]
    if len(batch) % devices:
        raise ValueError(
            f"Step {batch.step} has {len(batch)} rows, which the model's own loops cannot divide "
            f"among {devices} devices. Use ladle.keras.fit, evaluate or predict, which take any "
            f"number. Or give the loader a multiple of {devices} as its size, and last='drop'."
        )


class LoggedLoss:
    """Takes the weights of unequal replicas out of the training loss that Keras logs.

    The gradient needs a replica's rows weighted by its share of the batch. Keras weighs the logged
    loss by that share itself, so there the weights would count twice.
    """

    def __init__(self) -> None:
        self._owed: list[tuple[Any, ...]] = []

    def expect(self, model: Any, runs: list[Batch], factors: list[float]) -> None:
        """Record each replica's loss totals, before a step on `runs` weighted by `factors`."""
        even = all(rows_of(run).real == len(run) == len(runs[0]) for run in runs)
        if (even and abs(factors[0] - 1) < 1e-9) or not _reductions(model) <= _ROW_MEANS:
            return
        by_replica, tracker = (
            model.distribute_strategy.experimental_local_results,
            model._loss_tracker,
        )
        regularized = (one for one in model.trainable_weights if one.regularizer is not None)
        penalty = sum(float(keras.ops.sum(one.regularizer(one))) for one in regularized)
        sums = by_replica(tracker.total.value), by_replica(tracker.count.value)
        self._owed = [
            (total, count, float(total), float(count), len(run), rows_of(run).real, factor, penalty)
            for total, count, run, factor in zip(*sums, runs, factors, strict=False)
        ]

    def correct(self) -> None:
        """After that step, change the totals to what its real rows would have added unweighted."""
        owed, self._owed = self._owed, []
        for total, count, old_total, old_count, rows, real, factor, penalty in owed:
            # The step may not have run, or a `train_step` of the user's may not track the loss.
            if rows and float(count) == old_count + rows:
                losses = (float(total) - old_total - rows * penalty) / factor
                total.assign(old_total + losses + real * penalty)
                count.assign(old_count + real)


def _reductions(model: Any) -> set[str | None]:
    losses = getattr(model._compile_loss, "_flat_losses", None) or []
    return {one.loss.reduction for one in losses}
