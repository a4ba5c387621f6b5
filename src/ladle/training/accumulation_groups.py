"""Takes a loader's batches in groups, one group for each optimiser step of a trainer."""

import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ladle._errors import StateError
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.orders.spec import snapshots_of
from ladle.plan.row_plan import RowPlan
from ladle.steering.ledger.ledger import Ledger, merge_over
from ladle.steering.loader_view import view_of
from ladle.training.batches import (
    facts_of,
)
from ladle.training.epoch import EpochBatches
from ladle.training.states import for_all_ranks

VERSION = 1


class Member(NamedTuple):
    """A batch, and its share of the rows of its group, over all ranks."""

    batch: Batch
    share: float


class AccumulationGroups:
    """Takes a whole group before any of it is used, so that its weights can be exact.

    `queue` holds what the trainer has not had yet. Until it calls `stepped`, a checkpoint stands
    before the group, since no trainer saves the gradients that it has accumulated.

    An adapter sets `device` to its trainer's, so that batches for a GPU are copied ahead.
    """

    device: Any = None

    def __init__(self, loader: Loader, ledger: Ledger | None) -> None:
        if ledger is not None and not isinstance(ledger, Ledger):
            raise TypeError(f"ledger is a {type(ledger).__name__}. Pass a ladle.Ledger, or None.")
        self.loader, self.view, self.ledger = loader, view_of(loader), ledger
        self.queue: deque[Member] = deque()
        self._loop: EpochBatches | None = None
        self._before: dict[str, Any] | None = None
        self._counted: Any = None
        # Whether this loop has handed nothing over yet, and whether its first batch is out now.
        self._fresh = self._looking = False

    @property
    def over(self) -> bool:
        """Whether the epoch's last batch has been taken."""
        return self._loop is not None and self._loop.finished

    @property
    def unstepped(self) -> bool:
        return self._before is not None

    def begin(self) -> None:
        """Start a new loop. What `on_break` says happens at once, so that a state shows it."""
        self._undo_look()
        if self.view.restarts_on_break or not self.queue:
            self.view.end_loop()
            self._forget()
            self._loop, self._fresh = EpochBatches(self.loader, self.device), True

    def take(self, count: int) -> None:
        """Queue the next `count` batches, or as many as the epoch has left."""
        if self._loop is None:
            self.begin()
        self._before = self.loader.state_dict()
        batches: list[Batch] = []
        try:
            while len(batches) < count and not self.over:
                batches.append(self._next())
        except StopIteration:
            pass
        except Exception:
            if batches:
                self.view.load(self._before)
            self._before = None
            raise
        self.view.mark_look(False)
        rows = [1 / facts_of(batch).row_weight for batch in batches]
        self.queue.extend(map(Member, batches, (own / sum(rows) for own in rows)))
        if not batches:
            self.stepped()

    @contextmanager
    def handing_over(self, trained: Callable[[], bool]) -> Iterator[None]:
        """Surround a generator's `yield` of a batch.

        If the generator is dropped at its first batch, and has not `trained`, it has only looked.
        """
        step, self._looking, self._fresh = self.view.last_step, self._fresh, False
        if self._looking:
            self.view.mark_look(True)
        try:
            yield
        except GeneratorExit:
            if self._looking and self.view.last_step is step and not trained():
                self._undo_look()
            raise
        finally:
            if self._looking and self.view.last_step is step:
                self._looking = False
                self.view.mark_look(False)

    def stepped(self) -> None:
        self._before = None

    def left(self) -> int | float:
        """Count the batches of this epoch that have not been taken, at the present size."""
        plan = self.view.plan
        if not plan.countable:
            return math.inf
        if self._counted is None or self._counted[0] != self.steering():
            coming = self.view.next_plan()
            self._counted = self.steering(), coming.start.step + coming.steps_in_epoch()
        return max(1, int(self._counted[1] - plan.place.step))

    def steering(self) -> tuple[Any, ...]:
        """Return a value that changes whenever the steps have to be counted again."""
        plan = self.view.plan
        return plan.sizing, plan.timeline, plan.epoch

    def state_dict(self, *, with_ledger: bool = True) -> dict[str, Any]:
        """Return the place of the last optimiser step. Under ranks, all must call this."""
        if self._loop is not None and not self._looking:
            # A hook may have looked at the loader itself since the last step.
            self.view.undo_look()
        place = for_all_ranks(self.view, self._before or self.loader.state_dict())
        state = {"version": VERSION, "loader": place}
        if self.ledger is not None:
            merge_over(snapshots_of("ledger", self.ledger), self.view.group)
            self.ledger.merge()
            if with_ledger:
                with tempfile.TemporaryDirectory() as folder:
                    self.ledger.save(path := Path(folder, "ledger"))
                    state["ledger"] = path.read_bytes()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != VERSION or "loader" not in state:
            raise StateError(
                f"The checkpoint's data state has the version {state.get('version')!r} and the "
                f"keys {list(state)}, and this Ladle reads version {VERSION}. Load it with the "
                "release that saved it, or a later one."
            )
        if self.ledger is not None and state.get("ledger") is None:
            raise StateError(
                "The checkpoint was saved without a ledger, so this one cannot be restored. "
                "Resume without ledger=, and call ledger.record yourself."
            )
        self.loader.load_state_dict(state["loader"])
        if self.ledger is not None:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "the checkpoint's ledger")).write_bytes(state["ledger"])
                self.ledger.load(path)
        self._forget()

    def _forget(self) -> None:
        self.queue.clear()
        self._loop = self._before = self._counted = None
        self._fresh = self._looking = False

    def _undo_look(self) -> None:
        self.view.undo_look()
        if self._looking:
            self._forget()

    def _next(self) -> Batch:
        assert self._loop is not None
        plan = self.view.plan
        if isinstance(plan, RowPlan) and plan.last == "drop" and plan.countable:
            # A new size may leave no full batch, when the trainer was told that one would come.
            sizing, rest = plan.sizing, plan.positions_left()
            if plan.place != plan.start and rest < plan.global_size():
                self.loader.global_batch_size = int(rest)
                try:
                    return next(self._loop)
                finally:
                    self.view.resize(sizing)
        return next(self._loop)
