"""Ray Train, and the loader's state in its checkpoints."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import ray.train
import with_ray
from support import Log, flat, ids_of

import ladle
import ladle.ray
from ladle import Loader, StateError

GOLDEN = Path(__file__).parent.parent / "golden" / "ray-checkpoint-v1"


def test_a_job_survives_a_restart_and_a_resize(tmp_path):
    """Checkpoints come after every fourth step, and an epoch has ten."""
    log, crashes = Log(tmp_path / "steps"), {6: tmp_path / "first", 13: tmp_path / "second"}

    def watched():
        context, batches = ray.train.get_context(), Loader.batches
        rank, attempt = context.get_world_rank(), sum(map(Path.exists, crashes.values()))

        def noted(loader):
            for batch in batches(loader):
                log(json.dumps([attempt, batch.step, rank, batch.ids[batch.mask].tolist()]))
                if batch.step in crashes and not crashes[batch.step].exists():
                    ray.train.get_all_reported_checkpoints()  # waits until they are stored
                    if rank == 1:
                        crashes[batch.step].touch()
                        os._exit(1)
                yield batch

        Loader.batches = noted
        with_ray.train()

    # The first crash is followed by a restart, and the second ends the job.
    with pytest.raises(ray.train.TrainingFailedError):
        with_ray.fit(watched, 2, str(tmp_path / "storage"))
    result = with_ray.fit(watched, 1, str(tmp_path / "storage"))

    attempts = [{}, {}, {}]
    for attempt, step, rank, ids in map(json.loads, log.lines()):
        attempts[attempt].setdefault(step, {})[rank] = ids
    assert [(min(steps), max(steps)) for steps in attempts] == [(0, 6), (4, 13), (12, 19)]
    steps = attempts[0] | attempts[1] | attempts[2]
    assert [len(steps[step]) for step in range(20)] == [2] * 12 + [1] * 8

    alone, weights = with_ray.make_loader(0), np.zeros(3)
    for batch in [*alone.batches(), *alone.batches()]:
        assert sorted(flat(steps[batch.step].values())) == sorted(batch.ids)
        x, y = (column.numpy() for column in batch.data)
        weights -= 0.2 * 2 * (x @ weights - y) @ x / len(x)
    assert result.metrics["weights"] == pytest.approx(weights, abs=1e-12)
    assert weights == pytest.approx(with_ray.TRUTH, abs=0.02)

    afterwards = with_ray.make_loader(0)
    assert ladle.ray.restore(afterwards, result.checkpoint) is result.checkpoint
    assert afterwards.state_dict() == alone.state_dict()


def test_workers_without_a_process_group_must_be_given_their_shards(tmp_path):
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    log = Log(tmp_path / "found")

    def train():
        try:
            ladle.ray.restore(Loader(range(8), 2))
        except StateError as error:
            log(error)
        shard = ladle.Shard(ray.train.get_context().get_world_rank(), 2)
        assert ladle.ray.restore(Loader(range(8), 2, shard=shard)) is None

    DataParallelTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=False),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    assert [line.startswith("Ray Train runs 2 workers") for line in log.lines()] == [True, True]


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
    ladle.ray.restore(loader, ray.train.Checkpoint.from_directory(GOLDEN))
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
