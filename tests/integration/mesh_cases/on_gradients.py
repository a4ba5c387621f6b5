"""`accumulate` on models that are spread over ranks."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from models import (
    DATA,
    ROWS,
    Megatron,
    Model,
    all_four,
    assert_exact,
    assert_gradients,
    loader_of,
    loss_fn,
    sequence_parallel,
    sharded,
    tensor_parallel,
    truth,
    two_by_two,
    whole,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ladle
from ladle import Shard, StateError
from ladle.torch import accumulate


def one_step(model, shard, size=2, **options):
    batch = next(loader_of(shard).batches())
    return accumulate(model, batch, loss_fn, size, reduction="none", args=("none",), **options)


def check_fsdp(rank):
    model = sharded(Model(), all_four())
    assert_exact(model, loader_of("auto"))
    assert_exact(model, loader_of("auto"), 1, ["sum"], loss_scale=8.0)
    # After an evaluation, the root holds whole parameters.
    with torch.no_grad():
        model(torch.from_numpy(DATA[0]))
    assert_exact(model, loader_of("auto", last="pad"), 3, ["mean"])

    loader = loader_of("auto")
    loader.shares, model.passes = [7, 2, 1, 1], 0
    assert_exact(model, loader, 2, ["tokens"])
    assert model.passes == 4 + 4 + 1


def check_fsdp_with_the_users_settings(rank):
    mesh = all_four()
    model = sharded(Model(), mesh)
    for module in (model, model.up):
        module.set_gradient_divide_factor(1.0)
    model.set_requires_gradient_sync(False)
    assert_exact(model, loader_of(mesh), 1, ["none", "tokens"])

    # Only one layer is sharded, and Ladle reduces the others.
    model = Model()
    fully_shard(model.up, mesh=mesh)
    assert_exact(model, loader_of(mesh), 2, ["none", "tokens"])


def check_fsdp_with_a_failed_sample(rank):
    def prepare(row):
        if row[1][0] == DATA[1][0, 0]:
            raise ValueError("damaged")
        return row

    model, loader = (
        sharded(Model(), all_four()),
        loader_of("auto", prepare=prepare, on_error="skip"),
    )
    with pytest.warns() if rank == 0 else nullcontext():
        batch = next(loader.batches())
    accumulate(model, batch, loss_fn, 2, reduction="tokens", args=("tokens",))
    assert_gradients(model, truth(slice(1, ROWS), "tokens")[1])


def check_hsdp(rank):
    mesh = two_by_two(("replicate", "shard"))
    model = sharded(Model(), mesh)
    assert_exact(model, loader_of(mesh._flatten()))
    model.set_requires_all_reduce(False)
    assert_exact(model, loader_of("auto"), 1, ["tokens"])


def check_tensor_parallelism(rank):
    mesh = two_by_two()
    assert_exact(tensor_parallel(Model(), mesh["tp"]), loader_of(mesh["dp"]))
    assert_exact(sequence_parallel(Model(), mesh["tp"]), loader_of(mesh["dp"]), 2, ["tokens"])


def check_tensor_parallelism_alone(rank):
    mesh = all_four()
    model = parallelize_module(Model(), mesh, {"up": ColwiseParallel(output_layouts=Replicate())})
    for shard in (None, Shard(0, 1)):
        assert_exact(model, loader_of(shard), 6, ["tokens"])

    def as_dtensor(model, micro):
        return DTensor.from_local(loss_fn(model, micro, "none")[0], mesh)

    accumulate(model, next(loader_of(None).batches()), as_dtensor, 6, reduction="none")
    assert_gradients(model, truth(slice(ROWS), "none")[1])


def check_plain_slices(rank):
    mesh = two_by_two()
    data_group, model = mesh.get_group("dp"), Megatron(mesh.get_group("tp"))
    assert_exact(model, loader_of(data_group))
    assert_exact(model, loader_of(mesh["dp"]), "auto", ["tokens"])
    wrapped = DistributedDataParallel(model, process_group=data_group)
    for shard in (data_group, Shard(rank // 2, 2)):
        assert_exact(wrapped, loader_of(shard), 2, ["none", "tokens"])


def check_fsdp_and_tensor_parallelism(rank):
    mesh = two_by_two()
    model, loader = sharded(tensor_parallel(Model(), mesh["tp"]), mesh["dp"]), loader_of(mesh["dp"])
    assert_exact(model, loader)
    loader.shares = [9, 2]
    assert_exact(model, loader, 2, ["tokens"])
    slices = fully_shard(Megatron(mesh.get_group("tp")), mesh=mesh["dp"])
    assert_exact(slices, loader, 2, ["tokens"])


def check_importance_weights_on_a_mesh(rank):
    mesh, ledger = two_by_two(), ladle.Ledger(23)
    model, plain = sharded(tensor_parallel(Model(), mesh["tp"]), mesh["dp"]), Model()
    loader = loader_of(mesh["dp"], order=ladle.Hardest(ledger))
    for batch in loader.batches():
        ledger.record(batch, batch.ids + 1.0)
    for batch in loader.batches():
        step = accumulate(model, batch, loss_fn, 2, reduction="none", args=("none",))
        ledger.record(batch, step.losses)
        accumulate(plain, batch, loss_fn, ROWS, reduction="none", args=("none",))
        assert_gradients(model, {name: each.grad for name, each in plain.named_parameters()})
    ledger.merge()
    assert ledger.times_seen.sum() == 2 * 23


def check_static_graph(rank):
    for options in ({}, {"noise_scale": ladle.NoiseScale(ROWS, ROWS)}):
        model = DistributedDataParallel(Model(), static_graph=True)
        assert_exact(model, loader_of("auto"), 1, ["tokens", "none"], **options)


class Communicating(torch.nn.SyncBatchNorm):
    """Like its parent, this makes a collective call in each pass. That one runs only on a GPU."""

    def forward(self, x):
        dist.all_reduce(torch.zeros(1))
        if len(x) > 2:
            torch.empty(2**55)
        return x


def check_sync_batch_norm(rank):
    model = Model()
    model.embed.add_module("sync", Communicating(1, affine=False))
    model.embed.register_forward_pre_hook(lambda layer, inputs: layer.sync(*inputs))
    with pytest.warns(UserWarning, match="batch normalisation"):
        assert_exact(model, loader_of("auto"), 1)
    model.passes = 0
    batch = next(ladle.Loader(DATA, 3, to="torch").batches())
    with pytest.raises(RuntimeError, match="Give micro_batch_size a number"):
        accumulate(model, batch, loss_fn, "auto", reduction="none", args=("none",))
    assert model.passes == 1


def noise_of(model, shard, size):
    noise = ladle.NoiseScale(12, 12)
    loader = ladle.Loader(DATA, global_batch_size=12, shard=shard, to="torch")
    options = {"all_reduce": False} if shard is None else {}
    batch = next(loader.batches())
    accumulate(
        model, batch, loss_fn, size, reduction="none", args=("none",), noise_scale=noise, **options
    )
    return [noise.state_dict()[name] for name in ("noise", "signal")]


def check_the_noise_scale(rank):
    mesh = two_by_two()
    # FSDP pools the ranks' first micro-batches, which are the first four rows.
    pooled = pytest.approx(noise_of(Model(), None, 4), rel=1e-9)
    assert noise_of(sharded(Model(), all_four()), "auto", 1) == pooled
    assert noise_of(DistributedDataParallel(Model(), static_graph=True), "auto", 1) == pooled
    both = sharded(tensor_parallel(Model(), mesh["tp"]), mesh["dp"])
    assert noise_of(both, mesh["dp"], 2) == pooled
    apart = pytest.approx(noise_of(Model(), mesh["dp"], 2), rel=1e-9)
    assert noise_of(tensor_parallel(Model(), mesh["tp"]), mesh["dp"], 2) == apart

    found = [None] * 4
    dist.all_gather_object(found, noise_of(Megatron(mesh.get_group("tp")), mesh["dp"], 2))
    assert found == found[:1] * 4
    with pytest.raises(StateError, match="NoiseScale must decide alike"):
        noise_of(Model(), mesh.get_group("dp"), 2)


def check_refusals(rank):
    mesh = two_by_two()
    fsdp, static = sharded(Model(), mesh["dp"]), DistributedDataParallel(Model(), static_graph=True)
    for model, shard, options, message in [
        (Model(), Shard(rank // 2, 2), {}, r"Shard is one of 2.* has 4 ranks.*mesh\['dp'\]"),
        (Model(), Shard(0, 1), {}, "Shard is one of 1"),
        (fsdp, "auto", {}, r"FSDP averages .* among \[0, 1, 2, 3\]"),
        (fsdp, mesh["tp"], {}, "FSDP averages"),
        (DistributedDataParallel(Model()), mesh["dp"], {}, "DDP averages"),
        (tensor_parallel(Model(), mesh["tp"]), "auto", {}, "pieces of the same DTensor"),
        (fsdp, mesh["dp"], {"size": "auto"}, "'auto', but FSDP"),
        (fsdp, mesh["dp"], {"all_reduce": False}, "FSDP reduces the gradients itself"),
        (static, "auto", {"size": "auto"}, "'auto', but DDP with static_graph"),
    ]:
        with pytest.raises(ValueError, match=message):
            one_step(model, shard, **options)
    first = FullyShardedDataParallel(torch.nn.Linear(3, 1), device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match="fully_shard"):
        one_step(first, "auto")
    one_step(Model(), Shard(0, 1), all_reduce=False)
    one_step(Model(), Shard(3 - rank, 4))

    batch = next(loader_of(mesh["dp"], seed=rank // 2).batches())
    with pytest.raises(StateError, match="disagree on the seed"):
        accumulate(fsdp, batch, loss_fn, 2, reduction="none", args=("none",))


def check_a_loop_over_microbatches_under_fsdp(rank):
    model, loader = sharded(Model(), all_four()), loader_of("auto")
    for size, shares in [(2, None), (1, None), (3, [7, 2, 1, 1])]:
        loader.shares = shares
        for number, batch in enumerate(loader.batches()):
            model.zero_grad()
            for micro in batch.microbatches(size):
                x, y, _ = micro.data
                (((model(x) - y) ** 2).mean(1) * micro.loss_weights).sum().backward()
            assert_gradients(model, truth(slice(ROWS * number, ROWS * (number + 1)), "none")[1])


def check_the_manuals_loop(rank):
    def token_losses(model, micro):
        return loss_fn(model, micro, "tokens")

    model, data = Model(), DATA
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    loader = ladle.Loader(data, global_batch_size=11, shard=mesh["dp"], to="torch")
    for batch in loader.batches():
        ladle.torch.accumulate(model, batch, token_losses, 2, reduction="tokens")
        optimizer.step()

    plain = Model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for batch in loader_of(None).batches():
        accumulate(plain, batch, token_losses, ROWS, reduction="tokens", all_reduce=False)
        optimizer.step()
    for own, other in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(own), other, atol=1e-12, rtol=0)
