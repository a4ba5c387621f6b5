"""A loader's plan and the rank that it serves, which may be looked up only at first use."""

import copy

from ladle import backends
from ladle._errors import StateError
from ladle.backends.rank_group import WORLD, RankGroup
from ladle.plan.echo import SCALE
from ladle.plan.history import History
from ladle.plan.plan import Plan
from ladle.plan.schedules import Tokens
from ladle.plan.shard import Shard, detect_shard, likely_shard, warn_of_unseen_ranks
from ladle.plan.shares import Shares, bounded
from ladle.plan.step_buffer import StepBuffer


class ShardedPlan:
    """Holds a plan, and fits it to this process's rank. `Cursor` adds the loops that move it.

    Every move changes a copy of the plan, and then installs the copy in a single assignment. So a
    signal handler, or the code after a `KeyboardInterrupt`, always finds a plan between two steps.
    """

    group = WORLD  # the ranks on which this loader's collectives run

    def __init__(self, plan: Plan, shard: Shard | None, group: RankGroup) -> None:
        """With `shard=None`, the shard is looked up at first use."""
        self._steps, self.group = StepBuffer(plan), group
        self._auto, self._pinned = shard is None, False
        if shard is None:
            self._fit(plan)
        else:
            self._pin(shard)

    @property
    def plan(self) -> Plan:
        """The plan, standing after the last batch handed over."""
        return self._steps.plan()

    @property
    def detects_shard(self) -> bool:
        return self._auto

    @property
    def knows_shard(self) -> bool:
        return self._pinned

    def sharded(self) -> Plan:
        """Return the plan. The first call pins an automatic shard, and later calls check it."""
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
        """Return the plan with the shard that would be detected now, without pinning that shard."""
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

    def to_save(self, plan: Plan) -> Plan:
        """Return a copy of `plan` whose history has any steering since the last step."""
        plan = plan.copy()
        plan.sync_timeline()
        if plan.history.past:
            noted, left = plan.copy(), plan.history.left
            noted.shard = plan.shard if self._pinned or left is None else left["shard"]
            history = plan.history.noting(noted)
            # A history that begins at this very step says no more than the state does.
            says_more = history.future or history.past[0].since < plan.place.step
            plan.history = history if says_more else History()
        return plan

    def _pin(self, shard: Shard) -> None:
        plan = self.plan.copy()
        if self._auto and shard.world_size > backends.ranks() and not plan.timeline.foreseeable:
            raise ValueError(
                f"{plan.timeline.order!r} cannot merge the ledgers of {shard.world_size} ranks "
                "without a process group. Start one first, as torch's init_process_group does."
            )
        self._give_shard(plan, shard)
        self._fit(plan, shard)
        self._move_to(plan)
        self._pinned = True

    def _give_shard(self, plan: Plan, shard: Shard) -> None:
        """Give a new or loaded plan its shard, and set what depends on the number of ranks."""
        plan.shard, plan.shares = shard, self._bounded(plan.shares, shard.world_size)
        plan.timeline = plan.timeline.for_ranks(shard.world_size)
        if plan.history.future:
            from ladle.plan import replay

            replay.fit_loaded(plan)

    def _bounded(self, shares: Shares | None, ranks: int) -> Shares | None:
        return bounded(shares, ranks, own.bounds if (own := self.plan.shares) else None)

    def _fit(self, plan: Plan, shard: Shard | None = None) -> None:
        if shard is None and plan.grouped and not self._pinned:
            # A size that fails on one rank may suit the real number, so guess that without pinning.
            shard = likely_shard()
        plan.shard = shard or plan.shard
        plan.fit_to_batch_size()
        plan.check_size()

    def _move_to(self, plan: Plan) -> None:
        """Make `plan` the current plan, and cancel the buffered steps that were not taken."""
        waiting = self._steps
        self._steps = StepBuffer(plan)
        waiting.cancel()
