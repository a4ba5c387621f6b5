"""Two devices against one. Each backend's file runs these with its own way to distribute."""

import json
from contextlib import nullcontext

import keras
import numpy as np
from keras import layers
from models import N, X, Y

import ladle
from ladle.keras import evaluate, fit, predict, train_on_batch

FEATURES = X / np.float32([N, 1, 1])


def same(found, wanted, name=""):
    """Compare nested numbers to within 1e-5. `-s` shows the largest difference."""
    keras.tree.assert_same_structure(found, wanted)
    pairs = zip(keras.tree.flatten(found), keras.tree.flatten(wanted), strict=True)
    largest = np.max([np.abs(np.subtract(*pair, dtype=float)).max() for pair in pairs])
    print(f"{name}: {largest:.1e}")
    assert largest < 1e-5, name


def seeded(model):
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.5, weight.shape))
    return model


def network():
    """Clipping, a penalty and a metric that is no mean all go wrong if done on each replica."""
    hidden = layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    model = keras.Sequential([keras.Input((3,)), hidden, layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.5)
    model.compile(optimizer, "mse", metrics=[keras.metrics.RootMeanSquaredError()])
    return seeded(model)


def quarters():
    """Epochs of 5, 5, 5 and 4 samples. Batches of 4 leave a single row for two devices."""
    data = FEATURES[:19], Y[:19]
    return ladle.Loader(data, 4, shuffle=True, epoch_length=ladle.Passes(1 / 4))


def trained(scope, folder=None):
    """Train for two passes, with a resize. With a `folder`, stop in mid-epoch and resume."""
    loader, ledger, steps = quarters(), ladle.Ledger(19), []

    def after(number, logs):
        steps.append({name: float(value) for name, value in logs.items()})
        if len(steps) == 4:
            loader.batch_size = 3
        model.stop_training = folder is not None and len(steps) == 5

    options = {"epochs": 8, "ledger": ledger, "verbose": 0}
    options["callbacks"] = [keras.callbacks.LambdaCallback(on_train_batch_end=after)]
    with scope():
        model = network()
        history = fit(model, loader, **options).history
        if folder is not None:
            model.save(folder / "model.keras")
            state, loader = json.dumps(loader.state_dict()), quarters()
            loader.load_state_dict(json.loads(state))
            model = keras.saving.load_model(folder / "model.keras")
            fit(model, loader, **options)
    return model, ledger, history, steps


def check_training(scope, folder):
    one, wanted, history, logs = trained(nullcontext)
    two, ledger, found_history, found_logs = trained(scope)
    same(two.get_weights(), one.get_weights(), "weights")
    same((found_history, found_logs), (history, logs), "logs")
    assert ledger.times_seen.tolist() == wanted.times_seen.tolist() == [2] * 19
    for name in ("last_loss", "smoothed_loss", "predictions"):
        same(np.asarray(getattr(ledger, name)), np.asarray(getattr(wanted, name)), name)

    resumed, again, *_ = trained(scope, folder)
    for pair in zip(resumed.get_weights(), two.get_weights(), strict=True):
        np.testing.assert_array_equal(*pair)
    np.testing.assert_array_equal(again.smoothed_loss, ledger.smoothed_loss)

    def in_parts(model):
        """The last batch has 6 real rows of 7, so its last micro-batch is only padding."""
        loader = ladle.Loader((FEATURES, Y), 7, shuffle=True, last="pad")
        options = {"micro_batch_size": 3, "verbose": 0}
        history = fit(model, loader, ledger=(ledger := ladle.Ledger(N)), **options).history
        scored = evaluate(model, loader, **options), predict(model, loader, **options)
        return model.get_weights(), history, ledger.last_loss, scored

    with scope():
        found = in_parts(two)
    same(found, in_parts(one), "in micro-batches")
    return two


def check_tokens(scope):
    """One loss is a mean over tokens, of which the devices have unequally many, and one a sum."""
    tokens = np.array([[1, 2, 1], [2, 2, 3], [3, 1, 0], [1, 0, 0], [0, 0, 0]])
    targets = np.random.default_rng(0).normal(size=(2, 5, 3, 1))

    def stepped():
        x = keras.Input((3,), dtype="int32")
        outputs = [layers.Embedding(4, 1, mask_zero=z, name=f"e{z}")(x) for z in (True, False)]
        model = seeded(keras.Model(x, outputs))
        losses = ["mse", keras.losses.MeanAbsoluteError(reduction="sum")]
        model.compile(keras.optimizers.SGD(0.1), losses, loss_weights=[1.0, 0.1])
        batch = next(ladle.Loader((tokens, tuple(targets)), 5).batches())
        return tuple(train_on_batch(model, batch)), model.get_weights()

    with scope():
        found = stepped()
    same(found, stepped(), "tokens")
