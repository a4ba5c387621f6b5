"""torch's own `DataLoader`, for a profile to time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, default_collate

__all__ = ["batches", "default_collate"]


def batches(
    dataset: Any,
    ids: Iterable[list[int]],
    collate: Callable[[list[Any]], Any],
    workers: int,
    timeout: float,
) -> Iterator[Any]:
    # Forked, since any other way would run the user's script again.
    options = {"timeout": timeout, "multiprocessing_context": "fork"} if workers else {}
    yield from DataLoader(
        dataset, batch_sampler=ids, num_workers=workers, collate_fn=collate, **options
    )
