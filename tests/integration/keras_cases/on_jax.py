"""Keras on JAX."""

import devices
import jax
import keras
import pytest
from models import X, close, descended, kernel, linear, run_example, shuffled

from ladle import Loader, Shard
from ladle.keras import data_and_steps, fit, predict


def test_padding_keeps_the_step_to_one_compilation():
    traces = []
    model = linear(loss=lambda y, outputs: traces.append(y.shape) or (y - outputs)[:, 0] ** 2)
    fit(model, shuffled(8, last="pad"), verbose=0)
    traces.clear()
    model.make_train_function(force=True)
    fit(model, shuffled(8, last="pad"), epochs=2, verbose=0)
    assert traces == [(8, 1)]


def test_data_parallel_with_a_batch_that_does_not_divide():
    with keras.distribution.DataParallel().scope():
        model = linear(metrics=())
        fit(model, shuffled(17), verbose=0)
        fit(model, shuffled(20), verbose=0)
    assert len(model.trainable_weights[0].value.devices()) == 2
    close(kernel(model), descended(shuffled(17), shuffled(20)))


def test_two_devices_train_as_one_does(tmp_path):
    model = devices.check_training(keras.distribution.DataParallel().scope, tmp_path)
    assert all(len(weight.value.devices()) == 2 for weight in model.weights)


def test_means_over_tokens_on_two_devices():
    devices.check_tokens(keras.distribution.DataParallel().scope)


def test_the_work_on_rows_that_do_not_divide_is_still_divided():
    layouts = []

    def note(x):
        if isinstance(x, jax.core.Tracer):
            jax.debug.inspect_array_sharding(x, callback=layouts.append)
        return x

    with keras.distribution.DataParallel().scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(note, (3,))])
        close(predict(model, Loader(X[:7], 7), verbose=0), X[:7])
    assert layouts and not any(layout.is_fully_replicated for layout in layouts)


def test_keras_own_fit_refuses_a_batch_that_does_not_divide():
    with keras.distribution.DataParallel().scope():
        model = linear(metrics=())
        data, steps = data_and_steps(model, shuffled(5))
        with pytest.raises(ValueError, match=r"5 rows.*among 2 devices"):
            model.fit(data, steps_per_epoch=steps, verbose=0)


def test_a_model_that_keras_builds_to_predict_loses_no_batch():
    model = keras.Sequential([keras.layers.Identity()])
    data, steps = data_and_steps(model, Loader(X, 10, on_break="continue"))
    close(model.predict(data, steps=steps, verbose=0), X)


def test_processes_that_would_train_apart_are_refused(monkeypatch):
    monkeypatch.setattr("ladle.backends.ranks", lambda: 2)
    with pytest.raises(ValueError, match=r"sharded over several processes.*data_and_steps"):
        fit(linear(), shuffled(8, shard=Shard(0, 2)), verbose=0)


def test_the_example(capsys):
    run_example("keras_fit.py")
    assert "Test accuracy" in capsys.readouterr().out
