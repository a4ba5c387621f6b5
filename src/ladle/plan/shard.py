"""Which part of each step this process takes."""

import os
from dataclasses import dataclass

from ladle import backends
from ladle._checks import whole


@dataclass(frozen=True)
class Shard:
    """Rank `rank` of `world_size`. Loaders with equal shards get identical batches."""

    rank: int
    world_size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "world_size", whole("world_size", self.world_size))
        object.__setattr__(self, "rank", whole("rank", self.rank, 0))
        if self.rank >= self.world_size:
            raise ValueError(
                f"rank {self.rank} is out of range for a world_size of {self.world_size}. "
                f"Use a rank from 0 to {self.world_size - 1}."
            )


def detect_shard() -> Shard:
    """Return the shard of the framework's process group, else that of the environment."""
    group = backends.process_group()
    if group is not None:
        return Shard(*group)
    rank, world_size = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or None
    try:
        # Several ranks with no RANK must not all take the part of rank 0.
        if rank is None and int(world_size or 1) > 1:
            raise ValueError("the rank is missing.")
        return Shard(int(rank or 0), int(world_size or 1))
    except ValueError as error:
        raise ValueError(
            f"shard='auto' found RANK={rank!r} and WORLD_SIZE={world_size!r}: {error} "
            "Set both, or pass shard=Shard(rank, world_size), or shard=None for all the data."
        ) from None
