"""Wraps a loader in a `tf.data.Dataset`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from ladle import _arguments as arguments
from ladle import _trees, backends
from ladle._casts import first_changed, warn_of_rounding
from ladle._checks import flag, instance
from ladle.batch import Batch
from ladle.fetch.samples.pad import Pad, varying_axes
from ladle.loader import Loader
from ladle.steering.loader_view import view_of
from ladle.training.batches import among_replicas, is_even
from ladle.training.micro import Cut
from ladle.training.rewindable import RewindableLoader


def dataset(
    loader: Loader,
    *,
    element: Callable[[Batch], Any] | None = None,
    repeat: bool = False,
    strategy: Any = None,
    signature: Any = None,
    cut: Cut | None = None,
) -> Any:
    """Return a `tf.data.Dataset`. Each iteration over it is the loader's next epoch.

    The dataset takes no batch in advance, so a new batch size applies to the next element, and
    `state_dict()` is exact. An iterator that is dropped after one batch does not move the loader.
    When Keras evaluates or validates on the dataset, it gets epoch 0 each time.

    - `loader`: the `Loader` to read.
    - `element`: a function that takes a `Batch` and returns the element to yield. By default the
      element is the batch's data, or `(data, draws)` if the loader has draws.
    - `repeat`: whether to run on from epoch to epoch without end.
    - `strategy`: a `tf.distribute` strategy. Each batch is then divided among its replicas, and
      the result is a distributed dataset.
    - `signature`: the specs of one element. By default they are inferred from the first batch.
    - `cut`: a function `cut(data, rows)` that selects rows of the data, needed to divide the
      result of a custom `collate` among replicas.
    """
    instance("loader", loader, Loader)
    element, cut = arguments.callback("element", element), arguments.callback("cut", cut)
    repeat, rewindable = flag("repeat", repeat), RewindableLoader(loader)
    if not (strategy is None or isinstance(strategy, tf.distribute.Strategy)):
        raise TypeError(f"strategy is {strategy!r:.80}. Pass a tf.distribute strategy, or None.")

    def deal(batch: Batch, replicas: int) -> list[Batch]:
        if element is None and rewindable.use == "fit" and len(batch) % replicas:
            message = (
                f"Step {batch.step} has {len(batch)} rows for {replicas} replicas, and Keras gives "
                "each replica the same weight, so the gradient is not that of the batch. Use "
                "ladle.keras.fit, or ladle.keras.data_and_steps."
            )
            view_of(loader).warn_once("dataset replicas", message)
        return among_replicas(batch, replicas, cut)

    of_batch = partial(_plain, loader) if element is None else element
    return dataset_of(
        rewindable, deal, of_batch, repeat=repeat, strategy=strategy, signature=signature
    )


def dataset_of(
    rewindable: RewindableLoader,
    deal: Callable[[Batch, int], list[Batch]],
    element: Callable[[Batch], Any],
    *,
    repeat: bool,
    strategy: Any,
    signature: Any,
) -> Any:
    """Return the dataset, given checked arguments. `deal(batch, replicas)` cuts a batch."""
    loader = rewindable.loader

    def make(replicas: int) -> Any:
        specs = signature
        if specs is None:
            first = _nested(element(deal(rewindable.example, replicas)[0]))
            specs = tf.nest.map_structure(_spec_maker(loader), first)

        def generate() -> Iterator[Any]:
            for batch in rewindable.batches(repeat=repeat):
                runs = deal(batch, replicas)
                if rewindable.use == "build":
                    # Keras averages the replicas' batches to learn their shape.
                    runs = runs[:1] * replicas
                for run in runs:
                    value = _nested(element(run))
                    yield _checked(value if len(run) else _empty(value, specs), specs, batch)

        made = tf.data.Dataset.from_generator(generate, output_signature=specs)
        return made.with_options(_no_look_ahead())

    if strategy is None:
        return make(1)
    return strategy.distribute_datasets_from_function(
        lambda context: make(_local_replicas(loader, context)),
        tf.distribute.InputOptions(experimental_per_replica_buffer_size=0),
    )


def _no_look_ahead() -> Any:
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    # The loader has taken its shard already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return options


def _local_replicas(loader: Loader, context: Any) -> int:
    shard, workers = view_of(loader).shard(), context.num_input_pipelines
    if workers > 1 and (shard.rank, shard.world_size) != (context.input_pipeline_id, workers):
        raise ValueError(
            f"This is worker {context.input_pipeline_id} of {workers}, and the loader reads "
            f"{shard}. Build it with shard=ladle.Shard({context.input_pipeline_id}, {workers})."
        )
    return int(context.num_replicas_in_sync // workers)


def _plain(loader: Loader, batch: Batch) -> Any:
    if not is_even(batch):
        message = (
            f"Step {batch.step} has padding or weighted rows, which this dataset does not mark. "
            "Pass element=lambda batch: (batch.data, batch.loss_weights)."
        )
        view_of(loader).warn_once("dataset", message)
    return batch.data if batch.draw_ids is None else (batch.data, batch.draws)


def _nested(node: Any) -> Any:
    """Return tensors in the containers that tf.data knows: tuples, named tuples and dicts."""
    if isinstance(node, list) and _trees.holds_arrays(node):
        node = tuple(node)
    names = _trees.labels(node)
    if names is None:
        return _tensor(node)
    values = [_nested(child) for child in _trees.children(node, names)]
    if isinstance(node, tuple):
        return _trees.rebuild(node, names, values)
    return dict(zip(names, values, strict=True))


def _tensor(column: Any) -> Any:
    if column is None or tf.is_tensor(column):
        return column
    # Through NumPy's own text types, bytes would lose their trailing zeros.
    if isinstance(column, list) and all(isinstance(item, (str, bytes)) for item in column):
        return tf.constant(column, tf.string)
    array = backends.to_host(column)
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        rows = list(array)
        return tf.RaggedTensor.from_row_lengths(np.concatenate(rows), list(map(len, rows)))
    if array.dtype.kind in "OUST":
        return tf.constant(array.astype(object), tf.string)
    if array.dtype.kind in "Mm":
        return array.astype(np.int64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _empty(value: Any, specs: Any) -> Any:
    """Fix the ragged columns of an element with no rows, which `_tensor` mistakes for text."""

    def column(found: Any, spec: Any) -> Any:
        if not isinstance(spec, tf.RaggedTensorSpec) or isinstance(found, tf.RaggedTensor):
            return found
        values = tf.zeros([0, *(size or 0 for size in spec.shape[2:])], spec.dtype)
        return tf.RaggedTensor.from_row_lengths(values, tf.zeros([0], spec.row_splits_dtype))

    return tf.nest.pack_sequence_as(
        value, list(map(column, tf.nest.flatten(value), tf.nest.flatten(specs)))
    )


def _spec_maker(loader: Loader) -> Callable[[Any], Any]:
    """Return a function that gives a column's spec, with None for each length that may change."""
    view = view_of(loader)
    collate, free = view.spec.collate, 1
    if collate is not None:
        # `Pad` changes axes after the rows, of which a draw has two. Others may change any.
        free = 1 + bool(view.draws) + varying_axes(collate) if isinstance(collate, Pad) else 64

    def spec(column: Any) -> Any:
        if column is None:
            return tf.type_spec_from_value(None)
        shape = [None if axis < free else size for axis, size in enumerate(column.shape)]
        if isinstance(column, tf.RaggedTensor):
            shape[1 : 1 + column.ragged_rank] = [None] * column.ragged_rank
            splits = column.row_splits.dtype
            return tf.RaggedTensorSpec(shape, column.dtype, column.ragged_rank, splits)
        kind = tf.SparseTensorSpec if isinstance(column, tf.SparseTensor) else tf.TensorSpec
        return kind(shape, tf.as_dtype(column.dtype))

    return spec


def _checked(value: Any, specs: Any, batch: Batch) -> Any:
    """Return `value`, or raise if it does not fit `specs`. TensorFlow would cast it silently."""
    for column, spec in zip(tf.nest.flatten(value), tf.nest.flatten(specs), strict=True):
        if isinstance(column, np.ndarray) and isinstance(spec, tf.TensorSpec):
            castable = np.can_cast(column.dtype, spec.dtype.as_numpy_dtype, "same_kind")
            if not (castable and spec.shape.is_compatible_with(column.shape)):
                raise ValueError(
                    f"Step {batch.step} holds an array of {column.dtype} and shape {column.shape}, "
                    f"which does not fit {spec}. Pass signature=, with None for each length that "
                    "changes."
                )
            dtype = np.dtype(spec.dtype.as_numpy_dtype)
            if (found := first_changed(column, dtype)) is not None:
                raise ValueError(
                    f"Step {batch.step} holds {found[1]}, which would change as {dtype}. Pass "
                    f"signature=, with {column.dtype} in the place of {spec}."
                )
            warn_of_rounding(column, dtype, "Give that column a wider dtype in signature=.")
    return value
