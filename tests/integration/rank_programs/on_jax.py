"""Global batches on four processes of JAX, with two devices each."""

import functools
import json
import os
import socket

import jax
import jaxlib._jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.forked_ranks import on_forked_ranks
from support.group_checks import close
from support.problems import PROBLEMS, START, dataset, truth

import ladle
import ladle.jax
from ladle import Loader, backends

DATA = dataset(23)
SOURCE = {"id": np.arange(23), "data": DATA, "name": list(map(str, range(23)))}


def sharding_of(devices, *axes):
    """`devices` numbers them in the shape (data, model). Process p has 2p and 2p + 1."""
    mesh = Mesh(np.array(jax.devices())[np.array(devices)], ("data", "model"))
    return NamedSharding(mesh, PartitionSpec("data", *axes))


def placed(value, sharding, *axes):
    sharding = sharding.update(spec=PartitionSpec(*axes))
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def whole(array):
    return np.asarray(jax.device_put(array, array.sharding.update(spec=PartitionSpec())))


def row_losses(params, data):
    x, y, _ = data
    return (((x * params["w"]).sum(2) - y) ** 2).mean(1)


@jax.jit
def loss_and_gradient(params, data, weights):
    return jax.value_and_grad(lambda params: (row_losses(params, data) * weights).sum())(params)


