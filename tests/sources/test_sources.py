import tracemalloc
from collections import Counter, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BulkCalls, Calls, assert_same, every_worker, flat

import ladle
from ladle import Concat, Loader, split

Pair = namedtuple("Pair", "left right")
GRID = np.arange(6000, dtype=np.int32).reshape(600, 10)


@every_worker
def test_a_batch_has_the_structure_of_its_source(workers):
    x, words = np.arange(12.0).reshape(6, 2), np.array(list("abcdef"))
    objects = np.array([None, "b", 3, None, None, None], object)
    with Loader({"pair": Pair(x, words), "more": (objects,)}, 3, workers=workers) as loader:
        assert_same(loader.peek(), {"pair": Pair(x[:3], words[:3]), "more": (objects[:3],)})
    with Loader((x, list("abcdef")), 3, workers=workers) as loader:
        assert_same(loader.peek(), (x[:3], ["a", "b", "c"]))


@pytest.mark.parametrize("workers", [0, 1])
def test_arrays_of_every_layout(workers):
    columns = (
        GRID[::-1],
        GRID[:, ::3],
        np.asfortranarray(GRID),
        GRID.astype(">i4"),
        GRID.astype("datetime64[s]"),
        GRID.view([("a", "i4"), ("b", "i4")]),
        np.broadcast_to(GRID[0], GRID.shape),
        np.lib.stride_tricks.sliding_window_view(GRID.ravel()[:604], 5),
        np.zeros((600, 0)),
    )
    with Loader(columns, 250, shuffle=True, workers=workers) as loader:
        for batch in loader.batches():
            assert_same(batch.data, tuple(column[batch.ids] for column in columns))
            assert all(
                column.flags.writeable and column.flags.c_contiguous for column in batch.data
            )


def test_a_strided_array_is_not_copied_whole():
    source = np.zeros((100_000, 64))[:, ::2]
    tracemalloc.start()
    try:
        assert Loader(source, 8).peek().shape == (8, 32)
        assert tracemalloc.get_traced_memory()[1] < source.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", ["r", "r+", "c", "deleted", "replaced"])
def test_views_of_a_memory_map_reach_processes(tmp_path, mode):
    path = tmp_path / "grid.npy"
    np.save(path, GRID)
    mapped = np.load(path, mmap_mode=mode if len(mode) < 3 else "r")
    if mode == "c":
        mapped[100:200] = -1
    if len(mode) > 2:
        path.unlink()
    if mode == "replaced":
        np.save(path, -GRID)
    view = mapped[550:20:-2, 1:]
    with Loader(view, 1000, workers=1) as loader:
        assert_same(loader.peek(), np.array(view))


def test_getitems_is_used():
    calls = []

    class Bulk(Calls):
        def __getitems__(self, indices):
            calls.append(indices)
            return [-index for index in indices]

    assert flat(Loader(Bulk(5), 3)) == [0, -1, -2, -3, -4]
    assert calls == [[0, 1, 2], [3, 4]]
    assert {type(index) for index in flat(calls)} == {int}


def test_getitems_must_return_samples():
    class Columns(Calls):
        def __getitems__(self, indices):
            return {"x": indices}

    with pytest.raises(ladle.SampleError, match="one sample for each id"):
        Loader(Columns(5), 3).peek()


def test_concat():
    joined = Concat(
        [(GRID[:3], np.arange(3)), (GRID[:0], np.arange(0)), (GRID[3:10], np.arange(3, 10))]
    )
    assert len(joined) == 10
    assert_same(joined[3], (GRID[3], np.int64(3)))
    assert [label for _, label in joined] == list(range(10)) and joined[-1][1] == 9
    for batch in Loader(joined, 4, shuffle=True).batches():
        assert_same(batch.data, (GRID[batch.ids], batch.ids))


def test_concat_of_unlike_arrays_loses_nothing():
    mixed = Concat([np.array([1, 2], np.uint8), np.array([0.5]), Concat([BulkCalls(2)])])
    assert Loader(mixed, 5).peek().tolist() == [1, 2, 0.5, 0, 1]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 9), st.integers(1, 6))
def test_split(counts, seed, classes):
    total = sum(counts)
    labels = np.random.default_rng(seed).integers(classes, size=total)
    for options in ({}, {"stratify": labels}):
        parts = split(np.arange(total) * 2, counts, seed=seed, **options)
        assert list(map(len, parts)) == counts
        assert sorted(flat(part.ids for part in parts)) == list(range(total))
        assert all(flat(Loader(part, 7)) == (part.ids * 2).tolist() for part in parts)
    for part in parts:
        share = np.bincount(labels) * len(part) / total
        assert np.abs(np.bincount(labels[part.ids], minlength=len(share)) - share).max() < 2


def test_split_by_fractions():
    assert list(map(len, split(range(10), [0.7, 0.2, 0.1]))) == [7, 2, 1]
    assert list(map(len, split(range(11), [1 / 3] * 3))) == [4, 4, 3]
    first, again, other = (split(range(99), [0.5, 0.5], seed=seed)[0].ids for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() and set(first) != set(other)


def test_a_stratified_split_shares_out_a_rare_label():
    labels = ["rare"] * 5 + ["common"] * 95
    for seed in range(10):
        _, test = split(labels, [0.8, 0.2], stratify=labels, seed=seed)
        assert Counter(test) == {"rare": 1, "common": 19}


@given(st.lists(st.integers(1, 30), min_size=3, max_size=40), st.integers(0, 9))
def test_split_by_group(group_sizes, seed):
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    parts = split(groups, [1 / 3] * 3, groups=groups, seed=seed)
    assert sorted(flat(part.ids for part in parts)) == list(range(len(groups)))
    assert sorted(flat(set(part) for part in parts)) == list(range(len(group_sizes)))
    assert all(
        len(part) and abs(len(part) - len(groups) / 3) <= max(group_sizes) + 1 for part in parts
    )


def test_a_huge_split_stores_no_ids():
    train, test = split(range(10**12), [0.9, 0.1])
    assert (len(train), len(test)) == (9 * 10**11, 10**11)
    assert len({*Loader(train, 500).peek(), *Loader(test, 500).peek()}) == 1000


def test_a_mix_cannot_be_part_of_another_source():
    mix = ladle.Mix([np.arange(3), np.arange(4)])
    with pytest.raises(TypeError, match=r"sources\[0\] is a Mix"):
        ladle.Concat([mix])
