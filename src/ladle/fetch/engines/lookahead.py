"""Predicts the coming steps by running a copy of the plan."""

from collections.abc import Callable, Iterator

from ladle.plan.plan import Plan
from ladle.plan.step import Step


class Lookahead:
    """Walks through the steps that will come if no setting changes, from the plan's next step on.

    The engines, `Hints` and `DrawScheduler` each keep their own, on the training thread.

    Attributes:
        ended: whether it has met an error, after which it gives no more steps.
    """

    def __init__(
        self,
        plan: Plan,
        ready: Callable[[Plan], bool] | None = None,
        stride: Callable[[Step], int] | None = None,
    ) -> None:
        """`ready` and `stride` are as for `Plan.upcoming`."""
        self._steps: Iterator[Step | None] = plan.copy().upcoming(ready, stride)
        self.ended = False

    def skip(self) -> "Lookahead":
        """Pass over one step, and return this lookahead."""
        self.advance(lambda step: None)
        return self

    def advance(self, visit: Callable[[Step], object]) -> bool:
        """Call `visit` with the next step. Return False if that step cannot be known yet."""
        try:
            step = None if self.ended else next(self._steps)
            if step is not None:
                visit(step)
        except Exception:
            # Swallow it: an error in a user's schedule or order is raised when its own step comes.
            self.ended, step = True, None
        return step is not None
