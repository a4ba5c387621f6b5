"""Counts a loader's work and time, for `loader.stats`."""

from __future__ import annotations

from collections import defaultdict
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from ladle._errors import SampleError
from ladle.fetch.samples.failure import Failure
from ladle.sources.traffic import Meter

if TYPE_CHECKING:
    from ladle.fetch.samples.stats_snapshot import SourceStats, Stats

STAGES = ("read", "prepare", "cache", "augment", "collate", "batch_transform", "to")


class Counters:
    """Running counts of reads, cache hits and seconds by stage, and pending warnings.

    Each instance has one writer at a time. A task fills its own, and the job queue adds that to the
    loader's when the task finishes. `bytes_fetched` is only for the tasks of worker processes: in
    the loader's own process, the collector's `meter` counts them.
    """

    __slots__ = ("bytes_fetched", "cache_hits", "reads", "seconds", "warnings")

    def __init__(self) -> None:
        self.reads = self.cache_hits = self.bytes_fetched = 0
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.warnings: dict[str, str] = {}  # by topic, each to be given once

    def add(self, other: Counters) -> None:
        self.reads += other.reads
        self.cache_hits += other.cache_hits
        self.bytes_fetched += other.bytes_fetched
        self.warnings.update(other.warnings)
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds

    def plain(self) -> tuple[Any, ...]:
        seconds = tuple(self.seconds.values())
        return self.reads, self.cache_hits, self.bytes_fetched, self.warnings, seconds

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> Counters:
        counters = cls()
        *counts, counters.warnings, seconds = plain
        counters.reads, counters.cache_hits, counters.bytes_fetched = counts
        counters.seconds = dict(zip(STAGES, seconds, strict=True))
        return counters


class Progress(NamedTuple):
    """A loader's counts at the moment that a batch was asked for."""

    time: float
    waited: float
    samples: int


class StatsCollector:
    """Holds all of one loader's counts, and sums them into `Stats`.

    `in_loop` counts work on the training thread, `in_workers` that of a pool's tasks, and
    `in_streams` that of each stream's reader. `meter` counts what any of their threads fetches.
    """

    def __init__(self) -> None:
        self.in_loop, self.in_workers = Counters(), Counters()
        self.in_streams = defaultdict[int, Counters](Counters)  # by the number of the source
        self.meter = Meter()
        self.samples = self.over_budget = 0
        self.waited = 0.0
        # On the fast path, waiting and reading are one and the same.
        self.gathered_rows = 0
        self.gathered_seconds = 0.0
        # From the second batch on, since the first waits for the workers to start.
        self.first_progress: Progress | None = None
        self.last_progress: Progress | None = None
        # Error messages by source and id. The loader's own source is 0, and the sources of draws
        # follow.
        self._errors: dict[tuple[int, int], str] = {}

    def record_progress(self) -> None:
        """Record the current counts as `last_progress`, once any sample has been delivered."""
        if samples := self.samples + self.gathered_rows:
            self.last_progress = Progress(
                perf_counter(), self.waited + self.gathered_seconds, samples
            )
            self.first_progress = self.first_progress or self.last_progress

    def tolerate(self, failure: Failure, most: int, source: int = 0) -> None:
        """Count a sample that `on_error` tolerates. Raise if over `most` have failed."""
        if (source, failure.id) not in self._errors and len(self._errors) >= most:
            raise SampleError(
                f"Over {most} samples have failed, so the fault may not lie in single samples. "
                f"See loader.stats.errors, or raise max_errors. The latest: {failure.error}",
                failure.id,
            ) from failure.cause
        self._errors[source, failure.id] = str(failure.error)
        self.in_loop.warnings.setdefault(
            "skipped", f"{failure.error} The loader goes on, and lists such ids in stats.skipped."
        )

    def snapshot(self, sources: dict[str | int, SourceStats] | None = None) -> Stats:
        total = Counters()
        for counters in (self.in_loop, self.in_workers, *self.in_streams.values()):
            total.add(counters)
        total.seconds["read"] += self.gathered_seconds
        errors = {index: error for (source, index), error in self._errors.items() if not source}
        from ladle.fetch.samples.stats_snapshot import Stats

        return Stats(
            samples=self.samples + self.gathered_rows,
            reads=total.reads + self.gathered_rows,
            cache_hits=total.cache_hits,
            waited=self.waited + self.gathered_seconds,
            stages=total.seconds,
            skipped=list(errors),
            errors=errors,
            bytes_fetched=total.bytes_fetched + self.meter.nbytes,
            sources=sources or {},
            over_budget=self.over_budget,
        )
