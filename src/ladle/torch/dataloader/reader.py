"""Reads and collates batches as torch does, and keeps their samples for a change of size."""

from collections import deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from ladle.fetch.copying import private_copy
from ladle.torch.dataloader.snapshots import SELDOM, Snapshot, Tracker


class DatasetSpec(NamedTuple):
    """What to read, and how to make batches of it."""

    dataset: Any
    collate: Any
    batched: bool
    drop_last: bool
    keeps: bool  # whether a batch may be cut anew before it is handed over
    ahead: bool  # whether batches are read before the loop asks for them


class End:
    """Stands for a batch once an iterable has no more."""


class _Raised(NamedTuple):
    """An iterable's error, kept among its items so that it comes again after a resize."""

    error: Exception


def dataset_tracker(dataset: Any, ahead: bool = True) -> Tracker:
    if not isinstance(dataset, IterableDataset):
        # A resume cannot skip from an older snapshot here, so each batch needs its own.
        return Tracker(dataset, None)
    return Tracker(dataset, partial(iter, dataset), 1 if ahead else SELDOM)


class Reader:
    """Makes the batches of one worker, or of the loop's own thread."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec, self._iterable = spec, isinstance(spec.dataset, IterableDataset)
        self.tracker = dataset_tracker(spec.dataset, spec.ahead)
        self._returned: deque[Any] = deque()
        self._kept: deque[list[Any] | None] = deque()  # for each batch not yet handed over
        self._released = 0

    def begin(self, position: int, saved: Snapshot | None) -> Snapshot | None:
        """Begin an epoch, after some items of an iterable. Return the dataset's first snapshot."""
        self._returned.clear()
        self._kept.clear()
        self._released = 0
        first = self.tracker.begin(saved)
        self.tracker.skip_to(position)
        return first

    def reached(self) -> tuple[int, Snapshot | None]:
        """Return the items that an iterable's batches have used so far, and a snapshot if due."""
        tracker = self.tracker
        if self._returned:
            # The dataset is ahead of the batches, so a resume has to skip from an older snapshot.
            return tracker.count - sum(type(item) is not _Raised for item in self._returned), None
        if not tracker.stateful:
            return tracker.count, None
        if not self._iterable:
            tracker.note_read()
        return tracker.count, tracker.periodic_snapshot()

    def batch(self, index: Any, ready: dict[int, Any] | None) -> Any:
        """Return a batch, or `End`.

        `index` is what the sampler gave, or for an iterable the size. `ready` has samples by row.
        """
        spec = self._spec
        if spec.keeps:
            self._kept.append(None)
        if self._iterable:
            samples = self._pull(index)
            if len(samples) < (index if spec.drop_last else 1):
                return End
            return spec.collate(samples if spec.batched else samples[0])
        if not spec.batched:
            return spec.collate(spec.dataset[index])
        if spec.collate is default_collate and (gathered := _gather(spec.dataset, index)):
            return gathered
        if ready:
            missing = [key for row, key in enumerate(index) if row not in ready]
            fresh = iter(self._read(missing) if missing else ())
            samples = [ready[row] if row in ready else next(fresh) for row in range(len(index))]
        else:
            samples = self._read(index)
        # A user's collate may change its samples, and copying them would slow every batch.
        keeps = spec.keeps and spec.collate is default_collate
        if keeps and type(samples) is list and len(samples) == len(index):
            self._kept[-1] = samples
        return spec.collate(samples)

    def release(self, delivered: int) -> None:
        """Let go of the samples of the first `delivered` batches of the epoch."""
        while self._released < delivered and self._kept:
            self._kept.popleft()
            self._released += 1

    def recall(self, delivered: int) -> list[list[Any] | None]:
        """Undo the batches not handed over. Return their samples, unless they are to come again."""
        self.release(delivered)
        kept, self._kept = list(self._kept), deque()
        if not self._iterable:
            return kept
        self._returned.extendleft(reversed([item for items in kept for item in items or ()]))
        return [None] * len(kept)

    def _read(self, keys: Any) -> Any:
        dataset = self._spec.dataset
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(keys)
        return [dataset[key] for key in keys]

    def _pull(self, size: int) -> list[Any]:
        items: list[Any] = []
        try:
            while self._returned and len(items) < size:
                item = self._returned.popleft()
                if type(item) is _Raised:
                    raise item.error
                items.append(item)
            if len(items) < size and not self.tracker.ended:
                self.tracker.take(items, size - len(items))
        except Exception as error:
            if self._spec.keeps:
                self._kept[-1] = [*items, _Raised(error)]
            raise
        if self._spec.keeps:
            # These cannot be read again, so here the copy is worth its cost.
            intact = self._spec.collate is default_collate
            self._kept[-1] = items if intact else list(map(private_copy, items))
        return items


def _gather(dataset: Any, keys: Any) -> list[Any] | None:
    """Return the batch of a `TensorDataset` by one call for each column, or None if it cannot."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or type(keys) is not list:
        return None
    if default_collate_fn_map[torch.Tensor] not in PLAIN_STACKS or not all(
        type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
        for tensor in dataset.tensors
    ):
        return None
    try:
        for indices in subsets:
            keys = [indices[key] for key in keys]
        rows = torch.from_numpy(np.array(keys))
        return [tensor.index_select(0, rows) for tensor in dataset.tensors]
    except (IndexError, RuntimeError, TypeError, ValueError):
        # Negative keys, another device, or a fault that reading by sample reports as torch does.
        return None


# The ways to collate tensors that do nothing but stack them. A worker adds its own.
PLAIN_STACKS = [collate_tensor_fn]
