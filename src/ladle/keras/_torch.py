"""The steps' operations on Keras's torch backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import torch

from ladle.backends import Destination

_TO_TORCH = Destination("torch")


def check(model: Any, compiled: bool) -> None:
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        raise ValueError(
            "On torch, only the model's own loops follow ModelParallel. Pass "
            "ladle.keras.data_and_steps(model, loader) to model.fit or model.evaluate."
        )


def replicas(model: Any) -> None:
    return None


def placed(column: Any) -> Any:
    column = _TO_TORCH.data(column)
    return keras.ops.convert_to_tensor(column) if torch.is_tensor(column) else column


def compiled(function: Any, model: Any, variables: list[Any]) -> Any:
    return torch.no_grad()(function)


def caller(model: Any) -> Any:
    call = type(model).__call__
    return torch.compile(call) if model.jit_compile and not model.run_eagerly else call


def gradients(forward: Any, trainable: list[Any]) -> tuple[list[Any], Any]:
    with torch.enable_grad():
        loss, rest = forward()
    tensors = [variable.value for variable in trainable]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    found = iter(torch.autograd.grad(loss, wanted, allow_unused=True))
    gradients = [next(found) if tensor.requires_grad else None for tensor in tensors]
    return gradients, keras.tree.map_structure(detached, rest)


def dense(gradient: Any) -> Any:
    return gradient.to_dense()


def apply(optimizer: Any, gradients: list[Any], trainable: list[Any]) -> None:
    optimizer.apply(gradients, trainable)


def own_step(model: Any, data: Any, training: bool) -> Any:
    with torch.set_grad_enabled(training):
        return model.train_step(data) if training else model.test_step(data)


def own_prediction(model: Any, x: Any) -> Any:
    return model.predict_step((x,))


def detached(tensor: Any) -> Any:
    return tensor.detach() if torch.is_tensor(tensor) else tensor


@contextmanager
def mode(model: Any, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, flag in before:
            vars(module)["training"] = flag


def broadcast(variables: list[Any], group: Any) -> None:
    """Copy the first rank's variables to all, as `DistributedDataParallel` does at its start."""
    first = 0 if group is None else torch.distributed.get_global_rank(group, 0)
    for variable in variables:
        torch.distributed.broadcast(variable.value.data, first, group=group)


def own_metrics(model: Any) -> dict[str, Any]:
    """Return the model's metrics as this process has them, without asking the other ranks."""
    results: dict[str, Any] = {}
    for metric in model.metrics:
        result = metric.result()
        results |= result if isinstance(result, dict) else {metric.name: result}
    return results


def metrics_over(model: Any, group: Any) -> Any:
    """Return the model's metrics, as if it had seen the batches of all the group's ranks."""
    sums = [(variable, variable.value.detach().clone()) for variable in model.metrics_variables]
    for _, value in sums:
        torch.distributed.all_reduce(value, group=group)
    with keras.StatelessScope(state_mapping=sums):
        return own_metrics(model)
