"""Accumulation, `ComputeTimer` and collectives on a device."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import loopback, on_ranks, printed
from support.effort import THOROUGH

import ladle
import ladle.torch
from ladle.backends import _cuda, _torch

X = np.random.default_rng(0).random((16, 3))


def gradient_of(loss_fn, device, size, to):
    model = torch.nn.Linear(3, 1, bias=False).double().to(device)
    batch = next(ladle.Loader(X, 20, last="pad", to=to).batches())
    step = ladle.torch.accumulate(model, batch, loss_fn, size, reduction="none")
    assert np.allclose(model.weight.grad.cpu()[0], X.mean(0))
    return step


@pytest.mark.parametrize("by_loader", [True, False])
def test_gradients_are_exact(device, tally, by_loader):
    gradient_of(
        lambda model, micro: model(micro.data)[:, 0], device, 3, device if by_loader else None
    )
    assert tally.tensors == 3  # data, mask and weights


def test_running_out_of_memory_halves_the_micro_batch(device, tally):
    def hungry(model, micro):
        rows = len(micro.data)
        if device == "cuda":
            # Five rows fit on an idle GPU, and ten cannot.
            total = torch.cuda.get_device_properties(device).total_memory
            torch.empty(rows * total // 9, dtype=torch.uint8, device=device)
        elif rows > 5:
            torch.empty(2**60, dtype=torch.uint8)
        return model(micro.data)[:, 0]

    assert gradient_of(hungry, device, "auto", device).micro_batch_size <= 5


@pytest.mark.parametrize(
    ("message", "retried"),
    [
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_the_libraries_own_words_for_out_of_memory(device, message, retried):
    def failing(model, micro):
        if len(micro.data) > 10:
            raise RuntimeError(message)
        return model(micro.data)[:, 0]

    with nullcontext() if retried else pytest.raises(RuntimeError, match="BAD_PARAM"):
        assert gradient_of(failing, device, "auto", device).micro_batch_size == 10


def test_a_lap_waits_for_the_last_gradient(device):
    model = torch.nn.Linear(3, 1).double().to(device)
    timer = ladle.torch.ComputeTimer(model)
    for data in ladle.Loader(X, 8, to=device):
        if device == "cuda":
            torch.cuda._sleep(100_000_000)
            queued = torch.cuda.current_stream().record_event()
        model(data).sum().backward()
        assert 0 < timer.lap() < np.inf
        assert device == "cpu" or queued.query()
    timer.close()


@pytest.mark.parametrize(
    ("current", "in_use", "by_rank", "chosen"),
    [(0, [], 3, 3), (2, [0], 3, 2), (0, [0], 3, 0), (0, [0, 3], 3, 3), (0, [2, 3], 1, 2)],
)
def test_a_ranks_gpu_needs_no_set_device(current, in_use, by_rank, chosen):
    assert _cuda.choose_gpu(current, in_use, by_rank) == chosen


def test_a_group_that_serves_only_gpus_gets_this_ranks(monkeypatch):
    cpu, first, third = map(torch.device, ("cpu", "cuda:0", "cuda:2"))
    monkeypatch.setattr(_cuda, "gpu_of_this_rank", lambda: third)
    group = SimpleNamespace(_device_types=[torch.device("cuda")], bound_device_id=None)
    assert (_torch._wire_device(cpu, group), _torch._wire_device(first, group)) == (third, first)
    group.bound_device_id = first
    assert _torch._wire_device(cpu, group) == first


COLLECTIVES = """
    import os, sys
    import numpy as np, torch, torch.distributed as dist
    import ladle, ladle.torch
    from ladle.backends import _torch

    kind, how = sys.argv[1:]
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]) if kind == "cuda" else None)
    if how == "set_device":
        torch.get_device_module(device).set_device(device)
    dist.init_process_group(None if how == "bare" else "nccl" if kind == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Called directly, since a loader of one rank has no need of them. No tensor is on a GPU yet.
    assert _torch.gather_over_ranks(rank) == list(range(ranks))
    assert _torch.broadcast(rank, dist.group.WORLD) == 0
    assert _torch.all_gather_numbers(np.array([rank + 0.5])).sum() == ranks**2 / 2
    assert _torch.sum_arrays([np.ones(2)])[0].tolist() == [ranks] * 2

    x = np.random.default_rng(0).random((4 * ranks + 1, 3))
    model = torch.nn.Linear(3, 1, bias=False).double().to(device)
    batch = next(ladle.Loader(x, global_batch_size=len(x), to=device).batches())
    step = ladle.torch.accumulate(model, batch, lambda m, b: m(b.data)[:, 0], 2, reduction="none")
    assert np.allclose(model.weight.grad.cpu()[0], x.mean(0))
    evaluation = ladle.Evaluation()
    evaluation.add(batch, step.losses)
    assert evaluation.result().ids.tolist() == list(range(len(x)))
    if kind == "cuda":
        used = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
        assert used == [device.index], used
    print("passed")
"""


@pytest.mark.parametrize("how", ["bare", "named", "set_device"])
def test_collectives(device, how, tmp_path):
    """Over NCCL, on up to four GPUs. On the CPU it is gloo, for which the three ways are alike."""
    if device == "cpu" and not (THOROUGH and how == "bare"):
        pytest.skip("needs a GPU. Other tests cover gloo")
    ranks = min(4, torch.cuda.device_count()) if device == "cuda" else 1
    sockets = {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", loopback())}
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = on_ranks(tmp_path, ranks, COLLECTIVES, device, how, **sockets, **hidden)
    assert printed(done).count("passed") == ranks
