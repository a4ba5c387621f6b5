"""How far a `DataLoader` has come, and its saved form. `docs/torch.md` describes the format."""

import copy
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from ladle._checks import whole
from ladle._errors import StateError
from ladle.plan.state import check_version, refuse_differences
from ladle.sources.array import plain_bytes
from ladle.torch._data.replay import Generators, from_json, samplers, to_json

VERSION = 1


@dataclass
class Origin:
    """What an epoch began with."""

    seed: int  # of the workers
    # The generators as the sampler's iterator was made, and as it was first advanced.
    marks: list[Any]


@dataclass
class Place:
    steps: int = 0
    # What has been handed over: keys of the sampler, items of an iterable, or, where the loader
    # does not cut the batches, whole indices.
    taken: int = 0
    check: int | None = None  # a checksum of the last key
    by_worker: list[int] = field(default_factory=list)  # an iterable's items
    turn: int = 0  # the worker that is next


class Progress:
    """Outlives the iterator that keeps it up to date, so that a `break` can be saved."""

    def __init__(self) -> None:
        self.origin: Origin | None = None  # None between epochs
        self.place = Place()
        self.last_key: Any = None
        self.echo: Any = None  # under echo, its `Loader`, or the state that was loaded
        self.loaded = False  # from a state, with no batch handed over since

    @property
    def counts(self) -> tuple[int, int]:
        """The steps and the rows that the loop has had of this epoch."""
        if self.echo is None:
            return self.place.steps, self.place.taken
        if isinstance(self.echo, Mapping):
            return self.echo["place"]["step"], self.echo["place"]["samples"]
        steps, rows, *_ = self.echo._cursor.plan.place
        return steps, rows

    def saved_echo(self) -> Any:
        plain = self.echo is None or isinstance(self.echo, Mapping)
        return copy.deepcopy(self.echo) if plain else self.echo.state_dict()

    def saved_place(self) -> dict[str, Any]:
        check = self.place.check if self.last_key is None else checksum(self.last_key)
        return asdict(self.place) | {"check": check}


def checksum(key: Any) -> int:
    """Identify a key, or a list of them, by the numbers and text in it."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, (list, tuple)):
        return zlib.crc32(b"%r" % list(map(checksum, key)))
    return zlib.crc32(plain_bytes(key))


def save(loader: Any, progress: Progress) -> dict[str, Any]:
    origin, echo = progress.origin, progress.echo
    if origin is not None and loader.num_workers and not loader.in_order:
        raise StateError(
            "With in_order=False, the batches handed over are no prefix of the epoch, so it cannot "
            "be resumed. Save between epochs, or use in_order=True."
        )
    marks = origin.marks if origin else []
    # Before the sampler is first advanced, the mark for that moment is the present one.
    marks = marks if len(marks) == 2 else [*marks, Generators(loader).mark()]
    epochs = [getattr(sampler, "epoch", None) for sampler in samplers(loader)]
    return {
        "version": VERSION,
        "loader": _identity(loader),
        "batch_size": loader.batch_size,
        "sampler_epochs": [epoch if isinstance(epoch, int) else None for epoch in epochs],
        "seed": origin and origin.seed,
        "marks": to_json(marks),
        "place": progress.saved_place() if origin and echo is None else None,
        "echo": progress.saved_echo() if origin else None,
    }


def load(loader: Any, state: Any) -> tuple[Progress, int | None]:
    """Return the progress and the batch size of a state, and set the samplers back to it."""
    check_version(state, VERSION)
    progress = Progress()
    try:
        own = _identity(loader)
        # Between epochs, the workers of an iterable have no place yet.
        labels = [label for label in own if label != "workers" or state["seed"] is not None]
        refuse_differences((label, state["loader"][label], own[label]) for label in labels)
        size = None if loader.batch_size is None else whole("batch_size", state["batch_size"])
        marks = from_json(state["marks"])
        if state["seed"] is not None:
            progress.origin, progress.loaded = Origin(whole("seed", state["seed"], 0), marks), True
            progress.echo = copy.deepcopy(state["echo"])
            if progress.echo is None:
                progress.place = load_place(state["place"])
        epochs = list(zip(samplers(loader), state["sampler_epochs"], strict=True))
        # Through `at`, which tries the global generators' states too.
        with Generators(loader).at(marks[0]):
            pass
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it has no {error}." if isinstance(error, KeyError) else error
        raise StateError(f"The state does not fit a ladle.torch.DataLoader: {reason}") from error
    for sampler, epoch in epochs:
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    return progress, size


def load_place(saved: Mapping[str, Any]) -> Place:
    steps, taken, turn = (whole(name, saved[name], 0) for name in ("steps", "taken", "turn"))
    by_worker = [whole("by_worker", count, 0) for count in saved["by_worker"]]
    return Place(steps, taken, saved["check"], by_worker, turn)


def _identity(loader: Any) -> dict[str, Any]:
    iterable = isinstance(loader.dataset, IterableDataset)
    sized = not iterable and hasattr(type(loader.dataset), "__len__")
    return {
        "samples": len(loader.dataset) if sized else None,
        "samplers": None if iterable else [type(one).__name__ for one in samplers(loader)],
        "automatic batching": loader.batch_size is not None,
        "echo": loader.echo is not None,
        "workers": loader.num_workers if iterable else None,
    }
