"""What a loader has done, and where the time went."""

from dataclasses import dataclass

STAGES = ("read", "prepare", "augment", "collate", "batch_transform", "to")


@dataclass(frozen=True)
class Stats:
    """A snapshot of one loader's work on this rank since it was built.

    Attributes:
        samples: real rows handed over.
        reads: samples read from the source, read-ahead included.
        waited: seconds that the loop spent getting batches.
        stages: seconds in each stage, added over the workers.
    """

    samples: int
    reads: int
    waited: float
    stages: dict[str, float]


class Tally:
    """Running counts of work. Each has a single writer."""

    __slots__ = ("reads", "seconds")

    def __init__(self, reads: int = 0, seconds: dict[str, float] | None = None) -> None:
        self.reads = reads
        self.seconds = seconds or dict.fromkeys(STAGES, 0.0)

    def add(self, other: "Tally") -> None:
        self.reads += other.reads
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds


class Meter:
    """All of one loader's counts."""

    def __init__(self) -> None:
        self.in_loop, self.in_workers = Tally(), Tally()
        self.samples = 0
        self.waited = 0.0
        # On the fast path, waiting and reading are one and the same.
        self.gathered_rows = 0
        self.gathered_seconds = 0.0

    def snapshot(self) -> Stats:
        total = Tally()
        total.add(self.in_loop)
        total.add(self.in_workers)
        total.seconds["read"] += self.gathered_seconds
        return Stats(
            samples=self.samples + self.gathered_rows,
            reads=total.reads + self.gathered_rows,
            waited=self.waited + self.gathered_seconds,
            stages=total.seconds,
        )
