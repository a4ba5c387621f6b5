"""Orders that decide whole batches. The laws they share are in laws/."""

import math
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Calls, every_worker, flat, ids_of

import ladle
from ladle import (
    Buckets,
    ClassBalanced,
    Lanes,
    Loader,
    Passes,
    Runs,
    Shard,
    ShuffleBatches,
    Steps,
    Tokens,
)

series_lengths = st.lists(st.integers(1, 30), min_size=1, max_size=6)


def series(lengths):
    """Windows of one point, so that a sample is a point, and its value the number of its series."""
    return ladle.Windows([np.full(length, number) for number, length in enumerate(lengths)], 1)


def consecutive(ids):
    return ids == list(range(ids[0], ids[0] + len(ids)))


def test_shuffled_batches_are_the_plain_ones():
    loader = Loader(range(103), 10, order=ShuffleBatches())
    first, second = ids_of(loader), ids_of(loader)
    assert sorted(first) == sorted(second) == ids_of(Loader(range(103), 10))
    assert sorted(first) != first != second


@pytest.mark.parametrize(
    "make",
    [
        ShuffleBatches,
        Runs,
        lambda **options: Runs("all", **options),
        lambda **options: Lanes([5] * 12, shuffle=True, **options),
        lambda **options: Buckets(np.arange(60) % 4, **options),
        lambda **options: ClassBalanced(np.arange(60) % 4, per_class=2, **options),
    ],
)
def test_reshuffle(make):
    held, fresh = (Loader(range(60), 4, order=make(reshuffle=again)) for again in (False, True))
    assert ids_of(held) == ids_of(held) == ids_of(fresh) != ids_of(fresh)


@given(series_lengths, st.integers(1, 9), st.integers(0, 99))
def test_tiled_runs_cover_each_series_without_crossing(lengths, size, seed):
    loader = Loader(series(lengths), size, order=Runs(), seed=seed)
    for _ in range(2):
        steps, batches = len(loader), list(loader.batches())
        assert steps == len(batches)
        assert sorted(flat(batch.ids for batch in batches)) == list(range(sum(lengths)))
        assert all(consecutive(batch.ids.tolist()) and not np.ptp(batch.data) for batch in batches)
        assert sum(len(batch) < size for batch in batches) <= 2 * len(lengths)


def test_tiled_runs_move_their_cuts():
    loader = Loader(range(100), 10, order=Runs(), last="drop")
    passes = [ids_of(loader) for _ in range(100)]
    assert {len(batch) for batch in flat(passes)} == {10}
    assert {batch[0] for batch in flat(passes)} == set(range(91))
    assert all(len(set(flat(batches))) == 10 * len(batches) >= 90 for batches in passes)


@given(series_lengths, st.integers(1, 9))
def test_all_runs_visit_each_start_once(lengths, size):
    loader = Loader(series(lengths), size, order=Runs("all"))
    bounds = pairwise(np.cumsum([0, *lengths]).tolist())
    expected = [
        list(range(start, min(start + size, stop)))
        for first, stop in bounds
        for start in range(first, max(stop - size, first) + 1)
    ]
    assert len(loader) == len(expected)
    assert sorted(ids_of(loader)) == expected


@every_worker
@pytest.mark.parametrize(("samples", "before", "after"), [(50, 4, 9), (50, 9, 4), (5000, 900, 300)])
def test_all_runs_resize_at_once(samples, before, after, workers):
    with Loader(np.arange(samples), before, order=Runs("all"), workers=workers) as loader:
        loop = iter(loader)
        early = [next(loop).tolist() for _ in range(10)]
        loader.batch_size = after
        steps, late = len(loader), [batch[[0, -1]].tolist() for batch in loop]
    assert steps == 10 + len(late)
    # The starts keep their order at every size.
    turns = [ids[0] for ids in ids_of(Loader(range(samples), 1, order=Runs("all")))]
    rest = turns[turns.index(early[-1][0]) + 1 :]
    assert late == [[start, start + after - 1] for start in rest if start + after <= samples]


