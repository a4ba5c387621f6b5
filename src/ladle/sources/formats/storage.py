"""Handles the options that all readers share: `storage_options`, `index_dir` and `local_cache`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from ladle._cache import Cache
from ladle._warnings import warn
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Build, Index, Outcome, Request, cache_folder, indexes
from ladle.sources.io.indexes.container import digest
from ladle.sources.io.indexes.folders import folder_at
from ladle.sources.io.indexes.names import version
from ladle.sources.io.paths import Options, Path, Paths, find, present
from ladle.sources.local_cache import through


@dataclass
class Command:
    """Settings that the `ladle` command applies to every reader that is built while it runs.

    Attributes:
        index_dir: the default for readers that are given none.
        strict: whether failing to store an index is an error.
        outcomes: with `strict`, the outcome of each request for indexes.
    """

    index_dir: str | None
    strict: bool = False
    outcomes: list[Outcome] = field(default_factory=list)


_command: ContextVar[Command | None] = ContextVar("command", default=None)


@contextmanager
def under(command: Command) -> Iterator[Command]:
    token = _command.set(command)
    try:
        yield command
    finally:
        _command.reset(token)


class Storage:
    """Finds a reader's files and their indexes."""

    def __init__(
        self,
        options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        self._options, self._local_cache = options, local_cache
        self._command = _command.get() or Command(None)
        index_dir = self._command.index_dir if index_dir is None else index_dir
        self._index_dir = None if index_dir is None else _checked(index_dir)
        self._has_warned = False

    def find(self, paths: Paths, **choice: Any) -> list[File]:
        """Return the files that `paths` name. `choice` is as for `paths.find`."""
        return through(find(paths, self._options, **choice), self._local_cache)

    def present(self, paths: Sequence[str]) -> dict[str, File]:
        """Look up some exact paths, and return the files that exist, by path."""
        found = present(paths, self._options)
        return dict(zip(found, through(list(found.values()), self._local_cache), strict=True))

    def indexes(
        self,
        files: Sequence[File],
        kind: str,
        build: Build,
        settings: Any = None,
        *,
        scans: bool = True,
    ) -> list[Index]:
        """Return the index of each file, and build those that are missing or stale.

        `kind` names the reader and the version of its index, as in "tar-1". `settings` are JSON
        values: everything else that affects the result of `build`. `scans` says that `build` reads
        whole files. Without it, indexes of local files are stored only if there is an `index_dir`.
        """
        if not scans and not self._keeps_headers(files):
            return [build(file, lambda count: None) for file in files]
        return self._indexes(files, Request(kind, build, settings, scans))

    def remembered(
        self, files: Sequence[File], kind: str, question: Any, answer: Callable[[], Any]
    ) -> Any:
        """Return `answer()`, a fact about all the `files` together, and store it like an index.

        `question` is the key: everything else that affects the answer. Both are JSON values.
        """
        if not self._keeps_headers(files):
            return answer()
        # The first file stands for all, with a stamp that differs once any of them has changed.
        stand_in = replace(files[0], stamp=digest([version(file) for file in files]))
        names = [file.identity for file in files]
        shared = len(os.path.commonprefix(names))  # noqa: RUF071 (any common start will do)
        settings = question, digest([name[shared:] for name in names])
        request = Request(kind, lambda *_: Index(answer(), {}), settings, scans=False)
        return self._indexes([stand_in], request)[0].facts

    def _keeps_headers(self, files: Sequence[File]) -> bool:
        return self._index_dir is not None or any(file.remote for file in files)

    def _indexes(self, files: Sequence[File], request: Request) -> list[Index]:
        folder = None
        if self._index_dir is not None:
            folder = folder_at(self._index_dir, self._options or {}, files)
        outcome = indexes([file.uncached() for file in files], request, folder)
        strict, problem = self._command.strict, ""
        # A read-only folder is fine, as long as no index has to be built.
        if folder and outcome.folder_problem and (outcome.built or strict):
            problem = (
                f"Indexes cannot be kept in {folder.shown} ({_reason(outcome.folder_problem)}), "
                "so each machine builds those that it lacks. Run `ladle index` with an "
                "--index-dir that can be written."
            )
        elif outcome.cache_problem and (outcome.folder_problem or not folder):
            problem = (
                f"Indexes cannot be kept in {os.path.join(cache_folder(), 'indexes')} "
                f"({_reason(outcome.cache_problem)}), so each run builds them again. Set "
                "LADLE_CACHE_DIR to a folder that can be written."
            )
        elif outcome.overflowed and not folder:
            problem = (
                "The indexes are too large for the store of the process group, so each machine "
                "builds some of them again. Give the reader an index_dir that all ranks can reach."
            )
        if strict:
            self._command.outcomes.append(outcome)
            if problem:
                raise OSError(problem)
        elif problem and not self._has_warned:
            self._has_warned = True
            warn(problem)
        return outcome.indexes


def _checked(index_dir: Any) -> str:
    if not isinstance(index_dir, (str, os.PathLike)):
        raise TypeError(f"index_dir is a {type(index_dir).__name__}. Give a folder or a URL.")
    if not (path := os.fsdecode(index_dir)):
        raise ValueError("index_dir is empty. Give a folder or a URL, or None.")
    if os.path.isfile(os.path.expanduser(path)):
        raise ValueError(f"index_dir, {path}, is a file. Give a folder.")
    return path


def _reason(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or str(error).rstrip(".")
