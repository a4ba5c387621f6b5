"""Finds out how a model is spread over ranks, and refuses a loader that is spread otherwise."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ladle.backends.rank_group import RankGroup
from ladle.torch import _sharded

_REMEDY = (
    "Give the loader the model's data-parallel ranks, as in shard=mesh['dp'] or shard=dp_group."
)


class Parallelism:
    """The parallel wrappers of a model, for one step.

    Attributes:
        parameters: those that are trained. Under FSDP they are the sharded ones.
        units: FSDP's. They reduce gradients in every backward pass.
        recording: DDP wrappers in the first step of `static_graph=True`, in which `no_sync` fails.
            These too reduce in every pass.
        wrappers: the other DDP wrappers, whose reduction can be put off.
        process_group: the data-parallel ranks, or None for all.
    """

    def __init__(self, model: Any, group: RankGroup) -> None:
        joined = dist.is_available() and dist.is_initialized()
        modules = list(model.modules()) if joined else []
        self._group = group
        self.units = _sharded.resharded_units(modules)
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        self._ddp = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self.recording = [wrapper for wrapper in self._ddp if _records_graph(wrapper)]
        self.wrappers = [wrapper for wrapper in self._ddp if not _records_graph(wrapper)]
        self.process_group = self._ddp[0].process_group if self._ddp else group.process_group()
        self._norms = [
            module
            for module in modules
            if isinstance(module, torch.nn.SyncBatchNorm) and module.training
        ]
        sharded = {id(parameter) for unit in self.units for parameter in unit.parameters}
        # Frozen parameters count, since their layers communicate all the same.
        self._model_meshes = {
            parameter.device_mesh
            for parameter in (model.parameters() if joined else ())
            if _sharded.is_dtensor(parameter) and id(parameter) not in sharded
        }

    @property
    def reduces_each_pass(self) -> bool:
        return bool(self.units or self.recording)

    @property
    def splits_model(self) -> bool:
        """Whether a rank holds, or may hold, only a piece of the model."""
        return bool(self.units or self._model_meshes or self._group.may_share_rows)

    @property
    def communicates(self) -> bool:
        """Whether other ranks may wait for this one within a forward or backward pass."""
        return self.splits_model or bool(self.recording or self._norms)

    @property
    def spans_world(self) -> bool:
        """Whether tensor parallelism takes all the ranks, and leaves none to divide the data."""
        return not (self.units or self._ddp) and any(
            mesh.size() == dist.get_world_size() for mesh in self._model_meshes
        )

    def lockstep_groups(self) -> list[Any]:
        """Return the process groups whose ranks must make equal numbers of passes."""
        if self.reduces_each_pass:
            return [self.process_group]
        return list(dict.fromkeys(norm.process_group for norm in self._norms))

    def divisors(self, wrappers: list[Any]) -> list[float | None]:
        """Say what each parameter's sum over ranks is divided by, or None if nobody sums it.

        `wrappers` are the DDP wrappers that will be left to reduce in the last pass.
        """
        found = {id(each): unit.divisor for unit in self.units for each in unit.parameters}
        for wrapper in (*self.recording, *wrappers):
            ranks = float(wrapper.process_group.size())
            found |= {id(each): ranks for each in wrapper.parameters()}
        return [found.get(id(parameter)) for parameter in self.parameters]

    def check_ranks(self) -> None:
        """Raise unless gradients are averaged over exactly the ranks that divide the rows."""
        stated, world = self._group.stated_size, self._group.size
        if not self._ddp and world > 1 and stated not in (None, world):
            raise ValueError(
                f"The loader's Shard is one of {stated}, and the process group has {world} ranks, "
                f"so accumulate cannot tell which ranks to average over. {_REMEDY} Or pass "
                "all_reduce=: a function that sums over them, or False if there are no others."
            )
        # DDP has always been free to average over a group of its own, unless the loader has one.
        ddp = self._ddp if self._group.own is not None else []
        if not (ddp or self.units or self._model_meshes):
            return
        own = self._group.process_group() if ddp else self.process_group
        dividing = _ranks_of(dist.group.WORLD if own is None else own)
        averaging = [
            *(("DDP", _ranks_of(wrapper.process_group)) for wrapper in ddp),
            *(("FSDP", _sharded.ranks_of(mesh)) for mesh in {unit.mesh for unit in self.units}),
        ]
        for name, ranks in averaging:
            if ranks != dividing:
                raise ValueError(
                    f"{name} averages gradients over the ranks {_listed(ranks)}, and the loader "
                    f"divides the rows among {_listed(dividing)}. {_REMEDY}"
                )
        for mesh in self._model_meshes:
            if len(both := _sharded.ranks_of(mesh) & dividing) > 1:
                raise ValueError(
                    f"The ranks {_listed(both)} hold pieces of the same DTensor, so they must take "
                    f"the same rows, and the loader divides the rows among them. {_REMEDY}"
                )


def _records_graph(wrapper: Any) -> bool:
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)  # noqa: SLF001


def _ranks_of(group: Any) -> set[int]:
    return set(dist.get_process_group_ranks(group))


def _listed(ranks: set[int]) -> str:
    first = ", ".join(map(str, sorted(ranks)[:8]))
    return f"[{first}, ... {len(ranks)} in all]" if len(ranks) > 8 else f"[{first}]"
