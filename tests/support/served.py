"""Shards of each format, and the counting server of the benchmarks to read them from."""

import importlib.util
import io
import os

import numpy as np

import ladle
from support import ROOT
from support.records import records, tar

_spec = importlib.util.spec_from_file_location("server", ROOT / "benchmarks" / "server.py")
_server = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_server)
serving = _server.serving


def parquet(table, **options):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(table), stream := io.BytesIO(), **options)
    return stream.getvalue()


def npz(**arrays):
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


FORMATS = {
    # Its lists make the reader survey the first row groups.
    "parquet": lambda ids: parquet({"id": ids, "pair": [[index, 1] for index in ids]}),
    "tar": lambda ids: tar((f"{index}.id", b"%d" % index) for index in ids),
    "tfrecord": lambda ids: records({"id": index} for index in ids),
    "csv": lambda ids: b"id\n" + b"".join(b"%d\n" % index for index in ids),
    "npz": lambda ids: npz(id=np.array(ids)),
}


def write_shards(folder, ending, count, first=0):
    """Write shards of two rows each, and return their ids."""
    os.makedirs(folder, exist_ok=True)
    for number in range(count):
        ids = [first + 2 * number, first + 2 * number + 1]
        (folder / f"{number:02}.{ending}").write_bytes(FORMATS[ending](ids))
    return list(range(first, first + 2 * count))


def ids_in(source):
    with ladle.Loader(source, 16) as loader:
        return [int(index) for data in loader for index in data["id"]]


def data_sent(server):
    """Return the bytes that the server has sent of each file but the indexes, and start anew."""
    sent = server.counts(reset=True)["bytes_by_path"]
    return {path: count for path, count in sent.items() if "_ladle-index-" not in path}
