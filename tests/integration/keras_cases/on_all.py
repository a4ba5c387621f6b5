"""What holds on every backend. The Makefile runs this once for each."""

import gc
import json
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import (
    RATE,
    START,
    N,
    Watch,
    X,
    Y,
    close,
    descended,
    kernel,
    linear,
    planned,
    rewound,
    seen,
    shuffled,
)

import ladle
from ladle import Loader
from ladle.keras import data_and_steps, evaluate, fit, predict, train_on_batch

_shared = []
ERRORS = (X @ START - Y)[:, 0]


@pytest.fixture
def model():
    """One model for many tests, so that its steps are compiled once."""
    if not _shared:
        _shared.append(linear())
    return rewound(_shared[0])


def test_each_sample_once_through_a_resize_a_stop_and_a_resume(model, capsys):
    first = Watch(shuffled(2), resize={2: 4}, stop_after=3)
    fit(model, first.loader, epochs=2, callbacks=[first], verbose=0)
    second = Watch(shuffled(2))
    second.loader.load_state_dict(json.loads(json.dumps(first.loader.state_dict())))
    history = fit(model, second.loader, epochs=2, callbacks=[second], verbose=2)

    assert first.ids + second.ids == planned(2, 2, {2: 4})
    assert list(map(len, first.ids + second.ids))[:6] == [2, 2, 4, 4, 4, 4]
    assert seen(model).tolist() == [2] * N
    assert first.numbers + second.numbers == [*range(6), *range(5)]
    assert first.lengths + second.lengths == [10, 10] + [6] * 4 + [5] * 5
    assert "6/6" in capsys.readouterr().out
    assert isinstance(history, keras.callbacks.History) and history.epoch == [0, 1]
    with pytest.warns(UserWarning, match=r"loader.epoch \+ 2"):
        fit(model, second.loader, epochs=2, verbose=0)


def test_a_size_set_as_a_batch_begins_holds_for_that_batch(model):
    watch = Watch(shuffled(4))
    halve = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda number, logs: setattr(watch.loader, "batch_size", 2)
    )
    fit(model, watch.loader, callbacks=[halve, watch], verbose=0)
    assert watch.ids == planned(2, 1, {})


def test_the_data_never_runs_out(model):
    def loader():
        return Loader((np.tile(X, (4, 1)), np.tile(Y, (4, 1))), 10, epoch_length=ladle.Steps(10))

    fit(model, loader(), epochs=10, verbose=0)
    assert seen(model).sum() == 100 * 10
    data, steps = data_and_steps(rewound(model), loader())
    model.fit(data, steps_per_epoch=steps, epochs=10, verbose=0)
    assert steps == 10 and seen(model).sum() == 100 * 10


def test_a_stream_of_unknown_length(model):
    loader = Loader(ladle.Stream(lambda: zip(X, Y, strict=True)), 4)
    fit(model, loader, epochs=2, verbose=0)
    assert seen(model).tolist() == [2] * N


def test_the_history_and_the_weights_are_those_of_keras(model):
    found = fit(model, Loader((X, Y), 10), epochs=2, validation=shuffled(10), verbose=0).history
    weights = kernel(model)
    wanted = rewound(model).fit(X, Y, 10, 2, 0, validation_data=(X, Y), shuffle=False).history
    assert found.keys() == wanted.keys() == {"loss", "mae", "val_loss", "val_mae"}
    close([found[name] for name in wanted], list(wanted.values()))
    close(weights, kernel(model))


def test_micro_batches_and_padding_change_nothing():
    model = linear(kernel_regularizer=keras.regularizers.L2(0.5))
    wanted, logs = descended(shuffled(8), penalty=0.5), []
    for size in (None, 3):
        before = int(model.optimizer.iterations.numpy())
        history = fit(rewound(model), shuffled(8, last="pad"), micro_batch_size=size, verbose=0)
        close(kernel(model), wanted)
        assert model.optimizer.iterations.numpy() == before + 3
        logs.append(history.history["loss"] + history.history["mae"])
    close(*logs)


