"""Checks that workers return the same samples as an inline read."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from ladle.loader import Loader
from ladle.steering.loader_view import view_of
from ladle.testing._values import Snapshot, require_same
from ladle.testing._verdicts import blaming

_ROWS = 8


def loader_on(workers: Any, source: Any, **options: Any) -> Loader:
    """Return a loader whose batches are plain lists, since valid samples need not stack."""
    return Loader(source, _ROWS, collate=list, workers=workers, shard=None, **options)


def check_workers(loader: Loader, ids: Sequence[int], expected: list[Snapshot]) -> None:
    workers = view_of(loader).workers
    if workers is None:
        return
    cause = (
        "the source holds a file, a connection or a lock that workers cannot share, or its samples "
        "cannot be pickled. Open such things in open_worker, or pass the workers that you will use"
    )
    with loader, blaming("Invariance", f"reading on {workers!r}", cause):
        found = list(islice(chain.from_iterable(loader), len(ids)))
    require_same(
        "Invariance",
        f"sample {{}} differs between this thread and {workers!r}",
        "it depends on the thread or the process: on a shared handle, on a global that was set "
        "after import, or on hash() or the order of a set",
        ids,
        expected,
        found,
    )
