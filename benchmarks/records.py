"""The row `tfrecord`: shuffled, parsed batches from TFRecord files, with checksums verified.

A contender takes the files and gives a function whose every call is one newly shuffled epoch, of
`(image, label, extra)` batches.
"""

import itertools
import math
import os
import subprocess
import sys
from functools import partial

import numpy as np

from . import consumer, datasets
from .table import Contender, Table, versus

FILES, SAMPLES, BATCH, FLOATS = 8, 60_000, 256, 16


def rows():
    images, labels = datasets.fashion_mnist()
    return images, labels, np.random.default_rng(0).random((SAMPLES, FLOATS), np.float32)


def write(folder):
    import tensorflow as tf

    train, (images, labels, extras) = tf.train, rows()
    for number, ids in enumerate(np.array_split(np.arange(SAMPLES), FILES)):
        with tf.io.TFRecordWriter(f"{folder}/{number}.tfrecord") as writer:
            for index in ids:
                feature = {
                    "image": {"bytes_list": {"value": [images[index].tobytes()]}},
                    "label": {"int64_list": {"value": [labels[index]]}},
                    "extra": {"float_list": {"value": extras[index].tolist()}},
                }
                writer.write(train.Example(features={"feature": feature}).SerializeToString())


def prepare(folder):
    # In a process of its own, so that TensorFlow's threads do not outlive the writing.
    code = "import sys, benchmarks.records as own; own.write(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, folder], check=True, capture_output=True)
    files = [f"{folder}/{number}.tfrecord" for number in range(FILES)]
    return {"files": files, "indexes": str(folder)}


def with_ladle(files, features=None):
    import ladle

    loader = ladle.Loader(ladle.TFRecords(files, features), BATCH, shuffle=True)
    return lambda: ((data["image"], data["label"], data["extra"]) for data in loader)


def with_ladle_raw(files):
    image = {"decode": "raw", "shape": (28, 28)}
    return with_ladle(files, {"image": image, "label": {}, "extra": {}})


def with_fallback(files):
    from ladle.sources.formats.tfrecord import fallback, kernel

    kernel.chosen = fallback
    return with_ladle(files)


def with_tf_data(files, by_file=False):
    import tensorflow as tf

    schema = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((), tf.int64),
        "extra": tf.io.FixedLenFeature((FLOATS,), tf.float32),
    }

    def parse(records):
        data = tf.io.parse_example(records, schema)
        return data["image"], data["label"], data["extra"]

    def batches_of(names):
        return tf.data.TFRecordDataset(names).shuffle(10_000).batch(BATCH)

    # Interleaving single records, a read buffer and autotuning each make it slower.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    names = tf.data.Dataset.from_tensor_slices(files).shuffle(FILES)
    if by_file:
        dataset = names.interleave(
            lambda name: batches_of(name).map(parse), 2, num_parallel_calls=2, deterministic=False
        ).rebatch(BATCH)
    else:
        dataset = batches_of(names).map(parse, num_parallel_calls=2)
    # One iterator serves every epoch, because making one takes as long as many batches.
    batches = iter(dataset.repeat().prefetch(16).with_options(options))
    return lambda: itertools.islice(batches, math.ceil(SAMPLES / BATCH))


def started(contender, settings):
    os.environ["LADLE_CACHE_DIR"] = settings["indexes"]
    return contender.run(settings["files"])


def joined(images, extras):
    images = [np.frombuffer(image, np.uint8) for image in images]
    return np.concatenate([images, np.asarray(extras).view(np.uint8)], axis=1)


def check(contender, settings):
    epoch = started(contender, settings)
    batches = (
        (joined(image.numpy() if hasattr(image, "numpy") else image, extra), label)
        for image, label, extra in epoch()
    )
    images, labels, extras = rows()
    expected = zip(joined(images, extras), labels.tolist(), strict=True)
    consumer.check_epoch(batches, expected, sizes={BATCH})


def measure(contender, settings):
    epoch = started(contender, settings)
    batches = (batch[:2] for _ in itertools.count() for batch in epoch())
    steps = math.ceil(SAMPLES / BATCH)
    return consumer.steady_rate(batches, warm_up=0.5, seconds=1.5, epoch_steps=steps)


TFRECORD = Table(
    name="tfrecord",
    workload="Fashion-MNIST in 8 TFRecord files (784 bytes, an int64, 16 floats), shuffled, "
    "parsed, checksums verified, batch 256.",
    contenders={
        "ladle": Contender("ladle", "defaults: images as bytes", with_ladle),
        "ladle-raw": Contender("ladle", "images as one uint8 array", with_ladle_raw),
        "ladle-python": Contender("ladle", "without the C kernel", with_fallback),
        "tf.data": Contender("tensorflow", "a buffer of 10,000, batched parsing", with_tf_data),
        "tf.data-by-file": Contender(
            "tensorflow",
            "two files at once, shuffled and batched apart",
            partial(with_tf_data, by_file=True),
        ),
    },
    metrics={"rate": "samples/s"},
    prepare=prepare,
    check=check,
    measure=measure,
    targets=lambda medians: [
        versus(medians, "rate", peer, ">=", 8) for peer in ("tf.data", "tf.data-by-file")
    ],
)
