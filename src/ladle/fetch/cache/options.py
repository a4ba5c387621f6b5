"""The `Cache` that a user gives a loader. `store.py` does the caching."""

import os
from typing import Any, NamedTuple

from ladle._assignments import Settings
from ladle._checks import byte_count

# Stands for a sample that the cache does not hold.
MISS: Any = object()


class CacheSpec(NamedTuple):
    """The checked arguments of a `Cache`."""

    budget: int
    path: str | None


class Cache(Settings):
    """Keep prepared samples, as many as fit in `budget`.

    Args:
        budget: bytes, as an int or as text like "8GiB".
        path: a folder on a local disk, where the cache outlives the process and may be shared
            by the ranks of one machine. With None it is in memory.
    """

    def __init__(self, budget: int | str, path: str | os.PathLike[str] | None = None) -> None:
        if os.name != "posix":
            raise ValueError("Cache needs Linux or macOS. Use WSL, or leave it out.")
        nbytes = byte_count("The budget of a Cache", budget)
        if not nbytes:
            raise ValueError(f"The budget of a Cache is {budget!r}. Give it bytes, as in '8GiB'.")
        folder = None if path is None else os.path.abspath(os.path.expanduser(path))
        if folder is not None and os.path.isfile(folder):
            raise ValueError(f"The path of a Cache, {folder}, is a file. Give a folder.")
        self._spec = CacheSpec(nbytes, folder)

    def __repr__(self) -> str:
        budget, path = self._spec
        return f"Cache({budget}{'' if path is None else f', path={path!r}'})"


def cache_spec(cache: Cache) -> CacheSpec:
    return cache._spec  # noqa: SLF001
