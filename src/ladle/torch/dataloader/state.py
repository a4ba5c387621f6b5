"""The saved form of a `DataLoader`'s progress. `docs/reference/formats.md` describes it."""

import copy
import json
import pickle
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from ladle._checks import whole
from ladle._errors import StateError
from ladle.plan.leaves import as_leaf, from_leaf
from ladle.plan.state import check_version, refuse_differences
from ladle.torch.dataloader.internals import internals_of
from ladle.torch.dataloader.keys import own_batch_sampler, sampler_tracker
from ladle.torch.dataloader.progress import Origin, Place, Progress
from ladle.torch.dataloader.reader import dataset_tracker
from ladle.torch.dataloader.replay import (
    Generators,
    from_json,
    sampler_epochs,
    samplers,
    set_epochs,
    to_json,
)
from ladle.torch.dataloader.snapshots import Snapshot, freeze, has_state

VERSION = 2
_MALFORMED = AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError


def save(loader: Any, progress: Progress) -> dict[str, Any]:
    place = present_place(loader, progress)
    for fault in {one.fault for one in (place.sampler, *place.datasets) if one and one.fault}:
        warnings.warn(
            f"The loader's state leaves out the state_dict of {fault}. A resume will read that "
            "object from its start, and skip what was handed over.",
            stacklevel=3,
        )
    seed, marks = place.origin or Origin(None, [])
    # Before the sampler is first advanced, the mark for that moment is the present one.
    marks = marks if len(marks) == 2 else [*marks, Generators(loader).mark()]
    batches = own_batch_sampler(loader)
    group = internals_of(loader).group
    return {
        "version": VERSION,
        "loader": _identity(loader),
        "batch_size": None if batches is None else batches.batch_size,
        "sampler_epochs": sampler_epochs(loader),
        "seed": seed,
        "persistent_seed": group.seed if group and group.close.alive else progress.persistent_seed,
        "marks": json.dumps(to_json(marks)),
        "place": save_place(place),
        "echo": as_leaf(progress.saved_echo() if place.in_epoch else None),
    }


def load(loader: Any, state: Any) -> tuple[Progress, int | None]:
    """Return the progress and the batch size of a state, and set the samplers back to it."""
    check_version(state, VERSION)
    progress = Progress()
    try:
        first, running = state["version"] == 1, state["seed"] is not None
        own = _identity(loader)
        if not (running and isinstance(loader.dataset, IterableDataset)):
            del own["workers"]  # Only within an epoch does each worker of an iterable have a place.
        if not first and has_state(loader.dataset):
            del own["samples"]  # The dataset's own state may decide its length.
        refuse_differences((label, state["loader"][label], own[label]) for label in own)
        cuts = own_batch_sampler(loader) is not None
        size = whole("batch_size", state["batch_size"]) if cuts else None
        marks = from_json(state["marks"] if first else json.loads(state["marks"]))
        if running:
            progress.echo = copy.deepcopy(state["echo"] if first else from_leaf(state["echo"]))
        elif not first and state["persistent_seed"] is not None:
            progress.persistent_seed = whole("persistent_seed", state["persistent_seed"], 0)
        placeless = first and (not running or progress.echo is not None)
        place = Place() if placeless else load_place(state["place"])
        if running:
            place = place._replace(origin=Origin(whole("seed", state["seed"], 0), marks))
        epochs = [epoch for _, epoch in zip(samplers(loader), state["sampler_epochs"], strict=True)]
        generators = Generators(loader)
        if place.sampler is None:
            generators.check(marks[0])
        # Through `at`, which tries the global generators' states too.
        with generators.at(marks[0]):
            pass
    except _MALFORMED as error:
        reason = f"it has no {error}." if isinstance(error, KeyError) else error
        raise StateError(f"The state does not fit a ladle.torch.DataLoader: {reason}") from error
    if place.datasets and not first:
        place = _for_these_workers(loader, place, state["loader"]["workers"])
    if not running:
        place = _load_between_epochs(loader, place, marks[0])
    set_epochs(loader, epochs)
    progress.place, progress.loaded, progress.epochs = place, running, epochs
    return progress, size


