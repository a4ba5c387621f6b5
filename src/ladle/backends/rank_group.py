"""The processes over which a loader is sharded, and the collectives that Ladle runs on them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._errors import StateError


class GroupName(NamedTuple):
    """Stands for a torch process group, which itself can be neither copied nor pickled."""

    name: str
    rank: int
    size: int


class RankGroup(NamedTuple):
    """The data-parallel ranks of a loader. The loader and each of its batches carry one.

    Ranks outside the group may take the same rows as a rank inside it, as the members of a
    tensor-parallel group do. A decision that rests on a local measurement, such as a time, must
    be the same on all of those too. It is therefore made over the whole *mesh*.

    Attributes:
        own: the torch group that was given as `shard=`. None stands for all the processes of
            whichever framework has joined them.
        mesh: this rank's group along each dimension of the mesh that `own` was cut from. It is
            None for a bare process group that leaves some ranks out.
        stated_size: the `world_size` of an explicit `Shard`, which names no group.
    """

    own: GroupName | None = None
    mesh: tuple[GroupName, ...] | None = ()
    stated_size: int | None = None

    @classmethod
    def of(cls, given: Any) -> "RankGroup | None":
        """Return the ranks of a torch `DeviceMesh` or process group, and None for anything else."""
        if backends.framework_of(given) != "torch":
            return None
        from ladle.backends import _torch_groups

        found = _torch_groups.describe(given)
        if found is None:
            return None
        own, mesh = found
        return cls(GroupName(*own), None if mesh is None else tuple(map(GroupName._make, mesh)))

    @property
    def size(self) -> int:
        """The number of processes that take part in a collective."""
        return backends.ranks() if self.own is None else self.own.size

    @property
    def may_share_rows(self) -> bool:
        """Whether ranks outside the group may take the same rows as this one."""
        return self.mesh is None or any(along != self.own for along in self.mesh)

    def process_group(self) -> Any:
        """Return torch's process group, or None for the default one."""
        return None if self.own is None else _found(self.own)

    def gather(self, value: Any) -> list[Any]:
        """Return the value that each rank passes in now, in order of rank."""
        if self.own is None:
            return backends.gather_over_ranks(value)
        return list(_torch().gather_over_ranks(value, self.process_group()))

    def gather_numbers(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the numbers that each rank passes in now, as a row for each rank."""
        if self.own is None:
            return backends.all_gather_numbers(values)
        return np.asarray(_torch().all_gather_numbers(values, self.process_group()))

    def sum(self, arrays: list[Any]) -> list[NDArray[Any]]:
        """Return the sums of the arrays that all ranks pass in now."""
        if self.own is None:
            return backends.sum_over_ranks(arrays)
        return list(_torch().sum_arrays(list(map(backends.to_host, arrays)), self.process_group()))

    def require_mesh(self, subject: str) -> None:
        """Refuse `subject`, which steers by a local measurement, if the mesh is not known."""
        if self.mesh is None:
            raise StateError(
                f"{subject} must decide alike on all ranks that take the same rows, and the "
                "process group given as shard= does not say which those are. Pass the dimension "
                "of your DeviceMesh, as in shard=mesh['dp']. If no other rank takes these rows, "
                "pass shard=DeviceMesh.from_group(group, device_type)."
            )

    def gather_numbers_over_mesh(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Like `gather_numbers`, with a row for every rank of the mesh."""
        if not self.mesh:
            return self.gather_numbers(values)
        rows = np.asarray(values, np.float64)
        for along in reversed(self.mesh):
            rows = _torch().all_gather_numbers(rows.ravel(), _found(along))
        return rows.reshape(-1, len(values))

    def first_of_mesh(self, value: Any) -> Any:
        """Take a value on which the group agrees, and return that of the mesh's first group."""
        for along in self.mesh or ():
            if along != self.own:
                value = _torch().broadcast(value, _found(along))
        return value


WORLD = RankGroup()


def _torch() -> Any:
    from ladle.backends import _torch

    return _torch


def _found(group: GroupName) -> Any:
    from ladle.backends import _torch_groups

    found = _torch_groups.find(*group)
    if found is None:
        raise StateError(
            f"This loader is rank {group.rank} of a process group of {group.size}, which this "
            "process does not have: the group was destroyed, or the loader was pickled elsewhere. "
            "Build the loader again with a live group, and move its place with state_dict()."
        )
    return found
