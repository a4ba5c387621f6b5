"""Gets each file's index from a cache or from another rank, or else builds it."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from ladle.sources.io.files import File
from ladle.sources.io.indexes.batches import LARGE_BYTES, Batch, batches
from ladle.sources.io.indexes.catalog import Catalog
from ladle.sources.io.indexes.claims import FAILURES, Claims, Turn
from ladle.sources.io.indexes.container import Index, decode, encode
from ladle.sources.io.indexes.exchange import Exchange
from ladle.sources.io.indexes.folders import Folder
from ladle.sources.io.indexes.user_cache import MachineLocks, UserCache
from ladle.sources.io.progress import Progress
from ladle.sources.io.threads import map_on_threads
from ladle.sources.reader import cores

# Reads a file, and tells the callback how many more of its bytes are done.
Build = Callable[[File, Callable[[int], None]], Index]

_THREADS = 8
# Seconds between checks on a batch that another rank has claimed.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0


class Request(NamedTuple):
    """The kind of index that a reader needs, and how to build one."""

    kind: str  # names the reader and the version of its index, as in "tar-1"
    build: Build
    settings: Any = None  # JSON values: whatever else decides the result of `build`
    scans: bool = True  # `build` goes through the whole file, and not just its header


class Outcome(NamedTuple):
    """The indexes of some files, and any problems with storing them."""

    indexes: list[Index]
    built: int  # by this process
    cache_problem: OSError | None  # why the user's cache could not keep them
    folder_problem: Exception | None  # why the `index_dir` could not
    overflowed: bool  # the process group's store had no room for some


def indexes(files: Sequence[File], request: Request, folder: Folder | None) -> Outcome:
    """Return the index of each file. Build and store those that are missing or out of date."""
    indexer = _Indexer(list(dict.fromkeys(files)), request, folder)
    indexer.run()
    found = [indexer.found[file] for file in files]
    problems = indexer.cache.problem, indexer.folder_problem
    return Outcome(found, len(indexer.built), *problems, indexer.overflowed)


class _Indexer:
    """Works through one request. Its threads each take a batch at a time."""

    def __init__(self, files: list[File], request: Request, folder: Folder | None) -> None:
        self._files, self._request = files, request
        self.cache = UserCache(request.kind, request.settings)
        self._catalog = None if folder is None else Catalog(folder, request.kind, request.settings)
        self.found: dict[File, Index] = {}
        self.built: list[File] = []
        self.folder_problem: Exception | None = None
        self.overflowed = False
        self._stopped, self._locks = threading.Event(), MachineLocks()

    def run(self) -> None:
        self.found |= self._from_catalog(self._files)
        if len(self.found) == len(self._files):
            return
        self.found |= self._from_cache(self._files)
        with ExitStack() as stack:
            catalog, claims, leftovers = self._catalog, None, []
            if catalog is not None:
                claims = stack.enter_context(closing(Claims(catalog.folder)))
            if missing := self._missing(self._files):
                exchange = stack.enter_context(closing(Exchange(catalog, claims)))
                title = f"Indexing {len(missing):,} file{'s' * (len(missing) > 1)}"
                self._progress = Progress(title, sum(file.size for file in missing))
                stack.callback(self._progress.close)
                stack.callback(self._locks.close)
                stack.callback(self._stopped.set)
                done = self._divide(missing, exchange)
                leftovers = [exchange.name_in_folder(batch) for batch in done if catalog]
            if self._catalog is not None and claims is not None:
                self._keep(self._catalog, claims, leftovers)

    def _missing(self, files: list[File]) -> list[File]:
        return [file for file in files if file not in self.found]

    def _from_cache(self, files: list[File]) -> dict[File, Index]:
        return {file: index for file in self._missing(files) if (index := self.cache.load(file))}

    def _from_catalog(self, files: list[File]) -> dict[File, Index]:
        if (catalog := self._catalog) is None:
            return {}
        try:
            catalog.refresh()
        except OSError as error:
            self._catalog, self.folder_problem = None, error
            return {}
        return catalog.load(self._missing(files))

    def _divide(self, missing: list[File], exchange: Exchange) -> list[Batch]:
        """Build the batches that nobody has claimed, and then wait for the others."""
        kind, _, settings, scans = self._request
        folder = None if self._catalog is None else self._catalog.folder.identity
        every = batches(self._files, [kind, settings], folder, by_size=scans)
        wanted = [batch for batch in every if self._missing(batch.files)]
        threads = min(_THREADS, cores())
        if remote := next((file.remote for file in missing if file.remote), None):
            threads = _THREADS if scans else remote.requests_at_once()
        self._builders = threading.Semaphore(threads)
        # With large batches, put all threads on a few at a time, so that other ranks can claim the
        # rest.
        is_large = scans and sum(file.size for file in missing) >= LARGE_BYTES * len(wanted) / 2
        self._threads_a_batch = (
            min(threads, math.ceil(len(missing) / len(wanted))) if is_large else 1
        )

        def wait_for(batch: Batch) -> None:
            self._until(lambda: self._visit(batch, exchange))

        at_once = math.ceil(threads / self._threads_a_batch)
        done = map_on_threads(lambda batch: self._visit(batch, exchange), wanted, at_once)
        waiting = [batch for batch, is_done in zip(wanted, done, strict=True) if not is_done]
        map_on_threads(wait_for, waiting, _THREADS)
        exchange.leave(every)
        self.overflowed = exchange.overflowed
        return wanted

    def _visit(self, batch: Batch, exchange: Exchange) -> bool:
        """Get the indexes of a batch. Return False if another rank is at work on it."""
        with self._locks.trying(batch.name) as is_ours:
            if not is_ours:
                return False
            self._note(self._from_cache(batch.files), store=False)
            if not self._missing(batch.files):
                return True
            with exchange.claiming(batch) as claim:
                if claim.turn is Turn.THEIRS:
                    return False
                if claim.indexes is not None:
                    self._note(dict(zip(batch.files, claim.indexes, strict=True)), store=True)
                    return True
                # Another rank may have finished, and replaced the batches with the catalog.
                self._note(self._from_catalog(batch.files), store=False)
                if missing := self._missing(batch.files):
                    map_on_threads(self._build, missing, self._threads_a_batch)
                    claim.indexes = [self.found[file] for file in batch.files]
        return True

    def _note(self, found: dict[File, Index], *, store: bool) -> None:
        for file in self._missing(list(found)):
            if store:
                self.cache.store(file, found[file])
            self.found[file] = found[file]
            self._progress.advance(file.size)

    def _build(self, file: File) -> None:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            if self._stopped.is_set():
                raise InterruptedError
            done += count
            self._progress.advance(count)

        with self._builders:
            advance(0)
            # Encode and decode it, so that a new index is identical to one that was loaded.
            index = decode(encode(self._request.build(file, advance)))[1]
        self._progress.advance(file.size - done)
        self.cache.store(file, index)
        self.found[file] = index
        self.built.append(file)

    def _until(self, attempt: Callable[[], bool]) -> None:
        pause = _FIRST_PAUSE
        while not attempt():
            if self._stopped.wait(pause):
                raise InterruptedError
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _keep(self, catalog: Catalog, claims: Claims, leftovers: list[str]) -> None:
        """Add our files' indexes to the catalog. Only one rank at a time may write to it."""
        name, wrote = f"{catalog.stem}.catalog.work", False

        def attempt() -> bool:
            nonlocal wrote
            catalog.refresh()
            if not catalog.lacks(self._files):
                return True
            if claims.take(name) is Turn.THEIRS:
                return False
            if isinstance(claims.problem, PermissionError):
                raise claims.problem
            try:
                catalog.refresh()
                if wrote := bool(catalog.lacks(self._files)):
                    catalog.add({file: self.found[file] for file in self._files})
            finally:
                claims.finish(name, None)
            return True

        try:
            # On a thread, so that Ctrl-C does not wait for the claim to be given up.
            map_on_threads(self._until, [attempt], 1)
        except FAILURES as error:
            self.folder_problem = error
            return
        finally:
            self._stopped.set()
        with suppress(*FAILURES):
            map_on_threads(
                catalog.folder.remove, leftovers if wrote else claims.published, _THREADS
            )
