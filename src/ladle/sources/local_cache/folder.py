"""One process's access to the cache's folder: opens entries, and makes room for new ones."""

import os
import random
import threading
from collections import deque
from contextlib import ExitStack, suppress
from io import FileIO
from time import monotonic

from ladle._cache import BLOCKS_FOLDER
from ladle._warnings import warn
from ladle.sources.local_cache import eviction
from ladle.sources.local_cache.entries import PAGE, VERSION, Entry, cost
from ladle.sources.local_cache.eviction import Candidate, Listed
from ladle.sources.local_cache.locks import opened, try_lock
from ladle.sources.local_cache.usage import BUCKETS, OVERHEAD, Usage, bucket_path, locked_usage

# Seconds for which nothing is written after a failure, such as a full disk.
REST = 60.0

# Buckets are listed until they give `_FEWEST_SAMPLED` entries. At most `_MOST_SAMPLED` are used.
_FEWEST_SAMPLED, _MOST_SAMPLED = 256, 2048
# Every 16th sample evicts its oldest entries, so that blocks which are no longer read do leave.
_AGEING = 16
# After this many samples in a row that free nothing, an entry is not kept.
_FRUITLESS = 8


class Folder:
    """The entries under one `Cache`'s path. The threads of a process share it."""

    def __init__(self, path: str, budget: int) -> None:
        self._path, self._budget = os.path.join(path, f"{BLOCKS_FOLDER}{VERSION}"), budget
        self._victims: deque[Candidate] = deque()  # taken only under the lock of the usage
        # Its own generator, so that the user's draws do not depend on the cache.
        self._random = random.Random()
        self._next_bucket, self._samples = self._random.randrange(BUCKETS), 0
        self._rests_until = 0.0
        self._warned = threading.Lock()  # taken for good by the thread that warns

    def read(self, entry: Entry) -> bytes | None:
        """Return a range if it is kept whole."""
        with suppress(OSError), opened(self._path_of(entry), os.O_RDONLY) as stream:
            return entry.read(stream)
        return None

    def open(self, entry: Entry, began: int, closing: ExitStack) -> FileIO | None:
        """Open an entry's file for writing, or return None if the entry cannot be stored.

        A new file is charged to the budget at its final size, and is returned locked. `began` is
        the time at which the reader was made, for `eviction.victims`.
        """
        if OVERHEAD + PAGE + cost(entry.length) > self._budget or monotonic() < self._rests_until:
            return None
        path, fruitless = self._path_of(entry), 0
        while fruitless < _FRUITLESS:
            with locked_usage(self._path) as usage:
                with suppress(FileNotFoundError):
                    return closing.enter_context(opened(path, os.O_RDWR))
                fruitless = 0 if self._evict_for(entry, usage) else fruitless + 1
                sample = [] if self._fits(entry, usage) else self._sample(usage)
                if self._fits(entry, usage):
                    return self._create(entry, usage, closing)
                usage.save()
                self._samples += 1
                oldest = self._samples % _AGEING == 0
            self._victims.extend(eviction.victims(sample, began, oldest=oldest))
        return None

    def failed(self, error: OSError) -> None:
        """Stop writing for a while, and warn if this is the first failure."""
        self._rests_until = monotonic() + REST
        if self._warned.acquire(blocking=False):
            warn(
                f"The local_cache cannot write to {self._path} ({error.strerror}). What it holds "
                "is still used, and other blocks are fetched whenever they are needed. Give it a "
                "folder on a local disk that can be written to, and a budget that fits there."
            )

    def _path_of(self, entry: Entry) -> str:
        return f"{bucket_path(self._path, entry.bucket)}/{entry.name}"

    def _fits(self, entry: Entry, usage: Usage) -> bool:
        return usage.total_with(entry.bucket, entry.length) <= self._budget

    def _create(self, entry: Entry, usage: Usage, closing: ExitStack) -> FileIO:
        usage.add(entry.bucket, entry.length)
        usage.save()
        with suppress(FileExistsError):
            os.mkdir(bucket_path(self._path, entry.bucket))
        stream = closing.enter_context(opened(self._path_of(entry), os.O_RDWR | os.O_CREAT))
        # Lock it at once, or it would look abandoned to the next process that needs room.
        try_lock(stream)
        return stream

    def _evict_for(self, entry: Entry, usage: Usage) -> bool:
        """Evict the chosen victims until an entry fits. Return whether any went."""
        freed = False
        while self._victims and not self._fits(entry, usage):
            victim = self._victims.popleft()
            if eviction.evict(victim):
                usage.remove(victim.listed.bucket, victim.listed.length)
                freed = True
        return freed

    def _sample(self, usage: Usage) -> list[Listed]:
        """List the next few buckets. Names are hashes, so any bucket is a fair sample."""
        found: list[tuple[int, str, int]] = []
        for _ in range(BUCKETS):
            bucket = self._next_bucket = (self._next_bucket + 1) % BUCKETS
            if not usage.is_empty(bucket):
                found += [(bucket, name, length) for name, length in usage.recount(bucket)]
            if len(found) >= _FEWEST_SAMPLED:
                break
        return [
            Listed(bucket, f"{bucket_path(self._path, bucket)}/{name}", length)
            for bucket, name, length in self._random.sample(found, min(len(found), _MOST_SAMPLED))
        ]


_folders: dict[tuple[str, int], Folder] = {}


def folder_at(path: str, budget: int) -> Folder:
    """Return the `Folder` that all of this process's readers use for a `Cache`."""
    return _folders.get((path, budget)) or _folders.setdefault((path, budget), Folder(path, budget))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_folders.clear)
