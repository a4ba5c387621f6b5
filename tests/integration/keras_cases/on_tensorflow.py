"""A loader as a tf.data.Dataset, and Keras under MirroredStrategy."""

import re
from contextlib import nullcontext
from dataclasses import dataclass

import devices
import keras
import numpy as np
import pytest
import tensorflow as tf
from models import N, Watch, X, Y, close, descended, kernel, linear, planned, run_example, shuffled
from support import ROOT, problems

import ladle
import ladle.keras
from ladle import Loader
from ladle.keras import data_and_steps, evaluate, fit, predict
from ladle.tensorflow import dataset

[CPU] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(CPU, [tf.config.LogicalDeviceConfiguration()] * 2)
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def ids_in(x):
    return np.asarray(x)[:, 0].astype(int).tolist()


@pytest.mark.parametrize("strategy", [None, STRATEGY], ids=["alone", "mirrored"])
def test_each_sample_once_through_a_resize_a_stop_and_a_resume(strategy):
    run, steps = strategy or tf.distribute.get_strategy(), []

    @tf.function(reduce_retracing=True)
    def step(iterator):
        return run.experimental_local_results(run.run(lambda x, y: x + 0, next(iterator)))

    def take(data, count):
        iterator = iter(data)
        for _ in range(count):
            steps.append(sorted(index for x in step(iterator) for index in ids_in(x)))
            if len(steps) == 2:
                first.batch_size = 5

    first, second = shuffled(2), shuffled(2)
    take(dataset(first, strategy=strategy), 3)
    second.load_state_dict(first.state_dict())
    data = dataset(second, strategy=strategy)
    next(iter(data))  # only a look
    take(data, 3)
    take(data, 4)
    # The first epoch ends with a single row, which leaves one replica empty.
    assert steps == planned(2, 2, {2: 5})
    assert len(list(data)) == 4 and second.epoch == 3


def test_weights_under_unequal_replicas():
    data = dataset(Loader(X[:9], 5), element=lambda batch: batch.loss_weights, strategy=STRATEGY)
    first, second = (STRATEGY.experimental_local_results(weights) for weights in data)
    assert [part.numpy().tolist() for part in first] == [[0.4] * 3, [0.4] * 2]
    assert [part.numpy().tolist() for part in second] == [[0.5] * 2] * 2


def test_keras_under_the_strategy():
    with STRATEGY.scope():
        model = linear(metrics=(), replicas=2)
    watch = Watch(shuffled(4), resize={1: 5})
    data, steps = ladle.keras.data_and_steps(model, watch.loader)
    model.fit(data, steps_per_epoch=steps, callbacks=[watch], verbose=0)
    assert watch.ids == planned(4, 1, {1: 5})
    close(kernel(model), descended(shuffled(ladle.Milestones({0: 4, 4: 5}))))


def test_keras_own_loops_report_the_right_loss_on_unequal_replicas():
    x, y = np.zeros((9, 1), np.float32), np.float32([1] * 8 + [10])  # a mean loss of 12
    with STRATEGY.scope():
        dense = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
        model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(), dense])
        model.compile(keras.optimizers.SGD(0.0), "mse")
    for size, last in [(4, "keep"), (64, "keep"), (6, "pad")]:
        data, steps = data_and_steps(model, Loader((x, y), size, last=last))
        tests, count = data_and_steps(model, Loader((x, y), size, last=last))
        validation = {"validation_data": tests, "validation_steps": count}
        history = model.fit(data, steps_per_epoch=steps, verbose=0, **validation).history
        close(history["loss"] + history["val_loss"], [12.01] * 2)

    data = dataset(Loader((x, y), 5), strategy=STRATEGY)
    close(model.evaluate(data, steps=2, verbose=0), 12.01)
    with pytest.warns(UserWarning, match="5 rows for 2 replicas"):
        model.fit(data, steps_per_epoch=2, verbose=0, shuffle=False)
    model.optimizer.clipnorm = 1.0
    with pytest.warns(UserWarning, match="clips the gradient on each replica"):
        model.fit(tests, steps_per_epoch=count, verbose=0)


@pytest.mark.parametrize("size", [8, N])
def test_a_look_at_a_dataset_moves_nothing(size):
    loader = shuffled(size)
    data, start = dataset(loader), loader.state_dict()
    first = next(iter(data))[0]
    assert loader.state_dict() == start
    assert [ids_in(x) for x, _ in data.take(1)] == [ids_in(first)]
    assert loader.state_dict() == start
    next(iter(loader))
    assert [sorted(ids_in(x)) for x, _ in data] == planned(size, 1, {})


