"""Skipping and replacing samples that fail. The law for every order is in laws/."""

import os

import numpy as np
import pytest
from support import Calls, every_worker, flat

import ladle
from ladle import Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*The loader goes on")


def failing(*bad, samples=100):
    def read(index):
        if index in bad:
            raise OSError(f"file {index} is unreadable")
        return index

    return Calls(samples, read)


@every_worker
def test_one_bad_file(workers):
    def batches(on_error):
        with Loader(failing(7, 42), 10, on_error=on_error, workers=workers) as loader:
            return list(loader.batches()), loader.stats

    with pytest.raises(ladle.SampleError, match="Sample 7 "):
        batches("raise")
    with pytest.warns(UserWarning, match="Sample 7 .*stats.skipped"):
        skipped, stats = batches("skip")
    assert flat(batch.data for batch in skipped) == [i for i in range(100) if i not in (7, 42)]
    assert (stats.samples, stats.skipped) == (98, [7, 42]) and "file 42" in stats.errors[42]
    assert skipped[0].loss_weights.tolist() == [0.1] * 9
    replaced, stats = batches("replace")
    assert [batch.mask.sum() for batch in replaced] == [10] * 10 and stats.skipped == [7, 42]
    assert all(batch.data.tolist() == batch.ids.tolist() for batch in replaced)


def test_ranks_stay_in_step_and_an_empty_batch_is_masked():
    loaders = [
        Loader(failing(0, 2, samples=8), 2, on_error="skip", shard=ladle.Shard(rank, 2))
        for rank in (0, 1)
    ]
    first, second = (list(loader.batches()) for loader in loaders)
    assert len(first) == len(second) == 2
    assert first[0].mask.tolist() == [False] and first[0].weight == 0
    assert first[0].data.tolist() == first[0].ids.tolist() and first[0].ids[0] not in (0, 2)


@every_worker
def test_a_fixed_shape_is_kept(workers):
    options = {"last": "pad", "on_error": "skip", "batch_transform": lambda data, rng: data + 0}
    with Loader(failing(1, 4, samples=6), 4, workers=workers, **options) as loader:
        batches = list(loader.batches())
    assert [batch.data.tolist() for batch in batches] == [[0, 0, 2, 3], [5, 5, 5, 5]]
    assert [batch.mask.tolist() for batch in batches] == [[1, 0, 1, 1], [0, 1, 0, 0]]
    assert [micro.weight for micro in batches[0].microbatches(2)] == [0.25, 0.5]


@every_worker
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_dead_mount_is_not_skipped(on_error, workers):
    with (
        Loader(failing(*range(100)), 10, on_error=on_error, workers=workers) as loader,
        pytest.raises(ladle.SampleError, match="No other sample could be read either"),
    ):
        loader.peek()


def test_the_cap_counts_each_sample_once():
    loader = Loader(failing(7, 42), 10, on_error="skip", max_errors=2)
    assert [len(flat(loader)) for _ in range(3)] == [98] * 3
    loader = Loader(failing(7, 42, 55), 10, on_error="skip", max_errors=2)
    with pytest.raises(ladle.SampleError, match=r"Over 2 samples have failed.*Sample 55"):
        list(loader)
    assert loader.state_dict()["place"]["step"] == 5


@pytest.mark.filterwarnings("ignore:Worker .* takes over")
def test_a_sample_that_kills_its_worker_is_skipped():
    source = Calls(20, lambda index: os._exit(1) if index == 13 else index)
    with Loader(source, 5, on_error="skip", workers=1) as loader:
        assert flat(loader) == [index for index in range(20) if index != 13]
        assert loader.stats.skipped == [13]


@every_worker
def test_augment_fails_under_echo(workers):
    def augment(sample, rng):
        return 1 / 0 if sample == 3 else sample + 0.5

    options = {"echo": ladle.Echo(2, buffer=16), "augment": augment, "on_error": "replace"}
    with Loader(np.arange(40), 4, workers=workers, **options) as loader:
        batches = list(loader.batches())
    assert all((batch.data == batch.ids + 0.5).all() and len(batch) == 4 for batch in batches)
    assert loader.stats.skipped == [3]


@every_worker
def test_failed_draws_are_drawn_again(workers):
    draws = ladle.Draws(6, failing(*range(0, 40, 4), samples=40), replace=False)
    with Loader(range(20), 5, draws=draws, on_error="skip", workers=workers) as loader:
        ids = np.concatenate([draws for _, draws in loader])
    assert (ids % 4).all() and all(len(set(row)) == 6 for row in ids)
    resumed = Loader(range(20), 20, draws=draws, on_error="skip")
    assert (resumed.peek()[1] == ids).all()
