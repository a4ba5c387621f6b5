"""Fit a linear model under Ray Train, with actors that read and a loader in each checkpoint.

Needs torch and ray[train]. A worker that dies is restarted, and a run that has the same storage
goes on from the last checkpoint, with any number of workers.
"""

import local_ray

# isort: split
import tempfile

import numpy as np
import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model

import ladle
import ladle.ray

TRUTH = np.array([1.0, 2.0, 3.0])


def make_loader(workers):
    x = np.random.default_rng(0).normal(size=(150, 3))
    return ladle.Loader(
        (x, x @ TRUTH),
        global_batch_size=16,
        shuffle=True,
        augment=lambda row, rng: (row[0], row[1] + rng.normal(0, 0.01)),
        workers=workers,
        to="torch",
    )


def train():
    # The two CPUs of the local Ray are the trainers'. On a cluster, give each actor one.
    with make_loader(ladle.ray.Actors(1, num_cpus=0)) as loader:
        plain = torch.nn.Linear(3, 1, bias=False, dtype=torch.float64)
        torch.nn.init.zeros_(plain.weight)
        if checkpoint := ladle.ray.restore(loader):
            with checkpoint.as_directory() as folder:
                plain.load_state_dict(torch.load(f"{folder}/model.pt"))
        model = prepare_model(plain)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

        while loader.epoch < 2:
            for batch in loader.batches():
                x, y = batch.data
                optimizer.zero_grad()
                ((model(x)[:, 0] - y) ** 2 * batch.loss_weights).sum().backward()
                optimizer.step()
                if batch.step % 4 == 3:
                    save(plain, loader)


def save(model, loader):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            checkpoint = ladle.ray.checkpoint(loader, folder)
        ray.train.report({"weights": model.weight[0].tolist()}, checkpoint)


def fit(function, workers, storage):
    failures = ray.train.FailureConfig(max_failures=1)
    return TorchTrainer(
        function,
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=False),
        run_config=ray.train.RunConfig("linear", storage_path=storage, failure_config=failures),
    ).fit()


if __name__ == "__main__":
    local_ray.start()
    with tempfile.TemporaryDirectory() as storage:
        weights = fit(train, 2, storage).metrics["weights"]
    print(f"Found {np.round(weights, 2)}.")
    assert np.allclose(weights, TRUTH, atol=0.02)
