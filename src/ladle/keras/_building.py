"""Checks a model, and makes its variables before the first step."""

# Keras has no public names for the private ones used here.
# ruff: noqa: SLF001

from contextlib import nullcontext
from typing import Any

import keras

from ladle.keras import _parts as parts
from ladle.keras._backend import NAME
from ladle.keras._steps import is_unbuilt, overrides


def check_model(model: Any, *, compiled: bool) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is a {type(model).__name__}. Pass a keras.Model.")
    if compiled and not model.compiled:
        raise ValueError("The model has no loss and no optimiser. Call model.compile(...) first.")


def scope(model: Any) -> Any:
    """Return the context in which the model's variables are to be made."""
    strategy = getattr(model, "_distribute_strategy", None)
    return nullcontext() if strategy is None else strategy.scope()


def build(model: Any, data: Any, *, training: bool) -> None:
    """Make the variables of the model, its losses, metrics and optimiser. `data()` is a batch."""
    # On TensorFlow such a model need not even have a `call`, and is built by its first trace.
    lazy = NAME == "tensorflow" and overrides(model, "train_step" if training else "test_step")
    if lazy or not is_unbuilt(model):
        return
    batch = parts.placed(supervised(model, data()))
    with scope(model):
        model._symbolic_build(data_batch=batch)


def supervised(model: Any, data: Any) -> tuple[Any, Any, Any]:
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
