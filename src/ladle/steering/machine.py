"""Works out how many cores and how much memory one rank may use for its workers."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ladle import backends
from ladle.sources.reader import cores

# The number of ranks on this machine, as set by torchrun or Ray, Open MPI, MPICH and Slurm.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
# If only the size of the whole job is known, assume at most this many ranks on this machine.
_RANKS_A_MACHINE = 8
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Resources(NamedTuple):
    """One rank's share of its machine."""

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
    """Count the launcher's cores too, so that a pinned rank's share is not divided twice."""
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
    """Yield the numbers in `files`, for this process's cgroup and for each of its ancestors.

    `controller` is "" for cgroup version 2. A cgroup with no limit yields nothing.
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
