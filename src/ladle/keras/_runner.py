"""Takes a model through one batch: in parts, without its padding, and with its lanes reset."""

# Keras has no public way to do what this module does.
# ruff: noqa: SLF001

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.src.trainers.trainer import BaseTrainer

from ladle import backends
from ladle.backends.rank_group import RankGroup
from ladle.batch import Batch
from ladle.keras import _parts as parts
from ladle.keras._backend import NAME, backend
from ladle.keras._parts import Feeder, Part
from ladle.keras._steps import CompiledSteps, Done, overrides, steps_of
from ladle.steering import agreement
from ladle.steering.rows import group_of
from ladle.training.batches import (
    facts_of,
    host_mask,
    is_even,
    rows_of,
)
from ladle.training.micro import BATCH_NORM_WARNING
from ladle.training.patching import patched


class Trained(NamedTuple):
    """The running metrics, and for each row its loss, prediction and label, as NumPy arrays."""

    logs: Any
    losses: Any = None
    predictions: Any = None
    labels: Any = None


def check_model(model: Any, *, compiled: bool) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is a {type(model).__name__}. Pass a keras.Model.")
    if compiled and not model.compiled:
        raise ValueError("The model has no loss and no optimiser. Call model.compile(...) first.")


def build(model: Any, data: Any, *, training: bool) -> None:
    """Make the variables of the model, its losses, metrics and optimiser. `data()` is a batch."""
    # On TensorFlow such a model need not even have a `call`, and is built by its first trace.
    lazy = NAME == "tensorflow" and overrides(model, "train_step" if training else "test_step")
    if lazy or not any(model._get_unbuilt_components()):
        return
    model._symbolic_build(data_batch=parts.placed(_supervised(model, data())))


def epoch_logs(model: Any, last_logs: Any, group: RankGroup) -> Any:
    """Return an epoch's metrics over the loader's ranks. Keras itself would ask all processes."""
    if NAME != "torch" or group.own is None:
        return model._get_metrics_result_or_logs(last_logs)
    from ladle.keras._torch import metrics_over

    with patched(model, get_metrics_result=partial(metrics_over, model, group.process_group())):
        return model._get_metrics_result_or_logs(last_logs)


