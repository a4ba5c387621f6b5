"""The saved form of a plan. `docs/state.md` describes the format."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from ladle._checks import whole
from ladle._errors import StateError
from ladle.plan.echo import SCALE, Buffer, Shape
from ladle.plan.echo_timeline import EchoTimeline, Stage
from ladle.plan.plan import Plan
from ladle.plan.schedules import Milestones, Ramp, Schedule, Sizing, Tokens
from ladle.plan.shares import Shares
from ladle.plan.step import Place

VERSION = 1
# What only a checksum can vouch for. The rest is compared with the loader that takes the state.
_CHECKED = ("size", "echo", "shares", "epoch", "mark", "start", "place")


def save(plan: Plan, data_fingerprint: int | None) -> dict[str, Any]:
    """Return the plan's place, and what it is a place in, as plain JSON values."""
    timeline = plan.timeline
    samples = timeline.samples if timeline.sized else None
    order = {"name": type(timeline.order).__name__, "fingerprint": timeline.fingerprint}
    layout, size = plan.save_layout(), _save_size(plan.sizing.size)
    state = {
        "version": VERSION,
        "data": {"samples": samples, "fingerprint": data_fingerprint},
        "order": order if layout is None else order | {"layout": layout},
        "seed": timeline.seed,
        "epoch_length": repr(plan.epoch_length),
        "size": {
            "per_rank": plan.sizing.per_rank,
            "value": {"tokens": size} if plan.sizing.tokens else size,
        },
        "echo": _save_echo(plan),
        "epoch": plan.epoch,
        "mark": plan.mark,
        "start": plan.start._asdict(),
        "place": plan.place._asdict(),
    } | ({} if plan.shares is None else {"shares": plan.shares.weights.tolist()})
    checked = json.dumps([state.get(key) for key in _CHECKED], sort_keys=True)
    return state | {"checksum": zlib.crc32(checked.encode())}


def load(plan: Plan, data_fingerprint: int | None, state: Any, known: Iterable[Sizing]) -> Plan:
    """Return a copy of `plan` that stands where `state` was saved.

    A user's own schedule is code, which no state holds. It is looked for among `known`.
    """
    check_version(state, VERSION)
    try:
        _refuse_foreign(state, save(plan, data_fingerprint))
        loaded = plan.copy()
        size = _load_size(state["size"]["value"], known)
        loaded.sizing = Sizing(size, per_rank=bool(state["size"]["per_rank"]))
        if isinstance(plan.timeline, EchoTimeline):
            loaded.timeline = _load_echo(plan.timeline, state["echo"])
            loaded.auto_echo = bool(state["echo"]["auto"])
        loaded.shares = None
        if state.get("shares") is not None:
            loaded.check_unequal_shares()
            loaded.shares = Shares.checked(state["shares"])
        loaded.load_layout(state["order"].get("layout"))
        loaded.seek(
            whole("epoch", state["epoch"], 0),
            whole("mark", state["mark"], 0),
            _load_place(state["start"]),
            _load_place(state["place"]),
        )
        if not loaded.is_consistent():
            raise ValueError("its counters contradict each other.")
        # Of what was loaded, so that it does not matter how a checkpoint spelt its numbers.
        if state.get("checksum") not in (None, save(loaded, data_fingerprint)["checksum"]):
            raise StateError(
                "The state is damaged: its counters do not match its checksum. Load an earlier "
                "checkpoint. If you changed them on purpose, set state['checksum'] = None."
            )
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it has no {error}." if isinstance(error, KeyError) else error
        raise StateError(f"The state is damaged: {reason} Load an earlier checkpoint.") from error
    return loaded


def check_version(state: Any, version: int) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise StateError(
            f"This is not a Ladle state: expected a dict with a 'version', found {found}. "
            "Pass what loader.state_dict() returned."
        )
    if state["version"] != version:
        raise StateError(
            f"The state has format version {state['version']!r}, and this Ladle reads version "
            f"{version}. Load it with the release that saved it, or a later one."
        )


def refuse_differences(facts: Iterable[tuple[str, Any, Any]]) -> None:
    """Take labels, each with what was saved and what holds now."""
    differences = [
        f"{label} was {theirs} and is now {ours}" for label, theirs, ours in facts if theirs != ours
    ]
    if differences:
        raise StateError(
            f"The state is from another loader: {'; '.join(differences)}. "
            "Build the loader as it was when saved, or start without the state."
        )


def _refuse_foreign(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    refuse_differences(
        [
            ("the number of samples", saved["data"]["samples"], own["data"]["samples"]),
            ("the order", saved["order"]["name"], own["order"]["name"]),
            ("the seed", saved["seed"], own["seed"]),
            ("epoch_length", saved["epoch_length"], own["epoch_length"]),
            ("the echo buffer", _echo_buffer(saved["echo"]), _echo_buffer(own["echo"])),
        ]
    )
    for part, difference in (
        ("data", "The source has the same length, but other contents than"),
        ("order", f"The order {own['order']['name']} gives other ids than"),
    ):
        if saved[part]["fingerprint"] not in (None, own[part]["fingerprint"]):
            raise StateError(
                f"{difference} when the state was saved. Build the loader as it was. If the "
                f"change is deliberate, set state[{part!r}]['fingerprint'] = None."
            )


def _save_echo(plan: Plan) -> dict[str, Any] | None:
    timeline = plan.timeline
    if not isinstance(timeline, EchoTimeline):
        return None
    return {
        "buffer": timeline.buffer._asdict(),
        **timeline.shape._asdict(),
        "stages": list(map(list, timeline.stages)),
        "auto": plan.auto_echo,
    }


def _echo_buffer(echo: Mapping[str, Any] | None) -> str:
    if echo is None:
        return "none"
    nbytes = echo["buffer"]["nbytes"]
    return f"{echo['buffer']['samples']} samples" if nbytes is None else f"{nbytes} bytes"


def _load_echo(own: EchoTimeline, saved: Mapping[str, Any]) -> EchoTimeline:
    buffer = Buffer(whole("buffer", saved["buffer"]["samples"]), own.buffer.nbytes)
    shape = Shape(whole("lanes", saved["lanes"]), whole("depth", saved["depth"]))
    stages = tuple(Stage(*(whole("a stage", part, 0) for part in row)) for row in saved["stages"])
    whole("the least scaled factor", min(stage.factor for stage in stages), SCALE)
    return EchoTimeline(own.loads, buffer, shape, stages)


def _load_place(fields: Mapping[str, Any]) -> Place:
    return Place(*(whole(name, fields[name], 0) for name in Place._fields))


def _save_size(size: int | Schedule) -> Any:
    if type(size) is Ramp:
        return {"ramp": [size._start, size._stop, size._samples]}
    if type(size) is Milestones:
        return {"milestones": [[mark, size._sizes[mark]] for mark in size._marks]}
    if isinstance(size, int):
        return size
    return {"custom": getattr(size, "__name__", type(size).__name__)}


def _load_size(saved: Any, known: Iterable[Sizing]) -> Any:
    if not isinstance(saved, Mapping):
        return saved
    if "tokens" in saved:
        return Tokens(saved["tokens"])
    if "ramp" in saved:
        start, stop, samples = saved["ramp"]
        return Ramp(start, stop, samples=samples)
    if "milestones" in saved:
        return Milestones(dict(saved["milestones"]))
    for sizing in known:
        if _save_size(sizing.size) == saved:
            return sizing.size
    raise StateError(
        f"The state was saved under the schedule {saved['custom']}, which this loader lacks. "
        "Give the loader that schedule before loading."
    )
