"""Converts arrays to and from TensorFlow's tensors, and sums over a cluster's workers."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ladle import backends

# Strategies count their own keys up from 1.
_GROUP_KEY = 0x1AD1E
_instance_keys = itertools.count(2**30)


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


def process_group(server: Any) -> tuple[int, int] | None:
    """Number the tasks of a cluster as its strategy does. An evaluator stands apart."""
    sizes = {job.name: len(job.tasks) for job in server.cluster.job}
    chiefs, workers = sizes.get("chief", 0), sizes.get("worker", 0)
    first = {"chief": 0, "worker": chiefs}.get(server.job_name)
    return None if first is None else (first + server.task_index, chiefs + workers)


def all_reduce(values: NDArray[Any]) -> NDArray[Any]:
    """Sum over the workers' CPUs, in a group apart from the strategy's, whose scope is unknown."""
    with tf.device("/device:CPU:0"):
        summed = tf.raw_ops.CollectiveReduceV2(
            input=values,
            group_size=backends.ranks(),
            group_key=_GROUP_KEY,
            instance_key=next(_instance_keys),
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        )
    return np.asarray(summed)
