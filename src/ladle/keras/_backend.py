"""What a training step needs that `keras.ops` does not give."""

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
    """What each of `_torch`, `_jax` and `_tensorflow` defines."""

    def check(self, model: Any, compiled: bool) -> None:
        """Refuse a way of distributing the model that these steps do not follow.

        With `compiled`, the steps will also use its losses, metrics and optimiser.
        """

    def replicas(self, model: Any) -> "Replicas | None":
        """Return the devices that each run a step on their own rows, if Ladle must deal those."""

    def placed(self, column: Any) -> Any:
        """Return an array or a tensor as a compiled function takes it."""

    def compiled(self, function: Function, model: Any, variables: list[Any]) -> Function:
        """Compile a function that reads and assigns `variables`, as `model` asks."""

    def caller(self, model: Any) -> Function:
        """Return `f(model, x, **options)`, which makes a forward pass."""

    def gradients(self, forward: Function, trainable: list[Any]) -> tuple[list[Any], Any]:
        """Differentiate the first result of `forward()`, and return its second too."""

    def dense(self, gradient: Any) -> Any: ...

    def apply(self, optimizer: Any, gradients: list[Any], trainable: list[Any]) -> None: ...

    def own_step(self, model: Any, data: Any, training: bool) -> Any:
        """Run the model's `train_step` or `test_step`, and return its logs."""

    def own_prediction(self, model: Any, x: Any) -> Any:
        """Run the model's `predict_step`."""

    def detached(self, tensor: Any) -> Any:
        """Return a tensor that was made while a gradient was being taken, for use after it."""

    def mode(self, model: Any, training: bool) -> AbstractContextManager[Any]:
        """Return a context in which the framework itself knows whether this is training."""


NAME: str = keras.config.backend()
if NAME not in FRAMEWORKS:
    raise ImportError(
        f"ladle.keras cannot train on the {NAME!r} backend. Set KERAS_BACKEND to one of "
        f"{', '.join(FRAMEWORKS)}."
    )
backend: Backend = import_module(f"ladle.keras._{NAME}")
