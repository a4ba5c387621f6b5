"""Chooses the entries to evict, from a random sample of the folder.

Least-recently-used eviction would fail here. Training reads each block once a pass, so if the data
exceeds the budget, the oldest block is among the next to be needed. A block that was just used is
not needed until the next pass, once the other ranks have read it too. So recent blocks go first.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, islice
from typing import NamedTuple

from ladle.sources.local_cache.entries import cost, file_size
from ladle.sources.local_cache.locks import opened, try_lock

# One of this many sampled entries is evicted, so each eviction costs this many calls of `stat`.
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
    """Return the entries of a sample to evict first. Entries that are being written are excluded.

    Unfinished entries come first, then entries that have not been used since the time `began`, and
    then the most recently used ones, except for the newest quarter. With `oldest`, the finished
    entries go oldest first instead.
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
        # Shuffle these. By age, a rerun of the last job would evict each block just before using
        # it.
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
