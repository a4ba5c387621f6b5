"""`Shard`, and how a process finds its rank from a process group or a launcher's variables."""

import os
from dataclasses import dataclass

from ladle import backends
from ladle._checks import whole
from ladle._warnings import warn

# Each launcher's variables for the rank and the number of ranks. Inner launchers are tried before
# srun, because srun may have started torchrun once for each machine, or mpirun's daemons.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


@dataclass(frozen=True)
class Shard:
    """Says which part of each step this process takes. Give it as a loader's `shard`.

    Two loaders that are built alike and have equal shards get identical batches.

    - `rank`: the number of this process among the data-parallel ranks, from 0.
    - `world_size`: the number of data-parallel ranks.

    Attributes:

    - `rank`, `world_size`: the values given, read-only.
    """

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

    @classmethod
    def from_launcher(cls) -> "Shard":
        """Return the shard in the environment variables that torchrun, mpirun or srun has set.

        Use it if your program starts no process group. It returns `Shard(0, 1)` in a process that
        none of those launchers started, which includes the body of an sbatch script.
        """
        return _from_variables("Shard.from_launcher()", *_launcher_variables())


def _launcher_variables() -> tuple[str, str]:
    """Return the names of the variables that hold this process's rank and the number of ranks."""
    found = os.environ.get
    for rank, size in _LAUNCHERS:
        if found(rank):
            return rank, size
    if found("SLURM_STEP_NUM_TASKS"):
        return "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
    # sbatch sets SLURM_NTASKS too, and a SLURM_PROCID of 0, for a script that runs only once.
    if found("SLURM_NTASKS") and (found("SLURM_STEP_ID") or found("SLURM_PROCID", "0") != "0"):
        return "SLURM_PROCID", "SLURM_NTASKS"
    return next((names for names in _LAUNCHERS if found(names[1])), _LAUNCHERS[0])


def detect_shard() -> Shard:
    """Return the shard of the framework's process group, else that of the environment."""
    group = backends.process_group()
    if group is not None:
        return Shard(*group)
    return _from_variables("shard='auto'", "RANK", "WORLD_SIZE")


def likely_shard() -> Shard:
    """Guess the shard from what is known so far. Only its number of ranks is meant to be used."""
    group, size = backends.process_group(), os.environ.get("WORLD_SIZE", "")
    if group is not None:
        return Shard(*group)
    return Shard(0, max(1, int(size)) if size.isdecimal() else 1)


def warn_of_unseen_ranks() -> None:
    """Warn if "auto" finds no rank, although a launcher has started several tasks."""
    if backends.process_group() is not None or os.environ.get("RANK"):
        return
    variable = _launcher_variables()[1]
    tasks = os.environ.get(variable, "")
    if tasks.isdecimal() and int(tasks) > 1:
        warn(
            f"{variable} shows {tasks} tasks, but shard='auto' finds no process group and no RANK, "
            "so each task takes all the data. Start the process group before using the loader, or "
            "pass shard=ladle.Shard.from_launcher(). If that is meant, pass shard=None."
        )


def _from_variables(subject: str, rank_variable: str, size_variable: str) -> Shard:
    rank, world_size = os.environ.get(rank_variable) or None, os.environ.get(size_variable) or None
    try:
        # Several ranks with no rank must not all take the part of rank 0.
        if rank is None and int(world_size or 1) > 1:
            raise ValueError("the rank is missing.")
        return Shard(int(rank or 0), int(world_size or 1))
    except ValueError as error:
        raise ValueError(
            f"{subject} found {rank_variable}={rank!r} and {size_variable}={world_size!r}: {error} "
            "Set both, or pass shard=Shard(rank, world_size), or shard=None for all the data."
        ) from None
