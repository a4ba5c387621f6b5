"""`Plan`: a place in a run, and the arithmetic that moves it through steps and epochs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ladle._keys import Ids
from ladle.plan.epochs import Passes, Steps, epoch_spec
from ladle.plan.history import History
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.shares import Shares
from ladle.plan.span import RunPosition
from ladle.plan.step import Step
from ladle.plan.timelines.base import Timeline

if TYPE_CHECKING:
    from ladle.plan.timelines.mix.leavers import Leavers

# Epochs of unequal lengths are skipped one by one, and no more than this many in one call.
_MOST_COUNTED_EPOCHS = 100_000
_MOST_MOVES = 1_000_000
MOST_EPOCHS = 2**40


class Plan(ABC):
    """Divides a timeline into steps and epochs, and stands between two steps.

    `RowPlan` and `GroupPlan` decide where one step ends and the next begins. A plan replaces its
    attributes and never changes their values in place, so a shallow copy is independent.

    Attributes:
        place: where the plan stands.
        start: where the present epoch began.
        start_tick: the same start, counted in exact fractions of a pass. Under `Passes(a / b)` a
            *tick* is `1 / b` of a pass, and an epoch is `a` ticks. Rounding never builds up,
            because each epoch's end is worked out from ticks.
        last: "keep", "drop" or "pad", for an epoch's short last batch.
    """

    # Whether the order decides whole batches, which then depend on the number of ranks.
    grouped = False
    # A loaded state's entries for the sources that are no longer in the mix.
    leavers: "Leavers | None" = None
    history = History()

    def __init__(
        self, timeline: Timeline, sizing: Sizing, epoch_length: Passes | Steps, last: str
    ) -> None:
        self.timeline, self.sizing = timeline, sizing
        self.epoch_length, self.last = epoch_length, last
        self.shard = Shard(0, 1)
        self.auto_echo = False
        self.shares: Shares | None = None
        self.epoch, self.start_tick, self.start, self.place = 0, 0, RunPosition(), RunPosition()
        self._passes, self._steps = epoch_spec(epoch_length)

    def copy(self) -> "Plan":
        # A plan is copied at every step, and `copy.copy` would take five times as long.
        plan = object.__new__(type(self))
        plan.__dict__ = self.__dict__.copy()
        return plan

    def detach(self, lengths: dict[int, int]) -> None:
        """Give a copied loader's plan its own timeline and schedule, which a run may mutate.

        `lengths` is as for `Timeline.for_copy`.
        """
        self.timeline, self.sizing = self.timeline.for_copy(lengths), self.sizing.for_copy()
        if (schedule := self.history.schedule) is not None:
            self.history = self.history._replace(schedule=schedule.for_copy())

    def to_steer(self) -> "Plan":
        """Return a copy in which any replay has ended."""
        plan = self.copy()
        plan.end_replay()
        return plan

    def end_replay(self) -> None:
        if self.history.future:
            from ladle.plan import replay

            replay.end(self)

    @property
    def endless(self) -> bool:
        return self._passes is None and self._steps is None

    @property
    def one_pass_epochs(self) -> bool:
        return self._passes == 1

    @property
    def last_pass(self) -> float:
        """The pass in which this epoch ends."""
        if self._passes is None:
            return math.inf
        return (self.start_tick + self._passes.numerator - 1) // self._passes.denominator

    @property
    def countable(self) -> bool:
        return self._steps is not None or (self._passes is not None and self.timeline.sized)

    def given_size(self) -> int:
        """Return the size of the next step as the user gave it: for each rank, or for all."""
        return self.sizing.given(self.place.samples)

    def global_size(self) -> int:
        return self.sizing.over_ranks(self.given_size(), self.shard.world_size)

    def check_unequal_shares(self) -> None:
        if self.grouped:
            raise ValueError(
                f"{self.timeline.order!r} gives each rank whole batches, so ranks cannot have "
                "unequal shares. Use an order of single samples, such as Shuffle()."
            )
        if self.timeline.in_parts:
            raise ValueError(
                "A stream in parts keeps each part on its own ranks, so ranks cannot have unequal "
                "shares. Use equal shares, or a stream without parts."
            )
        if self.timeline.factor:
            raise ValueError(
                "Echo keeps each load on one rank, so ranks cannot have unequal shares. Use one "
                "or the other."
            )

    def resize(self, sizing: Sizing) -> None:
        self.sizing = sizing

    def sync_timeline(self) -> None:
        """Update the timeline for new weights, or for a feedback order's new epoch."""
        if self.history.future:
            if self.history.is_replaying(self):
                return
            self.end_replay()
        self.timeline = self.timeline.synced(self.epoch, self.place.pass_index, self.place.position)

    def save_layout(self) -> dict[str, Any] | None:
        """Return the *layout*: the changeable values that decide the ids, as plain JSON values."""
        return self.timeline.save_layout()

    def load_layout(self, saved: Any) -> None:
        self.timeline = self.timeline.with_layout(saved)

    def set_echo(self, factor: int) -> None:
        """Set the scaled echo factor of the loads that have not been used yet."""
        if factor != self.timeline.factor:
            if not self.timeline.sized:
                # Where new weights of a mix begin depends on the factor, and a state may have been
                # saved since they were set.
                self.sync_timeline()
            self.timeline = self.timeline.with_factor(factor, *self.place.on_timeline)
            self.refresh()

    def refresh(self) -> None:
        """Measure the epoch again, after the length of a pass has changed or become known."""
        self.seek(self.epoch, self.start_tick, self.start, self.place)

    def upcoming(
        self,
        ready: Callable[["Plan"], bool] | None = None,
        stride: Callable[[Step], int] | None = None,
    ) -> Iterator[Step | None]:
        """Predict the steps from here on, across epochs, if the user changes no setting.

        Yield None while the next step cannot be known: `ready` returns False, or the step lies in
        a later epoch of a feedback order. With `stride`, each step that is yielded also stands
        for its repeats, up to `stride(step)` steps in all.
        """
        plan = self.copy()
        while True:
            while (ready is not None and not ready(plan)) or (
                plan.epoch != self.epoch and not plan.timeline.foreseeable
            ):
                yield None
            step = plan.next_step()
            if step is None:
                plan.end_epoch()
            elif stride is None:
                yield step
                plan.advance(step.global_rows)
            else:
                yield (step := step._replace(repeats=min(step.repeats, stride(step))))
                plan.advance(step.global_rows, step.repeats)

    def end_epoch(self) -> None:
        """Begin the next epoch. Under `Passes`, skip whatever is left of this one."""
        if self._passes is not None:
            self._begin(self.start_tick + self._passes.numerator)
        elif self._steps is not None:
            self.seek(self.epoch + 1, 0, self.place, self.place)
        else:
            self.restart()

    def restart(self) -> None:
        """Begin the next epoch at the start of a pass, as after a `break`."""
        self.end_replay()
        pass_index = self.place.pass_index + (self.place.position > 0)
        self._begin(pass_index * self.ticks_per_pass)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, as if the epochs skipped had run at the present size."""
        lost = self.place != self.start and self._start_is_lost()
        if epoch < self.epoch or (epoch == self.epoch and lost):
            self.timeline = self.timeline.from_the_start()
            self._go_back(0, 0, RunPosition())
        elif epoch == self.epoch:
            self._go_back(epoch, self.start_tick, self.start)
        elif self.place != self.start:
            self.end_epoch()
        if self.epoch < epoch and (self.endless or not self.timeline.sized):
            # These epochs cannot be counted in steps. Each skips its passes, or else one pass.
            passes = (epoch - self.epoch) * int(self._passes or 1)
            self.epoch = epoch - 1
            self._begin(self.place.pass_index + passes)
        self.run_until(epoch)

    def steps_in_epoch(self) -> int:
        """Count the steps of this epoch: those taken, and the rest at the present size."""
        return self.steps_before(self.epoch + 1) - self.start.step

    def steps_before(self, epoch: int) -> int:
        """Count the steps from the start of the run to the start of `epoch`."""
        if not self.countable:
            kind = "Passes(inf)" if self.endless else "a stream"
            raise TypeError(f"An epoch of {kind} has no length. Give it one with Steps(n).")
        if self._steps is not None and not self.timeline.sized:
            return max(0, self.start.step + (epoch - self.epoch) * self._steps)
        plan = self.copy()
        if epoch <= self.epoch:
            plan.set_epoch(epoch)
        plan.run_until(epoch)
        return plan.place.step

    def seek(self, epoch: int, tick: int, start: RunPosition, place: RunPosition) -> None:
        """Move to `place`, in an epoch that began at `start`. `tick` is that start in ticks."""
        self.epoch, self.start_tick, self.start, self.place = epoch, tick, start, place

    @abstractmethod
    def fit_to_batch_size(self) -> None:
        """Rebuild the groups or echo's buffer, if the size or the ranks have changed."""

    @abstractmethod
    def check_size(self) -> None:
        """Refuse a size that cannot be served, or at which this epoch would have no step."""

    @abstractmethod
    def rows_by_rank(self) -> Ids:
        """Return each rank's number of rows in the next full step."""

    @abstractmethod
    def next_step(self) -> Step | None:
        """Return the coming step without moving, or None if the epoch has no room for one."""

    @abstractmethod
    def advance(self, global_rows: int, steps: int = 1) -> None:
        """Move past `steps` steps of `global_rows`, and into the next epoch after its last."""

    @abstractmethod
    def is_consistent(self) -> bool:
        """Tell whether a real run could have reached this place. This finds damaged states."""

    @abstractmethod
    def _begin(self, tick: int) -> None:
        """Begin the next epoch at a tick."""

    @abstractmethod
    def _take_alike(self, most: float) -> None:
        """Move past up to `most` steps of one size, or out of an epoch that has no room for one."""

    def finish_epoch(self) -> None:
        """Move to the start of the next epoch."""
        epoch = self.epoch
        while self.epoch == epoch:
            self._take_alike(math.inf)

    def run_to_step(
        self, step: int, prepare: Callable[["Plan"], None] | None, *, singly: bool
    ) -> None:
        """Move to just before a later step, taking every step on the way.

        `prepare` is called at both ends, and wherever the size or echo's buffer may change. With
        `singly`, it is called before every step.
        """
        epochs, moves = 1, 0
        counts_steps = singly or not (self.grouped or self.sizing.tells_changes)
        while True:
            if moves + (step - self.place.step) * counts_steps > _MOST_MOVES:
                raise ValueError(
                    f"Step {step:,} is over {_MOST_MOVES:,} steps or epochs away, and under this "
                    "source, order and size each must be counted singly. Check the number."
                )
            if prepare is not None:
                prepare(self)
            left, moves = step - self.place.step, moves + 1
            if not left and self.next_step() is not None:
                return
            if left and not singly and self.place == self.start and self._has_settled():
                # Leap over twice as many epochs each time, until that would pass the step.
                (trial := self.copy()).run_until(self.epoch + epochs)
                if trial.place.step <= step:
                    vars(self).update(vars(trial))
                    epochs *= 2
                    continue
                if epochs > 1:
                    epochs = 1
                    continue
            self._take_alike(min(left, 1) if singly else left)

    def _has_settled(self) -> bool:
        """Tell whether epochs repeat from here on, with no new size and no new echo buffer."""
        return (
            not self.endless
            and self._epochs_repeat()
            and self.sizing.steps_unchanged(self.place.samples, 1) == math.inf
            and self.timeline.suits(self.global_size(), self.shard.world_size)
        )

    def run_until(self, epoch: int) -> None:
        """Move to the start of a later epoch, taking every step on the way."""
        if epoch - self.epoch > _MOST_COUNTED_EPOCHS and not self._epochs_repeat():
            raise ValueError(
                f"Epoch {epoch} is over {_MOST_COUNTED_EPOCHS:,} epochs away, and under this order "
                "and size each epoch must be counted singly. Check that this number is an epoch, "
                "not a step. To go back to a place, load a state."
            )
        while self.epoch < epoch:
            self.finish_epoch()
            if self.epoch < epoch and self._epochs_repeat():
                self._skip_repeats(epoch - self.epoch)

    def _epochs_repeat(self) -> bool:
        """Tell whether, from some epoch on, `_skip_repeats` can pass over many at once."""
        return False

    def _skip_repeats(self, most: int) -> None:
        """From the start of an epoch, pass over up to `most` of them, if they are all alike."""
        raise NotImplementedError

    def _start_is_lost(self) -> bool:
        """Tell whether a change of settings has made `start` point at other samples."""
        return not self.timeline.remembers(*self.start.on_timeline)

    def _go_back(self, epoch: int, tick: int, start: RunPosition) -> None:
        self.seek(epoch, tick, start, start)

    def _steps_left(self) -> int | float:
        """Return the steps that remain of an epoch of `Steps`."""
        return math.inf if self._steps is None else self._steps - self.place.step + self.start.step

    @property
    def ticks_per_pass(self) -> int:
        return 1 if self._passes is None else self._passes.denominator