# Keras 3.15 gives this warning at the end of any dataset whose length it does not know.
@pytest.mark.filterwarnings(
    "ignore:Your input ran out" if keras.__version__.startswith("3.15.") else "error::UserWarning"
)
def test_keras_validates_on_the_same_rows_of_a_dataset():
    model, tests = linear(metrics=()), shuffled(4, epoch_length=ladle.Steps(2))
    model.optimizer.learning_rate, rows = 0.0, [batch.ids for batch in tests.copy().batches()]
    wanted = ((X @ kernel(model) - Y)[np.concatenate(rows)] ** 2).mean()
    train, options = shuffled(N), {"shuffle": False, "verbose": 0, "steps_per_epoch": 1}
    scored = dataset(tests).map(lambda x, y: (x, y))
    data = dataset(train, repeat=True)
    history = model.fit(data, epochs=3, validation_data=scored, **options).history
    close(history["val_loss"], [wanted] * 3)
    assert (train.epoch, tests.epoch) == (3, 0)


def test_a_replica_without_rows_of_a_ragged_column():
    rows = np.array([np.arange(1), np.arange(3), np.arange(2)], object)
    *_, last = dataset(Loader(rows, 2), strategy=STRATEGY)
    assert [one.to_list() for one in STRATEGY.experimental_local_results(last)] == [[[0, 1]], []]


def test_two_replicas_train_as_one_device_does(tmp_path):
    model = devices.check_training(STRATEGY.scope, tmp_path)
    for weight in model.weights:
        np.testing.assert_array_equal(*STRATEGY.experimental_local_results(weight.value))


def test_means_over_tokens_on_two_replicas():
    devices.check_tokens(STRATEGY.scope)


def test_each_row_reaches_one_replica_of_a_model_that_is_used_outside_the_scope():
    with STRATEGY.scope():
        model = linear(replicas=2)
    watch = Watch(shuffled(4), resize={1: 7})
    fit(model, watch.loader, callbacks=[watch], verbose=0)
    assert watch.ids == planned(4, 1, {1: 7})
    close(kernel(model), descended(shuffled(ladle.Milestones({0: 4, 4: 7}))))


class TwoOptimizers(keras.Model):
    """It has no `call`, so its first step makes its variables."""

    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Dense(1, kernel_initializer=one) for one in ("ones", "zeros")]
        self.optimizers = [keras.optimizers.SGD(0.1, 0.5, clipnorm=0.5) for _ in self.parts]

    def train_step(self, data):
        for part, optimizer in zip(self.parts, self.optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((part(data[0]) - data[1]) ** 2)
            gradients = tape.gradient(loss, part.trainable_weights)
            optimizer.apply_gradients(zip(gradients, part.trainable_weights, strict=True))
        return {"error": loss}


class Inherits(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def built(kind):
    if kind == "two optimisers":
        model = TwoOptimizers()
        model.compile()
        return model
    layers = [keras.layers.Dense(1, kernel_initializer="ones")]
    optimizer = keras.optimizers.SGD(0.1, use_ema=kind == "unbuilt and eager")
    if kind == "normalised":
        layers.insert(0, keras.layers.BatchNormalization(momentum=0.5, synchronized=True))
    if kind == "loss scale":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=2)
    model = (Inherits if kind == "own step" else keras.Sequential)(layers)
    model.compile(optimizer, "mse", run_eagerly=kind == "unbuilt and eager")
    return model


@pytest.mark.parametrize(
    "kind", ["two optimisers", "own step", "normalised", "loss scale", "unbuilt and eager"]
)
def test_other_models_on_two_replicas(kind):
    def trained(scope):
        with scope():
            model = built(kind)
        ledger = None if kind == "two optimisers" else ladle.Ledger(6)
        loader = Loader((devices.FEATURES[:6], Y[:6]), 5)
        outputs = predict(model, loader, verbose=0) if kind == "unbuilt and eager" else 0
        history = fit(model, loader, ledger=ledger, verbose=0).history
        return model, (model.get_weights(), history, outputs, ledger.last_loss if ledger else 0)

    model, found = trained(STRATEGY.scope)
    devices.same(found, trained(nullcontext)[1], kind)
    for weight in model.weights:
        np.testing.assert_array_equal(*STRATEGY.experimental_local_results(weight.value))


def test_replicas_agree_on_their_moving_statistics():
    with STRATEGY.scope():
        norm = keras.layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((3,)), norm])
        model.compile("sgd", "mse")
    fit(model, Loader((X[:5], X[:5]), 5), verbose=0)
    for mean in STRATEGY.experimental_local_results(norm.moving_mean.value):
        close(mean.numpy(), X[:5].mean(0) / 2)


def test_a_strategy_of_one_device():
    with tf.distribute.OneDeviceStrategy("CPU:1").scope():
        model = linear()
    fit(model, shuffled(10), micro_batch_size=5, verbose=0)
    close(kernel(model), descended(shuffled(10)))


