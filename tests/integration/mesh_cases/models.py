"""A small model in several parallel forms, and its gradient on one large batch in one process."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import ladle
import ladle.torch

RNG = np.random.default_rng(0)
# Inputs, targets, and which of each row's four tokens count. One row has none.
DATA = RNG.normal(size=(23, 4, 3)), RNG.normal(size=(23, 4)), RNG.random((23, 4)) < 0.6
DATA[2][5] = False
# Eleven rows divide unequally among two ranks or four. The last step has one row in all.
ROWS = 11


def two_by_two(names=("dp", "tp")):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def all_four():
    return init_device_mesh("cpu", (4,))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = nn.Linear(3, 5), nn.LayerNorm(5)
        self.up, self.down, self.head = nn.Linear(5, 6), nn.Linear(6, 5), nn.Linear(5, 1)
        self.embed.bias.requires_grad_(False)
        self.double()
        self.passes = 0

    def forward(self, x):
        self.passes += 1
        return self.head(self.down(self.up(self.norm(self.embed(x))).tanh())).sum(-1)


def sharded(model, mesh, **options):
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def sequence_parallel(model, mesh):
    """Each rank normalises half the tokens, so the norm's gradients come as partial sums."""
    plan = {
        "embed": ColwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(),
    }
    return parallelize_module(model, mesh, plan)


class _SumOverRanks(torch.autograd.Function):
    """Megatron's pair of operators: a sum over a group, either forward or backward."""

    @staticmethod
    def forward(context, values, group, backward):
        context.group, context.backward_sums = group, backward
        values = values.clone()
        if not backward:
            dist.all_reduce(values, group=group)
        return values

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if context.backward_sums:
            dist.all_reduce(gradient, group=context.group)
        return gradient, None, None


class Megatron(Model):
    """Holds its half of two layers as plain tensors."""

    def __init__(self, group):
        super().__init__()
        self.group, half = group, slice(3 * group.rank(), 3 * group.rank() + 3)
        self.slices = {"up.weight": half, "up.bias": half, "down.weight": (slice(None), half)}
        for name, part in self.slices.items():
            self.get_parameter(name).data = self.get_parameter(name).data[part].clone()

    def forward(self, x):
        self.passes += 1
        hidden = self.up(_SumOverRanks.apply(self.norm(self.embed(x)), self.group, True)).tanh()
        summed = _SumOverRanks.apply(hidden @ self.down.weight.T, self.group, False)
        return self.head(summed + self.down.bias).squeeze(-1)


def loss_fn(model, micro, reduction):
    x, y, counted = micro.data
    squares = (model(x) - y) ** 2
    if reduction == "tokens":
        return squares, counted, micro.rows
    reduce = {"none": lambda rows: rows, "mean": torch.mean, "sum": torch.sum}[reduction]
    return reduce(squares.mean(1)), micro.rows


def truth(ids, reduction):
    """Return the loss of one large batch, and its gradients by name."""
    model, (x, y, counted) = Model(), (torch.from_numpy(column[ids]) for column in DATA)
    squares = (model(x) - y) ** 2
    loss = squares[counted].mean() if reduction == "tokens" else squares.mean()
    loss.backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters()}


def loader_of(shard, **options):
    return ladle.Loader(DATA, global_batch_size=ROWS, shard=shard, to="torch", **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_gradients(model, expected, scale=1):
    inner = getattr(model, "module", model)
    for name, parameter in inner.named_parameters():
        if expected[name] is None:
            assert parameter.grad is None
        else:
            part = expected[name][getattr(inner, "slices", {}).get(name, ...)]
            torch.testing.assert_close(whole(parameter.grad) / scale, part, atol=1e-12, rtol=0)


def assert_exact(model, loader, size=2, reductions=("none", "mean", "tokens"), **options):
    """Run an epoch for each reduction. Each step finds the gradients of the one before."""
    for reduction in reductions:
        for number, batch in enumerate(loader.batches()):
            step = ladle.torch.accumulate(
                model, batch, loss_fn, size, reduction=reduction, args=(reduction,), **options
            )
            loss, expected = truth(slice(ROWS * number, ROWS * number + ROWS), reduction)
            assert abs(step.loss.item() - loss) < 1e-12
            assert step.outputs.tolist() == list(range(len(batch)))
            assert_gradients(model, expected, options.get("loss_scale", 1))
            trained = [each for each in model.parameters() if each.requires_grad]
            assert all(a is b.grad for a, b in zip(step.gradients, trained, strict=True))
