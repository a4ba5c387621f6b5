"""Ladle for Keras, on the TensorFlow, torch and JAX backends."""

from importlib.util import find_spec as _find_spec

if _find_spec("keras") is None:
    raise ModuleNotFoundError("ladle.keras needs keras. Run: pip install keras", name="keras")

from ladle.keras._adapter import data_and_steps
from ladle.keras._loops import evaluate, fit, predict, train_on_batch

__all__ = ["data_and_steps", "evaluate", "fit", "predict", "train_on_batch"]
