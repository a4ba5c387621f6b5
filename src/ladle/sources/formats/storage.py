"""The arguments that all readers of files share: how to reach the files, and what to keep where."""

from collections.abc import Sequence
from typing import Any

from ladle.sources.io.files import File
from ladle.sources.io.indexes import Build, Index, indexes
from ladle.sources.io.paths import Options, Path, Paths, find


class Storage:
    """Finds a reader's files and their indexes. A reader uses it only while it is built."""

    def __init__(
        self, options: Options = None, index_dir: Path | None = None, local_cache: Any = None
    ) -> None:
        self._options, self._index_dir, self._local_cache = options, index_dir, local_cache

    def find(self, paths: Paths, **choice: Any) -> list[File]:
        """Return the files that `paths` name. `choice` is as for `paths.find`."""
        return find(paths, self._options, **choice)

    def indexes(
        self, files: Sequence[File], kind: str, build: Build, settings: Any = None
    ) -> list[Index]:
        """Return the index of each file, and build those that are missing or stale.

        `kind` names the reader and the version of its index, as in "tar-1". `settings` are JSON
        values: whatever else decides the result of `build`.
        """
        return indexes(files, kind, build, settings)
