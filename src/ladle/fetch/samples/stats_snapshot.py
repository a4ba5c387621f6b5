"""The counts that a user sees as `loader.stats`."""

from dataclasses import dataclass, field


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
    """

    samples: int
    reads: int
    cache_hits: int
    waited: float
    stages: dict[str, float]
    skipped: list[int] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    bytes_fetched: int = 0
