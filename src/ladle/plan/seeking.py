"""Finds any step of a run from its history, to name its samples or to go there.

`ids_at`, `sought` and `skipped` are given a copy of the loader's plan, and may change it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from ladle._errors import StateError
from ladle._keys import Ids
from ladle.plan import replay
from ladle.plan.history import MOST_MARKS, History, fields_of
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.timelines.stream import StreamTimeline

# Reads a stream as far as a plan's next step needs, and lets go of the items before it.
Read = Callable[[Plan], None]


def ids_at(plan: Plan, step: int) -> Ids:
    """Return the ids of a step over all ranks."""
    if _must_be_read(plan):
        raise TypeError(
            "ids_at reads nothing, and only reading tells where the passes of a stream without "
            "parts end. Call seek(step) on a copy() of the loader, and take its next batch."
        )
    plan.history = plan.history.noting(plan)
    found = _at_step(plan, step, None, to_stay=False)
    _refuse_other_epochs(plan, found.epoch != plan.epoch, step)
    if not found.grouped:
        found.sizing, found.shares = Sizing(found.global_size(), per_rank=False), None
        found.shard = Shard(0, 1)
    parts = []
    for rank in range(ranks := found.shard.world_size):
        found.shard = Shard(rank, ranks)
        own = found.next_step()
        assert own is not None
        flags = own.timeline.lane_flags(own.spans[0])
        ids = own.ids()[: own.rows]
        parts.append(ids if flags is None else ids[flags[0][: own.rows]])
    return np.concatenate(parts)


def sought(plan: Plan, step: int, first: Sizing, read: Read) -> Plan:
    """Return the plan just before a step, set up to replay the later marks.

    `first` is the size that the loader was built with.
    """
    history = plan.history.noting(plan)
    if not history.future and step < plan.place.step:
        schedule = next((one for one in (plan.sizing, first) if one.is_users), None)
        history = history.with_end(plan)._replace(schedule=schedule)
    plan.history = history
    for mark in history.marks[max(0, history.count_until(step) - 1) :]:
        replay.check_replayable(plan, mark)
    found = _at_step(plan, step, read, to_stay=True)
    _refuse_other_epochs(plan, found.epoch < plan.epoch, step)
    return found


def skipped(plan: Plan, steps: int, read: Read) -> Plan:
    """Return the plan `steps` steps later. A running replay continues from there."""
    plan.history = plan.history.noting(plan)
    found = _at_step(plan, plan.place.step + steps, read, to_stay=True)
    history = found.history
    marked = history.with_mark(found, plan.place.step).with_future(history.future)
    found.history = marked.divided(found, history.schedule)
    return found


def history_after_set_epoch(before: Plan, plan: Plan, *, has_run: bool) -> History:
    """Return the history after `set_epoch`. A jump needs no mark if plain steps lead there too."""
    history, step = before.history, plan.place.step
    leaves_out_steps = has_run and before.place.step < step
    if leaves_out_steps and before.epoch < plan.epoch:
        # The steps that are left out were counted from the start of an epoch, so mark that.
        if (first := before.copy()).place != first.start:
            first.end_epoch()
        return history.noting(first).leaving(first)
    if not before.place.step:
        (first := before.copy()).sync_timeline()
        history = History().with_mark(first, 0)
    marks = history.past[: history.count_until(step)]
    if step and marks and not (leaves_out_steps or plan.sizing.is_users or _must_be_read(plan)):
        with suppress(StateError, ValueError):
            (found := replay.restored(plan, marks[-1])).run_to_step(step, None, singly=False)
            if fields_of(found) == fields_of(plan):
                return History(marks).leaving(plan)
    return before.history


def _must_be_read(plan: Plan) -> bool:
    return isinstance(plan.timeline.without_echo(), StreamTimeline)


def _at_step(plan: Plan, step: int, read: Read | None, *, to_stay: bool) -> Plan:
    """Return the plan just before a step.

    With `to_stay`, the plan has the loader's current ranks, so the loader can continue from it.
    Otherwise a past step has the ranks that it had then.
    """
    history, read = plan.history, read if _must_be_read(plan) else None
    if not (count := history.count_until(step)):
        raise StateError(
            f"Step {step} lies before step {history.past[0].step}, where this loader's history "
            f"begins. A state holds the last {MOST_MARKS:,} changes of its settings, and one of an "
            "earlier release holds none. Load an earlier checkpoint."
        )
    from_here = step >= plan.place.step and count == len(history.past)
    found = plan.copy() if from_here else replay.restored(plan, history.marks[count - 1])
    if count < len(history.marks) or step < plan.place.step:
        # The run has been here, and any change on the way would have a mark.
        found.run_to_step(step, read, singly=read is not None)
        return replay.going_on(found, plan) if to_stay else found
    if not from_here:
        found = replay.going_on(found, plan)
        found.history = found.history.noting(found)
    found.run_to_step(step, partial(_prepare, read=read, marks=to_stay), singly=read is not None)
    return found


def _prepare(plan: Plan, *, read: Read | None, marks: bool) -> None:
    """Do what a loop does before a step that the run has not reached yet."""
    if marks:
        plan.history = plan.history.leaving(plan)
    if plan.place == plan.start:
        plan.fit_to_batch_size()
    if read is not None:
        read(plan)
    if marks:
        plan.history = plan.history.noting(plan)


def _refuse_other_epochs(plan: Plan, is_other: bool, step: int) -> None:
    if is_other and not plan.timeline.foreseeable:
        raise StateError(
            f"Step {step} is not in the present epoch, {plan.epoch}, and {plan.timeline.order!r} "
            "arranges each epoch by the losses at its start. Load a checkpoint from that step's "
            "epoch, with its ledger."
        )
