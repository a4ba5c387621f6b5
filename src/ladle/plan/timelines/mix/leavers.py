"""Keeps what a state knew of the sources that have left a mix, so that they can come back."""

from collections.abc import Container, Mapping
from copy import deepcopy
from typing import Any, NamedTuple


class Leavers(NamedTuple):
    """The entries of a loaded state for sources that the mix lacks. Later states repeat them.

    The timeline keeps those sources' counts of turns. This holds the rest.
    """

    rows: list[list[Any]]  # of the state's `data`, each of which begins with a name
    streams: dict[str, dict[str, Any]]  # the places in streams, by name

    @classmethod
    def of(cls, state: Mapping[str, Any], present: Container[str]) -> "Leavers":
        rows = [list(row) for row in state["data"]["sources"] if row[0] not in present]
        streams = {
            name: {**place, "removed": True}
            for name, place in dict((state.get("stream") or {"streams": {}})["streams"]).items()
            if name not in present
        }
        return cls(deepcopy(rows), deepcopy(streams))

    def add_to(self, state: dict[str, Any]) -> None:
        state["data"]["sources"] += deepcopy(self.rows)
        if self.streams:
            present = state["stream"]["streams"] if state["stream"] else {}
            state["stream"] = {"streams": present | deepcopy(self.streams)}
