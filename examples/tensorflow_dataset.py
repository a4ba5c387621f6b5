"""Fit a line under MirroredStrategy, with a batch size that changes in mid-epoch.

Batches of 25 rows do not divide among two replicas, and `loss_weights` makes up for that.
Needs tensorflow.
"""

import numpy as np
import tensorflow as tf

import ladle
import ladle.tensorflow

x = np.random.default_rng(0).normal(size=(500, 3)).astype(np.float32)
y = x @ np.array([1, -2, 3], np.float32)
loader = ladle.Loader((x, y), 10, shuffle=True)

devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
strategy = tf.distribute.MirroredStrategy([device.name for device in devices])
data = ladle.tensorflow.dataset(
    loader,
    element=lambda batch: (*batch.data, batch.loss_weights.astype(np.float32)),
    strategy=strategy,
)
with strategy.scope():
    # Updates are averaged over the replicas, as `loss_weights` expects.
    slopes = tf.Variable(tf.zeros(3), aggregation=tf.VariableAggregation.MEAN)


def descend(x, y, weights):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weights * (tf.linalg.matvec(x, slopes) - y) ** 2)
    slopes.assign_sub(0.1 * tape.gradient(loss, slopes))


@tf.function(input_signature=[data.element_spec])
def train_step(element):
    strategy.run(descend, element)


for _ in range(2):
    for step, element in enumerate(data):
        train_step(element)
        if step == 9:
            loader.batch_size = 25

print(f"Slopes on {strategy.num_replicas_in_sync} replica(s): {slopes.numpy().round(2)}")
assert np.allclose(slopes.numpy(), [1, -2, 3], atol=0.01)
