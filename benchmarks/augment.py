"""The row `augment`: the row `jpeg` with a random resized crop, a flip and normalising.

A contender takes the paths, and gives an endless iterator over newly shuffled epochs. A batch is
float32 with its channels last. All draw their boxes as `RandomCrop` does. The peers are told the
size of the images, so that they can draw the boxes of a whole epoch at once.
"""

import itertools
from functools import partial
from pathlib import Path

import numpy as np

from . import consumer
from .files import BATCH, CORES, CROP, FILES, HEIGHT, WIDTH, jpeg_paths, write_jpegs
from .table import Contender, Table, versus

AREA = (0.08, 1)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# As large as an image, since no library is quick along an axis of 3.
OFFSETS, SCALES = (np.tile(own, (CROP, CROP, 1)) for own in (255 * MEAN, 1 / (255 * STD)))
RAMPS, SHADES = 640, 16


def write_files(folder):
    """Add files for the check, whose red and green tell where a pixel was, and blue its label."""
    from PIL import Image

    green, red = np.meshgrid(np.linspace(0, 255, HEIGHT), np.linspace(0, 255, WIDTH), indexing="ij")
    for number in range(RAMPS):
        pixels = np.dstack([red, green, np.full_like(red, shade(number))]).round().astype(np.uint8)
        path = folder / "ramps" / f"{number:04}" / "image.jpg"
        path.parent.mkdir(parents=True)
        Image.fromarray(pixels).save(path, quality=90)
    return write_jpegs(folder) | {"ramps": str(folder / "ramps")}


def shade(label):
    return 8 + label % SHADES * 16


def epochs(count):
    """Yield the ids of each epoch, with their boxes as (top, left, height, width), and flips."""
    rng, whole = np.random.default_rng(0), np.array([HEIGHT, WIDTH])
    while True:
        side = np.sqrt(HEIGHT * WIDTH * rng.uniform(*AREA, (count, 1)))
        sizes = side * (4 / 3) ** (rng.uniform(-0.5, 0.5, (count, 1)) * [-1, 1])
        sizes = np.rint(sizes / (sizes / whole).max(1, keepdims=True).clip(1)).astype(np.int32)
        boxes = np.hstack([rng.integers(whole - sizes + 1), sizes], dtype=np.int32)
        yield rng.permutation(count), boxes, rng.random(count) < 0.5


def draws(count):
    for epoch in epochs(count):
        yield from zip(*(column.tolist() for column in epoch), strict=True)


def with_ladle(paths):
    import ladle

    loader = ladle.Loader(
        ladle.ImageFolder(Path(paths[0]).parent.parent),
        BATCH,
        shuffle=True,
        augment=ladle.RandomCrop(CROP, area=AREA, flip=True),
        batch_transform=ladle.Normalize(MEAN, STD),
    )
    return itertools.chain.from_iterable(itertools.repeat(loader))


def with_tf_data(paths, *, antialias=False):
    import tensorflow as tf

    names, offsets, scales = tf.constant(paths), tf.constant(OFFSETS), tf.constant(SCALES)

    def load(path, label, box, flips):
        data = tf.io.read_file(path)
        pixels = tf.io.decode_and_crop_jpeg(data, box, 3, dct_method="INTEGER_ACCURATE")
        pixels = tf.image.resize(pixels, (CROP, CROP), antialias=antialias)
        pixels = tf.cond(flips, lambda: tf.reverse(pixels, [1]), lambda: pixels)
        return (pixels - offsets) * scales, label

    kinds = ([None], tf.int64), ([None, 4], tf.int32), ([None], tf.bool)
    dataset = tf.data.Dataset.from_generator(
        partial(epochs, len(paths)), output_signature=tuple(tf.TensorSpec(*own) for own in kinds)
    )
    dataset = dataset.map(lambda ids, *rest: (tf.gather(names, ids), ids, *rest)).unbatch()
    dataset = dataset.map(load, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    return iter(dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE))


class Crops:
    """Gives uint8, which is a quarter as much to send from a worker as float32."""

    def __init__(self, paths):
        self.paths = paths

    def __getitem__(self, draw):
        from PIL import Image

        index, (top, left, height, width), flips = draw
        with Image.open(self.paths[index]) as image:
            box = left, top, left + width, top + height
            image = image.resize((CROP, CROP), Image.Resampling.BILINEAR, box)
        return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips else image), index


def normalized(pixels, out):
    """A row at a time, which stays in the cache between its two steps."""
    for row, own in zip(pixels, out, strict=False):
        np.subtract(row, OFFSETS, out=own)
        own *= SCALES
    return out


