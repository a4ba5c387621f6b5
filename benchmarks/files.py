"""The rows `jpeg` and `parquet`: reading and decoding files.

A `jpeg` contender takes the paths and labels, and gives a function whose every call is one newly
shuffled epoch. All use libjpeg-turbo's accurate DCT and smooth upsampling.
"""

import itertools
import time
from functools import partial
from pathlib import Path

import numpy as np

from . import consumer, memory
from .table import Contender, Table, versus

FILES, HEIGHT, WIDTH, CROP, BATCH, CORES = 2000, 375, 500, 224, 64, 2
TOP, LEFT = (HEIGHT - CROP) // 2, (WIDTH - CROP) // 2


def write_jpegs(folder):
    """Cut each from one of scikit-learn's two photographs, and give it a class of its own."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs, rng = load_sample_images().images, np.random.default_rng(0)
    for number in range(FILES):
        photograph = photographs[number % 2]
        top, left = rng.integers(np.subtract(photograph.shape[:2], (HEIGHT, WIDTH)))
        path = folder / "jpeg" / f"{number:04}" / "image.jpg"
        path.parent.mkdir(parents=True)
        Image.fromarray(photograph[top : top + HEIGHT, left : left + WIDTH]).save(path, quality=90)
    return {"root": str(folder / "jpeg")}


def by_simplejpeg(path):
    import simplejpeg

    with open(path, "rb") as stream:
        return simplejpeg.decode_jpeg(stream.read())[TOP : TOP + CROP, LEFT : LEFT + CROP]


def by_pillow(path):
    from PIL import Image

    with Image.open(path) as image:
        return np.array(image.crop((LEFT, TOP, LEFT + CROP, TOP + CROP)))


class Pictures:
    def __init__(self, paths, decode):
        self.paths, self.decode = paths, decode

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.decode(self.paths[index]), index

    def batch(self, ids):
        return np.stack([self.decode(self.paths[index]) for index in ids]), np.asarray(ids)


class Steps:
    """Each iteration gives the ids of one newly shuffled epoch, a batch at a time."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(np.split(self.rng.permutation(FILES), range(BATCH, FILES, BATCH)))


def with_ladle(paths):
    import ladle

    source = ladle.ImageFolder(Path(paths[0]).parent.parent, crop=CROP)
    loader = ladle.Loader(source, batch_size=BATCH, shuffle=True)
    return lambda: loader


