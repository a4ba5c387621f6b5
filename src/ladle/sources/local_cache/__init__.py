"""Keeps the ranges that are read from remote files on a local disk, for `local_cache=`.

`docs/guides/data/remote.md` describes the behaviour, and `docs/reference/formats.md` the format.
"""

from dataclasses import replace

from ladle._cache import Cache, cache_spec
from ladle.sources.io.files import File
from ladle.sources.local_cache.ranges import LocalCache

_EXAMPLE = 'Cache("500GB", path="/scratch/ladle")'


def through(files: list[File], cache: Cache | None) -> list[File]:
    """Validate `local_cache`, and return the files with the cache attached to the remote ones.

    This does not touch the disk. The cache is stored as `File.cache`, so code that rebuilds a
    `File` from a listing must pass it on. An index scan bypasses it with `file.uncached()`.
    """
    if cache is None:
        return files
    if not isinstance(cache, Cache):
        raise TypeError(f"local_cache is a {type(cache).__name__}. Give a Cache, as in {_EXAMPLE}.")
    budget, path = cache_spec(cache)
    if path is None:
        raise ValueError(
            f"local_cache is {cache!r}, which has no path. Give it a folder on a local disk, "
            f"as in {_EXAMPLE}."
        )
    local = LocalCache(path, budget)
    return [file if file.remote is None else replace(file, cache=local) for file in files]