def test_evaluate_and_predict_leave_padding_out(model):
    ledger = ladle.Ledger(N)
    logs = evaluate(model, shuffled(8, last="pad"), ledger=ledger, verbose=0)
    close([logs["loss"], logs["mae"]], [(ERRORS**2).mean(), abs(ERRORS).mean()])
    close(ledger.last_loss, ERRORS**2)
    assert ledger.times_seen.tolist() == [1] * N
    close(predict(model, shuffled(8, last="pad"), micro_batch_size=4, verbose=0), X @ START)
    with pytest.warns(UserWarning, match="16 of the source's samples"):
        predict(model, shuffled(8, last="drop"), micro_batch_size=4, verbose=0)
    ids, outputs = predict(model, shuffled(4, epoch_length=ladle.Steps(2)), return_ids=True)
    assert len(ids) == 8
    close(outputs, X[ids] @ START)


def test_importance_weights(model):
    ledger = ladle.Ledger(N)
    ledger.record(np.arange(N), np.arange(N) ** 2)

    def loader():
        return Loader((X, Y), 10, order=ladle.Hardest(ledger))

    wanted = descended(loader())
    fit(model, loader(), micro_batch_size=5, verbose=0)
    close(kernel(model), wanted)
    data, steps = data_and_steps(rewound(model), loader())
    model.fit(data, steps_per_epoch=steps, verbose=0)
    close(kernel(model), wanted)


