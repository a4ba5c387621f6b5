"""Gradient accumulation in PyTorch."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from ladle import _trees, backends
from ladle.backends import _torch
from ladle.batch import Batch
from ladle.steering.noise_scale import NoiseScale
from ladle.training import micro
from ladle.training.accumulation import (
    Accumulated,
    Accumulation,
    AllReduce,
    Reduction,
    Size,
    Sums,
)


def accumulate(
    model: Any,
    batch: Batch,
    loss_fn: Callable[..., Any],
    micro_batch_size: Size,
    *,
    reduction: Reduction,
    args: tuple[Any, ...] = (),
    cut: micro.Cut | None = None,
    loss_scale: Any = None,
    noise_scale: NoiseScale | None = None,
    all_reduce: AllReduce | Literal[False] | None = None,
) -> Accumulated:
    """Set each parameter's `grad` to the gradient of the whole step, a few rows at a time.

        for batch in loader.batches():
            step = ladle.torch.accumulate(model, batch, loss_fn, 8, reduction="none")
            optimizer.step()

    Args:
        model: a module that holds every parameter being trained. Earlier gradients are dropped.
        batch: from `loader.batches()`. NumPy arrays are moved to the model's device.
        loss_fn: `loss_fn(model, micro, *args)` returns the loss, or `(loss, outputs)`.
        micro_batch_size: the most rows at a time, or "auto" to halve that when memory runs out.
        reduction: what the loss is: "none" for one a row, "mean", "sum", or "tokens" for
            `(losses, weights)` with one of each a token.
        args: further arguments of `loss_fn`.
        cut: `cut(data, rows)`, after a custom `collate`.
        loss_scale: a number, or a function such as `scaler.scale`. The gradients stay scaled.
        noise_scale: is given this step's gradient norms.
        all_reduce: sums a list of tensors over ranks. False keeps the gradients on this rank.
            By default the process group does it, if there is one.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a torch.nn.Module, or a ModuleList of them."
        )
    options = reduction, args, cut, loss_scale, noise_scale, all_reduce
    return _Torch(model, batch, loss_fn, micro_batch_size, *options)()


_OPS = micro.Ops(
    widen=lambda values: values.float() if values.itemsize < 4 else values,
    like=lambda values, other: values.to(other),
    where=torch.where,
    sum=torch.sum,
)


