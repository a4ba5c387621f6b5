"""Defines `Cache`, the settings that a user gives a loader or a reader.

The caches themselves are elsewhere: `fetch/cache` keeps a loader's prepared samples, and
`sources/local_cache` keeps a reader's remote blocks.
"""

import os
from typing import NamedTuple

from ladle._assignments import Settings
from ladle._checks import byte_count

# With a version after it, the subfolder of a `Cache`'s path in which remote blocks are kept.
BLOCKS_FOLDER = "ladle-blocks-"


class CacheSpec(NamedTuple):
    """The checked arguments of a `Cache`."""

    budget: int
    path: str | None


class Cache(Settings):
    """The size and location of a cache, for a loader or for a reader of remote files.

    As a loader's `cache=`, it keeps samples after `prepare`. As a reader's `local_cache=`, it keeps
    the blocks that were fetched. It needs Linux or macOS.

    - `budget`: the most bytes to keep, as an int or as text such as `"8GiB"`.
    - `path`: a folder on a local disk. The cache then outlives the process, and the ranks of one
      machine can share it. With `None` the cache is in memory, which only `cache=` allows.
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
