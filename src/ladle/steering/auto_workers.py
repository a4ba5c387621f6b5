"""Implements `workers="auto"`: picks threads or processes from the measured cost of a sample."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ladle.fetch.auto.cost_meter import Cost
from ladle.fetch.auto.user_code import is_declared, user_code
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.workers.kinds import Processes, Threads, Workers, pool_spec
from ladle.steering.machine import Resources, own_resources

if TYPE_CHECKING:
    from ladle.fetch.auto.choice import Choose

# The rough overhead of getting a batch from workers: for the batch, and for each row.
_BATCH_SECONDS, _ROW_SECONDS = 250e-6, 2e-6
# Workers also do not pay off for a batch under a millisecond, if its rows are this cheap.
_BRIEF_BATCH_SECONDS, _BRIEF_ROW_SECONDS = 1e-3, 20e-6
_MOST_THREADS, _MOST_BUSY_WORKERS = 256, 32
_PROCESSES_A_CORE = _MOST_SPARE = 8
# Allow each process 400 MB, enough to import a framework, and use at most half of the memory.
_PROCESS_BYTES = 2 * 400e6
# About how many threads one interpreter can wake a second, and the most processes to use past that.
_WAKINGS, _MOST_THREADED_PROCESSES = 21_000, 4
# The loop needs the GIL too.
_GIL_FOR_THREADS = 0.8
# Threads start at once and share the dataset, so they are preferred if they come this close.
_CLOSE = 0.9


def chooser(spec: PipelineSpec) -> Choose | None:
    """Return the function that picks workers from timed reads, or None for the source's default."""
    # A source with blocks works in bursts, so timing a few steps says nothing about it.
    return None if spec.source.traits.blocks is not None and not user_code(spec) else choose


def choose(spec: PipelineSpec, cost: Cost, rows: int, drawn: bool) -> list[Workers]:
    """Return the workers to try on this machine, best first. An empty list means read inline."""
    code = user_code(spec)
    safe = all(map(is_declared, code))
    can_use_read_threads = spec.can_use_read_threads and not spec.has_callbacks
    return ranked(
        cost,
        rows,
        own_resources(),
        ours=not code,
        safe=safe,
        drawn=drawn,
        can_use_read_threads=can_use_read_threads,
    )


def ranked(
    cost: Cost,
    rows: int,
    resources: Resources,
    *,
    ours: bool,
    safe: bool,
    drawn: bool,
    can_use_read_threads: bool,
) -> list[Workers]:
    """Return the workers to try, best first, given the `cost` of one row and batches of `rows`.

    - `ours`: only Ladle's own code runs.
    - `safe`: all of the user's code may run on threads.
    - `drawn`: the user's code draws from the global random generators.
    - `can_use_read_threads`: reading is the whole cost, so threads in a process can share it.
    """
    if drawn:
        # Only processes seed the global generators, and the values must not depend on a timing.
        return [Processes(1) if is_cheap(cost, rows) else processes_for(cost, resources)]
    if is_cheap(cost, rows):
        return []
    if ours:
        # Ladle's own sources release the GIL, and share their decoded blocks among threads.
        return [threads_for(cost._replace(gil=0.0), resources)]
    processes, threads = processes_for(cost, resources), threads_for(cost, resources)
    if not safe:
        return [processes]
    threaded = int(
        min(resources.cores, _MOST_THREADED_PROCESSES, resources.memory / _PROCESS_BYTES)
    )
    if (
        can_use_read_threads
        and threaded > 1
        and pool_spec(threads).size == _MOST_THREADS > _WAKINGS * cost.seconds
    ):
        return [Processes(threaded, threads=_MOST_THREADS), threads]
    gil = cost.gil / 2 if mostly_waits(cost) else cost.gil  # too high: see `threads_for`
    by_threads = max(row_seconds(cost, threads, resources), gil / _GIL_FOR_THREADS)
    if _CLOSE * by_threads <= row_seconds(cost, processes, resources):
        return [threads]
    return [processes, threads]


def is_cheap(cost: Cost, rows: int) -> bool:
    """Tell whether sending a batch to workers would cost about as much as reading it inline."""
    brief = min(_BRIEF_BATCH_SECONDS, _BATCH_SECONDS + rows * _BRIEF_ROW_SECONDS)
    return cost.seconds * rows < max(brief, _BATCH_SECONDS + rows * _ROW_SECONDS)


def mostly_waits(cost: Cost) -> bool:
    return cost.cpu < cost.seconds / 2


def processes_for(cost: Cost, resources: Resources) -> Processes:
    busy = cost.seconds / max(cost.cpu / resources.cores, 1e-9)
    room = resources.memory / _PROCESS_BYTES
    most = min(_MOST_BUSY_WORKERS, _PROCESSES_A_CORE * resources.cores, room)
    return Processes(max(1, int(min(busy + 0.25, most))))


def threads_for(cost: Cost, resources: Resources) -> Threads:
    busy = max(1.0, cost.seconds / max(cost.cpu / resources.cores, cost.gil, 1e-9))
    if not mostly_waits(cost):
        return Threads(min(int(busy + 0.25), _MOST_BUSY_WORKERS))
    # A single thread computes slowly after each wait, because its core has gone cold. So the more
    # it waits, the more its CPU time is overestimated, and the more spare threads are worthwhile.
    spare = min(cost.seconds / max(cost.cpu, 1e-9), _MOST_SPARE)
    return Threads(min(2 ** math.ceil(math.log2(spare * busy)), _MOST_THREADS))


def row_seconds(cost: Cost, workers: Workers, resources: Resources) -> float:
    return max(cost.seconds / pool_spec(workers).readers, cost.cpu / resources.cores)
