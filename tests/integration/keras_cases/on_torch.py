"""Keras on torch, which compiles nothing, so what is alike on all backends is tested here too."""

import multiprocessing
import socket

import keras
import numpy as np
import pytest
import torch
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

# By the number of ranks. The groups of one job take unequally many steps.
SIZES = {1: 5, 2: 19}


def one_rank(rank, groups, folder):
    store = f"file://{folder}/store"
    ranks = sum(map(len, groups))
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    shard = (
        "auto" if len(groups) == 1 else torch.distributed.new_subgroups_by_enumeration(groups)[0]
    )
    [own] = [group for group in groups if rank in group]
    model = linear()
    model.set_weights([np.zeros(N), START + own.index(rank)])
    # Two ranks make 4 and 3 micro-batches, and then one has only padding.
    loader = Loader((X, Y), global_batch_size=SIZES[len(own)], shuffle=True, shard=shard)
    fit(model, loader, micro_batch_size=3, verbose=0)
    logs, outputs = evaluate(model, loader, verbose=0), predict(model, loader, verbose=0)
    np.savez(folder / f"{rank}.npz", kernel=kernel(model), outputs=outputs, **logs)


@pytest.mark.parametrize("groups", [[[0, 1]], [[0], [1, 2]]], ids=["the world", "groups"])
def test_two_ranks_equal_one(groups, tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    fork = multiprocessing.get_context("fork")
    sizes = {rank: SIZES[len(group)] for group in groups for rank in group}
    ranks = [
        fork.Process(target=one_rank, args=(rank, groups, tmp_path), daemon=True) for rank in sizes
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        assert process.exitcode == 0
    for rank, size in sizes.items():
        found, wanted = np.load(tmp_path / f"{rank}.npz"), descended(shuffled(size))
        close(found["kernel"], wanted)
        close(found["outputs"], X @ wanted)
        close(found["loss"], ((X @ wanted - Y) ** 2).mean())
        close(found["mae"], abs(X @ wanted - Y).mean())


def test_a_short_last_window_of_single_rows():
    model = linear()
    fit(model, Loader((X[:10], Y[:10]), 4), micro_batch_size=1, verbose=0)
    close(kernel(model), descended(Loader((X[:10], Y[:10]), 4)))
    assert model.optimizer.iterations.numpy() == 3


def test_every_stop_point():
    model, whole = linear(), planned(8, 2, {})
    for stop in range(1, len(whole)):
        first, second = Watch(shuffled(8), stop_after=stop), Watch(shuffled(8))
        fit(model, first.loader, epochs=2, callbacks=[first], verbose=0)
        second.loader.load_state_dict(first.loader.state_dict())
        fit(model, second.loader, epochs=2, callbacks=[second], verbose=0)
        assert first.ids + second.ids == whole


def test_a_model_saved_in_mid_epoch_goes_on_to_the_same_weights(tmp_path):
    model, loader, states = keras.Sequential([keras.Input((3,)), layers.Dense(1)]), shuffled(8), []
    model.compile("adam", "mse")

    def save(number, logs):
        if not states:
            model.save(tmp_path / "model.keras")
            states.append(loader.state_dict())

    saver = keras.callbacks.LambdaCallback(on_train_batch_end=save)
    fit(model, loader, epochs=2, callbacks=[saver], verbose=0)
    loaded, resumed = keras.saving.load_model(tmp_path / "model.keras"), shuffled(8)
    resumed.load_state_dict(states[0])
    fit(loaded, resumed, epochs=2, verbose=0)
    np.testing.assert_array_equal(loaded.get_weights()[0], model.get_weights()[0])


def test_stock_callbacks(tmp_path):
    model, backup = linear(), keras.callbacks.BackupAndRestore(tmp_path / "backup")
    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (1 - epoch))
    with pytest.raises(ZeroDivisionError):
        fit(model, shuffled(10), epochs=3, callbacks=[backup, crash], verbose=0)
    stop = keras.callbacks.EarlyStopping(min_delta=1e9, patience=1)
    options = {"validation": shuffled(10), "callbacks": [backup, stop]}
    assert fit(rewound(model), shuffled(10), epochs=9, **options).epoch == [1, 2]
    close(kernel(model), descended(*[shuffled(10)] * 3))
    assert fit(model, shuffled(10), verbose=0).epoch == [0]


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight"])
def test_each_reduction_with_sample_weights_padding_and_micro_batches(reduction):
    model, weights = linear(loss=keras.losses.MeanSquaredError(reduction)), X[:, 0] / N
    wanted = model.train_on_batch(X, Y, weights, return_dict=True), kernel(model)
    batch = next(Loader((X, Y, weights), 24, last="pad").batches())
    for size in (None, 7):
        logs = train_on_batch(rewound(model), batch, micro_batch_size=size).logs
        assert logs == pytest.approx(wanted[0], rel=1e-5)
        close(kernel(model), wanted[1])


def test_padding_and_a_weight_for_each_row_of_sequences():
    model = keras.Sequential([keras.Input((3, 1)), layers.Dense(1)])
    model.compile(loss="mse")
    x, weights = X[:, :, None], np.arange(N, dtype=np.float32)[:, None]
    wanted = model.test_on_batch(x, x, weights)
    batch = next(Loader((x, x, weights), 24, last="pad").batches())
    assert train_on_batch(model, batch).logs["loss"] == pytest.approx(wanted, rel=1e-5)
    assert batch.data[2][:N].tolist() == weights.tolist()


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ("sparse_categorical_crossentropy", [0, 1, 1]),
        ("categorical_crossentropy", np.eye(2)[[0, 1, 1]]),
        ("binary_crossentropy", np.eye(2)[[0, 1, 1]]),
    ],
)
def test_the_ledger_learns_of_mistakes(loss, labels):
    model, ledger = keras.Sequential([keras.Input((2,)), layers.Softmax()]), ladle.Ledger(3)
    model.compile(loss=loss)
    loader = Loader((np.eye(2)[[0, 0, 1]], np.array(labels)), 2)
    evaluate(model, loader, ledger=ledger, keep=lambda scores: scores.argmax(1), verbose=0)
    assert ledger.mistakes().tolist() == [1] and ledger.predictions.tolist() == [0, 0, 1]


