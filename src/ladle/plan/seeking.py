"""Finds any step of a run from its history, to name its samples, go there, or replay it."""

from contextlib import suppress

import numpy as np

from ladle._errors import StateError
from ladle._keys import Ids
from ladle.plan import counters
from ladle.plan.history import MOST_MARKS, History, Mark, fields_of
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard


def ids_at(plan: Plan, step: int) -> Ids:
    """Return the ids of a step over all ranks. `plan` stands before the loader's next batch."""
    found = _as_it_was(plan, _history_of(plan, "ids_at"), step)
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


def sought(plan: Plan, step: int) -> Plan:
    """Return the plan that stands before a step, and replays the later marks."""
    history = _history_of(plan, "seek")
    if plan.sizing.is_users and not history.future:
        # The schedule is to take over where it stood, and no sooner.
        history = history.with_mark(plan, plan.place.step)._replace(schedule=plan.sizing)
    found = _as_it_was(plan, history, step)
    _refuse_other_epochs(plan, found.epoch < plan.epoch, step)
    marks = history.divided(found, None)
    for mark in (*marks.past[-1:], *marks.future):
        _refuse_replay(plan, mark)
    return _under_present_ranks(found, plan, history)


def skipped(plan: Plan, steps: int) -> Plan:
    """Return the plan that stands some steps on. A replay goes on from there."""
    history, start = _history_of(plan, "skip"), plan.place.step
    if history.future:
        found = _under_present_ranks(_as_it_was(plan, history, start + steps), plan, history)
        history = found.history
    else:
        found = plan.copy()
        # Only a mark can tell later what a user's schedule gave.
        for step in range(start + 1, start + steps) if plan.sizing.is_users else ():
            found.run_to_step(step, fit=True)
            history = history.leaving(found).noting(found)
        found.run_to_step(start + steps, fit=True)
    marked = history.with_mark(found, start).with_future(history.future)
    found.history = marked.divided(found, history.schedule)
    return found


def history_after_set_epoch(before: Plan, plan: Plan, *, has_run: bool) -> History:
    """Return the history of a plan that has jumped. It needs no mark where steps would lead too."""
    history, step = before.history.without_future(), plan.place.step
    if not before.place.step:
        (start := before.copy()).sync_timeline()
        history = History().with_mark(start, 0)
    marks = tuple(mark for mark in history.past if mark.step <= step)
    leaves_out_steps = has_run and before.place.step < step
    if step and marks and not (leaves_out_steps or plan.sizing.is_users):
        with suppress(StateError, ValueError):
            (found := _restored(plan, marks[-1])).run_to_step(step, fit=False)
            if fields_of(found) == fields_of(plan):
                return History(marks).leaving(plan)
    return before.history.without_future()


def replayed(plan: Plan) -> Plan:
    """Return the plan as the run was steered at this step, which its history says is due."""
    step, history = plan.place.step, plan.history
    mark = next(own for own in reversed(history.future) if step in (own.since, own.step))
    return _under_present_ranks(_restored(plan, mark), plan, history)


def _history_of(plan: Plan, call: str) -> History:
    if not plan.timeline.sized:
        raise TypeError(
            f"{call} reads nothing, and a stream's place can only be found by reading it. Keep the "
            "state of each step that you may want back, and load that. To pass over steps, take "
            "their batches."
        )
    return plan.history.noting(plan)


def _as_it_was(plan: Plan, history: History, step: int) -> Plan:
    """Return the plan before a step, under the ranks that the run had there."""
    marks = [mark for mark in history.past + history.future if mark.step <= step]
    if not marks:
        raise StateError(
            f"Step {step} lies before step {history.past[0].step}, where this loader's history "
            f"begins. A state holds the last {MOST_MARKS:,} changes of its settings, and one of an "
            "earlier release holds none. Load an earlier checkpoint."
        )
    is_ahead = step >= plan.place.step and marks[-1] is history.past[-1]
    found = plan.copy() if is_ahead else _restored(plan, marks[-1])
    found.run_to_step(step, fit=is_ahead)
    return found


def _restored(plan: Plan, mark: Mark) -> Plan:
    found, fields = plan.copy(), mark.fields
    if not plan.timeline.can_restore(fields["layout"]):
        raise StateError(
            f"At step {mark.step} the Mix had other sources, and Buckets sorted their samples "
            "together. Load the state with the Mix as it was then."
        )
    found.timeline = found.timeline.with_loads(
        found.timeline.without_echo().with_weights(fields["weights"])
    )
    found.shard = Shard(0, fields["ranks"] or len(fields["shares"] or [0]))
    counters.load(found, fields, fields["layout"], known=())
    if found.grouped:
        found.fit_to_batch_size()
    return found


def _under_present_ranks(found: Plan, plan: Plan, history: History) -> Plan:
    """Fit a plan of the past to the loader's own ranks, with the same global steps."""
    ranks = plan.shard.world_size
    if found.shard.world_size != ranks and found.sizing.per_rank:
        found.sizing = Sizing(found.global_size(), per_rank=False)
    if found.shares is not None and len(found.shares.weights) != ranks:
        found.shares = None
    found.shard = plan.shard
    last = (history.future or history.past)[-1]
    if history.schedule and found.place.step >= last.step and "users" in last.fields["size"]:
        found.sizing = history.schedule
    found.timeline = found.timeline.with_loads(found.timeline.without_echo().with_present_sources())
    found.check_size()
    found.timeline.resume()
    found.history = history.divided(found, history.schedule)
    return found


def _refuse_replay(plan: Plan, mark: Mark) -> None:
    ranks, size = mark.fields["ranks"], mark.fields["size"]
    if ranks not in (None, plan.shard.world_size) and (
        plan.grouped or not isinstance(size["value"], int)
    ):
        raise StateError(
            f"From step {mark.step} on, the run had {ranks} rank(s), and its batches under "
            f"{plan.timeline.order!r} and that batch_size depend on their number. Replay them on "
            "as many ranks, or read the samples that ids_at names."
        )
    if mark.fields["layout"] and (
        gone := plan.timeline.without_echo().lacks(mark.fields["layout"])
    ):
        raise StateError(
            f"From step {mark.step} on, the run took samples of {gone[0]!r}, which this Mix lacks. "
            "To replay them, load the state with a Mix that has that source."
        )


def _refuse_other_epochs(plan: Plan, is_other: bool, step: int) -> None:
    if is_other and not plan.timeline.foreseeable:
        raise StateError(
            f"Step {step} is not in the present epoch, {plan.epoch}, and {plan.timeline.order!r} "
            "arranges each epoch by the losses at its start. Load a checkpoint from that step's "
            "epoch, with its ledger."
        )
