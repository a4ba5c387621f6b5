"""Passes the indexes of batches between the ranks of a job, with no collective call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from ladle.backends.key_value import job_store
from ladle.sources.io.indexes.batches import Batch
from ladle.sources.io.indexes.catalog import Catalog
from ladle.sources.io.indexes.claims import Claims, Turn
from ladle.sources.io.indexes.container import Index, digest, joined, parted
from ladle.sources.io.indexes.folders import RemoteFolder


class Claim:
    """The outcome of trying to claim a batch.

    Attributes:
        turn: who must index the batch, or None if it has been indexed.
        indexes: the batch's indexes. They come from another rank, or else the claimant sets them.
    """

    def __init__(self) -> None:
        self.turn: Turn | None = Turn.OURS
        self.indexes: list[Index] | None = None

    def accept(self, data: bytes) -> bool:
        self.indexes = parted(data)
        return self.indexes is not None


class Exchange:
    """Claims batches in the `index_dir` and in the process group's store, where those exist."""

    def __init__(self, catalog: Catalog | None, in_folder: Claims | None) -> None:
        self._catalog, self._in_folder = catalog, in_folder
        self._store = job_store()
        self._in_store = None if self._store is None else Claims(self._store)

    @property
    def overflowed(self) -> bool:
        """Whether the store was too small for a batch's indexes."""
        return self._in_store is not None and self._in_store.overflowed

    @contextmanager
    def claiming(self, batch: Batch) -> Iterator[Claim]:
        """Try to claim a batch. On exit, publish `claim.indexes` to other ranks, if it is set."""
        claim, asked = Claim(), []
        try:
            for claims, name in self._places(batch):
                asked.append((claims, name))
                claim.turn = claims.take(name, claim.accept)
                if claim.turn is not Turn.OURS:
                    break
            yield claim
        finally:
            indexes = claim.indexes
            result: Callable[[], bytes] | None = None
            if indexes is not None:
                result = cache(lambda: joined(indexes))
            for claims, name in reversed(asked):
                claims.finish(name, result)

    def name_in_folder(self, batch: Batch) -> str:
        assert self._catalog is not None
        return f"{self._catalog.stem}.{batch.name}.work"

    def leave(self, batches: list[Batch]) -> None:
        """Note that this rank has all its indexes. The last rank to do so empties the store."""
        if self._store is not None and self._uses_store():
            names = sorted(batch.name for batch in batches)
            with suppress(OSError):
                if self._store.is_last_to_leave(digest(names)):
                    for name in names:
                        self._store.remove(name)

    def close(self) -> None:
        if self._in_store is not None:
            self._in_store.close()

    def _places(self, batch: Batch) -> Iterator[tuple[Claims, str]]:
        """Yield the places in which to claim a batch, with the one that all ranks can see first.

        Every rank sees a remote folder, but a local folder may belong to one machine.
        """
        folder = [] if self._in_folder is None else [(self._in_folder, self.name_in_folder(batch))]
        remote = self._is_remote()
        if remote:
            yield from folder
        if self._in_store is not None and self._uses_store():
            yield self._in_store, batch.name
        if not remote:
            yield from folder

    def _is_remote(self) -> bool:
        return self._catalog is not None and isinstance(self._catalog.folder, RemoteFolder)

    def _uses_store(self) -> bool:
        return not (self._is_remote() and self._in_folder and self._in_folder.problem is None)
