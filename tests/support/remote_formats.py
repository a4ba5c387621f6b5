"""The same 40 samples in each format, on a `RangeServer`."""

import gzip
import io
import os
from functools import partial

import numpy as np
import pyarrow.parquet
from PIL import Image

import ladle
from support.records import records, tar

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

IDS = list(range(40))


def _written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def _parquet(ids):
    table = pyarrow.table({"id": ids})
    return _written(lambda file: pyarrow.parquet.write_table(table, file, row_group_size=5))


def _image(index):
    return _written(lambda file: Image.new("RGB", (4, 4), (index, 0, 0)).save(file, "PNG"))


_WRITERS = {
    "parquet": _parquet,
    "csv": lambda ids: b"id\n" + b"".join(b"%d\n" % index for index in ids),
    "npy": lambda ids: _written(lambda file: np.save(file, ids)),
    "npz": lambda ids: _written(lambda file: np.savez_compressed(file, id=ids)),
    "tar": lambda ids: tar((f"{index}.cls", b"%d" % index) for index in ids),
    "tfrecord": lambda ids: gzip.compress(records({"id": index} for index in ids)),
}
READERS = {
    "parquet": ladle.Parquet,
    "csv": ladle.Csv,
    "npy": ladle.Npy,
    "npz": ladle.open,
    "tar": ladle.Tar,
    "tfrecord": ladle.TFRecords,
    "png": ladle.ImageFolder,
}


def serve(server, kind):
    """Put the samples on the server, and return a function that makes a source of them."""
    if kind == "png":
        # A web server has no folders.
        server.files |= {f"/png/all/{index % 2}/{index}.png": _image(index) for index in IDS}
        s3 = {"endpoint_url": server.url, "key": "a", "secret": "b"}
        s3["client_kwargs"] = {"region_name": "us-east-1"}
        return partial(ladle.ImageFolder, "s3://png/all", storage_options=s3)
    parts = {f"/{kind}/{part}.{kind}": IDS[10 * part :][:10] for part in range(4)}
    server.files |= {path: _WRITERS[kind](ids) for path, ids in parts.items()}
    return partial(READERS[kind], [server.url + path for path in parts])