def buffers():
    """Batches to fill in turn, which saves clearing fresh pages. Ladle's are the caller's."""
    return itertools.cycle(np.empty((4 * CORES, BATCH, CROP, CROP, 3), np.float32))


def with_torch(paths):
    import torch

    loader = torch.utils.data.DataLoader(
        Crops(paths), BATCH, sampler=draws(len(paths)), num_workers=CORES
    )
    for (pixels, labels), out in zip(loader, buffers(), strict=False):
        yield torch.from_numpy(normalized(pixels.numpy(), out)), labels


def with_spdl(paths):
    """With Pillow. `spdl.io` needs FFmpeg on the system, and with its filters was no quicker."""
    from spdl.pipeline import PipelineBuilder

    load, todo = Crops(paths).__getitem__, draws(len(paths))

    def batch(job):
        own, out = job
        pixels, labels = zip(*map(load, own), strict=True)
        return normalized(pixels, out), np.array(labels)

    jobs = ((list(itertools.islice(todo, BATCH)), out) for out in buffers())
    builder = PipelineBuilder().add_source(jobs)
    builder = builder.pipe(batch, concurrency=CORES, output_order="input").add_sink(2)
    pipeline = builder.build(num_threads=CORES + 1)
    with pipeline.auto_stop():
        yield from pipeline


def check(contender, settings):
    """Read each crop's box, flip and label back from its pixels."""
    batches = contender.run(jpeg_paths({"root": settings["ramps"]}))
    labels, areas, ratios, flips = [], [], [], []
    for x, y in itertools.islice(batches, RAMPS // BATCH):
        x, y = np.asarray(x), np.asarray(y)
        if (x.shape, x.dtype) != ((BATCH, CROP, CROP, 3), np.float32):
            raise RuntimeError(f"A batch is {x.dtype} of the shape {x.shape}.")
        red, green, blue = np.moveaxis(x / SCALES + OFFSETS, 3, 0)
        if np.abs(blue.mean((1, 2)) - shade(y)).max() > 3:
            raise RuntimeError("The images are not normalised, or not those of their labels.")
        across = (red[:, :, -1] - red[:, :, 0]).mean(1) / 255
        down = (green[:, -1] - green[:, 0]).mean(1) / 255
        labels += y.tolist()
        areas += (abs(across) * down).tolist()
        ratios += (abs(across) * WIDTH / (down * HEIGHT)).tolist()
        flips += (across < 0).tolist()
    # A contender that keeps no order may mix the last few of an epoch with the next.
    if labels == sorted(labels) or len(set(labels)) < RAMPS - BATCH:
        raise RuntimeError("The epoch was not a shuffle of the files.")
    _, boxes, _ = next(epochs(100_000))
    shares = boxes[:, 2] * boxes[:, 3] / (HEIGHT * WIDTH)
    if (
        np.abs(np.quantile(areas, [0.1, 0.5, 0.9]) - np.quantile(shares, [0.1, 0.5, 0.9])).max()
        > 0.06
    ):
        raise RuntimeError("The crops do not cover the shares of their images that they should.")
    if not (0.7 < min(ratios) < 0.8 and 1.25 < max(ratios) < 1.42 and 0.4 < np.mean(flips) < 0.6):
        raise RuntimeError("The crops do not have the shapes or the flips that they should.")


def measure(contender, settings):
    def batches():
        yield from contender.run(jpeg_paths(settings))

    return consumer.steady_rate(batches(), warm_up=1, seconds=3)


AUGMENT = Table(
    "augment",
    f"{FILES:,} files of {WIDTH} by {HEIGHT}, shuffled, with a random resized crop to {CROP} by "
    f"{CROP}, a flip and normalising to float32, batch {BATCH}.",
    {
        "ladle": Contender("ladle", "`ImageFolder`, `RandomCrop` and `Normalize`", with_ladle),
        "tf.data": Contender(
            "tensorflow", "`decode_and_crop_jpeg`, autotuned, no antialiasing", with_tf_data
        ),
        "tf.data-antialias": Contender(
            "tensorflow", "the same with Pillow's filter", partial(with_tf_data, antialias=True)
        ),
        "torch": Contender("torch", "2 workers, Pillow", with_torch),
        "spdl": Contender("spdl.pipeline", "2 threads, Pillow, a batch a task", with_spdl),
    },
    {"rate": "samples/s", "first_batch": "first batch, ms"},
    check,
    measure,
    lambda medians: [
        versus(medians, "rate", "tf.data", ">=", 1.5),
        versus(medians, "rate", "torch", ">=", 2.5),
        versus(medians, "rate", "spdl", ">", 1, binding=False),
    ],
    write_files,
)