def test_samples_reach_the_ledger_and_callbacks_from_one_forward_pass(model):
    heard = []

    class Listen(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.kernel = kernel(self.model)

        def on_train_samples(self, batch, losses, predictions):
            close(predictions, X[batch.ids] @ self.kernel)
            close(losses, ((predictions - Y[batch.ids]) ** 2)[:, 0])
            heard.extend(zip(batch.ids, losses, predictions[:, 0], strict=True))

    ledger, attributes = ladle.Ledger(N), set(vars(model))
    history = fit(model, shuffled(10), ledger=ledger, callbacks=[Listen()], verbose=0)
    ids, losses, predictions = np.array(sorted(heard)).T
    assert ids.tolist() == list(range(N)) and seen(model).tolist() == [1] * N
    close(ledger.last_loss, losses)
    close(ledger.predictions[:, 0], predictions)
    assert set(history.history) == {"loss", "mae"}

    batch = next(Loader((X, Y), 10).batches())
    logs, losses, predictions = train_on_batch(rewound(model), batch, ledger=ledger)
    close(losses, ERRORS[:10] ** 2)
    close(predictions, X[:10] @ START)
    close(logs["loss"], losses.mean())
    assert seen(model).tolist() == [1] * 10 + [0] * 10
    assert ledger.times_seen.tolist() == [2] * 10 + [1] * 10

    assert set(vars(model)) - {"history"} <= attributes
    compiled = model._compile_loss
    assert not {"call", "_call_loss"} & {*vars(compiled), *vars(compiled._flat_losses[0].loss)}


def test_a_mean_over_tokens():
    """2 tokens at loss 1 and 8 at loss 3, in two micro-batches."""
    tokens = np.array([[1] * 2 + [0] * 6, [2] * 8])
    table = np.array([[0.0], [1.0], [3.0]])
    model = keras.Sequential(
        [keras.Input((8,), dtype="int32"), layers.Embedding(3, 1, mask_zero=True)]
    )
    model.compile(keras.optimizers.SGD(1.0), "mae")
    model.set_weights([table])
    # The third row is padding, so its micro-batch has no token at all.
    batch = next(Loader((tokens, np.zeros((2, 8, 1))), 3, last="pad").batches())
    logs, losses, _ = train_on_batch(model, batch, micro_batch_size=1)
    close(logs["loss"], 2.6)
    close(losses[:2], [1, 3])
    close(table - model.get_weights()[0], [[0], [0.2], [0.8]])


def test_several_outputs_draws_and_sample_weights():
    x, memory = keras.Input((3,)), keras.Input((2, 3))
    outputs = {"a": layers.Dense(1)(x), "b": layers.Dense(1)(ops.mean(memory, axis=1))}
    model = keras.Model((x, memory), outputs)
    losses = {"a": "mse", "b": keras.losses.MeanAbsoluteError(reduction="sum")}
    model.compile(keras.optimizers.SGD(RATE), losses, loss_weights={"a": 1.0, "b": 0.25})

    def feed(data, draws):
        return (data[0], draws[0]), {"a": data[1], "b": data[1]}, data[0][:, 0] / N

    start = model.get_weights()
    batch = next(shuffled(6, draws=ladle.Draws(2)).batches())
    logs, losses, outputs = train_on_batch(model, batch, micro_batch_size=4, feed=feed)
    errors = {name: (outputs[name] - Y[batch.ids])[:, 0] for name in outputs}
    close(losses, errors["a"] ** 2 + 0.25 * abs(errors["b"]))
    found = model.get_weights()
    model.set_weights(start)
    wanted = model.train_on_batch(*feed(batch.data, batch.draws), return_dict=True)
    assert logs == pytest.approx(wanted, rel=1e-5)
    for pair in zip(found, model.get_weights(), strict=True):
        close(*pair)
    with pytest.raises(TypeError, match="feed=lambda data, draws"):
        train_on_batch(model, batch)


def test_lanes_are_reset_one_by_one():
    """The network adds up its inputs, so a state that is kept or lost wrongly shows."""
    rnn = layers.SimpleRNN(1, None, False, "ones", "ones", stateful=True, return_sequences=True)
    model = keras.Sequential([keras.Input((2, 1), batch_size=2), rnn])
    model.compile(keras.optimizers.SGD(0.0), "mae")

    def lanes(**options):
        series = [np.arange(1.0, n + 1)[:, None] for n in (6, 2, 2)]
        windows = ladle.Windows([(one, one.cumsum(0)) for one in series], 2, shift=2)
        return Loader(windows, 2, order=ladle.Lanes(), **options)

    # Validation comes between any two steps, and must leave the states alone.
    loader = lanes(epoch_length=ladle.Steps(1))
    history = fit(model, loader, epochs=5, validation=lanes(), verbose=0).history
    assert history == {"loss": [0] * 5, "val_loss": [0] * 5}
    assert predict(model, lanes(), verbose=0)[:, 1, 0].tolist() == [3, 10, 21, 3, 3]
    with pytest.raises(ValueError, match="keeps 2 lanes"):
        fit(model, lanes(), micro_batch_size=1, verbose=0)
    unordered = Loader((np.ones((4, 2, 1)),) * 2, 2)
    for call in (fit, evaluate, predict):
        with pytest.warns(UserWarning, match="order has no lanes") as caught:
            call(model, unordered, verbose=0)
        assert [one.filename for one in caught if "lanes" in str(one.message)] == [__file__]
    with pytest.warns(UserWarning, match="order has no lanes"):
        data_and_steps(model, unordered)


def test_a_step_of_the_models_own():
    class Own(keras.Model):
        def train_step(self, *state_and_data):
            *state, (x, y) = state_and_data
            return super().train_step(*state, (x, y + 1))

    model, ledger = linear(Own, metrics=()), ladle.Ledger(N)
    fit(model, Loader((X, Y - 1), 24, last="pad"), ledger=ledger, verbose=0)
    close(kernel(model), descended(Loader((X, Y), N)))
    close(ledger.last_loss, ERRORS**2)
    assert seen(model).tolist() == [1] * N
    with pytest.raises(ValueError, match="own train_step"):
        fit(model, shuffled(4), micro_batch_size=2, verbose=0)

    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_keras_own_fit_through_a_resize_a_stop_and_a_resume(model):
    def own_fit(watch, epochs):
        data, steps = data_and_steps(model, watch.loader)
        tests, test_steps = data_and_steps(model, Loader((X, Y), 10))
        validation = {"validation_data": tests, "validation_steps": test_steps}
        history = model.fit(
            data, steps_per_epoch=steps, epochs=epochs, callbacks=[watch], verbose=0, **validation
        )
        close(history.history["val_loss"][-1], ((X @ kernel(model) - Y) ** 2).mean())

    first, second = Watch(shuffled(2), resize={2: 4}, stop_after=3), Watch(shuffled(2))
    own_fit(first, 1)
    second.loader.load_state_dict(first.loader.state_dict())
    own_fit(second, 3)
    assert first.ids + second.ids == planned(2, 4, {2: 4})[: 3 + 3 * 6]


def test_looks_cost_no_epoch(model):
    watch = Watch(shuffled(10))
    for _ in range(2):
        next(iter(watch.loader))
    fit(model, watch.loader, epochs=2, callbacks=[watch], verbose=0)
    assert watch.ids == planned(10, 2, {})

    # A single step of training is no look.
    watch = Watch(shuffled(10, on_break="continue"), stop_after=1)
    for _ in range(2):
        fit(model, watch.loader, callbacks=[watch], verbose=0)
    assert watch.ids == planned(10, 1, {})

    loader = Loader((X, Y), 10, on_break="continue")
    next(iter(loader))
    close(predict(rewound(model), loader, verbose=0), X @ START)


def test_validation_scores_the_same_rows_and_moves_no_loader(model):
    def half():
        return shuffled(10, epoch_length=ladle.Steps(1))

    rows = next(half().batches()).ids

    def right(loss):
        close(loss, ((X @ kernel(model) - Y)[rows] ** 2).mean())

    check = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: right(logs["val_loss"]))
    options, tests = {"epochs": 3, "callbacks": [check], "verbose": 0}, half()
    fit(model, shuffled(10), validation=tests, **options)
    (data, steps), (scored, count) = (data_and_steps(model, one) for one in (shuffled(10), tests))
    model.fit(
        data, steps_per_epoch=steps, validation_data=scored, validation_steps=count, **options
    )
    assert tests.state_dict() == half().state_dict()

    list(tests)
    before = tests.state_dict()
    right(evaluate(model, tests, verbose=0)["loss"])
    right(model.evaluate(scored, steps=count, verbose=0)[0])
    assert tests.state_dict() == before


