"""Keras on TensorFlow."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import tensorflow as tf

from ladle import backends


def check(model: Any) -> None:
    if model._distribute_strategy is not None:  # noqa: SLF001
        raise ValueError(
            "This model was built under a tf.distribute strategy, which only its own loops follow. "
            "Pass ladle.keras.data_and_steps(model, loader) to model.fit or model.evaluate."
        )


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
