"""Turns torch's process groups and device meshes into plain values, and finds them again.

Torch has no public way to look up a group by its name, or to get the mesh that a slice came from.
"""

from typing import Any

import torch.distributed as dist

# A group's name, this process's rank in it, and its size.
Named = tuple[str, int, int]


def describe(given: Any) -> tuple[Named, list[Named] | None] | None:
    """Return the group of a mesh or a process group, and those of its whole mesh if it is known."""
    if not dist.is_available():
        return None
    if isinstance(given, dist.ProcessGroup):
        own = _named(given)
        return own, [own] if given.size() == dist.get_world_size() else None
    if not isinstance(given, dist.DeviceMesh):
        return None
    if given.ndim != 1:
        raise ValueError(
            f"shard is a mesh of the shape {tuple(given.shape)} with the dimensions "
            f"{given.mesh_dim_names}, and Ladle cannot tell which of them divide the data. Pass "
            "the data-parallel one, as in shard=mesh['dp']. If there are two, as under HSDP, "
            "join them: shard=mesh['replicate', 'shard']._flatten()."
        )
    if given.get_coordinate() is None:
        raise ValueError(
            f"shard is {given}, which leaves out rank {dist.get_rank()}. Give each rank a mesh "
            "that it belongs to."
        )
    own, root = _named(given.get_group()), _root(given)
    if root.size() == given.size():
        return own, [own]
    return own, [_named(group) for group in root.get_all_groups() if group.size() > 1]


def find(name: str, rank: int, size: int) -> Any:
    """Return the live group that `describe` gave these values for, or None."""
    if not dist.is_initialized():
        return None
    try:
        group = dist.distributed_c10d._resolve_process_group(name)  # noqa: SLF001
    except RuntimeError:
        return None
    return group if _named(group) == (name, rank, size) else None


def _named(group: Any) -> Named:
    return str(group.group_name), group.rank(), group.size()


def _root(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()  # noqa: SLF001
    # Earlier releases of torch keep the parents of all meshes in one place.
    return dist.device_mesh._mesh_resources.get_root_mesh(mesh)  # noqa: SLF001
