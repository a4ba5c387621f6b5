"""The cursor: a loader's current plan, and the rules by which loops and setters move it.

It decides which iterator may take steps, and where a loop begins after a `break`. It can also undo
a *look*: a loop that took one batch only to inspect it, as trainers do before they start.
"""

import copy
import weakref
from typing import Any, NamedTuple

from ladle._checks import one_of
from ladle._errors import StateError
from ladle.backends.rank_group import WORLD, RankGroup
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.sharded import ShardedPlan
from ladle.plan.shares import Numbers, Shares, bounded
from ladle.plan.step import Step
from ladle.plan.step_buffer import StepBuffer


class Loop:
    """One iterator's claim on the cursor. It lives as long as the iterator does."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.finished = False


class Checkpoint(NamedTuple):
    """A plan that the cursor can rewind to, with the cursor's flags for a `break` and a resume."""

    plan: Plan
    unfinished: bool
    resumed: bool


class Look(NamedTuple):
    """The cursor's place before some loops that took one batch each, so that they can be undone."""

    before: Checkpoint
    until: int  # once the cursor is past this step, the loop was not a look
    marked: bool = False  # an adapter took the batches, and says that they were a look


class Cursor(ShardedPlan):
    """Holds a loader's place in its run, and advances it as each batch is delivered."""

    _look: Look | None = None
    _has_run = False  # a step has been taken, or a state loaded

    def __init__(
        self, plan: Plan, shard: Shard | None, on_break: str | None, group: RankGroup = WORLD
    ) -> None:
        if on_break is None:
            on_break = "restart" if plan.one_pass_epochs else "continue"
        self._restart_on_break = one_of("on_break", on_break, ("restart", "continue")) == "restart"
        self._loops_made = self._owner_number = 0
        self._owner: weakref.ref[Loop] | None = None
        self._unfinished = False  # a loop has taken steps from this epoch
        self._resumed = False  # no step has been taken since a jump, such as a load or a seek
        self.last_step: Step | None = None
        super().__init__(plan, shard, group)

    # Where it stands.

    def next_plan(self, *, after_break: bool = True) -> Plan:
        """Return a copy of the plan for the next batch. `after_break` applies a pending restart."""
        plan = self.sharded().copy()
        if (look := self.dropped_look()) is not None:
            plan = self._as_at(look.before)
        elif after_break and self._will_restart():
            plan.restart()
        plan.fit_to_batch_size()
        plan.sync_timeline()
        return plan

    def describe(self) -> str:
        """Describe the cursor for the loader's repr, without pinning an automatic shard."""
        cursor = copy.copy(self)
        try:
            plan = cursor.next_plan()
            steps: object = "endless" if plan.endless else "unknown"
            if plan.countable:
                steps = plan.steps_in_epoch()
            sizes = cursor.size(per_rank=True), cursor.size(per_rank=False)
        except (StateError, ValueError) as error:
            return f"{self.plan.timeline.order!r}, unusable: {error}"
        schedule = "" if isinstance(plan.sizing.size, int) else f" by {plan.sizing.size!r}"
        echo = f", echo_factor={self.echo_factor:g}" if plan.timeline.factor else ""
        shares = "" if plan.shares is None else f" with {plan.rows_by_rank()[plan.shard.rank]} rows"
        return (
            f"{plan.timeline.order!r}{echo}, batch_size={sizes[0]}, global_batch_size={sizes[1]}"
            f"{schedule}, rank {plan.shard.rank} of {plan.shard.world_size}{shares}, "
            f"{plan.epoch_length!r}, epoch {plan.epoch}, "
            f"step {plan.place.step - plan.start.step} of {steps}"
        )

    @property
    def epoch(self) -> int:
        look = self.dropped_look()
        return self.plan.epoch + self._will_restart() if look is None else look.before.plan.epoch

    @property
    def restarts_on_break(self) -> bool:
        return self._restart_on_break

    def __getstate__(self) -> dict[str, Any]:
        # A copy has no running loop. It continues from here, unless a restart or a look is pending.
        plan, unfinished, resumed = self.plan.copy(), self._will_restart(), self._resumed
        if (look := self.dropped_look()) is not None:
            plan, unfinished, resumed = self._as_at(look.before), False, look.before.resumed
        return vars(self) | {
            "_steps": StepBuffer(plan),
            "_unfinished": unfinished,
            "_resumed": resumed,
            "_owner": None,
            "_look": None,
            "last_step": None,
        }

    # Loops and their steps.

    def new_loop(self) -> Loop:
        self._loops_made += 1
        return Loop(self._loops_made)

    def begin_step(self, loop: Loop) -> bool:
        """Make sure that `loop` has the cursor. Return False once its epoch is over."""
        if loop.finished:
            if loop.number == self._owner_number:
                self.mark_look(False)
            return False
        if loop.number != self._owner_number:
            self._hand_to(loop)
        if self._steps.was_filled:
            self._move_to(self.plan)
        self.plan.sync_timeline()
        return True

    def next_step(self, loop: Loop) -> Step | None:
        """Return the step that `loop` is to take, or None if the epoch has no room for one."""
        step = self.plan.next_step()
        if step is None:
            plan = self.plan.copy()
            plan.end_epoch()
            self._move_to(plan)
            self.mark_look(False)
            loop.finished, self._unfinished = True, False
        return step

    def commit(self, loop: Loop, step: Step) -> bool:
        """Move past a step as its batch is delivered. Return whether a replay then jumped ahead."""
        plan, jumped = self.plan.copy(), False
        history = plan.history.noting(plan)
        plan.advance(step.global_rows)
        plan.history = history.leaving(plan)
        if plan.place.step == history.due and history.is_replaying(plan):
            from ladle.plan import replay

            place, plan = plan.place, replay.at_due_mark(plan)
            plan.timeline.resume()
            jumped = plan.place != place
            if self._look is not None and self._look.until == place.step:
                self._look = self._look._replace(until=plan.place.step)
        self._steps = StepBuffer(plan)
        loop.finished, self.last_step = plan.epoch != step.epoch, step
        self._unfinished, self._resumed = not loop.finished, jumped and loop.finished
        self._has_run = True
        return jumped

    def buffer_repeats(self, step: Step, *, ranges: bool) -> StepBuffer:
        """Precompute the ids of equal steps after the one just committed. Steering cancels them."""
        plan = self.plan
        past, due = plan.history.past, plan.history.due
        # The step before a replayed change is committed, and those after one are not repeats.
        repeats = 1 if past and past[-1].step > step.number else due - step.number - 1
        step = step._replace(repeats=int(max(1, min(step.repeats, repeats))))
        self._steps = StepBuffer.after(step, plan, ranges=ranges)
        return self._steps

    def _will_restart(self) -> bool:
        return self._restart_on_break and self._unfinished and self._running_loop() is None

    def _running_loop(self) -> Loop | None:
        return None if self._owner is None else self._owner()

    def _hand_to(self, loop: Loop) -> None:
        if loop.number < self._owner_number:
            raise StateError(
                "A newer loop over this loader has begun, so this one cannot go on. "
                "Use loader.copy() for a second loop with its own place."
            )
        plan = self.sharded().copy()
        if self._restart_on_break and self._unfinished:
            plan.restart()
        plan.fit_to_batch_size()
        look = self._present_look()
        before = Checkpoint(plan.copy(), False, self._resumed) if look is None else look.before
        self._look = Look(before, plan.place.step + 1)
        self._move_to(plan)
        self._unfinished = self._unfinished and not self._restart_on_break
        self._owner_number, self._owner = loop.number, weakref.ref(loop)

    # Steering, which ends any replay.

    def resize(self, sizing: Sizing) -> None:
        trial = self.plan.to_steer()
        # Groups cannot be resized in mid-pass. If a `break` will end the pass anyway, end it now.
        restarts = trial.grouped and self._will_restart()
        if restarts:
            trial.restart()
        trial.resize(sizing)
        self._fit(trial)
        self._steer_to(trial)
        self._unfinished = self._unfinished and not restarts

    def set_echo(self, factor: int | None, *, auto: bool) -> None:
        """Set the scaled echo factor, or keep it with None."""
        plan = self.plan.to_steer()
        if not plan.timeline.factor:
            raise ValueError(
                "This loader has no echo buffer. Build it with echo=Echo(1, buffer=...)."
            )
        plan.auto_echo = auto
        plan.set_echo(factor or plan.timeline.factor)
        self._steer_to(plan)

    def share(self, shares: Shares | None, bounds: tuple[Numbers, Numbers] | None = None) -> None:
        """Set the ranks' shares, or equal ones with None. Bounds stay until new ones are given."""
        plan = self.sharded().to_steer()
        ranks = plan.shard.world_size
        if shares is not None or bounds is not None:
            plan.check_unequal_shares()
        if shares is not None and len(shares.weights) != ranks:
            raise ValueError(
                f"There are {len(shares.weights)} shares for {ranks} rank(s). Give one for each "
                "rank."
            )
        plan.shares = bounded(shares, ranks, bounds) if bounds else self._bounded(shares, ranks)
        plan.check_size()
        self._steer_to(plan)

    def set_epoch(self, epoch: int) -> bool:
        """Go to the start of an epoch. Return whether that moved the cursor."""
        before = self.plan
        if self._resumed and epoch == before.epoch:
            return False
        start = (before if epoch == before.epoch else self.sharded()).to_steer()
        (plan := start.copy()).set_epoch(epoch)
        # Cancelling a pending restart counts as a move: a peek may have read a stream up to it.
        if moved := plan.place != before.place or self._will_restart():
            from ladle.plan.seeking import history_after_set_epoch

            plan.history = history_after_set_epoch(start, plan, has_run=self._has_run)
        if moved or epoch != before.epoch or not before.history.future:
            self._move_to(plan)
        self._unfinished, self._resumed, self._look = False, False, None
        return moved

    def _steer_to(self, plan: Plan) -> None:
        if (look := self._look) is not None and (before := look.before).plan.history.future:
            self._look = look._replace(before=before._replace(plan=before.plan.to_steer()))
        self._move_to(plan)

    # Jumps and looks.

    def resume(self, plan: Plan) -> None:
        """Go on from a plan that has been loaded from a state."""
        if self._pinned:
            self._give_shard(plan, self.plan.shard)
        if plan.grouped:
            self._fit(plan)
        plan.check_size()
        self.jump_to(plan)

    def jump_to(self, plan: Plan, *, ends_loop: bool = False) -> None:
        """Move to another step, and restore its weights. That cancels a pending restart."""
        if ends_loop and (loop := self._running_loop()):
            loop.finished = True
        plan.timeline.resume()
        self._move_to(plan)
        self._unfinished, self._resumed, self._look, self._has_run = False, True, None, True

    def mark_look(self, only_looked: bool) -> None:
        """Record whether the current loop has been a look so far, however many batches it took."""
        if self._look is not None:
            until = self.plan.place.step if only_looked else -1
            self._look = self._look._replace(until=until, marked=only_looked)

    def dropped_look(self) -> Look | None:
        """Return a look that an adapter marked, once its iterator is gone. Any loop undoes it."""
        gone = self._look is not None and self._look.marked and self._running_loop() is None
        return self._present_look() if gone else None

    def undo_look(self) -> bool:
        """If the latest loops only looked, go back to before them. Return whether that moved."""
        look, self._look = self._present_look(), None
        if look is None or look.before.plan.place == self.plan.place:
            return False
        self.rewind(look.before)
        return True

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.plan.copy(), self._unfinished, self._resumed)

    def rewind(self, checkpoint: Checkpoint) -> None:
        """Undo the steps taken since `checkpoint`. Settings that the user has made since stay."""
        plan = self._as_at(checkpoint)
        if plan.history.is_replaying(plan):
            plan.timeline.resume()
        self._move_to(plan)
        self.take_flags(checkpoint)

    def take_flags(self, checkpoint: Checkpoint) -> None:
        self._unfinished, self._resumed, self._look = *checkpoint[1:], None

    def _present_look(self) -> Look | None:
        look = self._look
        return look if look is not None and self.plan.place.step <= look.until else None

    def _as_at(self, checkpoint: Checkpoint) -> Plan:
        """Return the plan at a checkpoint, with the settings that the user has made since."""
        if checkpoint.plan.history.is_replaying(checkpoint.plan):
            return checkpoint.plan.copy()  # Any newer settings are those of later marks.
        plan, now = checkpoint.plan.to_steer(), self.plan.to_steer()
        if now.sizing is not plan.sizing:
            plan.resize(now.sizing)
        plan.shares, plan.auto_echo = now.shares, now.auto_echo
        plan.set_echo(now.timeline.factor)
        self._fit(plan, now.shard)
        return plan