@pytest.mark.parametrize("order", [ShuffleBatches(), Runs(), Runs("all"), Lanes()], ids=repr)
def test_a_billion_samples_need_no_table(order):
    tracemalloc.start()
    loader = Loader(Calls(10**9), 128, order=order)
    ids, steps = flat(ids_of(loader, 100)), len(loader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(ids) > 12_500 and steps >= 10**9 // 128 and peak < 5e6


def test_rnn_state():
    chunks = ["A0", "A1", "A2", "B0", "C0", "C1"]
    batches = list(Loader(chunks, 2, order=Lanes([3, 1, 2])).batches())
    assert [batch.data for batch in batches] == [["A0", "B0"], ["A1", "C0"], ["A2", "C1"]]
    assert [batch.resets.tolist() for batch in batches] == [[1, 1], [0, 1], [0, 0]]
    windows = ladle.Windows([np.arange(6), np.arange(2), np.arange(4)], 2, shift=2)
    assert ids_of(Loader(windows, 2, order=Lanes())) == [batch.ids.tolist() for batch in batches]


def test_series_stay_apart_in_columns_and_in_a_concat():
    source = (ladle.Concat([series([3, 2]), np.zeros((4, 1), int)]), np.arange(9))
    assert sorted(ids_of(Loader(source, 9, order=Runs()))) == [[0, 1, 2], [3, 4], [5, 6, 7, 8]]


def test_lanes_of_one_long_series():
    batches = list(Loader(range(11), 3, order=Lanes()).batches())
    assert [batch.ids[batch.mask].tolist() for batch in batches] == [
        [0, 4, 8],
        [1, 5, 9],
        [2, 6, 10],
        [3, 7],
    ]
    assert batches[-1].loss_weights.tolist() == [0.5, 0.5, 0]
    assert len(Loader(range(11), 3, order=Lanes(), last="drop")) == 3
    with pytest.warns(UserWarning, match="1 padding row"):
        list(Loader(np.arange(11), 3, order=Lanes()))


@given(series_lengths, st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_each_row_continues_the_last_unless_reset(lengths, lanes, ranks, shuffle):
    seen, starts = [], []
    for rank in range(ranks):
        order, shard = Lanes(shuffle=shuffle), Shard(rank, ranks)
        batches = list(Loader(series(lengths), lanes, order=order, shard=shard).batches())
        assert batches[0].resets.all() and {len(batch) for batch in batches} == {lanes}
        for last, batch in pairwise(batches):
            goes_on = ~batch.resets
            assert (batch.mask & last.mask)[goes_on].all()
            assert (batch.ids == last.ids + 1)[goes_on].all()
            assert (batch.data == last.data)[goes_on].all()
        seen += flat(batch.ids[batch.mask] for batch in batches)
        starts += flat(batch.ids[batch.mask & batch.resets] for batch in batches)
    assert sorted(seen) == list(range(sum(lengths)))
    assert len(starts) == max(len(lengths), min(lanes * ranks, sum(lengths)))


def test_micro_batches_cut_resets():
    batch = list(Loader(range(9), 3, order=Lanes([1, 3, 1, 4])).batches())[1]
    micros = list(batch.microbatches(2))
    assert [micro.resets.tolist() for micro in micros] == [[True, False], [True]]
    assert [micro.mask.tolist() for micro in micros] == [[True, True], [False]]
    assert next(Loader(range(9), 3).batches()).resets is None


def test_token_budget():
    lengths = [2] * 8 + [8] * 4
    tokens = [[7] * length for length in lengths]
    loader = Loader(tokens, Tokens(16), order=Buckets(lengths), collate=ladle.Pad())
    assert len(loader) == 3 and loader.batch_size == Tokens(16)
    assert sorted(map(len, loader.batches())) == [2, 2, 8]
    with pytest.raises(ValueError, match="Sample 12 has a length of 17, and a batch holds 16"):
        Loader(range(13), Tokens(16), order=Buckets([*lengths, 17]))


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=80),
    st.integers(20, 60),
    st.none() | st.integers(1, 30),
    st.integers(1, 3),
)
def test_no_batch_exceeds_its_tokens_and_len_tells_the_truth(lengths, budget, pool, ranks):
    order, seen = Buckets(lengths, pool=pool), []
    for rank in range(ranks):
        loader = Loader(np.array(lengths), Tokens(budget), order=order, shard=Shard(rank, ranks))
        total, first = loader.total_steps(2), len(loader)
        assert first == len(list(loader.batches()))
        batches = list(loader.batches())
        assert total == first + len(batches)
        assert all(len(batch) * batch.data.max() <= budget for batch in batches)
        seen += flat(batch.ids[batch.mask] for batch in batches)
    assert sorted(seen) == list(range(len(lengths)))


