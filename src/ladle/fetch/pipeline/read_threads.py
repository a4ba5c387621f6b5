"""Reads the samples of one task concurrently, on several threads within a worker process."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

Errors = dict[int, BaseException]


def stay_on_one_core(worker: int, workers: int) -> None:
    """Pin this thread, and the threads that it starts, to one core. Each worker picks another.

    Unpinned threads would spend most of their time passing the GIL from core to core.
    """
    if hasattr(os, "sched_setaffinity"):
        cores, rank = sorted(os.sched_getaffinity(0)), os.environ.get("LOCAL_RANK", "")
        first = int(rank) * workers if rank.isdigit() else os.getppid()
        with suppress(OSError):
            os.sched_setaffinity(0, {cores[(first + worker) % len(cores)]})


class ReadThreads:
    """The threads of `Processes(threads=...)`. `SampleLoader` calls it, one task at a time."""

    def __init__(self, read: Callable[[int], Any], threads: int) -> None:
        self._read, self._threads = read, threads
        self._requests: SimpleQueue[tuple[Iterator[tuple[int, int]], list[Any], Errors]]
        self._requests, self._done = SimpleQueue(), SimpleQueue[None]()
        for number in range(threads):
            threading.Thread(target=self._serve, name=f"ladle-{number}", daemon=True).start()

    def __call__(self, ids: list[int]) -> tuple[list[Any], Errors]:
        """Return the samples, and by row the error of each that failed."""
        samples, errors = [None] * len(ids), Errors()
        request, thread_count = (enumerate(ids), samples, errors), min(self._threads, len(ids))
        for _ in range(thread_count):
            self._requests.put(request)
        for _ in range(thread_count):
            self._done.get()
        return samples, errors

    def _serve(self) -> None:
        set_batch_scheduling()
        read = self._read
        while True:
            rows, samples, errors = self._requests.get()
            for row, index in rows:
                try:
                    samples[row] = read(index)
                except BaseException as error:
                    errors[row] = error
            del rows, samples, errors
            self._done.put(None)


def set_batch_scheduling() -> None:
    """Stop this thread from preempting others when it wakes, as it would just wait for the GIL."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
