"""A job that balances its ranks, and goes on with any number of them after it is killed.

torchrun --nproc-per-node=3 examples/elastic.py checkpoint.pt    # kill it
torchrun --nproc-per-node=2 examples/elastic.py checkpoint.pt
"""

import gc
import os
import sys

import numpy as np
import torch
import torch.distributed as dist

import ladle
import ladle.torch


def row_losses(model, micro):
    x, y = micro.data
    return (model(x) - y).square().mean(1)


def train(path, epochs=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 8))
    data = x, np.tanh(x @ rng.normal(size=(8, 2)))

    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    plain = plain.double()
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.02)
    # A global size keeps the steps the same under any number of ranks.
    loader = ladle.Loader(data, global_batch_size=48, shuffle=True, to="torch")
    parts = {"model": plain, "optimizer": optimizer, "loader": loader}
    if os.path.exists(path):
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)

    several = dist.is_initialized()
    model = torch.nn.parallel.DistributedDataParallel(plain) if several else plain
    balancer, timer = ladle.RankBalancer(loader), ladle.torch.ComputeTimer(model)
    while loader.epoch < epochs:
        for batch in loader.batches():
            step = ladle.torch.accumulate(model, batch, row_losses, 16, reduction="none")
            optimizer.step()
            balancer.report(timer.lap())
            if batch.step % 5 == 4 and (not several or dist.get_rank() == 0):
                # One file, replaced at once, so that no kill can part the model from its loader.
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}~")
                os.replace(f"{path}~", path)
                print(f"Step {batch.step}: loss {step.loss:.3f}, shares {loader.shares}")
    return plain


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(sys.argv[1])
    if dist.is_initialized():
        gc.collect()  # While a DDP model lives, the group's threads do, and may abort the exit.
        dist.destroy_process_group()
