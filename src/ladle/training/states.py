"""Gives trainers, which store the state of one rank only, a state that serves every rank."""

from typing import Any

from ladle.plan.merging import differs_by_rank, merge_states
from ladle.steering.loader_view import LoaderView


def for_all_ranks(view: LoaderView, state: dict[str, Any]) -> dict[str, Any]:
    """Return a loader's state, merged over the ranks if it has parts. All ranks must then call."""
    if not differs_by_rank(state) or view.shard().world_size == 1:
        return state
    return merge_states(view.group.gather(state))
