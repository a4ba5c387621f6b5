"""A plan in use: which loop owns it, what a `break` means, and when the rank is looked up."""

import copy
import weakref
from typing import Any, NamedTuple

import numpy as np

from ladle import backends
from ladle._checks import one_of
from ladle._errors import StateError
from ladle.backends.rank_group import WORLD, RankGroup
from ladle.plan.echo import SCALE
from ladle.plan.history import History
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing, Tokens
from ladle.plan.shard import Shard, detect_shard, likely_shard, warn_of_unseen_ranks
from ladle.plan.shares import Numbers, Shares
from ladle.plan.step import Step
from ladle.plan.step_buffer import StepBuffer


class Loop:
    """The claim of one iterator on the cursor. It lives as long as the iterator does."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.finished = False


class Checkpoint(NamedTuple):
    """What a cursor knows beyond a saved state: whether a `break` or a resume came last."""

    unfinished: bool
    resumed: bool
    history: History


class Look(NamedTuple):
    """Where loops began that took one batch each and asked for no more, so may only have looked."""

    plan: Plan
    resumed: bool
    until: int  # a cursor beyond this step has done more than look
    marked: bool = False  # an adapter took the batches, and says that they were a look


class Cursor:
    """The one place from which a loader's batches are taken.

    The cursor moves by a single assignment, of a plan that has been moved as a copy. So a signal
    handler, or the code after a `KeyboardInterrupt`, always finds it between two steps.
    """

    group = WORLD  # the ranks on which this loader's collectives run
    _look: Look | None = None
    _has_run = False  # a step has been taken, or a state loaded

    def __init__(
        self, plan: Plan, shard: Shard | None, on_break: str | None, group: RankGroup = WORLD
    ) -> None:
        """With `shard=None`, the shard is looked up at first use."""
        self._steps, self.group = StepBuffer(plan), group
        self._auto, self._pinned = shard is None, False
        if on_break is None:
            on_break = "restart" if plan.one_pass_epochs else "continue"
        self._restart_on_break = one_of("on_break", on_break, ("restart", "continue")) == "restart"
        self._loops_made = self._owner_number = 0
        self._owner: weakref.ref[Loop] | None = None
        self._unfinished = False  # a loop has taken steps from this epoch
        self._resumed = False  # a state was loaded, and no step taken since
        self.last_step: Step | None = None
        if shard is None:
            self._fit(plan)
        else:
            self._pin(shard)

    @property
    def plan(self) -> Plan:
        """The plan, standing after the last batch handed over."""
        return self._steps.plan()

    def sharded(self) -> Plan:
        """Return the plan, making sure of the shard first."""
        if self._auto and self.group.own is None:
            found = detect_shard()
            if not self._pinned:
                warn_of_unseen_ranks()
                self._pin(found)
            elif found != self.plan.shard:
                raise StateError(
                    f"This loader was first used as {self.plan.shard}, and the process is now "
                    f"{found}. Set up the process group before calling len() or iterating, "
                    "or pass shard=Shard(rank, world_size)."
                )
        return self.plan

    def likely_plan(self) -> Plan:
        """Return the plan with the shard that a use would find now, without fixing that shard."""
        return self.plan if self._pinned else copy.copy(self).sharded()

    def shard_over(self, group: RankGroup) -> None:
        """Take an automatic shard from a group, in place of looking it up."""
        assert self._auto and group.own is not None
        shard = Shard(group.own.rank, group.own.size)
        if not self._pinned:
            self._pin(shard)
        elif shard != self.plan.shard:
            raise StateError(
                f"This loader was first used as {self.plan.shard}, and the trainer's data-parallel "
                f"group makes it {shard}. Do not call len() or iterate before the trainer has "
                "the loader, or build it with shard=mesh['dp']."
            )
        self.group = group

    def next_plan(self) -> Plan:
        """Return a copy of the plan as the next batch will find it, after any `break`."""
        plan = self.sharded().copy()
        if (look := self.dropped_look()) is not None:
            plan = self._before(look)
        elif self._will_restart():
            plan.restart()
        plan.fit_to_batch_size()
        plan.sync_timeline()
        return plan

    def size(self, *, per_rank: bool) -> int | Tokens:
        plan = self.plan
        if plan.sizing.per_rank == per_rank:
            size = plan.given_size()
        else:
            plan = self.sharded()
            size = plan.global_size()
            size = -(-size // plan.shard.world_size) if per_rank else size
        return Tokens(size) if plan.sizing.tokens else size

    @property
    def echo_factor(self) -> float:
        return self.plan.timeline.factor / SCALE or 1.0

    def set_echo(self, factor: int | None, *, auto: bool) -> None:
        """Set the scaled echo factor, or keep it with None."""
        plan = self.plan.copy()
        if not plan.timeline.factor:
            raise ValueError(
                "This loader has no echo buffer. Build it with echo=Echo(1, buffer=...)."
            )
        plan.auto_echo = auto
        plan.set_echo(factor or plan.timeline.factor)
        self._steer_to(plan)

    def share(self, shares: Shares | None, bounds: tuple[Numbers, Numbers] | None = None) -> None:
        """Set the ranks' shares, or equal ones with None. Bounds stay until new ones are given."""
        plan = self.sharded().copy()
        if shares is not None or bounds is not None:
            plan.check_unequal_shares()
        if shares is not None and len(shares.weights) != plan.shard.world_size:
            raise ValueError(
                f"There are {len(shares.weights)} shares for {plan.shard.world_size} rank(s). "
                "Give one for each rank."
            )
        plan.shares = self._bounded(shares, plan.shard.world_size, bounds)
        plan.check_size()
        self._steer_to(plan)

    def _bounded(self, shares: Shares | None, ranks: int, bounds: Any = None) -> Shares | None:
        """Return shares within the bounds in force. Those of other ranks give way to equal ones."""
        bounds = bounds or ((own := self.plan.shares) and own.bounds)
        if ranks == 1 or (shares is not None and len(shares.weights) != ranks):
            shares = None
        if not bounds:
            return shares
        return Shares(np.ones(ranks) if shares is None else shares.weights, bounds)

    def describe(self) -> str:
        """Say where the cursor stands. Unlike a use, this does not fix the shard."""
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
        return self.plan.epoch + self._will_restart() if look is None else look.plan.epoch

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

    def commit(self, loop: Loop, step: Step) -> None:
        """Move past a step, at the moment its batch is handed over."""
        plan = self.plan.copy()
        history = plan.history.noting(plan) if plan.timeline.sized else None
        plan.advance(step.global_rows)
        if history is not None:
            plan.history = history.leaving(plan)
            if plan.place.step == history.due:
                from ladle.plan.seeking import replayed

                plan = replayed(plan)
        self._steps = StepBuffer(plan)
        loop.finished, self.last_step = plan.epoch != step.epoch, step
        self._unfinished, self._resumed, self._has_run = not loop.finished, False, True

    def buffer_repeats(self, step: Step, *, ranges: bool) -> StepBuffer:
        """Return some repeats of the step just committed. Any steering cancels them."""
        plan = self.plan
        past, due = plan.history.past, plan.history.due
        # The step before a replayed change is committed, and those after one are not repeats.
        repeats = 1 if past and past[-1].step > step.number else due - step.number - 1
        step = step._replace(repeats=int(max(1, min(step.repeats, repeats))))
        self._steps = StepBuffer.after(step, plan, ranges=ranges)
        return self._steps

    def resize(self, sizing: Sizing) -> None:
        trial = self.plan.copy()
        # After a `break`, the pass that groups could not be changed in is as good as over.
        restarts = trial.grouped and self._will_restart()
        if restarts:
            trial.restart()
        trial.resize(sizing)
        self._fit(trial)
        self._steer_to(trial)
        self._unfinished = self._unfinished and not restarts

    def set_epoch(self, epoch: int) -> bool:
        """Go to the start of an epoch. Return whether that moved the cursor."""
        before = self.plan
        if self._resumed and epoch == before.epoch:
            return False
        plan = self.sharded().copy() if epoch != before.epoch else before.copy()
        plan.set_epoch(epoch)
        # After a `break`, a peek may have taken a stream on to the restart that this cancels.
        moved = plan.place != before.place or self._will_restart()
        if moved and plan.timeline.sized:
            from ladle.plan.seeking import history_after_set_epoch

            plan.history = history_after_set_epoch(self.plan, plan, has_run=self._has_run)
        self._move_to(plan)
        self._unfinished, self._resumed, self._look = False, False, None
        return moved

    def resume(self, plan: Plan) -> None:
        if self._pinned:
            plan.shares = self._bounded(plan.shares, plan.shard.world_size)
            plan.timeline = plan.timeline.for_ranks(plan.shard.world_size)
        if plan.grouped:
            self._fit(plan)
        plan.check_size()
        plan.timeline.resume()
        self._jump_to(plan)

    def seek(self, step: int) -> None:
        from ladle.plan.seeking import sought

        self._jump_to(sought(self.next_plan(), step))

    def skip(self, steps: int) -> None:
        from ladle.plan.seeking import skipped

        plan = skipped(before := self.next_plan(), steps)
        if plan.epoch != before.epoch and (loop := self._owner and self._owner()):
            loop.finished = True
        self._jump_to(plan)

    def _jump_to(self, plan: Plan) -> None:
        self._move_to(plan)
        self._unfinished, self._resumed, self._look, self._has_run = False, True, None, True

    def to_save(self, plan: Plan) -> Plan:
        """Return a copy of the cursor's plan whose history has any steering since the last step."""
        plan = plan.copy()
        plan.sync_timeline()
        if plan.history.past:
            noted, left = plan.copy(), plan.history.left
            noted.shard = plan.shard if self._pinned or left is None else left["shard"]
            history = plan.history.noting(noted)
            # A history that begins at this very step says no more than the state does.
            plan.history = (
                history if history.future or history.past[0].since < plan.place.step else History()
            )
        return plan

    def mark_look(self, only_looked: bool) -> None:
        """Say whether the present loop has only looked so far, however many batches it took."""
        if self._look is not None:
            until = self.plan.place.step if only_looked else -1
            self._look = self._look._replace(until=until, marked=only_looked)

    def dropped_look(self) -> Look | None:
        """Return an adapter's look whose iterator is gone. Even a plain loop begins before it."""
        look = self._look
        gone = look is not None and look.marked and (self._owner is None or self._owner() is None)
        return self._present_look() if gone else None

    def undo_look(self) -> bool:
        """If the latest loops only looked, go back to before them. Return whether that moved."""
        look, self._look = self._present_look(), None
        if look is None or look.plan.place == self.plan.place:
            return False
        self._move_to(self._before(look))
        self._unfinished, self._resumed = False, look.resumed
        return True

    def _present_look(self) -> Look | None:
        look = self._look
        return look if look is not None and self.plan.place.step <= look.until else None

    def _before(self, look: Look) -> Plan:
        """Return the plan as a look found it, with the settings that it has now."""
        plan, now = look.plan.copy(), self.plan
        if now.sizing is not plan.sizing:
            plan.resize(now.sizing)
        plan.shares, plan.auto_echo = now.shares, now.auto_echo
        plan.set_echo(now.timeline.factor)
        self._fit(plan, now.shard)
        return plan

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._unfinished, self._resumed, self.plan.history)

    def rewind(self, checkpoint: Checkpoint) -> None:
        """After loading the state that was saved with `checkpoint`, undo the resume."""
        self._unfinished, self._resumed, self.plan.history = checkpoint

    @property
    def detects_shard(self) -> bool:
        return self._auto

    @property
    def knows_shard(self) -> bool:
        return self._pinned

    @property
    def restarts_on_break(self) -> bool:
        return self._restart_on_break

    def __getstate__(self) -> dict[str, Any]:
        # A copy has no loop of its own. It goes on from here, unless this one would not.
        return vars(self) | {
            "_steps": StepBuffer(self.plan.copy()),
            "_unfinished": self._will_restart(),
            "_owner": None,
            "_look": None,
            "last_step": None,
        }

    def _pin(self, shard: Shard) -> None:
        plan = self.plan.copy()
        if self._auto and shard.world_size > backends.ranks() and not plan.timeline.foreseeable:
            raise ValueError(
                f"{plan.timeline.order!r} cannot merge the ledgers of {shard.world_size} ranks "
                "without a process group. Start one first, as torch's init_process_group does."
            )
        plan.shares = self._bounded(plan.shares, shard.world_size)
        plan.timeline = plan.timeline.for_ranks(shard.world_size)
        self._fit(plan, shard)
        self._move_to(plan)
        self._pinned = True

    def _fit(self, plan: Plan, shard: Shard | None = None) -> None:
        if shard is None and plan.grouped and not self._pinned:
            # Groups that do not suit one rank may suit the real number, so look without pinning.
            shard = likely_shard()
        plan.shard = shard or plan.shard
        plan.fit_to_batch_size()
        plan.check_size()

    def _will_restart(self) -> bool:
        abandoned = self._owner is None or self._owner() is None
        return self._restart_on_break and self._unfinished and abandoned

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
        look = self._present_look() or Look(plan.copy(), self._resumed, 0)
        self._look = look._replace(until=plan.place.step + 1, marked=False)
        self._move_to(plan)
        self._unfinished = self._unfinished and not self._restart_on_break
        self._owner_number, self._owner = loop.number, weakref.ref(loop)

    def _steer_to(self, plan: Plan) -> None:
        plan.history = plan.history.without_future()
        self._move_to(plan)

    def _move_to(self, plan: Plan) -> None:
        """Stand at `plan`, and take back the steps that an iterator has not taken."""
        waiting = self._steps
        self._steps = StepBuffer(plan)
        waiting.cancel()
