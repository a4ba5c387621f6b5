"""Tiny models whose right answers NumPy can give."""

import runpy
import sys

import keras
import numpy as np
from keras import layers, ops
from support import ROOT

import ladle

if keras.config.backend() != "tensorflow":
    # As if it were not installed. Keras would otherwise spend seconds importing it.
    sys.modules["tensorflow"] = None

N = 20
_rng = np.random.default_rng(0)
# A sample's first feature is its id.
X = np.column_stack([np.arange(N), _rng.normal(size=(N, 2))]).astype(np.float32)
Y = _rng.normal(size=(N, 1)).astype(np.float32)
START = np.array([[0.05], [-0.3], [0.2]], np.float32)
RATE = 0.002


class Tally(layers.Layer):
    """Counts how often each id has gone through a forward pass in training."""

    def __init__(self, replicas):
        super().__init__()
        self.replicas = replicas
        self.seen = self.add_weight((N,), "zeros", trainable=False, aggregation="mean")

    def call(self, x, training=False):
        if training:
            counts = ops.sum(ops.one_hot(ops.cast(x[:, 0], "int32"), N), axis=0)
            self.seen.assign_add(counts * self.replicas)
        return x

    def compute_output_shape(self, shape):
        return shape


def linear(kind=keras.Model, loss="mse", metrics=("mae",), replicas=1, **options):
    x = keras.Input((3,))
    model = kind(x, layers.Dense(1, use_bias=False, **options)(Tally(replicas)(x)))
    model.compile(keras.optimizers.SGD(RATE), loss, metrics=list(metrics) or None)
    return rewound(model)


def rewound(model):
    model.set_weights([np.zeros(N), START])
    return model


def seen(model):
    return model.get_weights()[0].astype(int)


def kernel(model):
    return model.get_weights()[1]


def descended(*loaders, penalty=0.0):
    """Return the kernel after an epoch of SGD from each loader, with its loss weights."""
    weights = START.astype(np.float64)
    for loader in loaders:
        for batch in loader.batches():
            x, y = batch.data
            errors = (x @ weights - y) * batch.loss_weights[:, None]
            weights = weights - RATE * 2 * (x.T @ errors + penalty * weights)
    return weights


def shuffled(size, **options):
    return ladle.Loader((X, Y), size, shuffle=True, **options)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=2e-6)


class Watch(keras.callbacks.Callback):
    """Notes the ids that reached the model at each step, and may resize or stop after one."""

    def __init__(self, loader, resize=None, stop_after=None):
        super().__init__()
        self.loader, self.resize, self.stop_after = loader, resize or {}, stop_after
        self.ids, self.numbers, self.lengths = [], [], []

    def on_train_batch_begin(self, batch, logs=None):
        self.before = seen(self.model)

    def on_train_batch_end(self, batch, logs=None):
        self.ids.append(np.repeat(np.arange(N), seen(self.model) - self.before).tolist())
        self.numbers.append(batch)
        self.lengths.append(self.params["steps"])
        if len(self.ids) in self.resize:
            self.loader.batch_size = self.resize[len(self.ids)]
        self.model.stop_training = len(self.ids) == self.stop_after


def planned(size, epochs, resize):
    """Return the sorted ids of each step of an unbroken plain loop."""
    loader, steps = shuffled(size), []
    for _ in range(epochs):
        for batch in loader.batches():
            steps.append(sorted(batch.ids.tolist()))
            if len(steps) in resize:
                loader.batch_size = resize[len(steps)]
    return steps


def run_example(name):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
