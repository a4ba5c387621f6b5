import warnings

import numpy as np
import pytest

import ladle
from ladle import Loader, Shard

SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = SBATCH | {"SLURM_PROCID": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}
TORCHRUN = {"RANK": "7", "WORLD_SIZE": "16"}
# The variables, the shard that they give, and whether "auto" misses the other tasks.
LAUNCHES = {
    "none": ({}, Shard(0, 1), False),
    "sbatch": (SBATCH, Shard(0, 1), False),
    "srun": (SRUN, Shard(2, 4), True),
    "srun's first task": (SRUN | {"SLURM_PROCID": "0"}, Shard(0, 4), True),
    "srun -n1 in sbatch": (SBATCH | {"SLURM_STEP_NUM_TASKS": "1"}, Shard(0, 1), False),
    "srun without the step's size": (SBATCH | {"SLURM_PROCID": "3"}, Shard(3, 8), True),
    "open mpi": (OPEN_MPI, Shard(5, 6), True),
    "open mpi within slurm": (SRUN | OPEN_MPI, Shard(5, 6), True),
    "mpich": ({"PMI_RANK": "1", "PMI_SIZE": "2"}, Shard(1, 2), True),
    "torchrun": (TORCHRUN, Shard(7, 16), False),
    "torchrun within srun": (SRUN | TORCHRUN, Shard(7, 16), False),
}


def launch(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("variables", "shard", "missed"), LAUNCHES.values(), ids=LAUNCHES)
def test_launchers(monkeypatch, variables, shard, missed):
    launch(monkeypatch, variables)
    assert Shard.from_launcher() == shard
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert Loader(range(48), 1, shard=Shard.from_launcher()).peek() == [shard.rank]
        assert len(Loader(range(48), 1, shard=None)) == 48
        automatic = Loader(range(48), 1)
        assert not caught
        assert len(automatic) == len(list(automatic)) == (48 if missed else 48 // shard.world_size)
    assert [each.filename for each in caught] == [__file__] * missed
    assert all("from_launcher" in str(each.message) for each in caught)


def test_srun_gives_the_rank_where_a_script_exported_only_the_world_size(monkeypatch):
    launch(monkeypatch, SRUN | {"WORLD_SIZE": "4"})
    assert Shard.from_launcher() == Shard(2, 4)


@pytest.mark.parametrize("rank", ["", "2", "one"])
def test_a_launchers_bad_variables_are_named(monkeypatch, rank):
    launch(monkeypatch, {"PMI_RANK": rank, "PMI_SIZE": "2"})
    with pytest.raises(ValueError, match=r"from_launcher.* PMI_RANK=.* PMI_SIZE='2'"):
        Shard.from_launcher()


@pytest.mark.parametrize(
    "order", [None, ladle.Buckets(np.arange(64) + 1), ladle.ShuffleBatches()], ids=repr
)
def test_a_loader_is_built_steered_and_loaded_before_its_rank_is_known(monkeypatch, order):
    launch(monkeypatch, {"WORLD_SIZE": "2", "LOCAL_RANK": "1"})
    loader = Loader(np.arange(64), 2, order=order)
    loader.batch_size = 4
    loader.load_state_dict(loader.state_dict())
    monkeypatch.setenv("RANK", "1")
    expected = Loader(np.arange(64), 4, order=order, shard=Shard(1, 2))
    assert np.array_equal(list(loader), list(expected))
