"""Batches whose first axis is not the rows, in TensorFlow's accumulation."""

import numpy as np
import pytest

from ladle import Loader

X = np.arange(10.0).reshape(2, 5)
TIME_MAJOR = {
    "collate": lambda rows: np.stack(rows, 1),
    "batch_transform": lambda data, rng: data.T,
}


@pytest.mark.parametrize("stage", TIME_MAJOR)
def test_a_time_major_batch_keeps_its_time_steps(stage):
    import tensorflow as tf

    import ladle.tensorflow

    model = tf.Module()
    model.w = tf.Variable(np.float64(1))

    def step(batch):
        return ladle.tensorflow.accumulate(model, batch, loss, 4, reduction="none").losses

    def loss(model, micro):
        return tf.reduce_sum(micro.data, 0) * model.w

    batch = next(Loader(X, 2, **{stage: TIME_MAJOR[stage]}).batches())
    assert step(batch).numpy().tolist() == X.sum(1).tolist()
    with pytest.raises(tf.errors.InvalidArgumentError, match="first axis is not the rows"):
        step(ladle.tensorflow.traceable(batch))
