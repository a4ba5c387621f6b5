"""The public kinds of worker, `Threads` and `Processes`, and the parsing of `workers=`."""

from __future__ import annotations

import numbers
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ladle._assignments import Settings
from ladle._checks import byte_budget, whole
from ladle.fetch.samples.spec import PipelineSpec
from ladle.sources.reader import cores

if TYPE_CHECKING:
    from ladle.fetch.workers.job_queue import JobQueue
    from ladle.fetch.workers.pool import Pool

# Values of `prefetch` that look like a count of batches or samples, as other loaders take, and not
# like bytes. 0 and 1 ask for the least in either unit.
_COUNTS = range(2, 1025)
_MOST_WORKERS = 16_384
# More threads than this would mostly wait for the GIL.
_MOST_CROP_THREADS = 16


class PoolSpec(NamedTuple):
    """The checked arguments of a `Workers` object, and the function that starts its pool."""

    size: int  # how many workers
    threads: int  # how many read threads in each worker
    prefetch: int | None
    timeout: float | None
    in_processes: bool  # If so they are slow to start, and all that they return is pickled.
    start: Callable[[JobQueue, PipelineSpec], Pool]

    @property
    def readers(self) -> int:
        """How many samples can be read at the same time."""
        return self.size * self.threads


class Workers(Settings, ABC):
    """The base of `Threads`, `Processes` and Ray's `Actors`. It holds settings only."""

    _threads = 1
    _in_processes = True

    def __init__(
        self, count: int, *, prefetch: int | str | None = None, timeout: float | None = None
    ) -> None:
        name = type(self).__name__
        self._count = whole(f"The number of {name}", count, most=_MOST_WORKERS)
        self._prefetch = None if prefetch is None else byte_budget("prefetch", prefetch, _COUNTS)
        if timeout is not None and (
            isinstance(timeout, bool) or not isinstance(timeout, numbers.Real)
        ):
            raise TypeError(f"timeout is {timeout!r}. Give seconds as a number, or None.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is {timeout}. Give more than 0 seconds, or None.")
        self._timeout = timeout

    @property
    def _spec(self) -> PoolSpec:
        limits = self._prefetch, self._timeout
        return PoolSpec(self._count, self._threads, *limits, self._in_processes, self._pool)

    @abstractmethod
    def _pool(self, queue: JobQueue, spec: PipelineSpec) -> Pool:
        """Start the workers. Their code is imported here, to keep `import ladle` quick."""

    def __repr__(self) -> str:
        threads = self._threads if self._threads > 1 else None
        options = {"threads": threads, "prefetch": self._prefetch, "timeout": self._timeout}
        given = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"{type(self).__name__}({self._count}{given})"


def pool_spec(workers: Workers) -> PoolSpec:
    return workers._spec  # noqa: SLF001


class Threads(Workers):
    """Workers that prefetch on threads. Pass them to a loader as `workers=`.

    Threads suit code that waits on storage or releases the GIL. The source and the callbacks must
    be thread-safe.

    - `count`: the number of threads.
    - `prefetch`: how many bytes to prefetch, as an int or as text such as `"1GiB"`. The default is
      just enough to keep the workers busy, up to 256 MiB or two batches, whichever is more.
    - `timeout`: the seconds that the loop waits on one sample before it raises `WorkerError`. By
      default there is no limit, and a warning names the sample after a minute.
    """

    _in_processes = False

    def _pool(self, queue: JobQueue, spec: PipelineSpec) -> Pool:
        from ladle.fetch.workers.threads import ThreadPool

        return ThreadPool(queue, spec, self._count, self._timeout)


class _CropThreads(Threads):
    """The default workers of a `RandomCrop`. The user's own code runs on one of them at a time."""

    def _pool(self, queue: JobQueue, spec: PipelineSpec) -> Pool:
        return super()._pool(queue, spec._replace(lock=threading.Lock()))

    def __repr__(self) -> str:
        return repr(Threads(self._count))


class Processes(Workers):
    """Workers that prefetch in separate processes. Pass them to a loader as `workers=`.

    Processes suit Python code that holds the GIL. Each is a fresh interpreter, not a fork. Lambdas
    and classes from a script or a notebook work, and no main guard is needed. Processes need Linux
    or macOS.

    - `count`: the number of processes.
    - `threads`: how many threads in each process call the dataset's `__getitem__`, which must then
      be thread-safe. Use it when slow storage needs more concurrent reads than one interpreter can
      manage. On Linux, a process with several threads is pinned to one core.
    - `prefetch`: how many bytes to prefetch, as an int or as text such as `"1GiB"`. The default is
      just enough to keep the workers busy, up to 256 MiB or two batches, whichever is more.
    - `timeout`: the seconds that the loop waits on one sample before it raises `WorkerError`. By
      default there is no limit, and a warning names the sample after a minute.
    """

    def __init__(
        self,
        count: int,
        *,
        threads: int = 1,
        prefetch: int | str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(count, prefetch=prefetch, timeout=timeout)
        self._threads = whole("threads", threads, most=_MOST_WORKERS)

    def _pool(self, queue: JobQueue, spec: PipelineSpec) -> Pool:
        from ladle.fetch.workers.processes import ProcessPool

        if self._threads > 1:
            spec = spec._replace(read_threads=(self._threads, self._count))
        return ProcessPool(queue, spec, self._count, self._timeout)


def takes_turns(workers: Any) -> bool:
    """Tell whether these are a `RandomCrop`'s default threads, which run user code in turn."""
    return isinstance(workers, _CropThreads)


def spelled(workers: Workers | int | None) -> str:
    """Return the text of the `workers` argument that gives these workers. "0" is inline."""
    return "None" if takes_turns(workers) else str(workers or 0)


def is_auto(workers: Any) -> bool:
    return isinstance(workers, str) and workers == "auto"


def as_workers(workers: Any, spec: PipelineSpec) -> Workers | None:
    """Return the workers that a loader's argument stands for, or None for inline."""
    if workers is None:
        threads = spec.source.traits.threads
        if spec.crops:
            return _CropThreads(max(threads, min(cores(), _MOST_CROP_THREADS)))
        # `Pad` and `Normalize` are no user's code, so they are safe on threads.
        users = spec._replace(collate=None) if spec.pad else spec
        users = users._replace(batch_transform=None) if spec.normalizes else users
        return Threads(threads) if threads and not users.has_callbacks else None
    if isinstance(workers, Workers):
        return workers
    if isinstance(workers, bool) or not isinstance(workers, numbers.Integral):
        raise TypeError(
            f"workers is {workers!r}. Use Threads(n), Processes(n), a number of processes, "
            "'auto', or 0 to read inline."
        )
    count = whole("workers", workers, 0)
    return Processes(count) if count else None
