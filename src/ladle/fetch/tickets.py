"""The tasks of a step's draws, on the board of a pool."""

from collections.abc import Sequence
from typing import Any

from ladle.fetch.board import Job, Position
from ladle.fetch.failure import Failure
from ladle.fetch.pool import Pool
from ladle.fetch.tasks import Deal, Read


class Posted:
    def __init__(
        self, pool: Pool[Any], position: Position, lots: Sequence[tuple[list[Read], list[Deal]]]
    ) -> None:
        self._pool = pool
        self._reads: list[Job] = []
        self._deals: list[Job] = []
        for reads, deals in lots:
            inputs = [Job(read, position) for read in reads]
            self._reads += inputs
            self._deals += [Job(deal, position, inputs) for deal in deals]
        for job in self._reads + self._deals:
            pool.board.post(job)

    @property
    def valid(self) -> bool:
        """False once the board has been cleared."""
        with self._pool.board.lock:
            return all(job.task is not None or job.outcome is not None for job in self._deals)

    def results(self) -> list[Any]:
        values = [self._pool.result(job).value for job in self._deals]
        for value in values:
            if isinstance(value, Failure):
                value.throw()
        return values

    def release(self) -> None:
        for job in self._reads + self._deals:
            self._pool.board.release(job)
