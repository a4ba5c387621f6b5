"""Ray Train, and the loader's state in its checkpoints."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import ray.train
import torch
import with_ray
from support import GOLDEN, Log, flat, ids_of
from support.effort import THOROUGH

import ladle
import ladle.ray
from ladle import Loader, StateError

SAVED = GOLDEN / "ray-checkpoint-v1"


def crashing(log, crashes):
    """The example's training function. Rank 1 dies once at each step that has a file to mark."""

    def train():
        rank, batches = ray.train.get_context().get_world_rank(), Loader.batches
        attempt = sum(map(Path.exists, crashes.values()))

        def noted(loader):
            for batch in batches(loader):
                log(json.dumps([attempt, batch.step, rank, batch.ids[batch.mask].tolist()]))
                if batch.step in crashes and not crashes[batch.step].exists():
                    ray.train.get_all_reported_checkpoints()  # waits until they are stored
                    torch.distributed.barrier()
                    if rank == 1:
                        crashes[batch.step].touch()
                        os._exit(1)
                yield batch

        Loader.batches = noted
        with_ray.train()
        if ray.train.get_context().get_world_size() > 1:
            without_a_group()

    def without_a_group():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        with pytest.raises(StateError, match=r"Ray Train has 2 worker.*world_size=1"):
            ladle.ray.restore(with_ray.make_loader(0))
        # Ray 2.53 fails at the end if it finds no group to destroy.
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)

    return train


def check_as_one_process(result, log, spans):
    """Return the ids of each step that counted, by rank. `spans` are the steps of each attempt."""
    attempts = [{} for _ in spans]
    for attempt, step, rank, ids in map(json.loads, log.lines()):
        attempts[attempt].setdefault(step, {})[rank] = ids
    assert [(min(steps), max(steps)) for steps in attempts] == spans
    steps = {step: ids for attempt in attempts for step, ids in attempt.items()}
    alone, weights = with_ray.make_loader(0), np.zeros(3)
    for batch in [*alone.batches(), *alone.batches()]:
        assert sorted(flat(steps[batch.step].values())) == sorted(batch.ids)
        x, y = (column.numpy() for column in batch.data)
        weights -= 0.2 * 2 * (x @ weights - y) @ x / len(x)
    assert result.metrics["weights"] == pytest.approx(weights, abs=1e-12)
    assert weights == pytest.approx(with_ray.TRUTH, abs=0.02)
    return steps


@pytest.mark.timeout(900)
def test_a_job_survives_a_restart(tmp_path, monkeypatch):
    """Checkpoints come after every fourth step, and an epoch has ten."""
    log = Log(tmp_path / "steps")
    result = with_ray.fit(crashing(log, {6: tmp_path / "crash"}), 2, str(tmp_path / "storage"))
    steps = check_as_one_process(result, log, [(0, 6), (4, 19)])
    assert {len(ranks) for ranks in steps.values()} == {2}

    # Three ranks go on from what two have stored in the middle of the second epoch.
    checkpoint, ranks = result.best_checkpoints[2][0], []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        loader = with_ray.make_loader(0)
        assert ladle.ray.restore(loader, checkpoint) is checkpoint
        ranks.append(ids_of(loader))
    rest = [sorted(flat(steps[step].values())) for step in range(12, 20)]
    assert [sorted(flat(step)) for step in zip(*ranks, strict=True)] == rest


@pytest.mark.skipif(not THOROUGH, reason="three starts of Ray Train take minutes")
@pytest.mark.timeout(1800)
def test_a_job_that_has_failed_goes_on_with_fewer_workers(tmp_path):
    log, storage = Log(tmp_path / "steps"), str(tmp_path / "storage")
    train = crashing(log, {6: tmp_path / "first", 13: tmp_path / "second"})
    with pytest.raises(ray.train.TrainingFailedError):
        with_ray.fit(train, 2, storage)
    result = with_ray.fit(train, 1, storage)
    steps = check_as_one_process(result, log, [(0, 6), (4, 13), (12, 19)])
    assert [len(steps[step]) for step in range(20)] == [2] * 12 + [1] * 8


def shuffled(samples=20):
    return Loader(np.arange(samples), 4, shuffle=True, seed=3)


def test_several_loaders_share_a_checkpoint(tmp_path):
    loaders = {"loader": shuffled(), "replay": shuffled(30)}
    for steps, (name, loader) in enumerate(loaders.items(), start=1):
        ids_of(loader, steps)
        checkpoint = ladle.ray.checkpoint(loader, tmp_path, name=name)
    assert sorted(os.listdir(tmp_path)) == ["ladle-loader.json", "ladle-replay.json"]
    fresh = shuffled(30)
    ladle.ray.restore(fresh, checkpoint, name="replay")
    assert fresh.state_dict() == loaders["replay"].state_dict()
    with pytest.raises(StateError, match=r"20.*30|30.*20"):
        ladle.ray.restore(fresh, checkpoint)


def test_a_checkpoint_of_version_1():
    loader = shuffled()
    ladle.ray.restore(loader, ray.train.Checkpoint.from_directory(SAVED))
    assert ids_of(loader) == ids_of(shuffled())[2:]


def test_bad_checkpoints_and_arguments(tmp_path):
    loader, checkpoint = shuffled(), ray.train.Checkpoint.from_directory(tmp_path)
    with pytest.raises(StateError, match=r"has no ladle-loader\.json.*ladle\.ray\.checkpoint"):
        ladle.ray.restore(loader, checkpoint)
    (tmp_path / "ladle-loader.json").write_text('{"version": 1, "pl')
    with pytest.raises(StateError, match="is damaged"):
        ladle.ray.restore(loader, checkpoint)
    with pytest.raises(TypeError, match=r"ray\.train\.Checkpoint"):
        ladle.ray.restore(loader, str(tmp_path))
    with pytest.raises(RuntimeError, match="get_checkpoint"):
        ladle.ray.restore(loader)
    with pytest.raises(ValueError, match="not a folder"):
        ladle.ray.checkpoint(loader, tmp_path / "missing")
    with pytest.raises(ValueError, match="name is 'a/b'"):
        ladle.ray.checkpoint(loader, tmp_path, name="a/b")
    with pytest.raises(TypeError, match=r"Pass a ladle\.Loader"):
        ladle.ray.checkpoint(loader.state_dict(), tmp_path)
