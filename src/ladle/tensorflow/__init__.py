"""A loader as a `tf.data.Dataset`, and gradient accumulation for TensorFlow."""

from ladle._extras import require as _require

_require("tensorflow", None, "ladle.tensorflow")

from ladle.tensorflow._accumulate import accumulate, traceable  # noqa: E402
from ladle.tensorflow._dataset import dataset  # noqa: E402

__all__ = ["accumulate", "dataset", "traceable"]
