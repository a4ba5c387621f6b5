"""The contract between a loader and whatever makes its batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ladle._keys import Ids
from ladle.fetch.engines.lookahead import Lookahead
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.sources.reader import Gather, Reader

if TYPE_CHECKING:
    from ladle.fetch.samples.failure import Failure
    from ladle.fetch.workers.job_queue import Position
    from ladle.fetch.workers.pool import Pool


class Gatherers(NamedTuple):
    """Functions from the ids of a step to its batch."""

    by_ids: Gather
    by_range: Callable[[range], Any] | None  # quicker, for consecutive ids


class Engine(ABC):
    """Makes the batch of a step: inline, from prefetched chunks, or from a buffer of samples.

    Only the training thread calls an engine, but for `abort` and `all_started`.
    """

    @property
    def workers(self) -> int:
        """Among how many the reads of a step can be divided."""
        return 1

    @property
    @abstractmethod
    def pool(self) -> Pool:
        """What runs this engine's jobs, and those of its draws."""

    @property
    @abstractmethod
    def reader(self) -> Reader | None:
        """The opened source that is to be told of the coming ids, if it is in this process."""

    @property
    def usable(self) -> bool:
        """False once the engine has to be closed, and another started."""
        return True

    @property
    def all_started(self) -> bool:
        return True

    def gatherers(self) -> Gatherers | None:
        """Return what makes a whole batch, where that is one gather on the training thread."""
        return None

    def begin_step(self) -> None:  # noqa: B027
        """Take note that the loop asks for another batch, as opposed to peeking at one."""

    def prepare(self, plan: Plan, moved: bool) -> None:  # noqa: B027
        """Read a stream as far as the plan's next step needs. `moved` lets go of what is behind."""

    @abstractmethod
    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        """Return the data and the ids of `step`, the plan's next. A peek keeps the samples."""

    def lookahead(self, plan: Plan) -> Lookahead:
        """Return the steps after the plan's next, as far as this engine can know them."""
        return Lookahead(plan).skip()

    def position(self, step: Step) -> Position:
        """Return how urgent the jobs of a step are. The lowest position runs first."""
        return step.spans[0].pass_index, step.number

    def steps_ahead(self, value: Any) -> int:
        """Return how many steps ahead to make draws that are as large as `value`."""
        return 0

    @abstractmethod
    def forget(self) -> None:
        """Drop all that was read ahead, as the cursor has jumped."""

    def recover(self) -> None:  # noqa: B027
        """Get ready for another try, after an error or an interrupt within `fetch`."""

    def abort(self, failure: Failure) -> None:  # noqa: B027
        """From another thread, make the one that waits for the workers raise `failure`."""

    @abstractmethod
    def close(self) -> None: ...
