"""Groups JAX's processes into data-parallel ranks, by the rows that a sharding gives each."""

from collections import defaultdict
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle.backends import _jax
from ladle.backends._sums import Collectives
from ladle.backends.rank_group import GroupName, RankGroup
from ladle.jax._placement import first_axes, row_parts


class Teams(RankGroup):
    """A rank group in which each rank is a *team*: the processes whose devices hold the same rows.

    All processes of the mesh take part in each collective and get its result. Only the first of
    each team contributes, so that no row counts twice.
    """

    members: list[list[int]]

    @classmethod
    def holding(cls, sharding: Any) -> "Teams":
        members = _members(sharding)
        rank = next(rank for rank, team in enumerate(members) if jax.process_index() in team)
        teams = cls(GroupName("jax", rank, len(members)))
        teams.members = members
        return teams

    @property
    def rank(self) -> int:
        assert self.own is not None
        return self.own.rank

    @property
    def may_share_rows(self) -> bool:
        return len(self._processes) > self.size

    def gather(self, value: Any) -> list[Any]:
        return self._over_teams().gather_over_ranks(value)

    def gather_numbers(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._over_teams().all_gather_numbers(np.asarray(values, np.float64))

    def sum(self, arrays: list[Any]) -> list[NDArray[Any]]:
        return self._over_teams().sum_arrays(list(map(backends.to_host, arrays)))

    def gather_numbers_over_mesh(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        processes = self._processes
        over_all = Collectives(self._sum, processes.index(jax.process_index()), len(processes))
        return over_all.all_gather_numbers(np.asarray(values, np.float64))

    def first_of_mesh(self, value: Any) -> Any:
        if not self.may_share_rows:
            return value
        return self.gather(None if self.rank else value)[0]

    @property
    def _processes(self) -> tuple[int, ...]:
        return tuple(sorted(process for team in self.members for process in team))

    def _sum(self, values: NDArray[Any]) -> NDArray[Any]:
        return _jax.all_reduce(values, self._processes)

    def _over_teams(self) -> Collectives:
        def sum_of_firsts(values: NDArray[Any]) -> NDArray[Any]:
            is_first = jax.process_index() == self.members[self.rank][0]
            return self._sum(values if is_first else np.zeros_like(values))

        return Collectives(sum_of_firsts, self.rank, self.size)


def _members(sharding: Any) -> list[list[int]]:
    """Return the processes of each team, in the order of ranks that `shard="auto"` would give."""
    parts = row_parts(sharding)
    held: dict[int, set[int]] = defaultdict(set)
    for device, (rows,) in first_axes(sharding, 1).devices_indices_map((parts,)).items():
        held[device.process_index].add(rows.start or 0)
    if jax.process_index() not in held:
        raise ValueError(
            f"Process {jax.process_index()} has no device in the sharding's mesh. Call batches "
            f"only on the processes {sorted(held)}."
        )
    teams: dict[frozenset[int], list[int]] = defaultdict(list)
    for process in sorted(held):
        teams[frozenset(held[process])].append(process)
    if any(len(own) * len(teams) != parts for own in teams):
        found = {process: sorted(held[process]) for process in sorted(held)}
        raise ValueError(
            f"The sharding cuts the rows into {parts} parts, which the processes hold as "
            f"{found!s:.200}. Order the mesh's devices so that all processes hold equally many "
            "parts, and any two hold the same parts or none in common."
        )
    return list(teams.values())
