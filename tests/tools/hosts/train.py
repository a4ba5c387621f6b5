"""The job that each host runs under torchrun. It goes on from its latest checkpoint, if any.

    torchrun ... train.py DATA_URL CHECKPOINTS_URL RECORD_FILE

The hosts share nothing but S3. Apart from the calls of `record`, this is an ordinary job.
"""

import gc
import json
import sys
import time

import fsspec
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from schedule import CHECKPOINT_EVERY, EPOCHS, GLOBAL_BATCH_SIZE
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ladle
import ladle.torch


def prepare(row):
    letters = np.frombuffer(row["text"][:16].encode(), np.uint8)
    return row["key"], letters / 64 - 1, row["score"]


def row_losses(model, micro):
    _, x, y = micro.data
    return (model(x)[:, 0] - y).square()


def open_data(url):
    options = {
        "index_dir": f"{url}/indexes",
        "local_cache": ladle.Cache("100MB", path="blocks"),
        "shuffle_window": "256KiB",  # a small part of the data, as it is of a real corpus
    }
    return ladle.Mix(
        [
            ladle.Parquet(f"{url}/parquet", **options),
            ladle.Tar(f"{url}/tar", {"key": "id", "text": "txt", "score": "json"}, **options),
            ladle.Jsonl(f"{url}/jsonl", **options),
        ]
    )


def train(data_url, checkpoints_url, record_file):
    def record(event, **facts):
        with open(record_file, "a") as file:
            print(json.dumps({"event": event, "time": time.monotonic(), **facts}), file=file)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    dist.init_process_group("gloo")
    source = open_data(data_url)
    record("opened")
    loader = ladle.Loader(
        source,
        global_batch_size=GLOBAL_BATCH_SIZE,
        order=ladle.Stripes(12),
        prepare=prepare,
        # About ten steps. By default, workers would read whole epochs of so little data ahead.
        workers=ladle.Processes(2, prefetch="64KiB"),
        to="torch",
    )
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers.double())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    store, latest = fsspec.url_to_fs(f"{checkpoints_url}/latest")
    if store.exists(latest):
        dcp.load(saved := state(), checkpoint_id=store.read_text(latest))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )

    with loader:
        while loader.epoch < EPOCHS:
            for batch in loader.batches():
                ladle.torch.accumulate(model, batch, row_losses, 16, reduction="none")
                optimizer.step()
                record("step", step=batch.step, ids=batch.ids.tolist(), keys=batch.data[0].tolist())
                if (batch.step + 1) % CHECKPOINT_EVERY == 0:
                    dcp.save(state(), checkpoint_id=(url := f"{checkpoints_url}/{batch.step + 1}"))
                    # Only once it is whole, so that a kill cannot leave half a checkpoint in use.
                    if dist.get_rank() == 0:
                        store.pipe(latest, url.encode())
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    record("done", weights=weights, bytes_fetched=loader.stats.bytes_fetched)

    dist.barrier()
    model = None
    gc.collect()  # While a DDP model lives, the group's threads do, and may abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    train(*sys.argv[1:])
