"""The counts that a user sees as `loader.stats`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SourceStats:
    """One source of a `Mix`, over all ranks and over the whole run, resumes included.

    Attributes:
        weight: the share that is wanted now.
        share: its part of the samples that the sources of the mix have given.
        samples: how many it has given.
        passes: how often it has been gone through. For a stream, None until a pass has ended.
    """

    weight: float
    share: float
    samples: int
    passes: float | None


@dataclass(frozen=True)
class Stats:
    """A snapshot of one loader's work on this rank since it was built.

    Attributes:
        samples: real rows handed over.
        reads: samples read from the source, read-ahead included.
        cache_hits: samples that came from the cache instead.
        waited: seconds that the loop spent getting batches.
        stages: seconds in each stage, added over the workers.
        skipped: the ids that `on_error` has left out or replaced, each once.
        errors: the message of each one's error, by id.
        bytes_fetched: bytes that came from remote storage, and not from a `local_cache`.
        sources: each source of a `Mix` by name, or in a list by number. Otherwise it is empty.
        over_budget: batches handed over that held more padded tokens than their `Tokens`.
    """

    samples: int
    reads: int
    cache_hits: int
    waited: float
    stages: dict[str, float]
    skipped: list[int] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    bytes_fetched: int = 0
    sources: dict[str | int, SourceStats] = field(default_factory=dict)
    over_budget: int = 0
