"""Defines the statistics that a user gets from `loader.stats`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SourceStats:
    """The statistics of one source of a `Mix`, as found in `loader.stats.sources`.

    They cover all ranks and the whole run, including the part before a resume.

    Attributes:

    - `weight`: the share that the mix's current weights ask of this source, from 0 to 1.
    - `share`: the share of the mix's samples so far that came from this source, from 0 to 1.
    - `samples`: how many samples the source has given.
    - `passes`: how many passes over the source those samples make, as a float. For a stream, it is
      `None` until a pass has ended.
    """

    weight: float
    share: float
    samples: int
    passes: float | None


@dataclass(frozen=True)
class Stats:
    """A snapshot of a loader's work on this rank since it was built. `loader.stats` returns one.

    Attributes:

    - `samples`: the rows delivered, not counting padding rows.
    - `reads`: the samples read from the source, including prefetched ones.
    - `cache_hits`: the samples that came from the cache instead of the source.
    - `waited`: the seconds that the training loop spent getting batches.
    - `stages`: the seconds spent in each stage, summed over the workers. The keys are `"read"`,
      `"prepare"`, `"cache"`, `"augment"`, `"collate"`, `"batch_transform"` and `"to"`.
    - `skipped`: the ids of the samples that `on_error` skipped or replaced, each listed once.
    - `errors`: the error message of each of those samples, by id.
    - `bytes_fetched`: the bytes fetched from remote storage. Reads of a `local_cache` do not count.
    - `sources`: under a `Mix`, a dict with the `SourceStats` of each source. The keys are the
      sources' names, or their numbers if the mix was given a list. Otherwise the dict is empty.
    - `over_budget`: the batches delivered that held more padded tokens than `Tokens` allows.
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
