"""The cache's names that `import ladle` needs. The cache itself is in `store.py`."""

from typing import Any

from ladle._cache import Cache, cache_spec

__all__ = ["MISS", "Cache", "cache_spec"]

# Stands for a sample that the cache does not hold.
MISS: Any = object()