def test_buckets_save_padding_and_vary():
    lengths = np.random.default_rng(0).integers(1, 200, 3000)

    def waste(**options):
        batches = Loader(lengths, 16, **options)
        return sum(len(batch) * batch.max() for batch in batches) / lengths.sum() - 1

    assert waste(order=Buckets(lengths)) < 0.01 < waste(order=Buckets(lengths, pool=320)) < 0.1
    assert waste(shuffle=True) > 0.8
    loader = Loader(lengths, 16, order=Buckets(lengths))
    first, second = (set(map(frozenset, ids_of(loader))) for _ in range(2))
    assert len(first & second) < len(first) / 4


@pytest.mark.parametrize("pool", [None, 8])
def test_buckets_drop_other_samples_each_pass(pool):
    loader = Loader(range(23), 4, order=Buckets(range(23), pool=pool), last="drop")
    passes = [flat(ids_of(loader)) for _ in range(8)]
    assert {len(set(ids)) for ids in passes} == {20}
    assert len(set(flat(passes))) == 23


@given(st.lists(st.integers(1, 25), min_size=2, max_size=9), st.integers(1, 4), st.data())
def test_class_balance(sizes, per_class, data):
    labels = np.repeat(list("abcdefghi"[: len(sizes)]), sizes)
    classes = data.draw(st.integers(1, len(sizes)))
    order = ClassBalanced(labels, per_class=per_class)
    batches = ids_of(Loader(labels, classes * per_class, order=order))
    assert len(batches) == math.ceil(len(labels) / classes / per_class)
    for ids in batches:
        assert list(Counter(labels[ids]).values()) == [per_class] * classes
        for own in np.reshape(ids, (classes, per_class)):
            assert len(set(own)) == min(per_class, (labels == labels[own[0]]).sum())
    shown = Counter(labels[flat(batches)])
    assert np.ptp([shown[label] for label in set(labels)]) <= per_class
    for label, size in Counter(labels).items():
        distinct = len({index for index in flat(batches) if labels[index] == label})
        assert distinct >= min(shown[label], size - size % per_class)


@every_worker
def test_a_size_changes_between_passes_only(workers):
    with Loader(np.arange(40), 4, order=ShuffleBatches(), workers=workers) as loader:
        for step, _ in enumerate(loader):
            loader.batch_size = 4
            if step < 9:
                with pytest.raises(ValueError, match=r"batches of 4 rows.*of 8 rows in mid-pass"):
                    loader.batch_size = 8
        loader.peek()
        loader.batch_size = 8
        assert sorted(batch.tolist() for batch in loader) == np.arange(40).reshape(5, 8).tolist()
        for _ in loader:
            break
        loader.batch_size = 10
        assert loader.epoch == 3
        assert sorted(batch.tolist() for batch in loader) == np.arange(40).reshape(4, 10).tolist()


@every_worker
def test_a_schedule_is_read_as_each_pass_begins(workers):
    options = {"order": ShuffleBatches(), "epoch_length": Passes(3), "workers": workers}
    with Loader(np.arange(12), ladle.Ramp(2, 4, samples=24), **options) as loader:
        assert len(loader) == 13
        batches = [batch.tolist() for batch in loader]
    assert list(map(len, batches)) == [2] * 6 + [3] * 4 + [4] * 3
    assert all(consecutive(ids) and ids[0] % len(ids) == 0 for ids in batches)


