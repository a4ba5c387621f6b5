"""What the two ways of reading ahead have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ladle._keys import Ids
from ladle.fetch.board import Job, Position
from ladle.fetch.failure import Failure
from ladle.fetch.ownership import private_copy, weigh
from ladle.fetch.pace import Pace
from ladle.fetch.pool import Pool
from ladle.fetch.stats import Meter
from ladle.fetch.tasks import Deal, Read
from ladle.fetch.tickets import Posted
from ladle.plan.plan import Plan
from ladle.plan.step import Step

# Read-ahead deepens by at most this many steps for each one taken, so that no call is slow.
BOOKINGS_AT_ONCE = 64
_DRAWS_AHEAD = 3


class Engine(ABC):
    def __init__(self, pool: Pool[Any], pace: Pace, meter: Meter) -> None:
        self._pool, self._board, self._pace, self._meter = pool, pool.board, pace, meter
        self._upcoming: Iterator[Step | None] = iter(())

    @property
    def usable(self) -> bool:
        return not self._board.broken

    @property
    def workers(self) -> int:
        return self._pace.workers

    @abstractmethod
    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]: ...

    def foresee(self, plan: Plan) -> Iterator[Step | None]:
        """Yield the steps from the plan's next on, and None for as long as one cannot be known."""
        return plan.copy().upcoming()

    def order(self, step: Step, lots: Sequence[tuple[list[Read], list[Deal]]]) -> Posted:
        return Posted(self._pool, self._position(step), lots)

    def steps_ahead(self, value: Any) -> int:
        """Return how many steps ahead to make values like this one."""
        return min(_DRAWS_AHEAD, self._pace.budget // weigh(value)) * self._pace.reads_ahead

    def forget(self) -> None:
        """Drop all that was read ahead."""
        self._board.clear()
        self._pace.rows_since_jump = 0
        self._reset()

    def close(self) -> None:
        try:
            self.forget()
        finally:
            self._pool.close()

    @abstractmethod
    def _reset(self) -> None: ...

    @abstractmethod
    def _position(self, step: Step) -> Position:
        """Return where a step's jobs stand on the board."""

    @abstractmethod
    def _book(self, step: Step) -> None: ...

    def _book_next(self) -> bool:
        """Book the next step foreseen, if it can be known yet."""
        try:
            step = next(self._upcoming)
            if step is not None:
                self._book(step)
        except Exception:
            # A fault in a user's schedule or order is raised when its step comes.
            self._upcoming, step = iter(()), None
        return step is not None

    def _assembled(self, assembly: Job, rows: int, peek: bool) -> Any:
        outcome = self._pool.result(assembly)
        if isinstance(outcome.value, Failure):
            outcome.value.throw()
        self._pace.measure_assembly(outcome, rows)
        if peek:
            return private_copy(outcome.value)
        self._board.release(assembly)
        return outcome.value