def test_what_replicas_cannot_do_is_refused():
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
        central = keras.Sequential()
    with pytest.raises(ValueError, match="under CentralStorageStrategy"):
        predict(central, shuffled(4))
    with STRATEGY.scope():
        late = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        rnn = keras.layers.SimpleRNN(1, stateful=True)
        stateful = keras.Sequential([keras.Input((1, 1), batch_size=2), rnn])
    late.compile("sgd", "mse")
    with pytest.raises(ValueError, match="outside the scope"):
        fit(late, shuffled(4))
    with STRATEGY.scope():
        late.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), "mse")
    with pytest.raises(ValueError, match="2 times as large"):
        fit(late, shuffled(4))
    alone = linear()
    with STRATEGY.scope(), pytest.raises(ValueError, match="outside the scope"):
        evaluate(alone, shuffled(4))
    with pytest.raises(ValueError, match="2 replicas cannot divide"):
        predict(stateful, Loader(np.ones((4, 1, 1)), 2, order=ladle.Lanes()))
    with pytest.raises(TypeError, match="Pass cut="):
        predict(late, Loader(X, 4, collate=np.stack))
    cut = {"cut": lambda data, rows: data[rows], "verbose": 0}
    close(predict(late, Loader(X, 4, collate=np.stack), **cut), late(X).numpy())


def test_the_signature():
    @dataclass
    class Sample:
        image: np.ndarray
        name: str
        raw: bytes
        label: int

    samples = [Sample(np.ones((2, 3), ">u2"), f"é{n}", b"a\0", n) for n in range(3)]
    loader = Loader(samples, 2)
    data = dataset(loader)
    assert loader.state_dict() == Loader(samples, 2).state_dict()
    assert data.element_spec == {
        "image": tf.TensorSpec([None, 2, 3], tf.uint16),
        "name": tf.TensorSpec([None], tf.string),
        "raw": tf.TensorSpec([None], tf.string),
        "label": tf.TensorSpec([None], tf.int64),
    }
    *_, last = data.as_numpy_iterator()
    assert (last["name"].tolist(), last["raw"].tolist()) == (["é2".encode()], [b"a\0"])

    sequences = [np.ones((n, 4), np.float32) for n in (2, 2, 2, 2, 5)]
    padded = dataset(Loader(sequences, 2, collate=ladle.Pad()))
    assert padded.element_spec == tf.TensorSpec([None, None, 4])
    assert [x.shape[1] for x in padded] == [2, 2, 5]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\(1, 5, 4\).*signature="):
        list(dataset(Loader(sequences, 2)))
    assert len(list(dataset(Loader(sequences, 2), signature=padded.element_spec))) == 3

    drawn = dataset(Loader((X, Y), 4, draws=ladle.Draws(2)))
    assert drawn.element_spec[1] == (tf.TensorSpec([None, 2, 3]), tf.TensorSpec([None, 2, 1]))

    rows = np.array([np.arange(1), np.arange(3)], object)
    assert next(iter(dataset(Loader(rows, 2)))).to_list() == [[0], [0, 1, 2]]


def test_facts_and_padding():
    data = dataset(shuffled(8, last="pad"), element=ladle.tensorflow.traceable)
    assert [int(batch.mask.numpy().sum()) for batch in data] == [8, 8, 4]
    with pytest.warns(UserWarning, match="padding"):
        list(dataset(shuffled(8, last="pad")))


def test_repeat_with_workers_and_a_stream():
    with Loader(ladle.Stream(lambda: iter(X)), 8, workers=ladle.Threads(1)) as loader:
        data = dataset(loader, repeat=True)
        assert [index for x in data.take(6) for index in ids_in(x)] == list(range(N)) * 2
        older, newer = iter(data), iter(data)
        next(older), next(newer)
        with pytest.raises(tf.errors.UnknownError, match="newer iterator"):
            next(older)


def test_accumulation_under_the_strategy():
    data = problems.dataset(9)
    with STRATEGY.scope():
        problem, optimizer = problems.TensorFlow(), keras.optimizers.SGD(1.0)

    def part(context):
        shard = ladle.Shard(context.replica_id_in_sync_group, 2)
        batch = next(Loader(data, global_batch_size=9, shard=shard).batches())
        return ladle.tensorflow.traceable(batch)

    def train(batch):
        step = problem.step(batch, 2, "tokens")
        optimizer.apply(step.gradients[:1], [problem.model.w])

    parts = STRATEGY.experimental_distribute_values_from_function(part)
    tf.function(lambda parts: STRATEGY.run(train, (parts,)))(parts)
    descent = problems.START - problem.model.w.numpy()
    assert np.abs(descent - problems.truth(data, "tokens")[1]).max() < 1e-10


def test_the_recipe_on_two_replicas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (
        (ROOT / "docs/frameworks/keras.md")
        .read_text(encoding="utf-8")
        .partition("## Several devices")[2]
    )
    code, names = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], {}
    exec(code, names)
    assert code.count("\n") < 25 and names["network"].distribute_strategy.num_replicas_in_sync == 2


def test_the_example(capsys):
    run_example("tensorflow_dataset.py")
    assert "on 2 replica" in capsys.readouterr().out
