"""The arguments that all readers of files share: how to reach the files, and what to keep where."""

from collections.abc import Sequence
from typing import Any

from ladle._cache import Cache
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Build, Index, indexes
from ladle.sources.io.paths import Options, Path, Paths, find
from ladle.sources.local_cache import through


class Storage:
    """Finds a reader's files and their indexes. A reader uses it only while it is built."""

    def __init__(
        self,
        options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        self._options, self._index_dir, self._local_cache = options, index_dir, local_cache

    def find(self, paths: Paths, **choice: Any) -> list[File]:
        """Return the files that `paths` name. `choice` is as for `paths.find`."""
        return through(find(paths, self._options, **choice), self._local_cache)

    def indexes(
        self, files: Sequence[File], kind: str, build: Build, settings: Any = None
    ) -> list[Index]:
        """Return the index of each file, and build those that are missing or stale.

        `kind` names the reader and the version of its index, as in "tar-1". `settings` are JSON
        values: whatever else decides the result of `build`.
        """
        return indexes([file.uncached() for file in files], kind, build, settings)