class _Torch(Accumulation):
    def prepare(self) -> None:
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        if not self.parameters:
            raise ValueError("The model has no parameter that requires a gradient.")
        device = self.parameters[0].device
        on_host = not isinstance(mask := self.batch.mask, torch.Tensor)
        batch, device = (self.batch.to(device), device) if on_host else (self.batch, mask.device)

        def convert(column: Any) -> Any:
            numeric = isinstance(column, np.ndarray) and column.dtype.kind in "fiub"
            return _torch.convert(column, device) if numeric else column

        weights = _torch.convert_weights(self.weights, device)
        self.whole = micro.from_batch(batch, weights, convert)
        if self.reduction in micro.SCALARS:
            self.whole = self.whole._replace(mask=torch.ones_like(self.whole.mask))
        self.scale = self.factor(lambda: torch.ones((), device=self.parameters[0].device))
        self.wrappers = self.parallel_wrappers() if backends.process_group() else []
        # DDP overlaps its all-reduce with the last backward pass. That cannot be taken back when
        # memory runs out, and it hides this rank's own gradient from the noise scale.
        self.ddp_reduces = (
            len(self.wrappers) == 1
            and len(self.parameters) == sum(p.requires_grad for p in self.wrappers[0].parameters())
            and not self.auto
            and self.noise_scale is None
            and self.all_reduce is None
        )

    def parallel_wrappers(self) -> list[Any]:
        modules = list(self.model.modules())
        for kind in {type(module).__name__ for module in modules}:
            if kind.startswith(("FSDP", "FullySharded")):
                raise TypeError(
                    f"The model holds a {kind}, and accumulate cannot reduce sharded gradients. "
                    "Loop over batch.microbatches(size), with micro.loss_weights."
                )
        return [module for module in modules if isinstance(module, DistributedDataParallel)]

    def run(self) -> Sums:
        for parameter in self.parameters:
            parameter.grad = None
        parts, first_square = [], None
        with ExitStack() as unsynced:
            for wrapper in self.wrappers:
                unsynced.enter_context(wrapper.no_sync())
                if self.auto:
                    # A retry on one rank must not broadcast the buffers a second time.
                    wrapper.require_forward_param_sync = False
            for start, stop in pairwise(self.bounds):
                if self.ddp_reduces and stop == self.bounds[-1]:
                    unsynced.close()
                part = self.whole
                if self.is_cut():
                    part = micro.select(part, slice(start, stop), self.cut, self.flat)
                parts.append(self.backward(part))
                if start == 0 and self.noise_scale is not None:
                    first_square = self.square(self.gradients())
        losses, weights, outputs = zip(*parts, strict=True)
        loss, tokens = micro.totals(_OPS, torch.cat(losses), torch.cat(weights).detach())
        by_row = list(zip(losses, outputs, strict=True))
        return Sums(self.gradients(), loss, tokens, first_square, by_row)

    def backward(self, part: micro.MicroBatch) -> tuple[Any, ...]:
        returned = self.loss_fn(self.model, part, *self.args)
        target, seed, losses, weights, outputs = micro.weigh(
            _OPS, self.reduction, returned, part.loss_weights
        )
        target.backward(seed if self.loss_scale is None else seed * self.scale)
        if outputs is not None:
            outputs = _trees.map_leaves(torch.Tensor.detach, outputs)
        return losses.detach(), weights, outputs

    def gradients(self) -> list[Any]:
        return [parameter.grad for parameter in self.parameters]

    def reducer(self) -> AllReduce | None:
        reduce = super().reducer()
        if reduce is None:
            return None

        def with_gaps(tensors: list[Any]) -> list[Any]:
            *gradients, counts = tensors
            if self.ddp_reduces:
                return [*gradients, *reduce([counts])]
            # A parameter that no rank used keeps no gradient, so that optimisers pass over it.
            used = counts.new_tensor([gradient is not None for gradient in gradients])
            dense = [
                torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                for parameter, gradient in zip(self.parameters, gradients, strict=True)
            ]
            *dense, used, counts = reduce([*dense, used, counts])
            kept = zip(dense, used.tolist(), strict=True)
            return [*(gradient if uses else None for gradient, uses in kept), counts]

        return with_gaps

    def sum_over_ranks(self, tensors: list[Any]) -> list[Any]:
        return _torch.sum_over_ranks(list(map(torch.as_tensor, tensors)), self.process_group())

    def process_group(self) -> Any:
        return self.wrappers[0].process_group if self.wrappers else self.group.process_group()

    def divide(self, gradients: list[Any], loss: Any, count: Any) -> tuple[list[Any], Any, Any]:
        share = 1 / torch.where(count != 0, count, 1.0)
        if not self.ddp_reduces or self.reduction == "tokens":
            # DDP has taken the mean over ranks, and not the sum.
            ranks = (
                torch.distributed.get_world_size(self.process_group()) if self.ddp_reduces else 1
            )
            factor = share * ranks
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(factor.to(gradient.device))
        return gradients, loss * share, share

    def deliver(self, gradients: list[Any]) -> Any:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return gradients

    def is_out_of_memory(self, error: Exception) -> bool:
        # The CPU's allocator, and Apple's, raise a plain RuntimeError.
        signs = ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc")
        return isinstance(error, RuntimeError) and (
            isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
        )

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    def batch_norms(self) -> list[bool]:
        kind = torch.nn.modules.batchnorm._BatchNorm  # noqa: SLF001
        layers = (layer for layer in self.model.modules() if isinstance(layer, kind))
        return [layer.training or layer.running_mean is None for layer in layers]

    def stack(self, values: list[Any], like: Any) -> Any:
        return torch.stack([torch.as_tensor(value, dtype=like.dtype).to(like) for value in values])

    def square(self, gradients: list[Any]) -> Any:
        present = (gradient for gradient in gradients if gradient is not None)
        values = (each.coalesce().values() if each.is_sparse else each for each in present)
        norms = [torch.linalg.vector_norm(_OPS.widen(each)) for each in values]
        return torch.stack([norm.to(norms[0]) for norm in norms]).square().sum()

    def joiner(self) -> Callable[[list[Any]], Any]:
        return torch.cat  # type: ignore[no-any-return]
