"""Runs each check on four fresh ranks. They are forked, so that torch is imported only once."""

import datetime
import json
import os
import tempfile
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch._dynamo  # or each rank would import it for itself
import torch.distributed as dist
from support.forked_ranks import on_forked_ranks

RANKS = 4


def join(rank, ranks, name="store"):
    """Start the default process group. A collective that is never answered times out."""
    store = f"file://{Path(name).resolve()}"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), ranks, rank)


def on_rank(check, folder, rank):
    os.chdir(folder)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", category=UserWarning, module=r"ladle|on_")
    join(rank, RANKS)
    check(rank)
    if dist.is_initialized():
        dist.barrier()


def failure_of(name):
    module, function = name.split(".")
    check = getattr(import_module(module), function)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        try:
            on_forked_ranks(RANKS, partial(on_rank, check, folder))
        except (AssertionError, EOFError) as error:
            return str(error) or "A rank died."
    return None


def main(names):
    print(json.dumps({name: failure_of(name) for name in names}))
