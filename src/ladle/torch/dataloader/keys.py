"""Takes one epoch's keys (dataset indices) from a sampler, with the same random draws as torch."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

from ladle._errors import StateError
from ladle.torch.dataloader.progress import Place, checksum
from ladle.torch.dataloader.snapshots import Snapshot, Tracker, is_separate

_CHUNK = 4096


def index_sampler(loader: Any) -> Any:
    """Return what torch iterates over: the batch sampler, or without one the sampler."""
    return loader._index_sampler  # noqa: SLF001


def own_batch_sampler(loader: Any) -> Any:
    """Return the `BatchSampler` that torch made for `batch_size`, unless a subclass replaced it."""
    made = index_sampler(loader)
    return made if loader.batch_size is not None and type(made) is BatchSampler else None


def sampler_tracker(loader: Any, every: int = 1) -> Tracker:
    """Return a tracker of the sampler where the loader cuts the batches, or else of the batches."""
    batches = own_batch_sampler(loader)
    if batches is None:
        sampler = index_sampler(loader)
        return Tracker(sampler, partial(iter, sampler), every, loads_twice=True)
    start = partial(_iterate, batches)
    return Tracker(
        batches.sampler, start, every, calls_iter=not batches.drop_last, loads_twice=True
    )


class Keys:
    """A sampler's output for one epoch.

    A key is one dataset index if the loader has a `batch_size`, and otherwise whatever the sampler
    gives for a whole batch. A key's position is its number in the sampler's order.
    """

    def __init__(self, loader: Any, saved: Snapshot | None, every: int) -> None:
        self.tracker, self._saved = sampler_tracker(loader, every), saved
        self._batches = own_batch_sampler(loader)
        self._returned: deque[tuple[int, Any]] = deque()
        self._snapshots: deque[Snapshot] = deque()
        self._settled, self.started, self._finished = saved, False, False
        # As in torch's BatchSampler, nothing runs before the first key is wanted.
        if self._batches is None:
            self._start()
        elif self.tracker.stateful and (saved is None or saved.states is None):
            moves = saved is not None and saved.moves
            self._settled = self.tracker.snapshot()._replace(earlier=True, moves=moves, fault=None)

    def take(self, count: int) -> tuple[list[Any], Sequence[int]]:
        """Return up to `count` keys, and their positions."""
        if not self._returned:
            first, keys = self._draw(count)
            return keys, range(first, first + len(keys))
        pairs = [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
        if len(pairs) < count:
            first, keys = self._draw(count - len(pairs))
            pairs += enumerate(keys, first)
        return [key for _, key in pairs], [position for position, _ in pairs]

    def put_back(self, keys: list[Any], positions: Sequence[int]) -> None:
        self._returned.extendleft(reversed(list(zip(positions, keys, strict=True))))

    def returned_positions(self) -> list[int]:
        return [position for position, _ in self._returned]

    def snapshot_at(self, position: int) -> Snapshot | None:
        """Return the latest snapshot that is not past a position, and forget the older ones."""
        while self._snapshots and self._snapshots[0].at <= position:
            self._settled = self._snapshots.popleft()
        return self._settled

    def catch_up(self, place: Place) -> None:
        """Pass over the keys that were handed over before a state was saved."""
        tracker = self.tracker
        if not self.started:
            self._start()
        self._finished = tracker.ended
        if tracker.count >= place.taken:
            # A generator draws its order at its first key, which must happen during the replay.
            self.put_back(*self.take(1))
            return
        for position in (*place.owed, place.taken - 1):
            found: list[Any] = []
            tracker.skip_to(position)
            tracker.take(found, 1)
            self._returned.extend((position, key) for key in found)
        if not found or checksum(self._returned.pop()[1]) != place.last_checksum():
            raise StateError(
                f"The sampler does not give the {place.taken} keys that it gave before the state "
                "was saved. Build it as it was, and let it draw all its randomness as it begins, "
                "or from a generator of its own."
            )

    def _start(self) -> None:
        self._settled, self.started = self.tracker.begin(self._saved), True

    def _draw(self, count: int) -> tuple[int, list[Any]]:
        if not self.started:
            self._start()
        tracker, batches = self.tracker, self._batches
        first = tracker.count
        keys: list[Any] = []
        if self._finished:
            return first, keys
        tracker.take(keys, count)
        if tracker.ended and batches is not None:
            # Torch's BatchSampler asks once more after a short batch.
            asks_again = not batches.drop_last and is_separate(tracker.iterator, batches.sampler)
            self._finished = not (keys and asks_again)
        if tracker.stateful and (snapshot := tracker.periodic_snapshot()) is not None:
            self._snapshots.append(snapshot)
        return first, keys


def _iterate(batches: Any) -> Any:
    sampler = batches.sampler
    if type(sampler) is RandomSampler and not sampler.replacement:
        return chain.from_iterable(_permutations(sampler))
    iterator = iter(sampler)
    if batches.drop_last and is_separate(iterator, sampler):
        # Torch's BatchSampler makes these calls, by zipping the iterator with itself.
        for _ in range(batches.batch_size):
            iter(iterator)
    return iterator


def _permutations(sampler: Any) -> Iterator[list[int]]:
    """Give a `RandomSampler`'s keys, without a Python int for each before the first batch."""
    count, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(draw_seed(None))
    for _ in range(sampler.num_samples // count):
        yield from _chunks(torch.randperm(count, generator=generator).numpy())
    rest = sampler.num_samples % count
    # The sampler always draws one more, and a generator of the user's carries that onward.
    if rest or sampler.generator is not None:
        yield from _chunks(torch.randperm(count, generator=generator).numpy()[:rest])


def _chunks(order: Any) -> Iterator[list[int]]:
    return (order[start : start + _CHUNK].tolist() for start in range(0, len(order), _CHUNK))


def draw_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
