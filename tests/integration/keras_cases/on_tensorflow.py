"""A loader as a tf.data.Dataset, and Keras under MirroredStrategy."""

from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import N, Watch, X, Y, close, descended, kernel, linear, planned, run_example, shuffled
from support import problems

import ladle
import ladle.keras
from ladle import Loader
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
    with pytest.raises(ValueError, match="data_and_steps"):
        ladle.keras.fit(model, watch.loader)
    data, steps = ladle.keras.data_and_steps(model, watch.loader)
    model.fit(data, steps_per_epoch=steps, callbacks=[watch], verbose=0)
    assert watch.ids == planned(4, 1, {1: 5})
    close(kernel(model), descended(shuffled(ladle.Milestones({0: 4, 4: 5}))))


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


def test_the_example(capsys):
    run_example("tensorflow_dataset.py")
    assert "on 2 replica" in capsys.readouterr().out
