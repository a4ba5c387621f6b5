import json
import textwrap

import numpy as np
import pytest
from support import Calls, every_worker, flat, ids_of, on_two_ranks

import ladle
from ladle import Loader, Shard


def test_epochs_advance_with_workers_kept_alive():
    orders = set()
    with (
        Loader(Calls(100), 10, shuffle=True, workers=2, shard=Shard(0, 2)) as first,
        Loader(Calls(100), 10, shuffle=True, workers=2, shard=Shard(1, 2)) as second,
    ):
        for _ in range(3):
            order = flat(first) + flat(second)
            assert sorted(order) == list(range(100))
            orders.add(tuple(order))
    assert len(orders) == 3


def test_uneven_ranks_take_the_same_steps():
    ranks = [list(Loader(range(25), 5, shard=Shard(rank, 2)).batches()) for rank in range(2)]
    assert list(map(len, ranks)) == [3, 3]
    assert sum(batch.mask.sum() for batch in flat(ranks)) == 25
    assert [batches[-1].weight for batches in ranks] == pytest.approx([1.2, 0.8])


def test_a_rank_keeps_its_positions_in_every_pass():
    loader = Loader(range(7), 2, shard=Shard(1, 2))
    assert ids_of(loader) == ids_of(loader) == [[1, 3], [5]]


@every_worker
def test_an_empty_rank_gets_one_padding_row(workers):
    with Loader(Calls(9), 2, shard=Shard(1, 2), workers=workers) as loader:
        for _ in range(2):
            tail = list(loader.batches())[-1]
            assert (tail.data.tolist(), tail.mask.tolist(), tail.weight) == ([8], [False], 0)


def test_unequal_ranks_are_weighed_by_their_rows():
    batches = [
        next(Loader(range(9), global_batch_size=3, shard=Shard(rank, 2)).batches())
        for rank in range(2)
    ]
    assert [batch.weight for batch in batches] == pytest.approx([4 / 3, 2 / 3])


def test_model_parallel_groups_share_batches():
    def epoch(rank, workers):
        with Loader(
            np.zeros(16),
            2,
            shuffle=True,
            augment=lambda row, rng: row + rng.random(),
            batch_transform=lambda data, rng: data + rng.random(),
            shard=Shard(rank // 2, 2),
            workers=workers,
        ) as loader:
            return [(batch.ids.tolist(), batch.data.tolist()) for batch in loader.batches()]

    ranks = list(map(epoch, range(4), [0, 1, ladle.Threads(2), 0]))
    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]


def test_batch_draws_differ_between_ranks_steps_and_epochs():
    draws = []
    for rank in range(2):
        loader = Loader(
            np.zeros(8), 2, batch_transform=lambda _, rng: rng.random(), shard=Shard(rank, 2)
        )
        draws += [*loader, *loader]
    assert len(set(draws)) == 8


def test_auto_reads_the_environment_at_first_use(monkeypatch):
    loader, everything = Loader(range(8), 2), Loader(range(8), 2, shard=None)
    assert "rank 0 of 1" in repr(loader)
    loader.load_state_dict(loader.state_dict())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids_of(loader) == [[1, 3], [5, 7]]
    assert (loader.global_batch_size, len(everything)) == (4, 4)
    monkeypatch.setenv("WORLD_SIZE", "4")
    for use in (len, ids_of, Loader.peek):
        with pytest.raises(ladle.StateError, match=r"world_size=2\).* now .*world_size=4\)"):
            use(loader)


@pytest.mark.parametrize(("rank", "world_size"), [("", "2"), ("2", "2"), ("one", "2"), ("1", "")])
def test_a_bad_environment_is_named(monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    with pytest.raises(ValueError, match=r"RANK=.* WORLD_SIZE=.* Set both"):
        len(Loader(range(8), 2))


DDP = """
    import json, os, sys
    import numpy as np, torch, torch.distributed as dist
    from contextlib import nullcontext
    import ladle

    rng = np.random.default_rng(0)
    data = rng.normal(size=(21, 3)), rng.normal(size=(21, 1))
    loader = ladle.Loader(data, global_batch_size=5, shuffle=True, to="torch")
    torch.manual_seed(0)
    model = plain = torch.nn.Linear(3, 1).double()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        for batch in loader.batches():
            optimizer.zero_grad()
            if model is plain:
                x, y = batch.data
                torch.nn.functional.mse_loss(model(x), y).backward()
            else:
                for micro in batch.microbatches(2):
                    x, y = micro.data
                    with nullcontext() if micro.is_last else model.no_sync():
                        (((model(x) - y) ** 2)[:, 0] * micro.loss_weights).sum().backward()
            optimizer.step()
            if batch.step == 1:
                loader.global_batch_size = 10
    if model is plain or dist.get_rank() == 0:
        print(json.dumps(plain.weight.tolist()[0]))
    if model is not plain:
        dist.destroy_process_group()
"""


def test_two_real_ranks_train_as_one_process(tmp_path, capsys):
    exec(textwrap.dedent(DDP), {})
    alone = json.loads(capsys.readouterr().out)
    assert json.loads(on_two_ranks(tmp_path, DDP)) == pytest.approx(alone, abs=1e-12)
