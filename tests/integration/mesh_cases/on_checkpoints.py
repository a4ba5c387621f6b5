"""Loaders in `torch.distributed.checkpoint`, saved by four ranks and loaded by three."""

import itertools

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launcher import join
from models import DATA, Model, loss_fn, sharded, tensor_parallel, two_by_two, whole
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

import ladle
from ladle import Loader


def shrink(rank):
    """Go on as a job of three. Tell whether this process is one of them."""
    dist.barrier()
    dist.destroy_process_group()
    if rank < 3:
        join(rank, 3, "smaller")
    return rank < 3


def loaders(shard):
    rows, options = np.arange(150), {"global_batch_size": 12, "shard": shard}
    return {
        "ramp": Loader(rows, global_batch_size=ladle.Ramp(4, 16, samples=60), shard=shard),
        "shares": Loader(rows, shuffle=True, **options),
        "mix": Loader(ladle.Mix([rows, rows + 1000]), shuffle=True, **options),
        "echo": Loader(rows, shuffle=True, echo=ladle.Echo(2, buffer=96), **options),
        "lanes": Loader(rows, order=ladle.Lanes(), **options),
        "stream": Loader(ladle.Stream(lambda: iter(range(150)), shuffle_buffer=9), **options),
    }


def steps(loader, count):
    batches = itertools.islice(loader.batches(), count)
    return [batch.data[batch.mask].tolist() for batch in batches]


def check_each_kind_of_loader(rank):
    saved = loaders("auto")
    saved["shares"].shares = [1, 2, 3, 4]
    for loader in saved.values():
        steps(loader, 4)
    dcp.save(saved, checkpoint_id="checkpoint")
    if not shrink(rank):
        return
    resumed, unbroken = loaders("auto"), loaders(None)
    dcp.load(resumed, checkpoint_id="checkpoint")
    for name, loader in resumed.items():
        by_rank = [None] * 3
        dist.all_gather_object(by_rank, steps(loader, 5))
        joined = [sorted(itertools.chain(*step)) for step in zip(*by_rank, strict=True)]
        assert joined == list(map(sorted, steps(unbroken[name], 9)[4:])), name


class Job:
    """An application's state, as torch's own recipe for distributed checkpoints has it."""

    def __init__(self, model, shard):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        self.loader = Loader(DATA, global_batch_size=7, shuffle=True, shard=shard, to="torch")
        self.options = {"all_reduce": False} if shard is None else {}

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "loader": self.loader.state_dict()}

    def load_state_dict(self, state):
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **states)
        self.loader.load_state_dict(state["loader"])

    def train(self, last_step):
        options = self.options | {"reduction": "tokens", "args": ("tokens",)}
        while True:
            for batch in self.loader.batches():
                ladle.torch.accumulate(self.model, batch, loss_fn, 2, **options)
                self.optimizer.step()
                if batch.step == last_step:
                    return


def check_beside_a_sharded_model(rank):
    mesh = two_by_two()
    job = Job(sharded(tensor_parallel(Model(), mesh["tp"]), mesh["dp"]), mesh["dp"])
    job.train(last_step=1)
    dcp.save({"job": job}, checkpoint_id="checkpoint")
    if not shrink(rank):
        return
    mesh = init_device_mesh("cpu", (3,))
    job, unbroken = Job(sharded(Model(), mesh), mesh), Job(Model(), None)
    dcp.load({"job": job}, checkpoint_id="checkpoint")
    job.train(last_step=5)
    unbroken.train(last_step=5)
    for own, other in zip(job.model.parameters(), unbroken.model.parameters(), strict=True):
        torch.testing.assert_close(whole(own), other, atol=1e-12, rtol=0)
