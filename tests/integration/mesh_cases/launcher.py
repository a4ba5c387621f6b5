"""Runs each check on four fresh ranks. They are forked, so that torch is imported only once."""

import datetime
import json
import multiprocessing
import os
import tempfile
import traceback
import warnings
from importlib import import_module
from pathlib import Path

import torch
import torch._dynamo  # or each rank would import it for itself
import torch.distributed as dist

RANKS = 4


def join(rank, ranks, name="store"):
    """Start the default process group. A collective that is never answered times out."""
    store = f"file://{Path(name).resolve()}"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), ranks, rank)


def on_rank(check, rank, folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", category=UserWarning, module=r"ladle|on_")
    try:
        join(rank, RANKS)
        check(rank)
        if dist.is_initialized():
            dist.barrier()
        outcome = "ok"
    except BaseException:
        outcome = traceback.format_exc()
    Path(f"outcome{rank}").write_text(outcome)


def outcomes(name):
    module, function = name.split(".")
    check, fork = getattr(import_module(module), function), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        ranks = [fork.Process(target=on_rank, args=(check, rank, folder)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        files = [Path(folder, f"outcome{rank}") for rank in range(RANKS)]
        return [file.read_text() if file.exists() else "died" for file in files]


def main(names):
    print(json.dumps({name: outcomes(name) for name in names}))
