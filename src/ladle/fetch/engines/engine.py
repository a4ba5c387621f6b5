"""The interface that every engine implements."""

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
    from ladle.fetch.engines.holder import Holder
    from ladle.fetch.engines.sent_ahead import Coming
    from ladle.fetch.samples.failure import Failure
    from ladle.fetch.workers.job_queue import Position
    from ladle.fetch.workers.pool import Pool


class Gatherers(NamedTuple):
    """Functions that turn a step's ids into its batch in one call, for the iterators' fast path."""

    by_ids: Gather
    by_range: Callable[[range], Any] | None  # quicker, for consecutive ids


class Engine(ABC):
    """Makes the batch of a step: inline, from prefetched chunks, or from a sample buffer.

    `Fetcher` owns the engine, and `DrawScheduler` borrows its pool. Only the training thread calls
    it, except for `abort` and `all_started`.

    Attributes:
        holder: if partners are drawn from an echo buffer, what keeps them there. It is replaced
            whenever the buffer is.
    """

    holder: Holder | None = None

    @property
    def workers(self) -> int:
        """How many workers can share the reads of a step."""
        return 1

    @property
    @abstractmethod
    def pool(self) -> Pool:
        """The pool that runs this engine's jobs, and the jobs for draws."""

    @property
    @abstractmethod
    def reader(self) -> Reader | None:
        """The opened source that takes prefetch hints, or None if it is in another process."""

    @property
    def usable(self) -> bool:
        """False once the fetcher must close this engine and start another."""
        return True

    @property
    def all_started(self) -> bool:
        return True

    def gatherers(self) -> Gatherers | None:
        """Return the `Gatherers`, or None if a batch takes more than one inline gather."""
        return None

    def begin_step(self) -> None:  # noqa: B027
        """Note that the loop asks for another batch. A peek does not call this."""

    def prepare(self, plan: Plan, moved: bool) -> None:  # noqa: B027
        """Read a stream as far as the plan's next step needs.

        With `moved`, also release the items that lie behind the plan's position.
        """

    @abstractmethod
    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        """Return the data and ids of `step`, the plan's next step.

        With `peek`, keep the samples, so that the real fetch does not read them again.
        """

    def lookahead(self, plan: Plan) -> Lookahead:
        """Return a lookahead that starts after the plan's next step."""
        return Lookahead(plan).skip()

    def coming(self, plan: Plan) -> Coming | None:
        """After a fetch, return the next step if workers have finished it. Nothing is taken."""
        return None

    def position(self, step: Step) -> Position:
        """Return the queue priority of a step's jobs. The lowest position runs first."""
        return step.spans[0].pass_index, step.number

    def steps_ahead(self, value: Any) -> int:
        """Return how many steps of draws to prefetch, given one step's draws as `value`."""
        return 0

    @abstractmethod
    def forget(self) -> None:
        """Drop everything that was prefetched, because the cursor has jumped."""

    def pass_over(self) -> None:
        """Drop prefetched data after a jump forward. Unlike `forget`, keep streams open."""
        self.forget()

    def recover(self) -> None:  # noqa: B027
        """Get ready for a retry, after an error or an interrupt within `fetch`."""

    def abort(self, failure: Failure) -> None:  # noqa: B027
        """From another thread, make the thread that waits for the workers raise `failure`."""

    @abstractmethod
    def close(self) -> None: ...