class Runner:
    """A built model, for one epoch of training, testing or predicting."""

    def __init__(self, model: Any, feeder: Feeder, *, training: bool, reports: bool) -> None:
        self._model, self._feeder, self._steps = model, feeder, steps_of(model)
        self._training, self._reports = training, reports
        self._own_step = overrides(model, "train_step" if training else "test_step")
        self._own_loss = self._own_step or overrides(model, "compute_loss")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the model up. After all but training, its recurrent states are put back."""
        states = [] if self._training else self._steps.states
        before = list(map(ops.convert_to_numpy, states))
        try:
            with backend.mode(self._model, self._training):
                yield
        finally:
            for state, value in zip(states, before, strict=True):
                state.assign(value)

    def predict(self, batch: Batch) -> Any:
        """Return the outputs for one batch, as NumPy arrays."""
        outputs = []
        for micro in self._prepare(batch):
            x = parts.unpack(self._feeder.data(micro.data, micro.draws))[0]
            outputs.append(self._steps.run(CompiledSteps.predict, parts.placed(x)))
        return keras.tree.map_structure(partial(_joined, 0), *outputs)

    def step(self, batch: Batch) -> Trained:
        """Train or test on one batch."""
        micros = self._prepare(batch, trim=self._own_loss or self._model._compile_loss is None)
        ranks, signature = group_of(batch), facts_of(batch).signature
        group = ranks if NAME == "torch" and ranks.size > 1 else None
        whole, rows = len(micros) == 1 and group is None, rows_of(batch).real
        if self._training and not whole:
            self._before_accumulating(len(micros), group)
        if group is not None:
            rows = round(agreement.exchange(signature, [rows], group.gather_numbers).sum())
        elif signature and ranks.size > 1:
            raise ValueError(
                f"This loader is sharded over several processes, which on {NAME} only the model's "
                "own loops keep in step. Pass ladle.keras.data_and_steps(...) to those."
            )
        sums: list[Any] = []
        counts, reports = [], []
        with ExitStack() as stack:
            if NAME == "torch" and backends.ranks() > 1:
                # Keras would ask all ranks after each part, and they may have unequally many.
                own_results = partial(BaseTrainer.get_metrics_result, self._model)
                stack.enter_context(patched(self._model, get_metrics_result=own_results))
            for micro in micros:
                data = self._feeder.data(micro.data, micro.draws)
                labels = _supervised(self._model, data)[1]
                done = self._part(micro, data, rows, whole)
                if done.gradients is not None:
                    sums = list(map(_add, sums, done.gradients)) if sums else done.gradients
                    counts.append(done.counts)
                if self._reports:
                    reports.append((done.losses, done.outputs, labels))
                logs = done.logs
                del done  # lest its gradients live through the next part
        if sums:
            self._apply(sums, counts, group)
        if not self._reports:
            return Trained(logs)
        return Trained(logs, *keras.tree.map_structure(partial(_joined, len(batch)), *reports))

    def _prepare(self, batch: Batch, *, trim: bool = False) -> list[Batch]:
        """Reset the lanes that begin anew, and cut the batch."""
        states, size = self._steps.states, self._feeder.size
        if not states:
            if trim and rows_of(batch).real < len(batch):
                # A loss of the model's own may know nothing of weights.
                last = np.flatnonzero(host_mask(batch)).max(initial=0)
                batch = self._feeder.split(batch, int(last) + 1)[0]
            return self._feeder.split(batch, size)
        lanes = states[0].shape[0]
        if len(batch) != lanes or (size is not None and size < lanes):
            raise ValueError(
                f"A stateful layer keeps {lanes} lanes, and cannot take a batch of {len(batch)} "
                f"rows with micro_batch_size={size}. Use Loader(source, {lanes}, "
                "order=ladle.Lanes()), and no micro-batches."
            )
        resets = rows_of(batch).resets
        if resets is not None and resets.any():
            for state in states:
                where = resets.reshape(-1, *[1] * (len(state.shape) - 1))
                state.assign(ops.where(where, ops.zeros_like(state.value), state.value))
        return [batch]

    def _part(self, micro: Batch, data: Any, step_rows: int, whole: bool) -> Done:
        steps, rows, mask = self._steps, rows_of(micro).real, None
        part = Part(data, *(np.array(n, np.float32) for n in (rows, step_rows / max(rows, 1))))
        if self._model._compile_loss is None:
            if rows and not is_even(micro):
                part = part._replace(data=self._weighted(micro, data))
        elif not is_even(micro) or (self._feeder.pads and not self._own_loss):
            mask = host_mask(micro)
            part = part._replace(real=mask, weights=parts.importance(micro).astype(np.float32))
        part, options = parts.placed(part), {"training": self._training, "reports": self._reports}
        if self._own_step:
            return steps.run(CompiledSteps.own_step, part, **options)
        done = steps.run(CompiledSteps.step, part, whole=whole, **options)
        if mask is None:
            return done
        if not rows:
            return done._replace(logs=self._model.get_metrics_result())
        # On their own, so that the step keeps one shape, and yet no metric sees the padding.
        real = parts.placed((parts.real_rows(data, mask), np.flatnonzero(mask)))
        logs = steps.run(CompiledSteps.metrics, real[0], done.outputs, done.masks, real[1])
        return done._replace(logs=logs)

    def _weighted(self, micro: Batch, data: Any) -> Any:
        if not self._own_loss:
            raise ValueError(
                "This batch has padding or weighted rows, which add_loss alone cannot follow. "
                "Compile with a loss, or define compute_loss and use its sample_weight."
            )
        x, y, own = parts.unpack(data)
        weights = parts.importance(micro) * len(micro) / rows_of(micro).real
        return x, y, parts.with_sample_weight((x, None, own), weights)[2]

    def _before_accumulating(self, count: int, group: RankGroup | None) -> None:
        steps = self._steps
        if self._own_step:
            raise ValueError(
                "This model's own train_step updates the weights at each call, so its gradients "
                "cannot be added over micro-batches or ranks. Override compute_loss instead."
            )
        if steps.norms and count > 1:
            steps.norms = False
            warnings.warn(BATCH_NORM_WARNING, stacklevel=4)
        if group is not None and steps.shared_over != group:
            from ladle.keras._torch import broadcast

            broadcast(self._model.weights, group.process_group())
            steps.shared_over = group

    def _apply(self, sums: list[Any], counts: list[list[Any]], group: RankGroup | None) -> None:
        totals = [sum(column[1:], column[0]) for column in zip(*counts, strict=True)]
        if group is not None:
            from ladle.backends._torch import sum_over_ranks

            own = [one for one in (*totals, *sums) if one is not None]
            found = iter(sum_over_ranks(own, group.process_group()))
            totals = [next(found) for _ in totals]
            sums = [None if one is None else next(found) for one in sums]
        if len(totals) > 1:
            table = np.array([list(map(float, row)) for row in (totals, *counts)])
            shares = table[1:] / np.where(table[0] == 0, 1, table[0])
            if not np.allclose(shares, shares[:, :1], atol=1e-6):
                raise ValueError(
                    f"The model's losses are means over different things, here {table[0].tolist()} "
                    "rows or unmasked tokens, so no one weight suits a part of the batch. Train on "
                    "whole batches, or join the losses into one."
                )
        self._steps.run(CompiledSteps.apply, sums, totals[0])


def _supervised(model: Any, data: Any) -> tuple[Any, Any, Any]:
    if (
        isinstance(data, dict)
        and model._compile_loss is not None
        and not any(overrides(model, name) for name in ("train_step", "compute_loss"))
    ):
        raise ValueError(
            f"A batch is a dict of {list(data)}, which gives the loss no targets. Pass "
            "feed=lambda data: (inputs, targets)."
        )
    return parts.unpack(data)


def _add(total: Any, gradient: Any) -> Any:
    return gradient if total is None else total if gradient is None else total + gradient


def _joined(rows: int, *pieces: Any) -> Any:
    """Join the parts of a column on the host, with zeros for padding that the model never saw."""
    if pieces[0] is None:
        return None
    arrays = [backends.to_host(backend.detached(piece)) for piece in pieces]
    if not arrays[0].ndim:
        return arrays[0]
    if missing := max(0, rows - sum(map(len, arrays))):
        arrays.append(np.zeros((missing, *arrays[0].shape[1:]), arrays[0].dtype))
    return np.concatenate(arrays)
