"""Ladle for TensorFlow."""

from ladle import backends as _backends

_backends.require("tensorflow")

from ladle.tensorflow._accumulate import accumulate, traceable  # noqa: E402
from ladle.tensorflow._dataset import dataset  # noqa: E402

__all__ = ["accumulate", "dataset", "traceable"]