def save_place(place: Place) -> dict[str, Any]:
    own = None
    if place.sampler or any(place.datasets):
        datasets = list(map(_save_snapshot, place.datasets))
        own = {"sampler": _save_snapshot(place.sampler), "datasets": datasets}
        if own["sampler"] is None and not any(datasets):
            own = None
    return {
        "steps": place.steps,
        "taken": place.taken,
        "check": place.last_checksum(),
        "owed": list(place.owed),
        "by_worker": list(place.by_worker),
        "turn": place.turn,
        "own": as_leaf(own),
    }


def load_place(saved: Mapping[str, Any]) -> Place:
    """Read a place of either version. Version 1 has no `owed` and no `own`."""
    own = from_leaf(saved.get("own")) or {"sampler": None, "datasets": []}
    datasets = tuple(map(_load_snapshot, own["datasets"]))
    return Place(
        steps=whole("steps", saved["steps"], 0),
        taken=whole("taken", saved["taken"], 0),
        check=saved["check"],
        owed=tuple(sorted(whole("owed", position, 0) for position in saved.get("owed", ()))),
        by_worker=tuple(whole("by_worker", count, 0) for count in saved["by_worker"]),
        turn=whole("turn", saved["turn"], 0),
        sampler=_load_snapshot(own["sampler"]),
        datasets=datasets if any(datasets) else (),
    )


def present_place(loader: Any, progress: Progress) -> Place:
    """Return the place, with the states of a sampler and a dataset that no loop has read yet."""
    place = progress.present()
    if place.origin is not None or internals_of(loader).is_pipe:
        return place
    sampler, dataset = sampler_tracker(loader), dataset_tracker(loader.dataset)
    # Many objects set up their state only in `__iter__`, so a fault here means nothing.
    if place.sampler is None and sampler.stateful:
        place = place._replace(sampler=sampler.snapshot()._replace(earlier=True, fault=None))
    if not (any(place.datasets) or loader.num_workers) and dataset.stateful:
        place = place._replace(datasets=(dataset.snapshot()._replace(earlier=True, fault=None),))
    return place


def _for_these_workers(loader: Any, place: Place, saved: int | None) -> Place:
    """Drop the datasets' states, with a warning, if other workers saved them."""
    if saved == loader.num_workers:
        return place
    warnings.warn(
        f"The state holds the dataset's own state for num_workers={saved}, and this loader has "
        f"num_workers={loader.num_workers}, so the dataset's load_state_dict is not called. "
        f"Use num_workers={saved} to restore it.",
        stacklevel=4,
    )
    return place._replace(datasets=(), turn=0)


def _load_between_epochs(loader: Any, place: Place, mark: Any) -> Place:
    """Restore the objects of this process at once, so that a later `set_epoch` holds."""
    if place.sampler is not None:
        with Generators(loader).at(mark):
            place = place._replace(sampler=sampler_tracker(loader).load(place.sampler))
        Generators(loader).restore_own(mark)
    if not loader.num_workers and place.datasets and (saved := place.datasets[0]) is not None:
        place = place._replace(datasets=(dataset_tracker(loader.dataset).load(saved),))
    return place


def _save_snapshot(snapshot: Snapshot | None) -> dict[str, Any] | None:
    if snapshot is None or snapshot.states is None:
        return None
    state, iterator = pickle.loads(snapshot.states)
    facts = {"at": snapshot.at, "ended": snapshot.ended, "earlier": snapshot.earlier}
    return {"state": state, "iterator": iterator} | facts


def _load_snapshot(saved: Mapping[str, Any] | None) -> Snapshot | None:
    if saved is None:
        return None
    states, at = freeze(saved["state"], saved["iterator"]), whole("at", saved["at"], 0)
    return Snapshot(states, at, bool(saved["ended"]), bool(saved["earlier"]), pending=True)


def _identity(loader: Any) -> dict[str, Any]:
    iterable, samples = isinstance(loader.dataset, IterableDataset), None
    if not iterable:
        # With a sampler of its own, torch never asks the dataset, whose `__len__` may be a stub.
        with suppress(Exception):
            samples = len(loader.dataset)
    return {
        "samples": samples,
        "samplers": None if iterable else [type(one).__name__ for one in samplers(loader)],
        "automatic batching": loader.batch_size is not None,
        "echo": loader.echo is not None,
        "workers": loader.num_workers if iterable or has_state(loader.dataset) else None,
    }
