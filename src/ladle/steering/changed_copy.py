"""Helps `Loader.copy(**changes)` to work out the copy's arguments and where it starts."""

from collections.abc import Mapping
from typing import Any

from ladle.plan.cursor import Cursor
from ladle.plan.schedules import Tokens
from ladle.steering.loader_view import LoaderView

# Changing one of these arguments changes the steps, so the copy starts from step 0.
_DECIDE_THE_STEPS = frozenset(
    {"source", "shuffle", "order", "seed", "epoch_length", "last", "echo"}
)
_SIZES = frozenset({"batch_size", "global_batch_size"})


def arguments(given: Mapping[str, Any], old: Cursor, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the copy's arguments. Changing `shuffle` or `order` drops the old value of both."""
    if not (kept := dict(given)):
        raise TypeError(
            "This loader was pickled by an earlier release, which kept none of its arguments, so "
            "copy cannot change them. Build a new loader, and load this one's state_dict()."
        )
    if changes.keys() & {"shuffle", "order"}:
        del kept["shuffle"], kept["order"]
    if not changes.keys() & _SIZES:
        sizing = old.plan.to_steer().sizing
        kept[sizing.name] = Tokens(sizing.given(0)) if sizing.tokens else sizing.size
    kept["shard"] = "auto" if old.detects_shard else old.plan.shard
    return kept | dict(changes)


def take_ranks(new: Cursor, old: Cursor, changes: Mapping[str, Any]) -> None:
    if "shard" not in changes:
        if old.detects_shard and old.group.own is not None:
            new.shard_over(old.group)
        new.group = old.group


def keeps_the_place(changes: Mapping[str, Any]) -> bool:
    return not changes.keys() & _DECIDE_THE_STEPS


def take_place(
    new: LoaderView, cursor: Cursor, old: LoaderView, old_cursor: Cursor, changes: Mapping[str, Any]
) -> None:
    """Move a new loader and its `cursor` to the step that `old` has reached."""
    sizing = cursor.plan.sizing
    # A state cannot hold a user's own schedule. Loading finds it in the sizing or the history.
    cursor.plan.sizing, cursor.plan.history = old.plan.sizing, old.plan.history
    new.load(old.save())
    cursor.take_flags(old_cursor.checkpoint())
    if changes.keys() & _SIZES:
        cursor.resize(sizing)
