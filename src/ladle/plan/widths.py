"""Computes the largest batch that any rank gets in a step, without asking the other ranks."""

from typing import Any

import numpy as np

from ladle.plan.plan import Plan
from ladle.plan.step import Step


def widest(plan: Plan, step: Step) -> int:
    """Return the largest `width` of all ranks' parts of `step`, which is the plan's next."""
    ranks = plan.shard.world_size
    if plan.shares is not None:
        count = None if plan.last == "pad" else step.global_rows
        return int(np.diff(plan.shares.cuts(plan.global_size(), count)).max())
    if plan.last == "pad":
        return step.width
    if not plan.grouped:
        return -(-step.global_rows // ranks)
    timeline: Any = plan.timeline
    groups, group = timeline.groups(plan.place.pass_index), plan.place.position
    if timeline.grouping.spans_ranks:
        return int(-(-groups.width // ranks))
    # Each rank takes one group, and the step ends where its rows do.
    start = before = groups.rows_before(group)
    most = 1
    while before < start + step.global_rows and most < groups.width:
        group += 1
        after = groups.rows_before(group)
        before, most = after, max(most, after - before)
    return most
