"""Trains, evaluates and runs Keras models from a loader, on TensorFlow, torch and JAX."""

from ladle._extras import require as _require

_require("keras", None, "ladle.keras")

from ladle.keras._adapter import data_and_steps  # noqa: E402
from ladle.keras._loops import evaluate, fit, predict, train_on_batch  # noqa: E402

__all__ = ["data_and_steps", "evaluate", "fit", "predict", "train_on_batch"]