def check_steps(sharding, teams):
    """Steps of 9, 5, 8 and 1 rows, with a resume. `teams` gives each process's rank."""
    ranks, params, read = max(teams) + 1, {"w": placed(START, sharding)}, []

    def make(**options):
        return Loader(SOURCE, global_batch_size=9, shuffle=True, **options)

    def steps(loader):
        for batch in ladle.jax.batches(loader, sharding, sizes=[6]):
            loader.global_batch_size = 8 if batch.step else 5
            yield batch

    def resumed():
        first, second = (make(augment=lambda row, _: read.append(row["id"]) or row) for _ in "12")
        yield next(steps(first))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        yield from steps(second.copy())

    alone, own, sizes = make(shard=None), [], []
    for batch, expected in zip(resumed(), alone.batches(), strict=True):
        alone.global_batch_size = 8 if batch.step else 5
        data, weights, mask = batch.data["data"], batch.loss_weights, whole(batch.mask)
        assert len(batch) == len(batch.data["name"]) == 6
        assert len(data[0]) == len(weights) == len(mask) == 6 * ranks
        assert data[0].sharding.is_equivalent_to(sharding, 3)
        assert sorted(whole(batch.data["id"])[mask]) == sorted(expected.ids)
        held = {int(one) for part in batch.data["id"].addressable_shards for one in part.data}
        assert held == set(batch.ids.tolist())
        loss, gradient = loss_and_gradient(params, data, weights)
        true_loss, true_gradient, _ = truth(expected.data["data"], "none")
        close(loss, true_loss), close(whole(gradient["w"]), true_gradient)
        own += batch.ids.tolist()
        sizes.append(int(mask.sum()))
    assert sizes == [9, 5, 8, 1] and set(read) == set(own)
    # A rank with no row of the last step reads one to pad with.
    assert len(read) <= -(-23 // ranks) + 1
    by_process = backends.gather_over_ranks(own)
    assert [by_process.index(ids) for ids in by_process] == [teams.index(one) for one in teams]


def check_accumulate(sharding):
    problem = PROBLEMS["jax"]()
    problem.model = {"w": placed(START, sharding)}
    loader = Loader(DATA, global_batch_size=11, draws={"pool": ladle.Draws(4, shared=True)})
    for batch in ladle.jax.batches(loader, sharding, sizes=[12]):
        rows = slice(11 * batch.step, 11 * batch.step + 11)
        loss, gradient, _ = truth([column[rows] for column in DATA], "tokens")
        step = problem.step(batch, 4, "tokens")
        close(step.loss, loss), close(step.gradients["w"], gradient)
        assert len(step.losses) == len(batch)


def check_reports(sharding):
    """Each row counts once, whichever way the step's results are laid out."""
    ids = np.arange(23)
    ledger, evaluation = ladle.Ledger(23), ladle.Evaluation()
    loader = Loader((ids / 2, ids % 3), global_batch_size=9, shuffle=True)
    for batch in ladle.jax.batches(loader, sharding):
        losses, guesses = batch.data[0], placed(whole(batch.data[1]) % 2, sharding)
        ledger.record(batch, losses, guesses)
        evaluation.add(batch, guesses, loss=losses)
    ledger.merge()
    assert (ledger.times_seen == 1).all() and (ledger.last_loss == ids / 2).all()
    assert sorted(ledger.mistakes()) == list(range(2, 23, 3))
    found = evaluation.result()
    assert (found.predictions == ids % 3 % 2).all() and found.metrics == {"loss": 5.5}

    def hardest(**options):
        return Loader(ids, global_batch_size=9, order=ladle.Hardest(ledger), **options)

    expected = next(hardest(shard=None).batches())
    batch = next(ladle.jax.batches(hardest(), sharding))
    close(whole(batch.data) @ whole(batch.loss_weights), expected.data @ expected.loss_weights)


def check_unequal_rows(sharding):
    """Where one rank has more rows than the others, all pad to its number."""
    loader = Loader(np.arange(40), global_batch_size=16)
    batches = ladle.jax.batches(loader, sharding)
    next(batches)
    loader.shares = [1, 3]
    batch = next(batches)
    assert len(batch) == 16 and sorted(whole(batch.data)[whole(batch.mask)]) == [*range(16, 32)]

    lengths = [2] * 8 + [7] * 4
    texts = [[index] * length for index, length in enumerate(lengths)]
    options = {"order": ladle.Buckets(lengths), "collate": ladle.Pad(multiple_of=8)}
    batches = ladle.jax.batches(Loader(texts, ladle.Tokens(16), **options), sharding)
    seen = [whole(batch.data)[whole(batch.mask), 0] for batch in batches]
    assert sorted(np.concatenate(seen)) == list(range(12))


def check_draws(sharding):
    draws = {"own": ladle.Draws(2), "pool": ladle.Draws(5, shared=True)}

    def make(**options):
        return Loader(np.arange(30), global_batch_size=7, draws=draws, **options)

    batch, expected = next(ladle.jax.batches(make(), sharding)), next(make(shard=None).batches())
    mask = whole(batch.mask)
    order = whole(batch.data)[mask].argsort()
    assert (whole(batch.draws["own"])[mask][order] == expected.draws["own"]).all()
    assert (np.asarray(batch.draws["pool"]) == expected.draws["pool"]).all()


def check_refusals(sharding, rank):
    def first(source, **options):
        return next(ladle.jax.batches(Loader(source, 2, **options), sharding))

    with pytest.raises(ValueError, match=r"loader is Shard\(rank=0, world_size=1\). Leave out"):
        first(range(8), shard=None)
    assert first(range(8), shard=ladle.Shard(rank // 2, 2)).data.shape == (4,)
    measured = Loader(range(8), 1)
    assert len(measured) == 2
    with pytest.raises(ladle.StateError, match=r"before len\(loader\)"):
        ladle.jax.batches(measured, sharding)
    with pytest.raises(ladle.StateError, match="disagree on the seed"):
        first(range(8), seed=rank // 2)
    with pytest.raises(ladle.StateError, match="disagree on the seed"):
        first(range(8), seed=rank % 2)
    with pytest.raises(ValueError, match=r"the ranks have \['int64\[3\]', 'int64\[4\]'\]"):
        first([[1] * length for length in range(1, 5)], collate=ladle.Pad())
    with pytest.raises(ValueError, match="first axis is not its rows"):
        first(np.ones((8, 3)), batch_transform=lambda data, _: (data, data.sum(0)))
    with pytest.raises(ValueError, match="no micro-batches"):
        _ = next(first(range(8)).microbatches(1, cut=lambda data, rows: data)).mask
    with pytest.raises(ValueError, match="same parts or none in common"):
        ladle.jax.batches(Loader(range(8), 2), sharding_of([[0, 7], [1, 2], [3, 4], [5, 6]]))
    split = {"w": placed(np.ones(4), sharding, "model")}
    with pytest.raises(ValueError, match="split over processes"):
        ladle.jax.accumulate(split, first(DATA), row_losses, 2, reduction="none")


def check_a_mesh_of_some_processes(rank):
    loader, sharding = Loader(np.arange(8), 2), sharding_of([[2], [3], [6], [7]])
    if rank % 2:
        assert whole(next(ladle.jax.batches(loader, sharding)).data).tolist() == [0, 2, 1, 3]
    else:
        with pytest.raises(ValueError, match=r"only on the processes \[1, 3\]"):
            ladle.jax.batches(loader, sharding)


def check_the_manual():
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    params, losses = {"w": placed(START, sharding)}, []
    loader = ladle.Loader(DATA, global_batch_size=16)
    for batch in ladle.jax.batches(loader, sharding):
        loss, gradients = loss_and_gradient(params, batch.data, batch.loss_weights)
        losses.append(loss)
        assert gradients["w"].is_fully_replicated
    parts = [[column[start : start + 16] for column in DATA] for start in (0, 16)]
    close(losses, [truth(part, "none")[0] for part in parts])


def check(address, rank):
    # JAX has no setting for this, and would take the address of the machine's name.
    gloo = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        address,
        4,
        rank,
        heartbeat_timeout_seconds=600,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    devices = np.arange(8)
    two_by_four, one_by_eight = (sharding_of(devices.reshape(rows, -1)) for rows in (2, 1))
    # Each rank holds two parts that are not neighbours, and its processes split the tokens.
    crossed = sharding_of([[2, 6], [0, 4], [3, 7], [1, 5]], "model")
    check_steps(sharding_of(devices[::-1].reshape(8, 1)), [0, 1, 2, 3])
    check_steps(crossed, [0, 1, 0, 1])
    batch = next(ladle.jax.batches(Loader(range(8), 3), one_by_eight))
    assert np.asarray(batch.data).tolist() == batch.ids.tolist() == [0, 1, 2]
    check_accumulate(crossed), check_accumulate(one_by_eight)
    check_reports(crossed)
    check_unequal_rows(two_by_four)
    check_draws(two_by_four)
    check_refusals(two_by_four, rank)
    check_the_manual()
    check_a_mesh_of_some_processes(rank)


if __name__ == "__main__":
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    # Bound and not listening: the coordinator can take this port, and no other test is dealt it.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        on_forked_ranks(4, functools.partial(check, f"127.0.0.1:{holder.getsockname()[1]}"))
    print("passed")
