"""How each contender of the row `remote` stores the documents, and reads one rank's share.

A writer fills a folder. A reader takes a `Rank`, and returns an iterable of batches of ids and
texts. It fetches nothing but what describes the dataset until that is iterated.
"""

import os
import sys
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

from ..server import Server
from . import documents

RANKS, ROWS, MEAN, BATCH = 8, 2**19, 2**12, 256
SHARDS = 64
MIXED = 2**13  # the rows that a peer's rank shuffles at a time
# Libraries read these as they are imported.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


class Rank(NamedTuple):
    """One of `RANKS`, alone on its machine, with an empty folder for its caches."""

    number: int
    server: Server
    scratch: str

    def environment(self):
        """Return the variables that name this rank, and keep every library to the one server."""
        return OFFLINE | {
            "RANK": str(self.number),
            "GLOBAL_RANK": str(self.number),
            "WORLD_SIZE": str(RANKS),
            "NNODES": str(RANKS),
            "LOCAL_WORLD_SIZE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "S3_ENDPOINT_URL": self.server.url,
            "AWS_ENDPOINT_URL": self.server.url,
            "AWS_ACCESS_KEY_ID": "any",
            "AWS_SECRET_ACCESS_KEY": "any",
            "AWS_DEFAULT_REGION": "us-east-1",
            "no_proxy": "127.0.0.1",
            "HF_HOME": f"{self.scratch}/hf",
            "LADLE_CACHE_DIR": f"{self.scratch}/ladle",
        }


def _write_shards(write, folder):
    each = ROWS // SHARDS
    for number in range(SHARDS):
        write(
            folder / f"{number:02}.{folder.name}", range(number * each, (number + 1) * each), MEAN
        )


def _collate(rows):
    return {"id": [row["id"] for row in rows], "text": [row["text"] for row in rows]}


def _striped(rank, reader, bucket, *arguments):
    import ladle

    source = getattr(ladle, reader)(
        f"s3://{bucket}/*.{bucket}",
        *arguments,
        shuffle_window="512MiB",
        index_dir=f"s3://{bucket}/indexes",
        storage_options=rank.server.s3_options,
    )
    return ladle.Loader(source, BATCH, order=ladle.Stripes(), shard=ladle.Shard(rank.number, RANKS))


def ladle_tfrecords(rank):
    return _striped(rank, "TFRecords", "tfrecord", {"id": {}, "text": {"dtype": str}})


def ladle_parquet(rank):
    return _striped(rank, "Parquet", "parquet")


def import_streaming():
    """Import MosaicML Streaming. Its example datasets, which are not used, need torchvision."""
    if find_spec("torchvision") is None:
        sys.modules.setdefault("streaming.vision", ModuleType("streaming.vision"))
    import streaming

    return streaming


def _write_mds(folder):
    options = {"columns": {"id": "int", "text": "str"}, "size_limit": "32mb"}
    with import_streaming().MDSWriter(out=str(folder), **options) as writer:
        for row in documents.rows(range(ROWS), MEAN):
            writer.write(row)


def streaming(rank):
    import torch

    # It takes its rank from the environment, and uses the group only for barriers.
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    dataset = import_streaming().StreamingDataset(
        remote="s3://mds",
        local=f"{rank.scratch}/mds",
        batch_size=BATCH,
        shuffle=True,
        shuffle_block_size=MIXED,
        num_canonical_nodes=RANKS,
        predownload=MIXED,
    )
    return torch.utils.data.DataLoader(dataset, BATCH, num_workers=2, collate_fn=_collate)


def _write_chunks(folder):
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(folder), chunk_bytes="16MB")
    for row in documents.rows(range(ROWS), MEAN):
        writer.add_item(row["id"], row)
    writer.done()
    writer.merge()


def litdata(rank):
    import litdata
    from litdata.streaming import downloader

    # Its fast client, obstore, needs this for a server without TLS, and no argument passes it on.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    os.environ["LITDATA_ASYNC_DOWNLOAD_CONCURRENCY"] = "4"
    dataset = litdata.StreamingDataset(
        "s3://chunks",
        cache_dir=f"{rank.scratch}/chunks",
        shuffle=True,
        storage_options={"endpoint_url": rank.server.url},
    )
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, collate_fn=_collate)


def _from_members(samples):
    return {
        "id": [int(sample["__key__"]) for sample in samples],
        "text": [sample["txt"].decode() for sample in samples],
    }


def webdataset(rank, *, workers=4):
    import torch
    import webdataset

    urls = f"{rank.server.url}/tar/{{00..{SHARDS - 1}}}.tar"
    dataset = (
        webdataset.WebDataset(urls, shardshuffle=SHARDS, nodesplitter=webdataset.split_by_node)
        .shuffle(MIXED // workers)
        .batched(BATCH, collation_fn=_from_members)
    )
    # Without a function of its own, torch would go through each batch value by value.
    return torch.utils.data.DataLoader(dataset, None, num_workers=workers, collate_fn=dict)


def _write_arrow(path, ids, mean):
    import pyarrow

    table = pyarrow.Table.from_pylist(list(documents.rows(ids, mean)))
    with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, documents.ROW_GROUP_BYTES // mean)


def hugging_face(rank):
    import datasets
    from datasets.distributed import split_dataset_by_node

    dataset = datasets.load_dataset(
        "arrow",
        data_files="s3://arrow/*.arrow",
        split="train",
        streaming=True,
        features=datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string")),
        storage_options=rank.server.s3_options,
        cache_dir=f"{rank.scratch}/datasets",
    )
    # In Arrow's format it shuffles and batches whole tables, with no Python work for each row.
    dataset = split_dataset_by_node(dataset.with_format("arrow"), rank.number, RANKS).shuffle(
        0, buffer_size=MIXED, max_buffer_input_shards=4
    )
    return (table.to_pydict() for table in dataset.iter(BATCH))


# By the name of their bucket, the slowest first.
WRITERS = {
    "tar": partial(_write_shards, documents.write_tar),
    "chunks": _write_chunks,
    "mds": _write_mds,
    "tfrecord": partial(_write_shards, documents.write_tfrecord),
    "parquet": partial(_write_shards, documents.write_parquet),
    "arrow": partial(_write_shards, _write_arrow),
}
