"""The operations of a training step that `keras.ops` lacks, chosen for the active backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

import keras

from ladle.backends import FRAMEWORKS

if TYPE_CHECKING:
    from ladle.keras._replicas import Replicas

Function = Callable[..., Any]


class Backend(Protocol):
    """The functions that each of the modules `_torch`, `_jax` and `_tensorflow` defines."""

    def check(self, model: Any, compiled: bool) -> None:
        """Refuse a model that is distributed in a way that Ladle's steps do not support.

        With `compiled`, also check the variables of its metrics and optimiser.
        """

    def replicas(self, model: Any) -> "Replicas | None":
        """Return the model's replicas if Ladle must divide each batch among them, or else None."""

    def placed(self, column: Any) -> Any:
        """Convert an array or a tensor to the type and device that a compiled step takes."""

    def compiled(self, function: Function, model: Any, variables: list[Any]) -> Function:
        """Compile a function that reads and assigns `variables`, as `model` asks."""

    def caller(self, model: Any) -> Function:
        """Return `f(model, x, **options)`, which makes a forward pass."""

    def gradients(self, forward: Function, trainable: list[Any]) -> tuple[list[Any], Any]:
        """Return the gradients of the first result of `forward()`, and its second result."""

    def dense(self, gradient: Any) -> Any: ...

    def apply(self, optimizer: Any, gradients: list[Any], trainable: list[Any]) -> None: ...

    def own_step(self, model: Any, data: Any, training: bool) -> Any:
        """Run the model's `train_step` or `test_step`, and return its logs."""

    def own_prediction(self, model: Any, x: Any) -> Any:
        """Run the model's `predict_step`."""

    def detached(self, tensor: Any) -> Any:
        """Detach a tensor from the gradient computation in which it was made."""

    def mode(self, model: Any, training: bool) -> AbstractContextManager[Any]:
        """Return a context that puts the framework's own modules in training or evaluation mode."""


NAME: str = keras.config.backend()
if NAME not in FRAMEWORKS:
    raise ImportError(
        f"ladle.keras cannot train on the {NAME!r} backend. Set KERAS_BACKEND to one of "
        f"{', '.join(FRAMEWORKS)}."
    )
backend: Backend = import_module(f"ladle.keras._{NAME}")
