"""Real torchrun jobs: killed and resumed, with changing shares, and with ranks that disagree."""

import json
import runpy

import pytest
from support import ROOT, flat, loopback, on_ranks, printed

import ladle

EXAMPLE = ROOT / "examples" / "elastic.py"

# Runs the example, and spies on each step. Rank 0 is made to look slow, and later the last rank.
JOB = f"""
    import json, os, runpy, signal, sys
    import numpy as np, torch, torch.distributed as dist
    import ladle, ladle.torch

    dist.init_process_group("gloo")
    rank, last, seen = dist.get_rank(), dist.get_world_size() - 1, []
    accumulate, lap = ladle.torch.accumulate, ladle.torch.ComputeTimer.lap

    def spy(model, batch, *arguments, **options):
        if batch.step == int(sys.argv[1]) and rank == last:
            os.kill(os.getpid(), signal.SIGKILL)
        seen.append(batch)
        with open(f"steps-{{last + 1}}-{{rank}}", "a") as file:
            print(json.dumps([batch.step, batch.ids[batch.mask.numpy()].tolist()]), file=file)
        return accumulate(model, batch, *arguments, **options)

    def slowed(timer):
        assert lap(timer) > 0
        return len(seen[-1]) * (3 if rank == (last if seen[-1].step >= 21 else 0) else 1)

    ladle.torch.accumulate, ladle.torch.ComputeTimer.lap = spy, slowed
    model = runpy.run_path({str(EXAMPLE)!r})["train"]("checkpoint.pt")
    torch.save(model.state_dict(), f"weights-{{rank}}.pt")

    def complaints(**other):
        options = dict(source=np.ones((40, 8)), batch_size=4, shuffle=True)
        loader, evaluation = ladle.Loader(**options | (other if rank else {{}})), ladle.Evaluation()
        evaluation.add(batch := next(loader.batches()), batch.ids)
        echoed = ladle.Loader(**options | (other if rank else {{}}), echo=ladle.Echo("auto"))
        loss = lambda model, micro: model(micro.data).mean()
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for call in (
            lambda: accumulate(model, batch, loss, 2, reduction="mean"),
            lambda: accumulate(wrapped, batch, loss, 2, reduction="mean"),
            lambda: ladle.RankBalancer(loader),
            lambda: next(iter(echoed)),
            evaluation.result,
        ):
            try:
                call()
                yield None
            except ladle.StateError as error:
                yield str(error)

    others = [{{}}, {{"seed": 7}}, {{"batch_size": 3}}]
    with open(f"complaints-{{rank}}", "w") as file:
        json.dump([list(complaints(**other)) for other in others], file)
    dist.barrier()
"""


def steps_of(folder, ranks):
    """Return each rank's ids, for each step that all of them began."""
    logs = [(folder / f"steps-{ranks}-{rank}").read_text().split("\n") for rank in range(ranks)]
    logs = [dict(map(json.loads, lines[:-1])) for lines in logs]
    return {step: [log[step] for log in logs] for step in logs[-1]}


def test_a_job_killed_at_three_ranks_goes_on_at_two(tmp_path):
    import torch

    killed = on_ranks(tmp_path, 3, JOB, 8)
    assert killed.returncode and "SIGKILL" in killed.stderr
    assert torch.load(tmp_path / "checkpoint.pt")["loader"]["shares"] == [7, 21, 20]
    printed(on_ranks(tmp_path, 2, JOB, -1))

    # The model goes back to its checkpoint, and the loader with it.
    before, after = steps_of(tmp_path, 3), steps_of(tmp_path, 2)
    assert (list(before), list(after)) == (list(range(8)), list(range(5, 33)))
    assert {tuple(map(len, parts)) for parts in after.values()} >= {(24, 24), (12, 36), (36, 12)}
    alone = ladle.Loader(range(500), 48, shuffle=True, epoch_length=ladle.Passes(1))
    expected = [sorted(batch) for _ in range(3) for batch in alone]
    assert [sorted(flat(parts)) for parts in (before | after).values()] == expected
    assert all(sorted(flat(parts)) == expected[step] for step, parts in before.items())

    single = runpy.run_path(str(EXAMPLE))["train"](tmp_path / "single.pt").state_dict()
    for rank in range(2):
        weights = torch.load(tmp_path / f"weights-{rank}.pt")
        torch.testing.assert_close(weights, single, rtol=0, atol=1e-9)

        none, seed, size = json.loads((tmp_path / f"complaints-{rank}").read_text())
        assert none == [None] * 5
        assert all(text.startswith("The ranks disagree on the seed: ") for text in seed)
        assert f"this rank has {7 * rank}" in seed[0] and "rank 1 has 7" in seed[2]
        # An evaluation is whole at any size.
        assert all("the global batch size" in text for text in size[:4]) and size[4] is None


def test_the_timer_leaves_out_the_waits_of_ddp(monkeypatch):
    import torch
    import torch.distributed as dist

    from ladle.torch import ComputeTimer, _timer

    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    def work(layer, inputs, output):
        spend(2)
        output.register_hook(lambda gradient: spend(4))

    def all_reduce(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        # As DDP's own wait, this comes when the backward pass is over.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: spend(1000))
        return future

    monkeypatch.setattr(_timer, "perf_counter", lambda: now[0])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        plain = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        plain[0].register_forward_hook(work)
        model = torch.nn.parallel.DistributedDataParallel(plain)
        model.register_comm_hook(None, all_reduce)
        broadcast = model._sync_buffers
        model._sync_buffers = lambda: (spend(100), broadcast())
        timer = ComputeTimer(model)

        for passes in (1, 3, 1):
            spend(1)  # loading
            for _ in range(passes):
                model(torch.rand(3, 2)).sum().backward()
            spend(10)  # the optimiser
            assert timer.lap() == 1 + passes * (2 + 4)
        timer.close()
        assert not plain._forward_pre_hooks and not plain[0].weight._post_accumulate_grad_hooks
    finally:
        dist.destroy_process_group()
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ComputeTimer(len)
