import itertools
import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN, flat, ids_of

import ladle
from ladle.orders import permutation
from ladle.orders.protocol import PassInfo

SAVED = json.loads((GOLDEN / "orders.json").read_text())


def shuffled(samples, seed=0, index=0, positions=None):
    positions = np.arange(samples) if positions is None else np.array(positions, np.int64)
    return ladle.Shuffle().ids(positions, PassInfo(samples, seed, index))


def assert_uniform(counts):
    """Pearson's statistic must lie within five standard deviations of its mean."""
    counts = np.ravel(counts)
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - (counts.size - 1)) < 5 * np.sqrt(2 * (counts.size - 1))


@given(st.integers(1, 40) | st.integers(4090, 70_000), st.integers(0, 2**64 - 1))
def test_shuffle_is_a_permutation(samples, seed):
    assert (np.sort(shuffled(samples, seed)) == np.arange(samples)).all()


@given(st.integers(13, 62), st.integers(-3, 0) | st.integers(-4000, 0), st.integers(0, 99))
def test_large_shuffles_stay_distinct_and_in_range(bits, offset, seed):
    samples = 2**bits + offset
    positions = [*range(1000), *range(samples - 1000, samples)]
    ids = shuffled(samples, seed, positions=positions)
    assert len(set(ids.tolist())) == 2000
    assert 0 <= ids.min() < samples / 10 < samples * 0.9 < ids.max() < samples
    assert shuffled(samples, seed, positions=positions[-1:])[0] == ids[-1]


@pytest.mark.parametrize("samples", [2, 3, 4, 5])
def test_every_small_permutation_is_equally_likely(samples):
    counts = Counter(tuple(shuffled(samples, seed)) for seed in range(6000))
    assert_uniform([counts[order] for order in itertools.permutations(range(samples))])


@pytest.mark.parametrize("samples", [4097, 8192, 60_000, 10**9, 2**62])
@pytest.mark.parametrize("gap", [1, 64, 2048])
def test_two_positions_are_independent_over_seeds(samples, gap):
    pairs = np.array([shuffled(samples, seed, positions=[0, gap]) for seed in range(1500)])
    for cells in (pairs // -(-samples // 8), pairs % 8):
        assert_uniform(np.bincount(cells[:, 0] * 8 + cells[:, 1], minlength=64))


@pytest.mark.parametrize("samples", [4096, 4097, 60_000, 2**20])
def test_neighbouring_positions_seeds_and_passes_are_unrelated(samples):
    orders = [shuffled(samples, *at) for at in [(7, 3), (8, 3), (7, 4), (8, 2), (3, 7)]]
    orders += [np.roll(orders[0], 1), np.roll(orders[0], 256), np.arange(samples)]
    for other in orders[1:]:
        assert (orders[0] == other).sum() < 10
        cells = orders[0] * 16 // samples * 16 + other * 16 // samples
        assert_uniform(np.bincount(cells, minlength=256))
        assert_uniform(np.bincount(orders[0] % 16 * 16 + other % 16, minlength=256))


@pytest.mark.parametrize("case", SAVED["shuffle"], ids=lambda case: str(case["samples"]))
def test_stable_order(case):
    loader = ladle.Loader(range(case["samples"]), 8, shuffle=True, seed=case["seed"])
    loader.set_epoch(case["pass"])
    assert loader.peek().tolist() == case["ids"]


def test_stable_split():
    labels = np.arange(12) % 3
    for name, options in [
        ("plain", {}),
        ("stratify", {"stratify": labels}),
        ("groups", {"groups": labels}),
    ]:
        parts = ladle.split(range(12), [0.7, 0.3], seed=1, **options)
        assert [part.ids.tolist() for part in parts] == SAVED["split"][name]


def test_a_billion_samples_need_no_index_list():
    tracemalloc.start()
    try:
        loader = ladle.Loader(range(10**9), 1000, shuffle=True)
        ids = np.concatenate(list(itertools.islice(loader, 100)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(np.unique(ids)) == 10**5
    assert peak < 5e6


def test_the_largest_source_runs_across_the_end_of_a_pass():
    loader = ladle.Loader(range(2**62), 2**61 - 1, epoch_length=ladle.Steps(2))
    loader.set_epoch(1)
    loader.batch_size = 4
    assert ids_of(loader) == [[2**62 - 2, 2**62 - 1, 0, 1], [2, 3, 4, 5]]


def test_reshuffle_false_repeats_one_pass():
    loader = ladle.Loader(range(50), 50, order=ladle.Shuffle(reshuffle=False))
    assert ids_of(loader) == ids_of(loader) != [list(range(50))]


class Shrinking:
    """Passes that differ in length, and in which an id repeats."""

    def length(self, this_pass):
        return max(8 - 2 * this_pass.index, 3)

    def ids(self, positions, this_pass):
        return positions % this_pass.samples


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
def test_an_order_may_set_the_length_of_each_pass(workers):
    passes = [[0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 2, 3, 4, 0], [0, 1, 2, 3], [0, 1, 2]]
    loader = ladle.Loader(range(5), 3, order=Shrinking(), workers=workers)
    assert loader.total_steps(4) == 3 + 2 + 2 + 1
    assert [flat(ids_of(loader)) for _ in passes] == passes

    def halves():
        length = ladle.Passes(1.5)
        return ladle.Loader(range(5), 3, order=Shrinking(), epoch_length=length, workers=workers)

    first, second = halves(), halves()
    before = flat(ids_of(first) + ids_of(first, 1))
    second.load_state_dict(first.state_dict())
    assert before + flat(ids_of(second)) == flat(passes[:3])


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (lambda positions: positions + 1, "the id 10. Return ids from 0 to 9"),
        (lambda positions: positions - 1, "the id -1"),
        (lambda positions: positions / 1, "float64"),
        (lambda positions: positions[1:], r"shape \(9,\) for 10 positions"),
    ],
)
def test_a_faulty_order_is_named(ids, message):
    class Faulty:
        def ids(self, positions, this_pass):
            return ids(positions)

    with pytest.raises(ValueError, match=f"Faulty.ids .*{message}"):
        ladle.Loader(np.arange(10), 2, order=Faulty()).peek()


@pytest.mark.parametrize("samples", [1, 5000, 300_001])
@pytest.mark.parametrize("distinct", [1, 500, 2**16])
def test_counting_out_in_strips_is_a_stable_sort_of_a_shuffle(samples, distinct):
    values = np.random.default_rng(0).integers(0, distinct, samples)
    mixed = permutation.shuffled(samples, 7)
    expected = mixed[np.argsort(values[mixed], kind="stable")]
    assert np.array_equal(permutation.sorted_at_random(values, 7), expected)
