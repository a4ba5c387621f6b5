"""A loader whose `shard` is a device mesh or a process group. Ranks 0 and 1 take the same rows."""

import copy
import pickle

import numpy as np
import pytest
import torch.distributed as dist
from support import ids_of
from support.clock import use_clock
from support.problems import PROBLEMS, dataset, truth
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import ladle
from ladle import Loader, Shard, StateError
from ladle.steering.loader_view import view_of


def two_by_two():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def of_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_what_shard_takes(rank):
    mesh = two_by_two()
    cube = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("replicate", "shard", "tp"))
    for given, shard in [
        (mesh["dp"], Shard(rank // 2, 2)),
        (mesh.get_group("tp"), Shard(rank % 2, 2)),
        (dist.group.WORLD, Shard(rank, 4)),
        (cube["replicate", "shard"]._flatten(), Shard(rank, 4)),
        (cube["tp"], Shard(0, 1)),
    ]:
        loaders = [Loader(range(21), 2, shuffle=True, shard=each) for each in (given, shard)]
        assert ids_of(loaders[0]) == ids_of(loaders[1])
    with pytest.raises(ValueError, match=r"\('dp', 'tp'\).*mesh\['dp'\].*_flatten"):
        Loader(range(8), 2, shard=mesh)
    pair, half = dist.new_group([0, 1]), DeviceMesh("cpu", [0, 1])
    if rank > 1:
        for foreign in (pair, half):
            with pytest.raises(ValueError, match="belongs to"):
                Loader(range(8), 2, shard=foreign)


def check_a_trainer_gives_its_group(rank):
    mesh, ledger = two_by_two(), ladle.Ledger(8)
    loader = Loader(range(8), 2, order=ladle.Hardest(ledger))
    for _ in range(2):
        view_of(loader).shard_over(mesh["dp"])
        assert len(loader) == 2
    ledger.record([rank // 2], [1.0])
    next(loader.batches())
    assert ledger.times_seen.tolist() == [1, 1] + [0] * 6

    whole, used = Loader(range(8), 2, shard=None), Loader(range(8), 2)
    view_of(whole).shard_over(mesh["dp"])
    assert (len(whole), len(used)) == (4, 1)
    with pytest.raises(StateError, match=r"first used as .*world_size=4"):
        view_of(used).shard_over(mesh["dp"])


def check_collectives_stay_in_the_group(rank):
    """The two groups have other data and seeds, and one makes more calls than the other."""
    group, job = two_by_two().get_group("dp"), rank % 2
    data, problem = dataset(19 + 9 * job, seed=job), PROBLEMS["torch"]()
    original = Loader(data, global_batch_size=9, seed=job, shard=group)
    pickled = pickle.loads(pickle.dumps(original))
    for loader in (original.copy(), copy.deepcopy(original), pickled, original):
        evaluation, ledger = ladle.Evaluation(), ladle.Ledger(len(data[0]))
        for batch in loader.batches():
            batch = pickle.loads(pickle.dumps(batch))
            rows = slice(9 * batch.step, 9 * batch.step + 9)
            loss, gradient, _ = truth([column[rows] for column in data], "tokens")
            step = problem.step(batch, 2, "tokens")
            np.testing.assert_allclose([step.loss, *step.gradients[0]], [loss, *gradient], 1e-10)
            evaluation.add(batch, batch.data[1])
            ledger.record(batch, step.losses)
        assert (evaluation.result().predictions == data[1]).all()
        ledger.merge()
        assert (ledger.times_seen == 1).all()

    batch = next(Loader(data, 4, seed=rank, shard=group).batches())
    with pytest.raises(StateError, match="disagree on the seed"):
        problem.step(batch, 2)
    if rank == 0:
        ladle.profile(original, seconds=0.01)


def check_a_destroyed_group_is_named(rank):
    group = two_by_two().get_group("dp")
    loader, evaluation = Loader(range(8), 2, shard=group), ladle.Evaluation()
    dist.barrier()
    dist.destroy_process_group(group)
    evaluation.add(next(loader.batches()))
    with pytest.raises(StateError, match="group was destroyed"):
        evaluation.result()


def check_one_slow_member_moves_everyones_shares(rank):
    loader = Loader(range(800), global_batch_size=20, shard=two_by_two()["dp"])
    balancer = ladle.RankBalancer(loader)
    for batch in loader:
        balancer.report(len(batch) * (3.0 if rank == 3 else 1.0))
    assert loader.shares == (15, 5)


def check_one_slow_member_moves_everyones_echo(rank):
    now = [0.0]
    use_clock(lambda: now[0])

    def read(index):
        now[0] += 0.05 * (rank == 3)
        return index

    alone = init_device_mesh("cpu", (1, 4), mesh_dim_names=("dp", "tp"))
    for mesh in (two_by_two(), alone):
        echo, ids = ladle.Echo("auto", buffer=64), []
        loader = Loader(range(400), 4, prepare=read, echo=echo, shard=mesh["dp"])
        for batch in loader:
            ids += batch.tolist()
            now[0] += 1
        assert loader.echo_factor == 3 and ids == of_all(ids)[rank ^ 1]


def check_members_follow_the_same_losses(rank):
    """The members of a pair record other losses, and yet must go on taking the same rows."""
    mesh, rng = two_by_two(), np.random.default_rng(rank)
    for follow in (
        lambda ledger: {"order": ladle.Hardest(ledger)},
        lambda ledger: {"draws": ladle.Draws(2, hard=ledger)},
    ):
        ledger, ids = ladle.Ledger(40), []
        loader = Loader(np.arange(40), 4, shard=mesh["dp"], **follow(ledger))
        for each in (loader, loader, loader.copy()):
            for batch in each.batches():
                ids.append(np.append(batch.ids, batch.draw_ids).tolist())
                ledger.record(batch.ids, rng.random(4) ** 4)
        ledger.merge()
        assert ledger.times_seen.sum() == 120
        assert of_all(ids)[rank ^ 1] == ids != of_all(ids)[rank ^ 2]


def check_a_bare_group_cannot_steer_by_time(rank):
    group = two_by_two().get_group("dp")
    with pytest.raises(StateError, match=r"RankBalancer must decide alike.*mesh\['dp'\]"):
        ladle.RankBalancer(Loader(range(80), 4, shard=group))
    with pytest.raises(StateError, match=r"Echo\('auto'\) must decide alike"):
        next(iter(Loader(range(80), 4, shard=group, echo=ladle.Echo("auto", buffer=64))))
    if rank % 2:
        loader = Loader(range(800), 10, shard=DeviceMesh.from_group(group, "cpu"))
        balancer = ladle.RankBalancer(loader)
        for batch in loader:
            balancer.report(len(batch) * float(rank))
        assert loader.shares == (15, 5)