@pytest.mark.parametrize("last", ["keep", "drop"])
@pytest.mark.parametrize("length", [Passes(1), Passes(0.3), Passes(2.5), Steps(7)], ids=repr)
@pytest.mark.parametrize("order", [Runs(), Runs("all"), Lanes([40, 9, 30, 21])], ids=repr)
def test_counting_and_jumping_agree_with_running(order, length, last):
    def make():
        size = ladle.Ramp(2, 5, samples=400)
        options = {"order": order, "epoch_length": length, "last": last, "shard": Shard(1, 2)}
        return Loader(range(100), size, **options)

    loader, epochs = make(), []
    for epoch in range(5):
        steps, jumped = len(loader), make()
        jumped.set_epoch(epoch)
        assert jumped.state_dict() == loader.state_dict()
        epochs.append(ids_of(loader))
        assert steps == len(epochs[-1])
    assert make().total_steps(5) == sum(map(len, epochs))
    loader.set_epoch(3)
    ids_of(loader, 2)
    loader.set_epoch(3)
    assert ids_of(loader) == epochs[3]


def test_resuming_under_other_ranks():
    def make(order, ranks, rank=0, **size):
        return Loader(range(96), order=order, shard=Shard(rank, ranks), **size)

    def resumed(order, **size):
        first = make(order, 4, **size)
        ids_of(first, 2)
        loaders = [make(order, 3, rank, **size) for rank in range(3)]
        for loader in loaders:
            loader.load_state_dict(first.state_dict())
        return flat(flat(zip(*map(ids_of, loaders), strict=True)))

    whole = flat(ids_of(make(ShuffleBatches(), 1, batch_size=3)))
    assert resumed(ShuffleBatches(), batch_size=3) == whole[24:]
    whole = flat(ids_of(make(Lanes(), 1, batch_size=12)))
    assert resumed(Lanes(), global_batch_size=12) == whole[24:]
    with pytest.raises(ladle.StateError, match="build the loader with a batch_size"):
        resumed(ShuffleBatches(), global_batch_size=12)
    with pytest.raises(ladle.StateError, match="build the loader with a global_batch_size"):
        resumed(Lanes(), batch_size=3)


def test_groups_are_checked_against_the_ranks_to_come(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    order = ClassBalanced(np.arange(64) % 2, per_class=2)
    assert len(Loader(range(64), global_batch_size=16, order=order).peek()) == 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Loader(range(9), 3, order=Runs(), echo=ladle.Echo(2)), "Echo cannot follow Runs"),
        (lambda: Loader(range(9), Tokens(9)), "Pass order=Buckets"),
        (lambda: Loader(range(9), Tokens(9), order=Runs()), "Pass order=Buckets"),
        (
            lambda: Loader(range(2), Tokens(9), order=Buckets([1, 2]), last="pad"),
            "no count of rows",
        ),
        (lambda: Loader(range(9), 3, order=Buckets([1, 2])), "for 2 samples, and the source has 9"),
        (lambda: Loader(range(9), 3, order=Lanes([4, 4])), "add up to 8"),
        (lambda: Loader(range(9), 10, order=Runs(), last="drop"), "would have no step"),
        (lambda: Loader(range(9), 3, order=Lanes(), epoch_length=Passes(0.25)), "have no step"),
        (lambda: Loader(range(9), 3, order=Lanes(), on_error="replace"), "would not fit"),
        (lambda: Loader(range(9), None, global_batch_size=5, order=Runs(), shard=Shard(0, 2)), "5"),
        (lambda: Loader(range(4), 3, order=ClassBalanced([0, 0, 1, 1], per_class=2)), "multiple"),
        (lambda: Loader(range(4), 6, order=ClassBalanced([0, 0, 1, 1], per_class=2)), "up to 4"),
        (lambda: Runs("some"), "'tiled', 'all'"),
        (lambda: Buckets([3, -1]), r"lengths\[1\] is -1"),
        (lambda: Buckets([[1, 2]]), r"shape \(1, 2\)"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
