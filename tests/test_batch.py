import numpy as np
import pytest
from support import assert_same

from ladle import Loader


def test_facts():
    loader = Loader(np.arange(10) * 2, 4)
    batch = [*loader.batches(), *loader.batches()][-1]
    assert (len(batch), batch.step, batch.epoch, batch.weight, batch.is_last) == (2, 5, 1, 1, True)
    assert_same(
        (batch.data, batch.ids, batch.mask, batch.loss_weights),
        (np.array([16, 18]), np.array([8, 9], np.int64), np.ones(2, bool), np.full(2, 0.5)),
    )
    assert repr(batch) == "Batch(rows=2, step=5, epoch=1)"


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
