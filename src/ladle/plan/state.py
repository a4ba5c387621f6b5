"""Saves and loads a plan as a state. `docs/reference/formats.md` describes the format."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from ladle._errors import StateError
from ladle.plan import counters
from ladle.plan.history import History
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing, schedule_spec
from ladle.plan.timelines.base import Timeline

# The latest version. A state has the lowest one that can hold it, so that more releases read it.
VERSION = 3


class Data(Protocol):
    """The source, which saves and checks its own part of a state."""

    def save(self) -> dict[str, Any]: ...
    def check(self, saved: Mapping[str, Any]) -> None: ...


def save(plan: Plan, data: Data, stream: Any) -> dict[str, Any]:
    """Return the plan's position and settings. `stream` is the place in a stream, or None.

    A loader's state has the same keys throughout a run, because `torch.distributed.checkpoint`
    loads into the keys of a new loader's state. A value whose form varies is a list or text.
    """
    own = counters.save(plan)
    size = own["size"]["value"]
    state = {
        "version": _version(plan),
        "data": {"samples": _samples(plan), **data.save()},
        "order": _save_order(plan),
        "seed": plan.timeline.seed,
        "epoch_length": repr(plan.epoch_length),
        **own,
        "size": own["size"] | {"value": _as_pair(size)},
        "stream": stream,
        "history": plan.history.save(),
        "checksum": _checksum(own),
    }
    if plan.leavers is not None:
        plan.leavers.add_to(state)
    return state


def load(plan: Plan, data: Data, state: Any, known: Iterable[Sizing]) -> tuple[Plan, Any]:
    """Return a copy of `plan` that stands where `state` was saved, and the place in a stream.

    A user's own schedule is code, which no state holds. It is looked for among `known`.
    """
    check_version(state, VERSION)
    try:
        if state["version"] == 1:
            state = _from_version_1(state)
        _refuse_foreign(state, plan, data)
        loaded = plan.copy()
        loaded.timeline = _recognised(state, plan.timeline)
        counters.load(loaded, state, state["order"].get("layout"), known)
        if not loaded.is_consistent():
            raise ValueError("its counters contradict each other.")
        # Check the loaded plan and not the dict, in which numbers may have changed their type.
        if state.get("checksum") not in (None, _checksum(counters.save(loaded))):
            raise StateError(
                "The state is damaged: its counters do not match its checksum. Load an earlier "
                "checkpoint. If you changed them on purpose, set state['checksum'] = None."
            )
        # After a deliberate change, the history no longer leads to this place or to these ids.
        is_true = None not in (state.get("checksum"), state["order"]["fingerprint"])
        schedule = next((one for one in (loaded.sizing, *known) if one.is_users), None)
        loaded.history = History.loaded(state.get("history") if is_true else None, loaded, schedule)
        if plan.timeline.without_echo().knows_names:
            from ladle.plan.timelines.mix.edits import follow_edits

            follow_edits(loaded, state)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        reason = f"it has no {error}." if isinstance(error, KeyError) else error
        raise StateError(f"The state is damaged: {reason} Load an earlier checkpoint.") from error
    return loaded, state.get("stream")


def check_version(state: Any, version: int) -> None:
    """Raise unless `state` is a state of some version from 1 to `version`."""
    if not isinstance(state, Mapping) or "version" not in state:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise StateError(
            f"This is not a Ladle state: expected a dict with a 'version', found {found}. "
            "Pass what loader.state_dict() returned."
        )
    if state["version"] not in range(1, version + 1):
        raise StateError(
            f"The state has format version {state['version']!r}, and this Ladle reads up to "
            f"version {version}. Load it with the release that saved it, or a later one."
        )


def refuse_differences(facts: Iterable[tuple[str, Any, Any]]) -> None:
    """Raise if any of the `(label, saved value, present value)` have unequal values."""
    differences = [
        f"{label} was {theirs} and is now {ours}" for label, theirs, ours in facts if theirs != ours
    ]
    if differences:
        raise StateError(
            f"The state is from another loader: {'; '.join(differences)}. "
            "Build the loader as it was when saved, or start without the state."
        )


def _from_version_1(state: Mapping[str, Any]) -> Mapping[str, Any]:
    # The size and the stream of version 1 are dicts, which `load` takes as they are.
    return {**state, "data": {**state["data"], "part_count": 0, "parts": []}}


def _refuse_foreign(saved: Mapping[str, Any], plan: Plan, data: Data) -> None:
    timeline, loads = plan.timeline, plan.timeline.without_echo()
    own = {"name": loads.stored_name, "layout": loads.save_layout()}
    order, epochs = loads.name_in(own), repr(plan.epoch_length)
    was = loads.name_in(saved["order"])
    # A mix that gains its first stream can no longer have epochs of passes.
    ends_passes = was == order and loads.ends_passes(saved["order"].get("layout"))
    refuse_differences(
        [
            ("the number of samples", saved["data"]["samples"], _samples(plan)),
            ("the order", was, order),
            ("the seed", saved["seed"], timeline.seed),
            ("epoch_length", epochs if ends_passes else saved["epoch_length"], epochs),
            (
                "the echo buffer",
                _echo_buffer(saved["echo"]),
                _echo_buffer(counters.save_echo(plan)),
            ),
        ]
    )
    data.check(saved["data"])


def _recognised(saved: Mapping[str, Any], timeline: Timeline) -> Timeline:
    """Return the timeline whose order has the saved fingerprint."""
    loads = timeline.without_echo()
    if (found := loads.recognising(saved["order"]["fingerprint"])) is None:
        raise StateError(
            f"The order {loads.name_in(saved['order'])} gives other ids than when the state was "
            "saved. Build the loader as it was. If the change is deliberate, set "
            "state['order']['fingerprint'] = None."
        )
    return timeline.with_loads(found)


def _version(plan: Plan) -> int:
    size, version = plan.sizing.size, plan.timeline.without_echo().state_version
    return version if isinstance(size, int) else max(version, schedule_spec(size).state_version)


def _save_order(plan: Plan) -> dict[str, Any]:
    loads = plan.timeline.without_echo()
    order = {"name": loads.stored_name, "fingerprint": loads.save_fingerprint()}
    layout = plan.save_layout()
    return order if layout is None else order | {"layout": layout}


def _samples(plan: Plan) -> int | None:
    """Return the length of the source, or None for a stream or a mix with names."""
    timeline = plan.timeline.without_echo()
    return timeline.samples if timeline.sized and not timeline.knows_names else None


def _checksum(values: dict[str, Any]) -> int:
    import json

    return zlib.crc32(json.dumps(list(values.values()), sort_keys=True).encode())


def _as_pair(size: int | dict[str, Any]) -> Any:
    return size if isinstance(size, int) else list(*size.items())


def _echo_buffer(echo: Mapping[str, Any] | None) -> str:
    if echo is None:
        return "none"
    nbytes = echo["buffer"]["nbytes"]
    return f"{echo['buffer']['samples']} samples" if nbytes is None else f"{nbytes} bytes"
