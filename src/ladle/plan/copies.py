"""Gives the plan of a copied loader its own share of whatever running it would change."""

import copy
from typing import Any

from ladle.plan.plan import Plan
from ladle.plan.schedules import BuiltinSchedule, Schedule, Sizing

_CONTAINERS = (list, dict, set)


def set_apart(plan: Plan, lengths: dict[int, int]) -> None:
    """Change `plan` in place. `lengths` is as for `Timeline.for_copy`."""
    plan.timeline = plan.timeline.for_copy(lengths)
    plan.sizing = sizing_apart(plan.sizing)


def sizing_apart(sizing: Sizing) -> Sizing:
    size = sizing.size.schedule if isinstance(sizing.size, _ScheduleOfCopy) else sizing.size
    if isinstance(size, (int, BuiltinSchedule)) or not getattr(size, "__dict__", None):
        return sizing
    return Sizing(_ScheduleOfCopy(size), per_rank=sizing.per_rank)


class _ScheduleOfCopy:
    """Asks a user's schedule object without changing it.

    Each call goes to a copy of the object, so it sees the attributes that the user has set.
    Once a call changes an attribute, the schedule has a memory, and that copy is kept.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._is_own = schedule, False
        self.__name__ = getattr(schedule, "__name__", type(schedule).__name__)

    def __call__(self, samples: int) -> int:
        if self._is_own:
            return self.schedule(samples)
        before, trial = vars(self.schedule), copy.copy(self.schedule)
        if trial is self.schedule:
            return trial(samples)  # A function cannot be copied.
        vars(trial).update(
            {name: value.copy() for name, value in before.items() if type(value) in _CONTAINERS}
        )
        size = trial(samples)
        if any(_differs(before.get(name), value) for name, value in vars(trial).items()):
            self.schedule, self._is_own = trial, True
        return size

    def next_change(self, samples: int) -> int | None:
        next_change = getattr(self.schedule, "next_change", None)
        return samples + 1 if next_change is None else next_change(samples)

    def __repr__(self) -> str:
        return repr(self.schedule)


def _differs(before: Any, after: Any) -> bool:
    if type(after) in _CONTAINERS and type(before) is type(after):
        return len(before) != len(after)
    return before is not after
