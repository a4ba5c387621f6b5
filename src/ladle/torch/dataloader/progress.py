"""Records how far a `DataLoader` has come in its epoch."""

import copy
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ladle.sources.memory.array import plain_bytes
from ladle.steering.loader_view import view_of
from ladle.torch.dataloader.snapshots import Snapshot, Tracker


class Origin(NamedTuple):
    """The workers' seed and the random generators at the start of an epoch."""

    seed: int | None  # of the workers. None until an epoch has begun
    # The generators as the sampler's iterator was made, and as it was first advanced.
    marks: list[Any]


class Place(NamedTuple):
    """All that a resume needs. It is replaced whole, so a signal never finds half of a change."""

    origin: Origin | None = None
    steps: int = 0
    # What has been handed over: keys of the sampler, items of an iterable, or, where the loader
    # does not cut the batches, whole indices.
    taken: int = 0
    last_key: Any = None
    check: int | None = None  # the checksum of the last key, where a state gave only that
    owed: tuple[int, ...] = ()  # under in_order=False, the positions below `taken` still to come
    by_worker: tuple[int, ...] = ()  # an iterable's items
    turn: int = 0  # the worker that is next
    sampler: Snapshot | None = None
    datasets: tuple[Snapshot | None, ...] = ()  # one for each worker, or one without workers

    @property
    def in_epoch(self) -> bool:
        return self.origin is not None and self.origin.seed is not None

    def last_checksum(self) -> int | None:
        return self.check if self.last_key is None else checksum(self.last_key)


class Progress:
    """A loop's place. It outlives the loop's iterator, so a state can be saved after a `break`."""

    def __init__(self, place: Place | None = None) -> None:
        self.place = place or Place()
        # The trackers of the sampler and the dataset, while these stand exactly at `place`.
        self.idle: tuple[Tracker | None, Tracker | None] = None, None
        self.echo: Any = None  # under echo, its `Loader`, or the state that was loaded
        # Under echo, returns the progress that holds once its `Loader` has ended the epoch.
        self.after_echo: Callable[[], Progress] | None = None
        self.loaded = False  # from a state, with no batch handed over since
        self.epochs: list[int | None] = []  # the samplers' epochs in that state
        self.persistent_seed: int | None = None  # of the workers that saved that state
        self.uneven = False  # whether this epoch's batches may have had another size

    @property
    def counts(self) -> tuple[int, int]:
        """The steps and the rows that the loop has had of this epoch."""
        if self.echo is None:
            return self.place.steps, self.place.taken - len(self.place.owed)
        if isinstance(self.echo, Mapping):
            return self.echo["place"]["step"], self.echo["place"]["samples"]
        place = view_of(self.echo).plan.place
        return place.step, place.samples

    def present(self) -> Place:
        """Return the place, with fresh snapshots of the objects that nothing is reading."""
        place, (sampler, dataset) = self.place, self.idle
        if place.in_epoch and self.after_echo is not None and self.echo.epoch:
            return self.after_echo().present()

        def snapshot(tracker: Tracker) -> Snapshot:
            return tracker.snapshot() if place.in_epoch else tracker.snapshot().for_next_epoch()

        if sampler is not None:
            place = place._replace(sampler=snapshot(sampler))
        return place if dataset is None else place._replace(datasets=(snapshot(dataset),))

    def saved_echo(self) -> Any:
        plain = self.echo is None or isinstance(self.echo, Mapping)
        return copy.deepcopy(self.echo) if plain else self.echo.state_dict()


def checksum(key: Any) -> int:
    """Identify a key, or a list of them, by the numbers and text in it."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, (list, tuple)):
        return zlib.crc32(b"%r" % list(map(checksum, key)))
    return zlib.crc32(plain_bytes(key))
