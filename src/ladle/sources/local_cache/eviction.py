"""Chooses the entries to evict, from a sample of the folder.

Training reads each block once a pass. If a pass is larger than the budget, the block that was used
longest ago is among the next to be wanted, so evicting it would lose almost every hit. A block that
was just used will not be wanted until the next pass, once the other ranks have had it too.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, islice
from typing import NamedTuple

from ladle.sources.local_cache.entries import cost, file_size
from ladle.sources.local_cache.locks import opened, try_lock

# One in so many of a sample is chosen, so each eviction costs this many calls of `stat`.
_SAMPLED_PER_VICTIM = 16
# The share of the bytes, the most recently used, that are kept for ranks that lag behind.
_RECENT = 0.25


class Listed(NamedTuple):
    """An entry as a listing shows it."""

    bucket: int
    path: str
    length: int


class Candidate(NamedTuple):
    """An entry, with the time of its last use and the size of its file when it was sampled."""

    used: int
    size: int
    listed: Listed


def victims(sample: Iterable[Listed], began: int, *, oldest: bool) -> list[Candidate]:
    """Return the entries of a sample that are the first to go. None of them is being written.

    First come those that were left unfinished, then those that nobody has used since the time
    `began`, and then the most recently used of the rest, but for the very latest. With `oldest`,
    all that are finished go by age instead.
    """
    found = []
    for listed in sample:
        with suppress(FileNotFoundError):
            status = os.lstat(listed.path)
            found.append(Candidate(status.st_mtime_ns, status.st_size, listed))
    found.sort()
    unfinished = [one for one in found if one.size != file_size(one.listed.length)]
    finished = [one for one in found if one.size == file_size(one.listed.length)]
    idle = [one for one in finished if oldest or one.used < began]
    if not oldest:
        # Not by age: a run that repeats the last one would evict each block just before its turn.
        idle.sort(key=lambda one: hash((one.listed.path, began)))
    live = finished[len(idle) :]
    ends = list(accumulate(cost(one.listed.length) for one in finished))
    settled = sum(end <= (1 - _RECENT) * ends[-1] for end in ends[len(idle) :])
    ranked = [*unfinished, *idle, *reversed(live[:settled]), *live[settled:]]
    return list(islice(filter(_is_free, ranked), 1 + len(found) // _SAMPLED_PER_VICTIM))


def evict(victim: Candidate) -> bool:
    """Remove an entry, unless it is being written, or has been used since it was sampled."""
    with suppress(FileNotFoundError), opened(victim.listed.path, os.O_RDONLY) as stream:
        if try_lock(stream):
            status = os.fstat(stream.fileno())
            if (status.st_mtime_ns, status.st_size) == (victim.used, victim.size):
                os.unlink(victim.listed.path)
                return True
    return False


def _is_free(candidate: Candidate) -> bool:
    with suppress(FileNotFoundError), opened(candidate.listed.path, os.O_RDONLY) as stream:
        return try_lock(stream)
    return False
