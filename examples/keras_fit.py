"""Train a Keras classifier with a growing batch, and find the labels that are wrong.

A callback doubles the batch size after each epoch, while micro-batches keep the memory as it was.
The ledger gets every sample's loss from the training pass itself. Needs keras, on any backend.
"""

import keras
import numpy as np

import ladle
import ladle.keras

rng = np.random.default_rng(0)
labels = rng.integers(4, size=1280)
points = 4 * np.eye(4)[labels] + rng.normal(size=(1280, 4))
wrong = np.arange(10)
labels[wrong] = (labels[wrong] + 1) % 4

train = ladle.Loader((points[:1024], labels[:1024]), 32, shuffle=True)
test = ladle.Loader((points[1024:], labels[1024:]), 256)
ledger = ladle.Ledger(1024)


class Grow(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        train.batch_size *= 2


head = keras.layers.Dense(4, activation="softmax", kernel_initializer="zeros")
model = keras.Sequential([keras.Input((4,)), head])
model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = ladle.keras.fit(
    model,
    train,
    epochs=4,
    validation=test,
    micro_batch_size=32,
    ledger=ledger,
    callbacks=[Grow()],
    verbose=2,
)

accuracy, found = history.history["val_accuracy"][-1], np.isin(wrong, ledger.hardest(15)).sum()
print(f"Test accuracy: {accuracy:.1%}. The 15 hardest samples hold {found} of the 10 wrong labels.")
assert accuracy > 0.95 and found >= 9
