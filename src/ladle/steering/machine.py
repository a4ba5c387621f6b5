"""The part of the machine that one rank may fill with workers."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ladle import backends
from ladle.sources.reader import cores

# How torchrun and Ray, Open MPI, MPICH and Slurm tell the number of ranks on this machine.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
# Where only the size of the whole job is known, at most this many are taken to be here.
_RANKS_A_MACHINE = 8
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Resources(NamedTuple):
    cores: int
    memory: float  # bytes


def own_resources() -> Resources:
    ranks = _local_ranks()
    share = min(cores(), min(_cores_of_the_job(), _cpu_quota()) / ranks)
    return Resources(max(1, round(share)), _memory() / ranks)


def _local_ranks() -> int:
    for name in _LOCAL_RANKS:
        if count := _number(name):
            return count
    return min(max(backends.ranks(), _number("WORLD_SIZE")), _RANKS_A_MACHINE)


def _number(variable: str) -> int:
    digits = re.match(r"\d+", os.environ.get(variable, ""))  # Slurm writes "4(x2)"
    return int(digits[0]) if digits else 0


def _cores_of_the_job() -> int:
    """A rank that is pinned to a part of its launcher's cores need not divide that part again."""
    with suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    return cores()


def _cpu_quota() -> float:
    limits = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in limits), default=math.inf)


def _memory() -> float:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    with suppress(AttributeError, OSError, ValueError):
        limits.append([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")])
    return min((limit for (limit,) in limits), default=math.inf)


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in some files of this process's cgroup, and of each one above it.

    The controller is "" for version 2. A group with no limit yields nothing.
    """
    groups = [Path()]
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups = [own, *own.parents]
    for group in groups:
        with suppress(OSError, ValueError):
            texts = [(_CGROUPS / controller / group / name).read_text() for name in files]
            numbers = list(map(int, " ".join(texts).split()))
            if min(numbers) > 0:
                yield numbers
