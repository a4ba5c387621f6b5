"""Helpers with which `accumulate` handles DTensors and FSDP2, without importing either."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def whole(value: Any) -> Any:
    """Return a DTensor as a plain tensor that can still be differentiated."""
    return value.full_tensor() if is_dtensor(value) else value


def local(tensor: Any) -> Any:
    """Return this rank's piece of a tensor, sharing its memory."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_gradient(parameter: Any) -> Any:
    """Return the gradient of this rank's piece of a parameter, or None."""
    gradient = parameter.grad
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        # Sequence parallelism leaves partial sums on the ranks that share a parameter.
        gradient = gradient.redistribute(placements=parameter.placements)
    return local(gradient)


def as_gradient(parameter: Any, piece: Any) -> Any:
    """Undo `local_gradient`."""
    if piece is None or not is_dtensor(parameter):
        return piece
    layout = parameter.device_mesh, parameter.placements
    return type(parameter).from_local(
        piece, *layout, shape=parameter.shape, stride=parameter.stride()
    )


def pieces(parameter: Any) -> int:
    """Count the different pieces into which a parameter is cut."""
    if not is_dtensor(parameter):
        return 1
    along = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(int(size) for size, placement in along if not placement.is_replicate())


def ranks_of(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


class FsdpUnit:
    """Parameters that FSDP2 gathers and reduces together.

    Torch offers no public way to read these settings, so this is the one place that reaches in.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self.mesh = group.mesh_info.mesh
        self.parameters = [each.sharded_param for each in group.fsdp_params]
        # FSDP sums the ranks' gradients, and divides by this.
        self.divisor = float(group.gradient_divide_factor or self.mesh.size())

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Reduce the gradients in backward passes, even if the user has turned that off."""
        group = self._group
        before = group.reduce_grads, group.all_reduce_grads
        group.reduce_grads = group.all_reduce_grads = True
        try:
            yield
        finally:
            group.reduce_grads, group.all_reduce_grads = before


def resharded_units(modules: list[Any]) -> list[FsdpUnit]:
    """Return the FSDP2 units of some modules, and have those hold their sharded parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    second: Any = getattr(fsdp, "FSDPModule", ())  # Torch 2.5 has none.
    units: list[FsdpUnit] = []
    seen: set[int] = set()
    for module in modules:
        if isinstance(module, fsdp.FullyShardedDataParallel):
            raise TypeError(
                "The model holds a FullyShardedDataParallel, the first FSDP, whose gradients "
                "accumulate cannot reach. Shard it with fully_shard, or loop over "
                "batch.microbatches(size) with micro.loss_weights."
            )
        if isinstance(module, second):
            # After a forward pass alone, as in an evaluation, the root holds whole parameters.
            module.reshard()
            state = module._get_fsdp_state()  # noqa: SLF001
            if id(state) not in seen:
                seen.add(id(state))
                units += map(FsdpUnit, _parameter_groups(state))
    return units


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)  # noqa: SLF001
    # Earlier releases of torch have at most one.
    return [group for group in [state._fsdp_param_group] if group is not None]  # noqa: SLF001