def test_class_weights_and_an_unbuilt_model():
    labels, start, kernels = np.arange(N) % 2, keras.initializers.Constant(0.1), []
    for ours in (True, False):
        model = keras.Sequential([layers.Dense(1, "sigmoid", kernel_initializer=start)])
        model.compile("sgd", "binary_crossentropy")
        options = {"class_weight": {0: 1.0, 1: 4.0}, "verbose": 0}
        if ours:
            fit(model, Loader((X.astype(float), labels), N), micro_batch_size=7, **options)
        else:
            model.fit(X, labels, N, **options)
        kernels.append(model.get_weights()[0])
    close(*kernels)


def test_a_loss_of_the_models_own_gets_no_padding_and_the_importance_as_sample_weight():
    class Own(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return keras.losses.MeanSquaredError()(y, y_pred, sample_weight)

    model, ledger = linear(Own, loss=None), ladle.Ledger(N)
    ledger.record(np.arange(N), np.arange(N))
    loader = Loader((X, Y), 8, order=ladle.Hardest(ledger), last="pad")
    wanted = descended(loader.copy())
    fit(model, loader, micro_batch_size=3, verbose=0)
    close(kernel(model), wanted)
    assert seen(model).sum() == N
    with pytest.raises(ValueError, match="needs a loss for each row"):
        fit(model, loader, ledger=ledger, verbose=0)


def test_a_batch_that_keras_looks_at_is_not_lost():
    model, watch = linear(), Watch(shuffled(8))
    data, steps = data_and_steps(model, watch.loader)
    model.compile("sgd", "mae")
    watch.on_train_begin = lambda logs: setattr(watch.loader, "batch_size", 7)
    model.fit(data, steps_per_epoch=steps, epochs=2, callbacks=[watch], verbose=0)
    assert watch.ids == planned(7, 2, {})


def test_what_cannot_be_exact_is_refused_or_warned_of():
    scalar = linear(loss=lambda y, outputs: ops.mean((y - outputs) ** 2))
    with pytest.raises(ValueError, match="one number for the whole batch"):
        fit(scalar, shuffled(8, last="pad"), verbose=0)
    fit(rewound(scalar), shuffled(8), micro_batch_size=3, verbose=0)
    close(kernel(scalar), descended(shuffled(8)))

    stacked = shuffled(8, collate=lambda rows: tuple(map(np.stack, zip(*rows, strict=True))))
    with pytest.raises(TypeError, match="Pass cut="):
        fit(scalar, stacked.copy(), micro_batch_size=3, verbose=0)
    fit(rewound(scalar), stacked, micro_batch_size=3, cut=lambda d, rows: (d[0][rows], d[1][rows]))
    close(kernel(scalar), descended(shuffled(8)))

    tokens = keras.Input((2,), dtype="int32")
    model = keras.Model(
        tokens, [layers.Embedding(2, 1, mask_zero=z)(tokens) for z in (True, False)]
    )
    model.compile(keras.optimizers.SGD(RATE), ["mse", "mse"])
    loader = Loader((np.array([[1, 0], [1, 1]]), (np.ones((2, 2, 1)),) * 2), 2)
    with pytest.raises(ValueError, match="means over different things"):
        fit(model, loader, micro_batch_size=1, verbose=0)

    model = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="batch normalisation"):
        fit(model, shuffled(10), micro_batch_size=5, verbose=0)
