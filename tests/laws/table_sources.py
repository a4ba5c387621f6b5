"""Tables, arrays on disk and images, as sources of the samples in rows.py."""

import functools
import tempfile
from pathlib import Path

import numpy as np
from support.arrow_files import write_arrow

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.combine.subset import subset
from ladle.sources.reader import Reader
from laws.rows import WIDTH, arrays, folder, sample

ROW_BYTES = 8 * (WIDTH + 1)


def new_folder():
    return Path(tempfile.mkdtemp(dir=folder()))


def table(n, start=0):
    import pyarrow as pa

    columns = arrays(n, start)
    return pa.table(columns | {"x": pa.FixedSizeListArray.from_arrays(columns["x"].ravel(), WIDTH)})


@functools.cache
def parquet_file(n):
    import pyarrow.parquet as pq

    pq.write_table(table(n), path := new_folder() / "rows.parquet", row_group_size=3)
    return path


def parquet(n):
    return ladle.Parquet(parquet_file(n), shuffle_window=9 * ROW_BYTES)


@functools.cache
def arrow_files(n):
    """A stream that can be mapped, and a compressed file."""
    root, most = new_folder(), n - n // 3
    write_arrow(root / "0.arrow", table(most), rows=3)
    write_arrow(root / "1.arrow", table(n - most, most), rows=2, footer=True, compression="lz4")
    return root


def arrow(n):
    root = arrow_files(n)
    return ladle.Concat(
        [ladle.open(root / f"{at}.arrow", shuffle_window=4 * ROW_BYTES) for at in "01"]
    )


@functools.cache
def interleaved_file(n):
    """Each sample twice. The column "kept" marks the first of the two."""
    import pyarrow.parquet as pq

    twice = table(n).take(np.arange(2 * n) // 2).append_column("kept", [np.arange(2 * n) % 2 == 0])
    pq.write_table(twice, path := new_folder() / "twice.parquet", row_group_size=5)
    return path


def chosen_rows(n):
    """A `where`, within two subsets that turn its order round and back again."""
    options = {"columns": ["id", "x"], "where": {"kept": True}, "shuffle_window": 9 * ROW_BYTES}
    backwards = np.arange(n)[::-1]
    return subset(subset(ladle.Parquet(interleaved_file(n), **options), backwards), backwards)


@functools.cache
def archives(n):
    """Four compressed, and one that is not."""
    root = new_folder()
    for part in range(5):
        start, stop = n * part // 5, n * (part + 1) // 5
        save = np.savez_compressed if part < 4 else np.savez
        save(root / f"{part}.npz", **arrays(stop - start, start))
    return root


def npz_and_table(n):
    root, most = archives(n - n // 3), n - n // 3
    compressed = ladle.Npy(root / "[0-3].npz", shuffle_window=5 * ROW_BYTES)
    return ladle.Concat([compressed, ladle.Npy(root / "4.npz"), table(n - most, most)])


class Widened(Reader):
    """Makes the samples of rows.py from the ids that a narrower source holds."""

    def __init__(self, inner, id_of):
        self.inner, self.id_of = as_reader(inner), id_of
        self.traits = self.inner.traits._replace(layout=None, lookahead=0)

    def __len__(self):
        return len(self.inner)

    def read(self, index):
        return sample(self.id_of(self.inner.read(index)))

    def read_many(self, ids):
        return [sample(self.id_of(own)) for own in self.inner.read_many(ids)]

    def cache_identity(self):
        return [self.inner]

    def probe(self, index):
        return self.inner.probe(index)


@functools.cache
def text_and_pictures(n):
    from PIL import Image

    root = new_folder()
    for part in range(3):
        ids = range(n // 2 * part // 3, n // 2 * (part + 1) // 3)
        (root / f"{part}.csv").write_text("\n".join(["id", *map(str, ids)]))
    for index in range(n // 2, n):
        Image.new("RGB", (1, 1), (index % 256, index // 256, 0)).save(root / f"{index:05}.png")
    return root


def csv_and_images(n):
    root = text_and_pictures(n)
    rows = Widened(ladle.Csv(root, shuffle_window=64), lambda row: int(row["id"]))
    images = Widened(ladle.ImageFolder(root), lambda pair: int(pair[0][0, 0] @ [1, 256, 0]))
    return ladle.Concat([rows, images])


SOURCES = {
    "parquet": parquet,
    "arrow": arrow,
    "chosen rows": chosen_rows,
    "npz and a table": npz_and_table,
    "csv and images": csv_and_images,
}
