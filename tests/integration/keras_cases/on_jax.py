"""Keras on JAX."""

import keras
import pytest
from models import close, descended, kernel, linear, run_example, shuffled

from ladle import Shard
from ladle.keras import fit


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


def test_processes_that_would_train_apart_are_refused(monkeypatch):
    monkeypatch.setattr("ladle.backends.ranks", lambda: 2)
    with pytest.raises(ValueError, match=r"sharded over several processes.*data_and_steps"):
        fit(linear(), shuffled(8, shard=Shard(0, 2)), verbose=0)


def test_the_example(capsys):
    run_example("keras_fit.py")
    assert "Test accuracy" in capsys.readouterr().out
