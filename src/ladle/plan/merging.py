"""`merge_states`, which joins the states of all ranks. They differ only for a stream in parts."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ladle._errors import StateError
from ladle.plan.leaves import from_leaf
from ladle.plan.state import VERSION, check_version

_MOST_LISTED = 8


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the states of all ranks into one state that loads on any number of ranks.

    ```python
    states = [None] * world_size
    torch.distributed.all_gather_object(states, loader.state_dict())
    state = ladle.merge_states(states)
    ```

    You need this for a `Stream` with `parts`, alone or in a `Mix`, because each rank's state covers
    only its own parts. Any other loader has the same state on every rank, and that state is
    returned. It raises `StateError` if a part is missing, or if the states are from different steps
    or loaders.

    - `states`: the `state_dict()` of every rank, taken after the same step, in any order.
    """
    if isinstance(states, (Mapping, str)) or not isinstance(states, Iterable):
        raise TypeError(
            f"states is a {type(states).__name__}. Pass a list with the state_dict() of each rank."
        )
    if not (states := list(states)):
        raise StateError("There are no states to merge. Pass the state_dict() of each rank.")
    for state in states:
        check_version(state, VERSION)
    try:
        first = _shared(states[0])
        for index, state in enumerate(states[1:], 1):
            _refuse_difference(first, _shared(state), index)
        if not differs_by_rank(states[0]):
            return dict(states[0])
        streams = [state["stream"] for state in states]
        if "parts" in streams[0]:
            return {**states[0], "stream": _joined(streams, "The stream")}
        by_name = {
            name: _joined([own["streams"][name] for own in streams], f"The stream {name!r}")
            for name in streams[0]["streams"]
        }
        return {**states[0], "stream": {"streams": by_name}}
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(
            f"A state is damaged, or is not that of a ladle.Loader: {error!r}. Pass what "
            "loader.state_dict() returned on each rank."
        ) from error


def listed(parts: list[int]) -> str:
    """Name some parts of a stream, for a message."""
    more = f" and {len(parts) - _MOST_LISTED} more" if len(parts) > _MOST_LISTED else ""
    return f"part{'s' * (len(parts) > 1)} {', '.join(map(str, parts[:_MOST_LISTED]))}{more}"


def differs_by_rank(state: Mapping[str, Any]) -> bool:
    """Tell whether a state holds a stream in parts, alone or in a mix."""
    if _has(state, "streams"):
        return any(place["part_count"] > 1 for place in state["stream"]["streams"].values())
    return _has(state, "parts")


def _has(state: Mapping[str, Any], key: str) -> bool:
    return isinstance(stream := state.get("stream"), Mapping) and key in stream


def _shared(state: Mapping[str, Any]) -> dict[str, str]:
    """Return the values that all ranks must agree on, as text. Causes come before their effects."""
    stream = state.get("stream")
    if _has(state, "parts"):
        stream = state["stream"]["part_count"]
    elif _has(state, "streams"):
        stream = {name: place["part_count"] for name, place in state["stream"]["streams"].items()}
    elif stream is not None:
        # A stream's own state may hold anything, so go by the checksums of its items.
        place = dict(from_leaf(stream))
        stream = {key: place.get(key) for key in ("item", "check", "first")}
    causes = {key: state[key] for key in ("data", "order", "seed", "epoch_length")}
    values = {**causes, "step": state["place"]["step"], **state, "stream": stream}
    # Equal places are enough to go on from, even if the ranks came there by different calls.
    values.pop("history", None)
    return {key: json.dumps(value, sort_keys=True) for key, value in values.items()}


def _refuse_difference(first: Mapping[str, str], other: Mapping[str, str], index: int) -> None:
    for key in {**first, **other}:
        if first.get(key) != other.get(key):
            raise StateError(
                f"The states are from different {'steps' if key == 'step' else 'loaders'}: "
                f"{key!r} is {first.get(key)!s:.200} in state 0 and {other.get(key)!s:.200} in "
                f"state {index}. Build and steer the loader alike on every rank, and take its "
                "state after the same step."
            )


def _joined(streams: list[Mapping[str, Any]], label: str) -> dict[str, Any]:
    # Where several ranks read a part, the entry of any of them leads to the same item.
    found = {key: entry for stream in streams for key, entry in dict(stream["parts"]).items()}
    count = streams[0]["part_count"]
    missing = [index for index in range(count) if str(index) not in found]
    # A stream that has left a mix must not keep the rest from being saved.
    if missing and not streams[0].get("removed"):
        raise StateError(
            f"{label} has {count} parts, and the {len(streams)} state(s) lack "
            f"{listed(missing)}. Pass the state of every rank."
        )
    return {**streams[0], "parts": {key: found.get(key) for key in map(str, range(count))}}
