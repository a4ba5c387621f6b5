"""The internal interface to a loader, for adapters, steering, reports, profiles and the CLI."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ladle._assignments import Settings
from ladle.backends.rank_group import RankGroup
from ladle.orders.spec import order_spec
from ladle.plan import state
from ladle.plan.shard import likely_shard

if TYPE_CHECKING:
    from ladle.backends import Destination
    from ladle.fetch.draws.draws import Draw
    from ladle.fetch.iterators import LoaderCore
    from ladle.fetch.samples.spec import PipelineSpec
    from ladle.fetch.samples.stats import StatsCollector
    from ladle.fetch.workers.kinds import Workers
    from ladle.plan.cursor import Checkpoint, Cursor
    from ladle.plan.plan import Plan
    from ladle.plan.rank_signature import RankSignature
    from ladle.plan.schedules import Sizing
    from ladle.plan.shard import Shard
    from ladle.plan.shares import Numbers, Shares
    from ladle.plan.step import Step
    from ladle.sources.combine.mix import Mix
    from ladle.sources.stream import Stream


class LoaderBase(Settings):
    """The base class of `Loader`, so that lower layers can recognise one without importing it."""

    if TYPE_CHECKING:
        global_batch_size: Any

        def _view(self) -> LoaderView: ...


def view_of(loader: LoaderBase) -> LoaderView:
    return loader._view()  # noqa: SLF001


class LoaderView:
    """Gives Ladle's own code access to the parts of a loader that are not public.

    A view has no state of its own, so it is always up to date.

    Attributes:

    - `first_sizing`: the batch size that the loader was built with.
    """

    def __init__(self, loader: LoaderBase, core: LoaderCore, first_sizing: Sizing) -> None:
        self._loader, self._core, self.first_sizing = loader, core, first_sizing
        self._cursor, self._fetcher = core.cursor, core.fetcher

    # How the loader makes its batches.

    @property
    def spec(self) -> PipelineSpec:
        """The source and the callbacks."""
        return self._fetcher.spec

    @property
    def stream(self) -> Stream | Mix | None:
        """The loader's source, if that is a stream or a mix with streams."""
        stream_state = self._fetcher.stream_state
        return None if stream_state is None else stream_state.stream

    @property
    def draws(self) -> list[Draw]:
        return self._fetcher.draws

    @property
    def workers(self) -> Workers | None:
        """The workers in use, or None while reading is inline."""
        return self._fetcher.workers

    @property
    def chooses_workers(self) -> bool:
        return self._fetcher.choose is not None

    @property
    def has_cache(self) -> bool:
        return self._fetcher.cache is not None

    @property
    def destination(self) -> Destination | None:
        return self._core.destination

    @property
    def collector(self) -> StatsCollector:
        return self._fetcher.collector

    # Where the loader is in its run.

    @property
    def plan(self) -> Plan:
        """The plan after the last batch handed over. It must not be changed."""
        return self._cursor.plan

    def next_plan(self) -> Plan:
        """Return a copy of the plan as the next batch will find it, after any `break`."""
        return self._cursor.next_plan()

    def cursor_copy(self) -> Cursor:
        """Return a copy of the cursor. Using the copy does not fix the loader's automatic shard."""
        return copy.copy(self._cursor)

    def shard(self) -> Shard:
        """Return this rank's shard. Like any first use, this fixes an automatic one."""
        return self._cursor.sharded().shard

    @property
    def group(self) -> RankGroup:
        """The ranks on which every collective for this loader runs."""
        return self._cursor.group

    @property
    def detects_shard(self) -> bool:
        return self._cursor.detects_shard

    @property
    def has_length(self) -> bool:
        return self.plan.countable

    @property
    def restarts_on_break(self) -> bool:
        return self._cursor.restarts_on_break

    @property
    def last_step(self) -> Step | None:
        return self._cursor.last_step

    def steps_taken(self) -> int:
        """Return how many steps of the current epoch come before the next batch."""
        plan = self.next_plan()
        return plan.place.step - plan.start.step

    def rank_signature(self) -> RankSignature:
        return self._core.signer(self.plan)

    # Operations on the loader.

    def warn_once(self, topic: str, message: str) -> None:
        self._core.warn({topic: message})

    def shard_over(self, ranks: Any) -> None:
        """Give a loader with `shard="auto"` its trainer's data-parallel ranks.

        `ranks` is a `RankGroup`, a torch `DeviceMesh` of one dimension or a process group. Prefer
        a mesh, since it also tells which ranks take the same rows. A loader with any other `shard`
        is left unchanged. A loader that has already run as another shard raises `StateError`.
        """
        group = ranks if isinstance(ranks, RankGroup) else RankGroup.of(ranks)
        if group is None:
            raise TypeError(f"ranks is {ranks!r}. Pass a torch DeviceMesh or process group.")
        if self.detects_shard:
            self._cursor.shard_over(group)
            self.join_ledgers()

    def join_ledgers(self) -> None:
        """Make the ledgers used by the order and the draws merge over this loader's group."""
        if self.group.own is None:
            return
        from ladle.steering.ledger.ledger import merge_over

        feedback = order_spec(self.plan.timeline.order).feedback
        followed = [draw.drawing.ledger for draw in self.draws]
        for snapshots in (*followed, None if feedback is None else feedback.snapshots):
            if snapshots is not None:
                merge_over(snapshots, self.group)

    def resize(self, sizing: Sizing) -> None:
        self._cursor.resize(sizing)

    def set_shares(
        self, shares: Shares | None, bounds: tuple[Numbers, Numbers] | None = None
    ) -> None:
        """Set the ranks' shares. `bounds` is the fewest and the most rows for each rank."""
        self._cursor.share(shares, bounds)

    def mark_look(self, only_looked: bool) -> None:
        """Say whether the current loop is only a look, which `undo_look` can take back.

        By default, a loop that has taken a single batch counts as a look.
        """
        self._cursor.mark_look(only_looked)

    def undo_look(self) -> None:
        """If the latest loops were only looks, rewind to before them. Newer settings are kept."""
        self._core.undo_look()

    def end_loop(self) -> None:
        """End any running loop, and apply `on_break` now, so that a saved state reflects it."""
        self._cursor.begin_step(self._cursor.new_loop())

    def save(self) -> dict[str, Any]:
        plan, stream_state = (
            self._cursor.to_save(self._plan_for_state()),
            self._fetcher.stream_state,
        )
        return state.save(plan, self._fetcher.contents, stream_state and stream_state.save(plan))

    def load(self, saved: Mapping[str, Any]) -> None:
        """Load a state without warnings, as suits a state that Ladle itself has just saved."""
        plan = self._plan_for_state()
        known = (plan.sizing, plan.history.schedule or plan.sizing, self.first_sizing)
        loaded, stream = state.load(plan, self._fetcher.contents, saved, known)
        self._fetcher.forget()
        if self._fetcher.stream_state is not None:
            self._fetcher.stream_state.load(loaded, stream)
        self._cursor.resume(loaded)

    def warn_of_overrides(self, given: Sizing) -> None:
        """Warn once if the state just loaded has replaced the size `given`, or the weights."""
        from ladle.steering.overrides import overrides

        shard = self.plan.shard if self._cursor.knows_shard else likely_shard()
        plan = self.plan.copy()
        plan.timeline = plan.timeline.without_echo().without_groups()
        self._core.warn(overrides(given, plan, shard.world_size) | plan.timeline.overrides())

    def _plan_for_state(self) -> Plan:
        stream_state = self._fetcher.stream_state
        by_rank = stream_state is not None and stream_state.differs_by_rank
        return self._cursor.likely_plan() if by_rank else self._cursor.plan

    def checkpoint(self) -> Checkpoint:
        """Return the place for `rewind`. Like any first use, this fixes an automatic shard."""
        self._cursor.sharded()
        return self._cursor.checkpoint()

    @property
    def just_resumed(self) -> bool:
        """Whether the loader has loaded a state or jumped to a step, and taken none since."""
        return self._cursor.checkpoint().resumed

    def rewind(self, checkpoint: Checkpoint) -> None:
        """Undo the batches taken since `checkpoint`. Newer sizes and weights stay."""
        self._cursor.rewind(checkpoint)
        self._fetcher.forget()
