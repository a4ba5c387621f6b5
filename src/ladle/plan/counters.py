"""Saves and loads a plan's settings and place, for a state and for each mark of its history."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ladle._checks import whole
from ladle._errors import StateError
from ladle.plan.schedules import Milestones, Ramp, Schedule, Sizing, Tokens, schedule_spec
from ladle.plan.shares import Shares
from ladle.plan.span import RunPosition

if TYPE_CHECKING:
    from ladle.plan.plan import Plan


def save(plan: "Plan") -> dict[str, Any]:
    """Return the values that steering and steps change, apart from the order's layout."""
    size = _save_size(plan.sizing.size)
    return {
        "size": {
            "per_rank": plan.sizing.per_rank,
            "value": {"tokens": size} if plan.sizing.tokens else size,
        },
        "echo": save_echo(plan),
        "shares": None if plan.shares is None else plan.shares.weights.tolist(),
        "epoch": plan.epoch,
        "mark": plan.start_tick,
        "start": plan.start._asdict(),
        "place": plan.place._asdict(),
    }


def load(plan: "Plan", saved: Mapping[str, Any], layout: Any, known: Iterable[Sizing]) -> None:
    """Set `plan` to the saved settings and place. A user's own schedule must be among `known`."""
    size = _load_size(saved["size"]["value"], known)
    plan.sizing = Sizing(size, per_rank=bool(saved["size"]["per_rank"]))
    if (echo := saved["echo"]) is not None:
        plan.timeline, plan.auto_echo = plan.timeline.with_echo(echo), bool(echo["auto"])
    plan.shares = None
    if saved.get("shares") is not None:
        if not plan.timeline.in_parts:
            plan.check_unequal_shares()
        plan.shares = Shares.checked(saved["shares"])
    plan.load_layout(layout)
    plan.seek(
        whole("epoch", saved["epoch"], 0),
        whole("mark", saved["mark"], 0),
        _load_place(saved["start"]),
        _load_place(saved["place"]),
    )


def save_echo(plan: "Plan") -> dict[str, Any] | None:
    saved = plan.timeline.save_echo()
    return None if saved is None else saved | {"auto": plan.auto_echo}


def _load_place(fields: Mapping[str, Any]) -> RunPosition:
    return RunPosition(*(whole(name, fields[name], 0) for name in RunPosition._fields))


def _save_size(size: int | Schedule) -> Any:
    return size if isinstance(size, int) else schedule_spec(size).saved


def _load_size(saved: Any, known: Iterable[Sizing]) -> Any:
    if isinstance(saved, (list, tuple)):
        kind, value = saved
        saved = {kind: value}
    if not isinstance(saved, Mapping):
        return saved
    if "tokens" in saved:
        return Tokens(saved["tokens"])
    if "ramp" in saved:
        start, stop, samples, *unit = saved["ramp"]
        return Ramp(start, stop, samples=samples, multiple_of=unit[0] if unit else 1)
    if "milestones" in saved:
        return Milestones(dict(saved["milestones"]))
    for sizing in known:
        if _save_size(sizing.size) == saved:
            return sizing.size
    raise StateError(
        f"The state was saved under the schedule {saved['custom']}, which this loader lacks. "
        "Give the loader that schedule before loading."
    )