def test_keras_own_fit_follows_epochs_of_unequal_lengths(model):
    """Thirds of 20 samples have 7, 7 and 6, in some order, so 3, 3 and 2 steps."""
    watch = Watch(shuffled(3, epoch_length=ladle.Passes(1 / 3)))
    data, steps = data_and_steps(model, watch.loader)
    model.fit(data, steps_per_epoch=steps, epochs=3, callbacks=[watch], verbose=0)
    assert seen(model).tolist() == [1] * N and watch.loader.epoch == 3
    assert sorted(watch.lengths) == [2] * 2 + [3] * 6
    assert watch.loader.stats.samples == N


def test_keras_own_evaluate_and_predict_leave_padding_out(model):
    data, steps = data_and_steps(model, Loader((X, Y), 15, last="pad"))
    close(model.evaluate(data, steps=steps, verbose=0), [(ERRORS**2).mean(), abs(ERRORS).mean()])
    close(model.predict(data, steps=steps, verbose=0), X @ START)


def test_losses_of_a_subset_are_recorded_under_the_ids_of_the_whole(model):
    ledger = ladle.Ledger(N)
    evaluate(model, Loader(ledger.subset((X, Y), np.arange(10, N)), 10), ledger=ledger, verbose=0)
    assert ledger.times_seen.tolist() == [0] * 10 + [1] * 10
    close(ledger.last_loss[10:], ERRORS[10:] ** 2)


def test_refusals(model):
    for error, message, call in [
        (TypeError, "ladle.Loader", lambda: fit(model, X)),
        (TypeError, "validation is a tuple", lambda: fit(model, shuffled(4), validation=(X, Y))),
        (TypeError, "keras.Model", lambda: fit(shuffled(4), model)),
        (TypeError, "loader.batches", lambda: train_on_batch(model, (X, Y))),
        (ValueError, "model.compile", lambda: fit(keras.Sequential(), shuffled(4))),
        (ValueError, "micro_batch_size is 0", lambda: fit(model, shuffled(4), micro_batch_size=0)),
        (ValueError, "4 fields", lambda: fit(model, Loader((X, Y, Y, Y), 4), verbose=0)),
        (ValueError, "no targets", lambda: fit(model, Loader({"x": X, "y": Y}, 4), verbose=0)),
    ]:
        with pytest.raises(error, match=message):
            call()
