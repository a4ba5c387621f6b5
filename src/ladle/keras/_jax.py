"""The steps' operations on Keras's JAX backend.

Each compiled function takes the variables' values and returns the new ones. So between two steps
the model holds its own values, and a callback may read or assign them.
"""

from contextlib import nullcontext
from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope

from ladle import backends
from ladle.backends._jax import unwrapped


def check(model: Any, compiled: bool) -> None:
    if keras.distribution.distribution() is not None and jax.process_count() > 1:
        raise ValueError(
            "Only the model's own loops follow a distribution over several processes. Pass "
            "ladle.keras.data_and_steps(model, loader) to model.fit or model.evaluate."
        )


def replicas(model: Any) -> None:
    return None


def placed(column: Any) -> Any:
    if not isinstance(column, jax.Array):
        column = unwrapped(backends.to_host(column))
    distribution = keras.distribution.distribution()
    if distribution is None or not np.ndim(column):
        return column
    layout = distribution.get_data_layout(column.shape).backend_layout
    # Rows that do not divide go whole to every device, and `_dealt` divides the work on them.
    if len(column) % layout.mesh.shape[distribution.batch_dim_name]:
        layout = jax.sharding.NamedSharding(layout.mesh, jax.sharding.PartitionSpec())
    return jax.device_put(column, layout)


def compiled(function: Any, model: Any, variables: list[Any]) -> Any:
    def pure(values: list[Any], *arguments: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True):
            return function(*arguments), _values(variables)

    jits = model.jit_compile and not model.run_eagerly
    step = jax.jit(pure, donate_argnums=0) if jits else pure

    def call(*arguments: Any) -> Any:
        result, values = step([variable.value for variable in variables], *arguments)
        for variable, value in zip(variables, values, strict=True):
            # `assign` would check and convert each, at several times the cost.
            variable._direct_assign(value)  # noqa: SLF001
        return result

    return call


def caller(model: Any) -> Any:
    call = type(model).__call__
    return lambda model, x, **options: call(model, _dealt(x), **options)


def gradients(forward: Any, trainable: list[Any]) -> tuple[list[Any], Any]:
    outer = get_stateless_scope()

    def pure(values: list[Any]) -> Any:
        with keras.StatelessScope(collect_losses=True) as inner:
            inner.state_mapping.update(outer.state_mapping)
            _assign(trainable, values)
            loss, rest = forward()
        # Not as a dict, whose keys are addresses and would end up in the compiled program.
        keys[:] = inner.state_mapping
        return loss, (rest, list(inner.state_mapping.values()))

    keys: list[int] = []
    found, (rest, values) = jax.grad(pure, has_aux=True)(_values(trainable))
    outer.state_mapping.update(zip(keys, values, strict=True))
    return found, rest


def dense(gradient: Any) -> Any:
    return gradient


def apply(optimizer: Any, gradients: list[Any], trainable: list[Any]) -> None:
    state = optimizer.variables
    weights, values = optimizer.stateless_apply(_values(state), gradients, _values(trainable))
    _assign([*trainable, *state], [*weights, *values])


def own_step(model: Any, data: Any, training: bool) -> Any:
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] * training + [model.metrics_variables]
    step = model.train_step if training else model.test_step
    logs, state = step(tuple(map(_values, groups)), _dealt(data))
    for variables, values in zip(groups, state, strict=True):
        _assign(variables, values)
    return logs


def own_prediction(model: Any, x: Any) -> Any:
    others = model.non_trainable_variables
    state = _values(model.trainable_variables), _values(others)
    outputs, values = model.predict_step(state, (_dealt(x),))
    _assign(others, values)
    return outputs


def detached(tensor: Any) -> Any:
    # Unwrap the tracer, as `has_aux` would if the model's own step returned this value.
    return getattr(tensor, "primal", tensor)


def mode(model: Any, training: bool) -> Any:
    return nullcontext()


def _dealt(data: Any) -> Any:
    """Shard rows over the devices. Within a compiled function, they need not divide evenly."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return data

    def dealt(column: Any) -> Any:
        if not isinstance(column, jax.core.Tracer) or not column.ndim:
            return column
        layout = distribution.get_data_layout(column.shape).backend_layout
        return jax.lax.with_sharding_constraint(column, layout)

    return keras.tree.map_structure(dealt, data)


def _values(variables: list[Any]) -> list[Any]:
    return list(map(get_stateless_scope().get_current_value, variables))


def _assign(variables: list[Any], values: list[Any]) -> None:
    for update in zip(variables, values, strict=True):
        get_stateless_scope().add_update(update)
