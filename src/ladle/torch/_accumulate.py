"""Gradient accumulation in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

from ladle import _trees
from ladle.backends import _torch
from ladle.batch import Batch
from ladle.steering.noise_scale import NoiseScale
from ladle.torch import _sharded
from ladle.torch._parallelism import Parallelism
from ladle.training import micro
from ladle.training.accumulation import (
    Accumulated,
    Accumulation,
    AllReduce,
    Reduction,
    Size,
    Sums,
)
from ladle.training.batches import facts_of, is_sent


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

    Call it once for each batch, and then step the optimiser. It returns an `Accumulated`, which
    holds the step's loss, each row's loss and any outputs.

    - `model`: a module that holds every parameter being trained. Its earlier gradients are
      dropped. It may be under DDP, `fully_shard` or tensor parallelism.
    - `batch`: a batch from `loader.batches()`. NumPy arrays are moved to the model's device.
    - `loss_fn`: `loss_fn(model, micro, *args)` returns the loss of a micro-batch, or
      `(loss, outputs)`.
    - `micro_batch_size`: the most rows at a time. `"auto"` starts with the whole batch, and halves
      the size whenever memory runs out.
    - `reduction`: what `loss_fn` returns. `"none"` is one loss for each row, `"mean"` and `"sum"`
      are one number, and `"tokens"` is `(losses, weights)` with one of each for every token.
    - `args`: a tuple of further arguments for `loss_fn`.
    - `cut`: `cut(data, rows)` returns the data of some rows. It is needed after a custom `collate`.
    - `loss_scale`: for float16, a number or a function such as `scaler.scale`. The gradients stay
      scaled.
    - `noise_scale`: a `NoiseScale`, which is given this step's gradient norms.
    - `all_reduce`: a function that sums a list of tensors over the ranks, or False to keep the
      gradients on this rank. By default the loader's process group sums them, if there is one.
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


# Only torch's GPU allocator raises `OutOfMemoryError`. Others raise a RuntimeError with such words.
_NO_MEMORY = (
    *("can't allocate memory", "out of memory", "not enough memory", "bad_alloc"),
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuDNN, cuSPARSE and cuSOLVER
    "CUDNN_STATUS_NOT_SUPPORTED",  # cuDNN found no algorithm that fits
)


class _Torch(Accumulation):
    """One call of `accumulate`."""

    def prepare(self) -> None:
        self.parallel = Parallelism(self.model, self.group)
        self.parameters = self.parallel.parameters
        if not self.parameters:
            raise ValueError("The model has no parameter that requires a gradient.")
        device = self.parameters[0].device
        on_host = not isinstance(mask := self.batch.mask, torch.Tensor)
        batch, device = (self.batch.to(device), device) if on_host else (self.batch, mask.device)
        sent = is_sent(batch)

        def convert(column: Any) -> Any:
            if not (isinstance(column, np.ndarray) and column.dtype.kind in "fiub"):
                return column
            if not sent:
                return _torch.convert(column, device)
            # Row numbers and ids. A blocking copy would wait for all the work that the GPU has
            # queued, and one on the side stream would wait for the next batch's copy.
            return _torch.convert(column, None).to(device, non_blocking=device.type == "cuda")

        weights = batch.loss_weights if sent else _torch.convert_weights(self.weights, device)
        self.whole = micro.from_batch(batch, weights, convert)
        if self.reduction in micro.SCALARS:
            self.whole = self.whole._replace(mask=torch.ones_like(self.whole.mask))
        self.scale = self.factor(lambda: torch.ones((), device=self.parameters[0].device))
        self.check_parallelism()
        wrappers = self.parallel.wrappers
        # DDP overlaps its all-reduce with the last backward pass. That cannot be taken back when
        # memory runs out, and it hides this rank's own gradient from the noise scale.
        self.ddp_reduces = (
            len(wrappers) == 1
            and len(self.parameters) == sum(p.requires_grad for p in wrappers[0].parameters())
            and not self.auto
            and self.noise_scale is None
            and self.all_reduce is None
        )
        self.divisors = self.parallel.divisors(wrappers if self.ddp_reduces else [])

    def check_parallelism(self) -> None:
        parallel = self.parallel
        # With one shard, and a model that is spread over all the ranks, there is nothing to sum.
        one_shard = facts_of(self.batch).signature is None
        if self.all_reduce is None and one_shard and parallel.spans_world:
            self.all_reduce = False
        if parallel.reduces_each_pass:
            name = "FSDP" if parallel.units else "DDP with static_graph=True"
            if self.auto:
                raise ValueError(
                    f"micro_batch_size is 'auto', but {name} communicates in every pass, so a "
                    "rank that runs out of memory cannot begin again alone. Give a number."
                )
            if self.all_reduce is not None:
                raise ValueError(
                    f"all_reduce is {self.all_reduce!r}, but {name} reduces the gradients "
                    "itself. Leave all_reduce out."
                )
        if self.all_reduce is None:
            parallel.check_ranks()
        if self.noise_scale is not None:
            self.group.require_mesh("NoiseScale")

    def may_retry(self) -> bool:
        return not self.parallel.communicates

    def find_bounds(self) -> list[int]:
        bounds = super().find_bounds()
        self.passes = len(bounds) - 1
        # Asked, and not worked out from the plan: failed samples and padding change a rank's cut.
        for group in self.parallel.lockstep_groups():
            self.passes = int(_torch.all_gather_numbers(np.array([self.passes]), group).max())
        return micro.finer(bounds, self.passes)

    def run(self) -> Sums:
        for parameter in self.parameters:
            parameter.grad = None
        parts, first_square = [], None
        with ExitStack() as unsynced:
            for wrapper in self.parallel.wrappers:
                unsynced.enter_context(wrapper.no_sync())
                if self.auto:
                    # A retry on one rank must not broadcast the buffers a second time.
                    wrapper.require_forward_param_sync = False
            for number, part in enumerate(self.micro_batches()):
                last = number == self.passes - 1
                measured = number == 0 and self.noise_scale is not None
                if last and self.ddp_reduces:
                    unsynced.close()
                if self.parallel.units and (last or measured):
                    parts.append(self.reducing_backward(part))
                else:
                    parts.append(self.backward(part))
                if measured:
                    first_square = self.square(self.gradients(), undivide=True)
        losses, weights, outputs = zip(*parts[: len(self.bounds) - 1], strict=True)
        loss, tokens = micro.totals(_OPS, torch.cat(losses), torch.cat(weights).detach())
        by_row = list(zip(losses, outputs, strict=True))
        return Sums(self.gradients(), loss, tokens, first_square, by_row)

    def micro_batches(self) -> Iterator[micro.MicroBatch]:
        """Yield a part for each pass. A rank with too few rows repeats its last one as padding."""
        part, parts = self.whole, map(self.part, pairwise(self.bounds))
        # Views cost no memory, and are quicker to make together than between the passes.
        for part in list(parts) if self.cut is None else parts:
            yield part
        for _ in range(len(self.bounds) - 1, self.passes):
            mask = part.mask if self.reduction in micro.SCALARS else torch.zeros_like(part.mask)
            yield part._replace(mask=mask, loss_weights=torch.zeros_like(part.loss_weights))

    def part(self, span: tuple[int, int]) -> micro.MicroBatch:
        if not self.is_cut():
            return self.whole
        return micro.select(self.whole, slice(*span), self.cut, self.flat)

    def reducing_backward(self, part: micro.MicroBatch) -> tuple[Any, ...]:
        with ExitStack() as reducing:
            for unit in self.parallel.units:
                reducing.enter_context(unit.reducing())
            return self.backward(part)

    def backward(self, part: micro.MicroBatch) -> tuple[Any, ...]:
        returned = self.loss_fn(self.model, part, *self.args)
        if self.parallel.splits_model:
            returned = _trees.map_leaves(_sharded.whole, returned)
        target, seed, losses, weights, outputs = micro.weigh(
            _OPS, self.reduction, returned, part.loss_weights
        )
        target.backward(seed if self.loss_scale is None else seed * self.scale)
        if outputs is not None:
            outputs = _trees.map_leaves(torch.Tensor.detach, outputs)
        return losses.detach(), weights, outputs

    def gradients(self) -> list[Any]:
        """Return plain tensors: the gradients of this rank's pieces of the parameters."""
        if self.parallel.splits_model:
            return list(map(_sharded.local_gradient, self.parameters))
        return [parameter.grad for parameter in self.parameters]

    def reducer(self) -> AllReduce | None:
        reduce = super().reducer()
        if reduce is None:
            # FSDP applies a divisor of the user's on a single rank too, and `divide` undoes that.
            return (lambda tensors: tensors) if self.parallel.units else None
        unreduced = [place for place, divisor in enumerate(self.divisors) if divisor is None]

        def with_gaps(tensors: list[Any]) -> list[Any]:
            *gradients, counts = tensors
            if not unreduced:
                return [*gradients, *reduce([counts])]
            # A parameter that no rank used keeps no gradient, so that optimisers pass over it.
            used = counts.new_tensor([gradients[place] is not None for place in unreduced])
            dense = [
                torch.zeros_like(_sharded.local(self.parameters[place]))
                if gradients[place] is None
                else gradients[place].to_dense()
                for place in unreduced
            ]
            *dense, used, counts = reduce([*dense, used, counts])
            for place, gradient, uses in zip(unreduced, dense, used.tolist(), strict=True):
                gradients[place] = gradient if uses else None
            return [*gradients, counts]

        return with_gaps

    def sum_over_ranks(self, tensors: list[Any]) -> list[Any]:
        tensors = list(map(torch.as_tensor, tensors))
        return _torch.sum_over_ranks(tensors, self.parallel.process_group)

    def divide(self, gradients: list[Any], loss: Any, count: Any) -> tuple[list[Any], Any, Any]:
        share = 1 / torch.where(count != 0, count, 1.0)
        # Without tokens the count is the number of ranks, by which DDP or FSDP has already divided.
        done = self.ranks() if self.reduction != "tokens" and any(self.divisors) else 0
        factors = {each: share * (each or 1) for each in set(self.divisors) if each != done}
        for gradient, divisor in zip(gradients, self.divisors, strict=True):
            if gradient is not None and divisor in factors:
                gradient.mul_(factors[divisor].to(gradient.device))
        return gradients, loss * share, share

    def ranks(self) -> int:
        return int(torch.distributed.get_world_size(self.parallel.process_group))

    def pools_first_pass(self) -> bool:
        return self.parallel.reduces_each_pass and any(self.divisors)

    def noise_terms(self, gradients: Any, counts: Any) -> list[float]:
        large, square, first, first_squared, rows = super().noise_terms(gradients, counts)
        if self.pools_first_pass():
            # The ranks' first micro-batches were summed before the norm was taken, and so are one.
            square, first_squared = square / self.ranks(), first**2
        if self.parallel.splits_model:
            squares = self.group.gather_numbers_over_mesh(np.array([large, square]))
            large, square = squares.mean(0).tolist()
        return [large, square, first, first_squared, rows]

    def deliver(self, gradients: list[Any]) -> Any:
        if self.parallel.splits_model:
            rows = zip(self.parameters, gradients, self.divisors, strict=True)
            # What DDP or FSDP has reduced was scaled in place.
            gradients = [
                parameter.grad if divisor else _sharded.as_gradient(parameter, gradient)
                for parameter, gradient, divisor in rows
            ]
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return gradients

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, RuntimeError) and (
            isinstance(error, torch.OutOfMemoryError)
            or any(sign in str(error) for sign in _NO_MEMORY)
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

    def square(self, gradients: list[Any], *, undivide: bool = False) -> Any:
        """Return the squared norm. For a model in pieces, that is the mean of this over its mesh.

        Where some gradients are reduced in each pass, only those are measured. With `undivide`
        they count as sums over the ranks.
        """
        pooled, norms = self.pools_first_pass(), []
        for parameter, each, divisor in zip(self.parameters, gradients, self.divisors, strict=True):
            if each is not None and (divisor or not pooled):
                values = each.coalesce().values() if each.is_sparse else each
                norm = torch.linalg.vector_norm(_OPS.widen(values))
                factor = _sharded.pieces(parameter) ** 0.5 * (
                    divisor if undivide and divisor else 1
                )
                norms.append(norm if factor == 1 else norm * factor)
        return torch.stack([norm.to(norms[0]) for norm in norms]).square().sum()

    def joiner(self) -> Callable[[list[Any]], Any]:
        return torch.cat  # type: ignore[no-any-return]
