"""TensorFlow."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray


def is_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


def is_device(value: Any) -> bool:
    # TensorFlow places tensors by scope, not by argument.
    return False


def to_numpy(tensor: Any) -> NDArray[Any]:
    return np.asarray(tensor)


def convert(value: Any, device: Any) -> Any:
    return tf.convert_to_tensor(value)


def convert_weights(weights: NDArray[np.float64], device: Any) -> Any:
    # A float64 tensor cannot multiply a float32 loss. An array takes the loss's dtype.
    return weights
