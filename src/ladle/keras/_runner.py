"""Runs a model on one batch: makes micro-batches, leaves out padding and resets RNN states."""

# Keras has no public names for the private ones used here.
# ruff: noqa: SLF001

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ladle import backends
from ladle._warnings import warn
from ladle.backends.rank_group import RankGroup
from ladle.batch import Batch
from ladle.keras import _parts as parts
from ladle.keras._backend import NAME, backend
from ladle.keras._building import supervised
from ladle.keras._parts import Feeder, Part
from ladle.keras._steps import CompiledSteps, Done, overrides, steps_of
from ladle.steering import agreement
from ladle.steering.rows import group_of
from ladle.training.batches import among_replicas, facts_of, host_mask, is_even, rows_of, sent_like
from ladle.training.micro import BATCH_NORM_WARNING
from ladle.training.patching import patched

NO_LANES_WARNING = (
    "The model has a stateful layer, and the loader's order has no lanes. So a row does not go on "
    "where the same row of the last batch ended, and the state is never reset. Build the loader "
    "with order=ladle.Lanes()."
)


class Trained(NamedTuple):
    """The running metrics, and for each row its loss, prediction and label, as NumPy arrays."""

    logs: Any
    losses: Any = None
    predictions: Any = None
    labels: Any = None


def epoch_logs(model: Any, last_logs: Any, group: RankGroup) -> Any:
    """Return an epoch's metrics over the loader's ranks. Keras itself would ask all processes."""
    # On torch, Keras 3.16 adds up the metrics of all processes, and 3.15 those of only this one.
    keras_adds_them = group.own is None and hasattr(model, "ddp_model")
    if NAME == "torch" and backends.ranks() > 1 and not keras_adds_them:
        from ladle.keras._torch import metrics_over

        metrics = metrics_over(model, group.process_group())
    else:
        metrics = model.get_metrics_result()
    # A custom `train_step` or `test_step` may log other things than the model's metrics.
    same = isinstance(last_logs, dict) and last_logs.keys() == metrics.keys()
    return metrics if same else last_logs


