"""The steps' operations on Keras's TensorFlow backend."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import tensorflow as tf

from ladle import backends
from ladle.keras._replicas import Replicas

_FOLLOWED = (tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy)


def check(model: Any, compiled: bool) -> None:
    if model._distribute_strategy is None and not (compiled and tf.distribute.has_strategy()):  # noqa: SLF001
        return
    strategy = model.distribute_strategy
    name = type(strategy).__name__
    if not isinstance(strategy, _FOLLOWED):
        raise ValueError(
            f"ladle.keras cannot run a model under {name}. Build it under MirroredStrategy, or "
            "write a loop of your own over ladle.tensorflow.dataset(loader, strategy=strategy)."
        )
    if isinstance(strategy, tf.distribute.OneDeviceStrategy):
        return
    variables = model.weights
    if compiled:
        variables += [*model.metrics_variables, *getattr(model.optimizer, "variables", ())]
    outside = [
        one for one in variables if not strategy.extended.variable_created_in_scope(one.value)
    ]
    if outside:
        raise ValueError(
            f"The variable {outside[0].path!r} was made outside the scope of the {name}, so the "
            "replicas do not share it. Make the model, its optimiser and its metrics, and call "
            "compile, within `with strategy.scope():`."
        )


def replicas(model: Any) -> Replicas | None:
    strategy = model._distribute_strategy  # noqa: SLF001
    return None if strategy is None else Replicas(strategy)


def placed(column: Any) -> Any:
    if tf.is_tensor(column):
        return column
    array = backends.to_host(column)
    return tf.convert_to_tensor(array.astype(object) if array.dtype.kind == "T" else array)


def compiled(function: Any, model: Any, variables: list[Any]) -> Any:
    if model.run_eagerly:
        return function
    # As in Keras's own steps, which also leave Python's control flow alone. Without the
    # partial, all steps would share one code object, and TensorFlow would warn of retracing.
    return tf.function(
        partial(function), autograph=False, reduce_retracing=True, jit_compile=model.jit_compile
    )


def caller(model: Any) -> Any:
    return type(model).__call__


def gradients(forward: Any, trainable: list[Any]) -> tuple[list[Any], Any]:
    with tf.GradientTape() as tape:
        loss, rest = forward()
    return tape.gradient(loss, trainable), rest


def dense(gradient: Any) -> Any:
    return tf.convert_to_tensor(gradient)


def apply(optimizer: Any, gradients: list[Any], trainable: list[Any]) -> None:
    optimizer.apply(gradients, trainable)


def own_step(model: Any, data: Any, training: bool) -> Any:
    return model.train_step(data) if training else model.test_step(data)


def own_prediction(model: Any, x: Any) -> Any:
    return model.predict_step((x,))


def detached(tensor: Any) -> Any:
    return tensor


def mode(model: Any, training: bool) -> Any:
    return nullcontext()
