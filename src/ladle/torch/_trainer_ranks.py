"""Shards a loader as its trainer shards a stock one, where some processes take the same rows."""

from functools import lru_cache
from typing import Any

import torch

from ladle import backends
from ladle.loader import Loader
from ladle.plan.shard import Shard
from ladle.steering.loader_view import view_of


def follow_trainer(loader: Loader, rank: int, ranks: int, device: Any) -> None:
    """Make a loader the data-parallel rank `rank` of `ranks`. Every process must call this.

    Where each process is a rank of its own, the trainer adds nothing to what the loader finds by
    itself, or was told. A loader with `shard=None` keeps all its data.
    """
    if ranks >= backends.ranks():
        return
    view, needed = view_of(loader), Shard(rank, ranks)
    if view.detects_shard and (view.group.own is None or view.shard() != needed):
        by_process = tuple(backends.gather_over_ranks(rank))
        view.shard_over(_data_parallel_mesh(torch.distributed.group.WORLD, by_process, device.type))
    if view.shard() not in (needed, Shard(0, 1)):
        raise ValueError(
            f"The trainer's model parallelism makes process {torch.distributed.get_rank()} "
            f"{needed}, and the loader is {view.shard()}. Leave out the loader's shard=, so that "
            "it follows the trainer."
        )


@lru_cache(1)
def _data_parallel_mesh(world: Any, by_process: tuple[int, ...], device_type: str) -> Any:
    """Build the mesh from each process's rank, once for each `world`.

    The trainer's own mesh will not do: it may lack a data-parallel dimension, or have two.
    """
    ranks = torch.tensor(by_process, device="cpu")
    sharing = ranks.bincount()
    if sharing.min() != sharing.max():
        raise ValueError(
            f"The trainer gives its processes the data-parallel ranks {by_process!s:.200}. "
            "Give each rank equally many processes."
        )
    processes = ranks.argsort(stable=True).reshape(len(sharing), -1)
    names = "data", "same_rows"
    return torch.distributed.DeviceMesh(device_type, processes, mesh_dim_names=names)["data"]
