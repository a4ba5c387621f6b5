"""Precomputes the ids of many equal steps, so that a loop can take them without planning each."""

from ladle._keys import Ids
from ladle.plan.plan import Plan
from ladle.plan.step import Step

_MOST_ROWS = 65_536
_MOST_STEPS = 256
_MOST_RANGES = 4096


def most_steps(step: Step) -> int:
    """Return how many steps like this one have their ids worked out together."""
    return max(1, min(_MOST_STEPS, _MOST_ROWS // step.width))


class StepBuffer:
    """A plan, and the ids of some equal steps that follow it. The cursor stands after those taken.

    A batch from arrays in memory takes microseconds, which is less than planning its step would.

    Attributes:
        waiting: the ids of each step that has not been taken, the next one last.
        take: takes the next step, and returns its ids.
    """

    __slots__ = ("__weakref__", "_count", "_global_rows", "_plan", "take", "waiting")

    def __init__(
        self, plan: Plan, waiting: list[Ids] | list[range] | None = None, global_rows: int = 0
    ) -> None:
        self.waiting = [] if waiting is None else waiting
        self._plan, self._count, self._global_rows = plan, len(self.waiting), global_rows
        self.take = self.waiting.pop

    @classmethod
    def after(cls, step: Step, plan: Plan, *, ranges: bool) -> "StepBuffer":
        """Return a buffer of some repeats of `step`. `plan` stands just after `step`.

        With `ranges`, a step of consecutive ids is held as a `range`, not as an array.
        """
        rows, timeline = step.rows, step.timeline
        steps = min(step.repeats, most_steps(step))
        waiting: list[Ids] | list[range] = []
        if not timeline.steady:
            return cls(plan)
        runs = step.stretch(min(step.repeats, _MOST_RANGES))
        if ranges and (starts := timeline.run_starts(runs)) is not None:
            waiting = list(map(range, starts[:0:-1].tolist(), (starts[:0:-1] + rows).tolist()))
        elif steps > 1:
            waiting = list(timeline.ids(step.stretch(steps)).reshape(steps, rows)[:0:-1])
        buffer = cls(plan, waiting, step.global_rows)
        if (weights := timeline.without_echo().live_weights) is not None:
            weights.watch(buffer)
        return buffer

    @property
    def was_filled(self) -> bool:
        return self._count > 0

    def plan(self) -> Plan:
        """Return the plan after the steps that have been taken. It changes nothing."""
        taken = self._count - len(self.waiting)
        if not taken:
            return self._plan
        plan = self._plan.copy()
        plan.advance(self._global_rows, taken)
        plan.history = plan.history.leaving(plan)
        return plan

    def withdraw(self) -> None:
        """Drop the waiting steps, whose ids no longer hold. The cursor stays where it is."""
        self._count -= len(self.waiting)
        self.waiting.clear()

    def cancel(self) -> None:
        """Empty the buffer, so that its iterator takes no more steps. Do not use it afterwards."""
        self.waiting.clear()
