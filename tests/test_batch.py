import numpy as np
import pytest
from support import assert_same

import ladle
from ladle import Loader, Shard


def test_facts():
    loader = Loader(np.arange(10) * 2, 4)
    batch = [*loader.batches(), *loader.batches()][-1]
    assert (len(batch), batch.step, batch.epoch, batch.weight, batch.is_last) == (2, 5, 1, 1, True)
    assert_same(
        (batch.data, batch.ids, batch.mask, batch.loss_weights),
        (np.array([16, 18]), np.array([8, 9], np.int64), np.ones(2, bool), np.full(2, 0.5)),
    )
    assert repr(batch) == "Batch(rows=2, step=5, epoch=1, data=int64(2,))"


def test_a_short_last_window():
    micros = [micro for batch in Loader(range(10), 4).batches() for micro in batch.microbatches(1)]
    assert [micro.weight for micro in micros] == [1 / 4] * 8 + [1 / 2] * 2


def test_microbatches_cut_every_column():
    samples = [
        {"pair": [np.full(2, index), index], "words": ["a", str(index)]} for index in range(3)
    ]
    first, second = next(Loader(samples, 3).batches()).microbatches(2)
    assert first.data["words"] == [["a", "0"], ["a", "1"]]
    assert_same(second.data, {"pair": [np.full((1, 2), 2), np.array([2])], "words": [["a", "2"]]})


def test_microbatches_of_microbatches():
    batch = next(Loader(range(3), 5, last="pad").batches())
    parts = [part for micro in batch.microbatches(3) for part in micro.microbatches(2)]
    assert [(part.mask.tolist(), part.is_last) for part in parts] == [
        ([True, True], False),
        ([True], False),
        ([False, False], True),
    ]


def test_a_custom_collate_is_never_cut_by_guess():
    batch = next(
        Loader(np.arange(16).reshape(4, 4), 4, collate=lambda rows: np.array(rows).T).batches()
    )
    with pytest.raises(TypeError, match="cut="):
        batch.microbatches(2)
    _, second = batch.microbatches(2, cut=lambda data, rows: data[:, rows])
    assert second.data[0].tolist() == [8, 12]
    assert list(batch.microbatches(4)) == [batch]


def test_a_column_that_lost_its_rows_is_not_cut():
    batch = next(Loader(range(4), 4, batch_transform=lambda data, rng: (data, 0.3)).batches())
    with pytest.raises(ValueError, match="4 rows holds a float"):
        list(batch.microbatches(2))


LENGTHS = np.random.default_rng(0).integers(1, 30, 50)
UNEQUAL = {
    "a ramp": lambda: {"global_batch_size": ladle.Ramp(3, 17, samples=40)},
    "padded": lambda: {"global_batch_size": 13, "last": "pad"},
    "across passes": lambda: {"global_batch_size": 13, "epoch_length": ladle.Steps(9)},
    "shares": lambda: {"global_batch_size": 16},
    "shares, padded": lambda: {"global_batch_size": 16, "last": "pad"},
    "echo": lambda: {"global_batch_size": 7, "echo": ladle.Echo(2, buffer=48)},
    "buckets": lambda: {"batch_size": 7, "order": ladle.Buckets(LENGTHS)},
    "tokens": lambda: {"batch_size": ladle.Tokens(60), "order": ladle.Buckets(LENGTHS)},
    "lanes": lambda: {"global_batch_size": 7, "order": ladle.Lanes()},
    "draws": lambda: {"global_batch_size": 7, "draws": ladle.Draws(2)},
}


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("name", UNEQUAL)
def test_all_ranks_get_the_same_number_of_microbatches(name, size):
    loaders = [Loader(np.arange(50), shard=Shard(rank, 3), **UNEQUAL[name]()) for rank in range(3)]
    for loader in loaders if name.startswith("shares") else ():
        loader.shares = [10, 5, 1]
    for step in zip(*(loader.batches() for loader in loaders), strict=True):
        count, counts_within = -(-max(map(len, step)) // size), set()
        for batch in step:
            parts = list(batch.microbatches(size))
            assert [part.is_last for part in parts] == [False] * (count - 1) + [True]
            assert all(1 <= len(part) == len(part.data) <= size for part in parts)
            padding = [0] * max(0, count - len(batch))
            for field in ("mask", "loss_weights"):
                joined = np.concatenate([getattr(part, field) for part in parts])
                assert joined.tolist() == getattr(batch, field).tolist() + padding
            assert np.concatenate([part.data for part in parts])[: len(batch)].tolist() == list(
                batch.data
            )
            assert sum(part.weight for part in parts) == pytest.approx(batch.weight)
            counts_within.add(tuple(len(list(part.microbatches(2))) for part in parts))
        assert len(counts_within) == 1


def test_a_rank_cuts_finer_only_where_it_must():
    def lengths(rank):
        loader = Loader(range(99), global_batch_size=26, shard=Shard(rank, 4))
        loader.shares = [10, 9, 5, 2]
        return [part.mask.tolist().count(True) for part in next(loader.batches()).microbatches(4)]

    assert list(map(lengths, range(4))) == [[4, 4, 2], [4, 4, 1], [2, 2, 1], [1, 1, 0]]
