"""Puts a plan back to a mark of its history, and carries a replay from one mark to the next.

During a replay the marks alone decide the steps. The plan ignores live weights, keeps echo's buffer
as it was laid out, and has a fixed size in place of a user's own schedule. The last mark is where
the run stood when it went back, and the loader's own settings take over there.
"""

from ladle import _warnings
from ladle._errors import StateError
from ladle.plan import counters
from ladle.plan.history import History, Mark, fields_of, mark_after
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.shares import bounded


def restored(plan: Plan, mark: Mark) -> Plan:
    """Return a copy of `plan` as it was at a mark, under the ranks that it had there."""
    _check_restorable(plan, mark)
    found, fields, loads = plan.copy(), mark.fields, plan.timeline.without_echo()
    found.timeline = found.timeline.with_loads(loads.with_weights(fields["weights"]))
    found.shard, found.last = Shard(0, fields["ranks"] or 1), mark.last_for(plan)
    counters.load(found, fields, fields["layout"], known=())
    if found.grouped:
        found.fit_to_batch_size()
    if not loads.foreseeable:
        # Only the present epoch can be asked for, and its first mark may lie in an earlier one.
        found.timeline = plan.timeline
    return found


def going_on(found: Plan, plan: Plan) -> Plan:
    """Adapt `found`, a past plan, to the ranks, sources and history of the current `plan`."""
    _give_ranks(found, found.shard.world_size, plan)
    found.timeline = found.timeline.with_loads(found.timeline.without_echo().with_present_sources())
    found.check_size()
    found.history = plan.history.divided(found, plan.history.schedule)
    if not found.history.future:
        end(found)
    return found


def at_due_mark(plan: Plan) -> Plan:
    """Apply the mark that is due at the plan's step, and return the resulting plan."""
    step, history = plan.place.step, plan.history
    mark = next(own for own in reversed(history.future) if step in (own.since, own.step))
    is_end = mark is history.future[-1] and not history.past[-1].has_users_size
    if is_end and mark_after(mark, step, fields_of(plan)).fields == mark.fields:
        end(plan)  # The mark changes nothing, so the history need not keep it.
        return plan
    return going_on(restored(plan, mark), plan)


def end(plan: Plan) -> None:
    """Forget the marks that a replay has not reached, and let the loader's own settings hold."""
    history = plan.history
    plan.history = History(history.past, (), history.left)
    if history.schedule and history.past[-1].has_users_size:
        plan.sizing = history.schedule
    if plan.timeline.without_echo().knows_names:
        from ladle.plan.timelines.mix.edits import follow_length

        follow_length(plan)


def fit_loaded(plan: Plan) -> None:
    """Fit a loaded replay to the loader's ranks, or end it if that cannot be exact."""
    history = plan.history
    try:
        for mark in (history.past[-1], *history.future):
            check_replayable(plan, mark)
    except StateError as error:
        _warnings.warn(f"The state was saved during a replay, which ends here. {error}")
        end(plan)
    else:
        _give_ranks(plan, history.past[-1].fields["ranks"] or 1, plan)
        plan.history = history.leaving(plan)


def check_replayable(plan: Plan, mark: Mark) -> None:
    """Raise unless the loader of `plan` can take the steps from a mark on, as they were."""
    _check_restorable(plan, mark)
    ranks, size, layout = (mark.fields[key] for key in ("ranks", "size", "layout"))
    if ranks not in (None, plan.shard.world_size) and (
        plan.grouped or not isinstance(size["value"], int)
    ):
        raise StateError(
            f"From step {mark.step} on, the run had {ranks} rank(s), and its batches under "
            f"{plan.timeline.order!r} and that batch_size depend on their number. Replay them on "
            "as many ranks, or read the samples that ids_at names."
        )
    if (last := mark.last_for(plan)) != plan.last:
        raise StateError(
            f"From step {mark.step} on, the run had last={last!r}, and this loader has "
            f"last={plan.last!r}. To replay those steps, build it with last={last!r}."
        )
    if layout and (gone := plan.timeline.without_echo().lacks(layout)):
        raise StateError(
            f"From step {mark.step} on, the run took samples of {gone[0]!r}, which this Mix lacks. "
            "To replay them, load the state with a Mix that has that source."
        )


def _check_restorable(plan: Plan, mark: Mark) -> None:
    loads = plan.timeline.without_echo()
    if not loads.can_restore(mark.fields["layout"]):
        raise StateError(
            f"At step {mark.step} the Mix had other sources, and Buckets sorted their samples "
            "together. Load the state with the Mix as it was then."
        )
    if not loads.has_weights(mark.fields["weights"]):
        raise StateError(
            f"From step {mark.step} on, Weighted had other weights than now, and they were too "
            "many for the history to hold. Load a checkpoint from that time, with its weights."
        )


def _give_ranks(found: Plan, before: int, plan: Plan) -> None:
    """Give `found` the shard of `plan`, and the global steps that it had on `before` ranks."""
    ranks = plan.shard.world_size
    if before != ranks and found.sizing.per_rank:
        found.sizing = Sizing(found.given_size() * before, per_rank=False)
    found.shard = plan.shard
    found.shares = bounded(found.shares, ranks, plan.shares.bounds if plan.shares else None)