def with_tf_data(paths):
    import tensorflow as tf

    def decode(path, label):
        window = [TOP, LEFT, CROP, CROP]
        data = tf.io.read_file(path)
        return tf.io.decode_and_crop_jpeg(data, window, 3, dct_method="INTEGER_ACCURATE"), label

    dataset = tf.data.Dataset.from_tensor_slices((paths, np.arange(FILES))).shuffle(FILES)
    dataset = dataset.map(decode, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    dataset = dataset.batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return lambda: dataset


def with_nodes(paths):
    from torchdata import nodes

    batch = Pictures(paths, by_simplejpeg).batch
    node = nodes.ParallelMapper(nodes.IterableWrapper(Steps()), batch, CORES, method="thread")
    loader = nodes.Loader(node)
    return lambda: loader


def with_torch(decode):
    def build(paths):
        from torch.utils.data import DataLoader

        pictures = Pictures(paths, decode)
        loader = DataLoader(pictures, BATCH, True, num_workers=CORES, persistent_workers=True)
        return lambda: loader

    return build


def with_bare_threads(paths):
    from concurrent.futures import ThreadPoolExecutor

    pool, steps = ThreadPoolExecutor(CORES), Steps()
    return lambda: pool.map(Pictures(paths, by_simplejpeg).batch, steps)


def jpeg_paths(settings):
    return sorted(map(str, Path(settings["root"]).glob("*/*.jpg")))


def check_jpeg(contender, settings):
    paths, labels = jpeg_paths(settings), []
    for x, y in contender.run(paths)():
        for pixels, label in zip(np.asarray(x), np.asarray(y).tolist(), strict=True):
            labels.append(label)
            # A decoder that crops cannot blend the colours of its edge with those outside it.
            inner = np.s_[2:-2, 2:-2]
            if label % 10 == 0 and not np.array_equal(
                pixels[inner], by_pillow(paths[label])[inner]
            ):
                raise RuntimeError(f"The pixels of {paths[label]} are not those of Pillow.")
    if labels == sorted(labels) or sorted(labels) != list(range(FILES)):
        raise RuntimeError("The epoch was not a shuffle of the files.")


def measure_jpeg(contender, settings):
    epoch = contender.run(jpeg_paths(settings))
    batches = itertools.chain.from_iterable(epoch() for _ in itertools.count())
    return consumer.steady_rate(batches, warm_up=1, seconds=3)


JPEG = Table(
    "jpeg",
    f"{FILES:,} files of {WIDTH} by {HEIGHT}, shuffled, decoded and cropped to {CROP} by {CROP}, "
    f"batch {BATCH}.",
    {
        "ladle": Contender("ladle", f"`ImageFolder(root, crop={CROP})`", with_ladle),
        "tf.data": Contender("tensorflow", "`decode_and_crop_jpeg`, autotuned", with_tf_data),
        "nodes": Contender("torchdata.nodes", "2 threads, simplejpeg, a batch a task", with_nodes),
        "torch": Contender("torch", "2 workers, Pillow", with_torch(by_pillow)),
        "torch-turbo": Contender("torch", "2 workers, simplejpeg", with_torch(by_simplejpeg)),
        "bare": Contender("simplejpeg", "2 threads that decode whole images", with_bare_threads),
    },
    {"rate": "samples/s", "first_batch": "first batch, ms"},
    check_jpeg,
    measure_jpeg,
    lambda medians: [
        *(versus(medians, "rate", peer, ">", 1) for peer in ("tf.data", "nodes", "torch-turbo")),
        versus(medians, "rate", "torch", ">=", 1.5),
        versus(medians, "rate", "bare", ">=", 1, binding=False),
    ],
    write_jpegs,
)

PARTS, PART_ROWS, GROUP_ROWS, FEATURES = 8, 1_000_000, 100_000, 32


def write_parquet(folder, as_vectors):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, total, root = np.random.default_rng(0), 0, folder / "parquet"
    root.mkdir()
    for part in range(PARTS):
        values = rng.random((FEATURES, PART_ROWS), np.float32)
        if as_vectors:
            columns = {"x": pa.FixedSizeListArray.from_arrays(values.T.ravel(), FEATURES)}
        else:
            columns = {f"x{number}": column for number, column in enumerate(values)}
        table = pa.table(columns | {"label": rng.integers(10, size=PART_ROWS)})
        pq.write_table(table, root / f"{part}.parquet", row_group_size=GROUP_ROWS)
        total += checksum(table)
    return {"root": str(root), "checksum": total % 2**64}


def checksum(batch):
    """Sum up rows: their order does not count, but what stands together in one does."""
    if "x" not in getattr(batch, "column_names", batch):
        columns = [np.asarray(batch[f"x{number}"]) for number in range(FEATURES)]
    elif isinstance(batch, dict):
        columns = batch["x"].T
    else:
        columns = batch["x"].combine_chunks().flatten().to_numpy().reshape(-1, FEATURES).T
    words = np.asarray(batch["label"]).astype(np.uint64)
    for column in columns:
        words = (words ^ column.view(np.uint32)) * np.uint64(0x9E3779B97F4A7C15)
    return int(words.sum())


def ladle_pass(root):
    import ladle

    return ladle.Loader(ladle.Parquet(root), batch_size=1024, shuffle=True)


def plain_read(root):
    import pyarrow.parquet as pq

    return [pq.read_table(root)]


def check_parquet(contender, settings):
    if sum(map(checksum, contender.run(settings["root"]))) % 2**64 != settings["checksum"]:
        raise RuntimeError("The rows are not those that were written.")


def measure_parquet(contender, settings):
    """Open the files and read all the rows, twice. The second time, memory is mapped already."""
    import pyarrow as pa

    # The first conversion imports pandas, if it is there.
    pa.array([0]).to_numpy()
    memory.reset_peak_rss()
    before, figures = memory.peak_rss(), {}
    for name in ("first_pass", "second_pass"):
        start = time.perf_counter()
        rows = sum(len(batch["label"]) for batch in contender.run(settings["root"]))
        figures[name] = time.perf_counter() - start
        figures.setdefault("memory", memory.peak_rss() - before)
        assert rows == PARTS * PART_ROWS
    return figures


def parquet_table(name, layout, as_vectors):
    return Table(
        name,
        f"One pass over {PARTS} files of {PART_ROWS:,} rows of {layout} and a label, 1.1 GB once "
        f"decoded, in row groups of {GROUP_ROWS:,}. Opening the files is counted.",
        {
            "ladle": Contender("pyarrow.parquet", "shuffled, batch 1,024", ladle_pass),
            "pyarrow": Contender("pyarrow.dataset", "`read_table`, on all cores", plain_read),
        },
        {"first_pass": "first pass, s", "second_pass": "second pass, s", "memory": "peak, MB"},
        check_parquet,
        measure_parquet,
        lambda medians: [
            versus(medians, metric, "pyarrow", "<=", 2) for metric in ("first_pass", "second_pass")
        ],
        partial(write_parquet, as_vectors=as_vectors),
    )


VECTORS = parquet_table("parquet-vectors", f"a list of {FEATURES} float32", True)
COLUMNS = parquet_table("parquet-columns", f"{FEATURES} columns of float32", False)
