"""Gradient accumulation in TensorFlow: one graph, which loops over the micro-batches."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from ladle import _trees, backends
from ladle.batch import Batch
from ladle.steering.noise_scale import NoiseScale
from ladle.tensorflow._graphs import Graphs, present, refill
from ladle.training import micro
from ladle.training.accumulation import (
    Accumulated,
    Accumulation,
    AllReduce,
    Reduction,
    Size,
    Sums,
    kept,
)
from ladle.training.batches import (
    facts_of,
    host_weights,
)
from ladle.training.micro import MicroBatch


def accumulate(
    model: Any,
    batch: Batch | MicroBatch,
    loss_fn: Callable[..., Any],
    micro_batch_size: Size,
    *,
    reduction: Reduction,
    args: tuple[Any, ...] = (),
    cut: micro.Cut | None = None,
    loss_scale: Any = None,
    noise_scale: NoiseScale | None = None,
    all_reduce: AllReduce | Literal[False] | None = None,
) -> Accumulated:
    """Compute the gradient of a whole batch, a few rows at a time, and return an `Accumulated`.

    It wraps `loss_fn` in `tf.function` itself, and traces it once for all batch sizes. The
    result's `gradients` line up with `model.trainable_variables`.

    - `model`: a Keras model, a `tf.Module`, or anything else with `trainable_variables`.
    - `batch`: a `Batch` from `loader.batches()`. Inside your own `tf.function`, pass the result of
      `traceable(batch)`.
    - `loss_fn`: called as `loss_fn(model, micro, *args)` for each `MicroBatch`. It returns the
      loss, optionally followed by outputs with one entry for each row.
    - `micro_batch_size`: the most rows in one pass. `"auto"` starts with the whole batch, and
      halves the size whenever memory runs out.
    - `reduction`: what `loss_fn` returns. `"none"` is one loss for each row. `"mean"` and `"sum"`
      are one number. `"tokens"` is `(losses, weights)`, with one of each for every token.
    - `args`: a tuple of further arguments for `loss_fn`. Pass values that change as tensors, since
      each new Python value causes a new trace.
    - `cut`: a function `cut(data, rows)` that selects rows of the data, needed after a custom
      `collate`. `rows` is a slice whose bounds are tensors.
    - `loss_scale`: for float16, a number or a function such as `optimizer.scale_loss`. The
      gradients come back scaled.
    - `noise_scale`: a `NoiseScale`, which is given this step's gradient norms.
    - `all_reduce`: a function that sums a list of tensors over the ranks, or `False` to keep this
      rank's own gradients. By default Ladle sums over the process group, if there is one.
    """
    if not hasattr(model, "trainable_variables"):
        raise TypeError(
            f"model is a {type(model).__name__}, which has no trainable_variables. Pass a Keras "
            "model, or a tf.Module that holds your variables."
        )
    options = reduction, args, cut, loss_scale, noise_scale, all_reduce
    step = _TensorFlow(model, batch, loss_fn, micro_batch_size, *options)
    return step.traced() if isinstance(batch, MicroBatch) else step()


def traceable(batch: Batch) -> MicroBatch:
    """Return a batch as a `MicroBatch` of tensors, which your own `tf.function` can take.

    Inside that function, pass it to `accumulate` in place of the batch.

    - `batch`: a `Batch` from `loader.batches()`.
    """
    if facts_of(batch).flat_draws:
        raise ValueError(
            "The draws of this batch come from a custom collate, and a tuple cannot say how to cut "
            "them. Call accumulate outside your tf.function, with the Batch itself."
        )
    return micro.from_batch(batch, host_weights(batch), _tensor)


def _tensor(column: Any) -> Any:
    if not tf.is_tensor(column) and backends.is_tensor(column):
        column = backends.to_host(column)
    return tf.convert_to_tensor(column) if isinstance(column, (np.ndarray, list)) else column


def _widen(values: Any) -> Any:
    return tf.cast(values, tf.float32) if values.dtype.size < 4 else values


def _like(values: Any, other: Any) -> Any:
    if values.shape.rank == other.shape.rank:
        # Lengths are unknown while tracing. This fails where a product would broadcast.
        values = tf.reshape(values, tf.shape(other))
    return tf.cast(values, other.dtype)


_OPS = micro.Ops(
    widen=_widen,
    like=_like,
    where=lambda chosen, values, other: tf.where(chosen, values, tf.cast(other, values.dtype)),
    sum=tf.reduce_sum,
)


# Only the loss function needs AutoGraph. On these helpers it would just slow the tracing.
_select = tf.autograph.experimental.do_not_convert(micro.select)
_weigh = tf.autograph.experimental.do_not_convert(micro.weigh)


@partial(tf.function, autograph=False)
def _square(gradients: list[Any]) -> Any:
    return tf.add_n([tf.cast(tf.reduce_sum(each**2), tf.float64) for each in present(gradients)])


@partial(tf.function, autograph=False)
def _divide(gradients: list[Any], loss: Any, count: Any) -> Any:
    share = 1 / _OPS.where(count != 0, count, 1)
    divided = [None if each is None else each * tf.cast(share, each.dtype) for each in gradients]
    return divided, loss * share, share


def _check_rows(data: Any, rows: Any) -> None:
    message = "A column's first axis is not the rows of its batch. Pass cut=lambda data, rows: ..."
    for column in tf.nest.flatten(data):
        if isinstance(column, tf.Tensor):
            tf.debugging.assert_equal(tf.shape(column)[0], rows, message)


class _TensorFlow(Accumulation):
    """One call of `accumulate`, run as a graph with a `tf.while_loop` over the micro-batches."""

    # True if the data cannot be cut. Such a batch is accepted only if it fits in one micro-batch.
    uncut = False

    def traced(self) -> Accumulated:
        """Run the step on a `traceable` batch, as part of the caller's graph."""
        if self.auto or self.noise_scale is not None:
            raise ValueError(
                "micro_batch_size='auto' and noise_scale need Python between steps. Call "
                "accumulate outside your tf.function, with the Batch itself."
            )
        by_process_group = backends.ranks() > 1 and self.all_reduce is None and not _replica()
        if by_process_group and not tf.executing_eagerly():
            raise ValueError(
                "A graph cannot use the process group. Call accumulate outside your tf.function, "
                "or within strategy.run, or pass all_reduce=."
            )
        weights, size, reduction = self.batch.loss_weights, self.size, self.reduction
        if self.cut is None:
            _check_rows(self.batch.data, tf.size(weights))
        if reduction in micro.SCALARS:
            bounds = tf.numpy_function(
                lambda known: np.array(micro.bounds(known, size, reduction), np.int32),
                [weights],
                tf.int32,
            )
        else:
            rows = tf.size(weights)
            bounds = tf.concat([tf.range(0, rows, size), [rows]], 0)
        if weights.shape[0] is None or weights.shape[0] > size:
            self.warn_of_batch_norm()
        self.scale = self.factor(lambda: tf.ones(()))
        bounds = tf.ensure_shape(bounds, [None])
        return self.finish(self.sums(self.batch, bounds, self.args, self.scale))

    def prepare(self) -> None:
        if tf.inside_function() or _replica() is not None:
            raise TypeError(
                "A Batch cannot enter a tf.function or a replica, where it would become a "
                "constant. Pass ladle.tensorflow.traceable(batch) in its place."
            )
        self.variables = list(self.model.trainable_variables)
        self.scale = self.factor(lambda: tf.ones(()))

    def run(self) -> Sums:
        batch = self.batch
        data, others = _trees.map_columns(_tensor, (batch.data, micro.extras(batch)))
        scale = None if self.loss_scale is None else tf.cast(self.scale, tf.float64)
        args = tf.nest.map_structure(_tensor, self.args)
        by_row = tf.convert_to_tensor(self.weights), tf.constant(self.bounds), others
        # A custom layout's row axis is unknown, so `Graphs` frees it when a second size arrives.
        self.uncut = self.cut is None and not self.is_cut() and not _can_cut(batch)
        plain, custom = (
            (None, data) if self.uncut or facts_of(batch).custom_collate else (data, None)
        )
        functions = [getattr(each, "__self__", each) for each in (self.loss_fn, self.cut) if each]
        graphs = kept(Graphs, self.model, self.code, *functions)
        settings = self.reduction, self.noise_scale is None, self.uncut, *map(id, self.variables)
        sums: Sums = graphs(self.from_parts, (plain, *by_row), (custom, args, scale), settings)
        self.note_new_function(graphs.traced)
        return sums

    def from_parts(self, by_row: Any, others: Any) -> Sums:
        """Rebuild the batch inside the graph from few tensors, since each argument costs time."""
        (plain, weights, bounds, extras), (custom, args, scale) = by_row, others
        data, rows = custom if plain is None else plain, tf.range(tf.size(weights, tf.int64))
        return self.sums(
            MicroBatch(data, weights != 0, weights, rows, *extras), bounds, args, scale
        )

    def sums(self, whole: MicroBatch, bounds: Any, args: Any, scale: Any) -> Sums:
        if self.reduction in micro.SCALARS:
            whole = whole._replace(mask=tf.ones_like(whole.mask))

        def differentiate(turn: Any) -> Any:
            rows = slice(bounds[turn], bounds[turn + 1])
            part = whole if self.uncut else _select(whole, rows, self.cut, self.flat)
            with tf.GradientTape() as tape:
                returned = self.loss_fn(self.model, part, *args)
                weighed = _weigh(_OPS, self.reduction, returned, part.loss_weights)
            seed = weighed.seed
            seed = seed if self.loss_scale is None else seed * tf.cast(scale, seed.dtype)
            # Only now, since the first call may have built the model.
            self.variables = list(self.model.trainable_variables)
            found = tape.gradient(weighed.target, self.variables, seed)
            gradients = [None if g is None else _widen(tf.convert_to_tensor(g)) for g in found]
            return gradients, (weighed.losses, weighed.weights, weighed.outputs)

        def step(turn: Any, totals: Any, columns: Any) -> Any:
            new, by_row = map(present, differentiate(turn))
            return (
                turn + 1,
                [total + value for total, value in zip(totals, new, strict=True)],
                [column.write(turn, part) for column, part in zip(columns, by_row, strict=True)],
            )

        # Run the first micro-batch before the loop. It builds the model, and fixes the dtypes.
        first, by_row = differentiate(0)
        count = tf.size(bounds) - 1
        columns = [_column(count, part) for part in present(by_row)]
        with tf.control_dependencies(present(first)):
            # Otherwise the first two micro-batches would run at once, in twice the memory.
            second = tf.minimum(count, 1)
        _, totals, columns = tf.while_loop(
            lambda turn, *_: turn < count,
            step,
            (second, present(first), columns),
            parallel_iterations=1,
        )
        losses, weights, outputs = refill(by_row, [column.concat() for column in columns])
        square = None if self.noise_scale is None else _square(first)
        loss, tokens = micro.totals(_OPS, losses, weights)
        return Sums(refill(first, totals), loss, tokens, square, [(losses, outputs)])

    def reducer(self) -> AllReduce | None:
        replica = _replica()
        if self.all_reduce is None and replica is not None:
            # Under a strategy, it is the optimiser that sums the gradients.
            return lambda tensors: [*tensors[:-1], replica.all_reduce("SUM", tensors[-1])]
        reduce = super().reducer()
        if reduce is None:
            return None
        return lambda tensors: refill(tensors, map(tf.convert_to_tensor, reduce(present(tensors))))

    def sum_if_agreed(self, tensors: list[Any]) -> list[Any]:
        # A traceable batch carries no rank signature, so the ranks cannot be compared.
        if isinstance(self.batch, MicroBatch):
            return self.sum_over_ranks(tensors)
        return super().sum_if_agreed(tensors)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def batch_norms(self) -> list[bool]:
        layers = getattr(self.model, "submodules", ())
        if hasattr(self.model, "_flatten_layers"):
            layers = self.model._flatten_layers()  # noqa: SLF001
        return [
            getattr(layer, "trainable", True)
            for layer in layers
            if any("BatchNorm" in kind.__name__ for kind in type(layer).__mro__)
        ]

    def stack(self, values: list[Any], like: Any) -> Any:
        return tf.stack([tf.cast(value, like.dtype) for value in values])

    def square(self, gradients: list[Any]) -> Any:
        return _square(gradients)

    def divide(self, gradients: list[Any], loss: Any, count: Any) -> tuple[list[Any], Any, Any]:
        gradients, loss, share = _divide(gradients, loss, count)
        return gradients, loss, share

    def deliver(self, gradients: list[Any]) -> Any:
        return [
            each if each is None or each.dtype == variable.dtype else tf.cast(each, variable.dtype)
            for each, variable in zip(gradients, self.variables, strict=True)
        ]

    def joiner(self) -> Callable[[list[Any]], Any]:
        return itemgetter(0)


def _can_cut(batch: Batch) -> bool:
    try:
        micro.check_columns(batch)
    except (TypeError, ValueError):
        return False
    return True


def _replica() -> Any:
    """Return the context of this replica, if it is one of several."""
    replica = tf.distribute.get_replica_context()
    return replica if replica is not None and replica.num_replicas_in_sync > 1 else None


def _column(count: Any, first: Any) -> Any:
    shape = tf.TensorShape([None, *first.shape[1:]])
    return tf.TensorArray(first.dtype, count, infer_shape=False, element_shape=shape).write(
        0, first
    )