class Runner:
    """Runs a built model on the batches of one epoch of training, testing or predicting."""

    def __init__(self, model: Any, feeder: Feeder, *, training: bool, reports: bool) -> None:
        self._model, self._feeder, self._steps = model, feeder, steps_of(model)
        self._training, self._reports = training, reports
        self._own_step = overrides(model, "train_step" if training else "test_step")
        self._own_loss = self._own_step or overrides(model, "compute_loss")
        self._replicas = 1 if self._steps.replicas is None else self._steps.replicas.count
        self._warned_of_lanes = False
        if self._steps.replicas is not None:
            self._steps.replicas.check(model, training=training, stateful=bool(self._steps.states))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the model's mode. After testing or predicting, restore its recurrent states."""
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
            data = [self._feeder.data(run.data, run.draws) for run in self._dealt(micro)]
            xs = sent_like(micro, [parts.unpack(one)[0] for one in data], self._gpu)
            inputs = [(parts.placed(x),) for x in xs]
            results = self._steps.run_each(
                CompiledSteps.predict, self._filled(inputs), self._ones()
            )
            outputs += results[: len(inputs)]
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
        sums: list[list[Any]] = []  # for each replica
        counts, reports = [], []
        with ExitStack() as stack:
            if NAME == "torch" and backends.ranks() > 1:
                from ladle.keras._torch import own_metrics

                # Keras would ask all ranks after each part, and they may have unequally many.
                own_results = partial(own_metrics, self._model)
                stack.enter_context(patched(self._model, get_metrics_result=own_results))
            for micro in micros:
                runs = self._dealt(micro)
                data = [self._feeder.data(run.data, run.draws) for run in runs]
                labels = [supervised(self._model, one)[1] for one in data]
                done = self._parts(runs, data, rows, whole)
                if done[0].gradients is not None:
                    sums = self._added(sums, [one.gradients for one in done])
                    counts += [one.counts for one in done]
                if self._reports:
                    reports += [
                        (one.losses, one.outputs, own)
                        for one, own in zip(done, labels, strict=False)
                    ]
                logs = done[0].logs
                del done  # to free its gradients before the next micro-batch
        if sums:
            self._apply(sums, counts, group)
        if not self._reports:
            return Trained(logs)
        return Trained(logs, *keras.tree.map_structure(partial(_joined, len(batch)), *reports))

    def _prepare(self, batch: Batch, *, trim: bool = False) -> list[Batch]:
        """Zero the states of lanes that start a new sequence, and return the micro-batches."""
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
        if resets is None and not self._warned_of_lanes:
            self._warned_of_lanes = True
            warn(NO_LANES_WARNING)
        if resets is not None and resets.any():
            for state in states:
                where = resets.reshape(-1, *[1] * (len(state.shape) - 1))
                state.assign(ops.where(where, ops.zeros_like(state.value), state.value))
        return [batch]

    def _dealt(self, micro: Batch) -> list[Batch]:
        """Return the rows of each replica that has any."""
        return among_replicas(micro, min(self._replicas, len(micro)), self._feeder.cut)

    def _filled(self, values: list[Any]) -> list[Any]:
        """Repeat the first replica's values for replicas without rows, as some layers need rows."""
        return values + values[:1] * (self._replicas - len(values))

    @cached_property
    def _gpu(self) -> Any:
        return parts.gpu()

    def _ones(self) -> list[Any]:
        if self._steps.replicas is None:
            return []
        return [backend.placed(np.ones((), np.float32))] * self._replicas

    def _parts(self, runs: list[Batch], data: list[Any], step_rows: int, whole: bool) -> list[Done]:
        """Take the replicas' rows of one micro-batch through the model."""
        steps, even, masks = self._steps, all(map(is_even, runs)), None
        rows = [rows_of(run).real for run in runs] + [0] * (self._replicas - len(runs))
        runs, data = self._filled(runs), self._filled(data)
        if self._model._compile_loss is None:
            if any(rows) and not even:
                data = list(map(self._weighted, runs, data))
        elif not even or (self._feeder.pads and not self._own_loss):
            masks = list(map(host_mask, runs))
        placed = []
        for replica, own in enumerate(rows):
            numbers = own, step_rows / max(own, 1), own / max(sum(rows), 1)
            count, scale, share = (np.array(number, np.float32) for number in numbers)
            part = Part(
                data[replica], count, scale, share=None if steps.replicas is None else share
            )
            if masks is not None:
                weights = parts.importance(runs[replica]).astype(np.float32)
                part = part._replace(real=masks[replica], weights=weights)
            placed.append(parts.placed(sent_like(runs[replica], part, self._gpu)))
        arguments, shares = [(part,) for part in placed], [part.share for part in placed]
        options = {"training": self._training, "reports": self._reports}
        if self._own_step:
            return steps.run_each(CompiledSteps.own_step, arguments, shares, **options)
        done = steps.run_each(CompiledSteps.step, arguments, shares, whole=whole, **options)
        if masks is None:
            return done
        if any(rows):
            logs = self._metrics_without_padding(data, masks, done, shares)
        else:
            logs = self._model.get_metrics_result()
        return [done[0]._replace(logs=logs), *done[1:]]

    def _metrics_without_padding(
        self, data: list[Any], masks: list[Any], done: list[Done], shares: list[Any]
    ) -> Any:
        """Update the metrics in a separate call, so that the compiled step keeps one shape."""
        arguments = []
        for own, mask, result in zip(data, masks, done, strict=True):
            # A replica with only padding has a share of 0, so its one row is not counted.
            mask = mask if mask.any() else np.arange(len(mask)) == 0
            real, rows = parts.placed((parts.real_rows(own, mask), np.flatnonzero(mask)))
            arguments.append((real, result.outputs, result.masks, rows))
        return self._steps.run_each(CompiledSteps.metrics, arguments, shares)[0].logs

    def _added(self, sums: list[list[Any]], gradients: list[list[Any]]) -> list[list[Any]]:
        """Add each replica's gradients to its sums, on its own device."""
        replicas, added = self._steps.replicas, []
        for replica, own in enumerate(sums):
            with nullcontext() if replicas is None else replicas.device(replica):
                added.append(list(map(_add, own, gradients[replica])))
        return added or gradients

    def _weighted(self, micro: Batch, data: Any) -> Any:
        if not self._own_loss:
            raise ValueError(
                "This batch has padding or weighted rows, which add_loss alone cannot follow. "
                "Compile with a loss, or define compute_loss and use its sample_weight."
            )
        x, y, own = parts.unpack(data)
        weights = parts.importance(micro) * len(micro) / max(rows_of(micro).real, 1)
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

    def _apply(
        self, sums: list[list[Any]], counts: list[list[Any]], group: RankGroup | None
    ) -> None:
        totals = [sum(column[1:], column[0]) for column in zip(*counts, strict=True)]
        if group is not None:
            from ladle.backends._torch import sum_over_ranks

            own = [one for one in (*totals, *sums[0]) if one is not None]
            found = iter(sum_over_ranks(own, group.process_group()))
            totals = [next(found) for _ in totals]
            sums = [[None if one is None else next(found) for one in sums[0]]]
        if len(totals) > 1:
            table = np.array([list(map(float, row)) for row in (totals, *counts)])
            shares = table[1:] / np.where(table[0] == 0, 1, table[0])
            if not np.allclose(shares, shares[:, :1], atol=1e-6):
                raise ValueError(
                    f"The model's losses are means over different things, here {table[0].tolist()} "
                    "rows or unmasked tokens, so no one weight suits a part of the batch. Train on "
                    "whole batches, or join the losses into one."
                )
        self._steps.run_each(CompiledSteps.apply, [(own, totals[0]) for own in sums], self._ones())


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
