"""Unequal shares, set by hand."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN, Calls, Log, as_version_1, every_worker, flat, ids_of

import ladle
from ladle import Loader, Shard
from ladle.plan.shares import Shares, apportion

SAVED = GOLDEN / "state-v1-shares.json"


def ranks_of(shares, source=range(100), **options):
    options = {"global_batch_size": 8, "shuffle": True} | options
    loaders = [Loader(source, shard=Shard(r, len(shares)), **options) for r in range(len(shares))]
    for loader in loaders:
        loader.shares = shares
    return loaders


def test_six_and_two_rows_weigh_one_and_a_half_and_a_half():
    loaders = ranks_of([3, 1])
    assert [loader.shares for loader in loaders] == [(6, 2)] * 2
    batches = [next(loader.batches()) for loader in loaders]
    assert [(len(batch), batch.weight) for batch in batches] == [(6, 1.5), (2, 0.5)]
    assert "rank 1 of 2 with 2 rows" in repr(loaders[1])


@given(
    st.lists(st.floats(0.001, 1000), min_size=2, max_size=5),
    st.integers(5, 40),
    st.integers(1, 60),
    st.sampled_from(["keep", "pad"]),
    st.sampled_from([ladle.Passes(1), ladle.Passes(3), ladle.Steps(4)]),
)
def test_the_global_batches_are_those_of_one_process(shares, size, samples, last, epoch_length):
    options = {"global_batch_size": size, "epoch_length": epoch_length}
    loaders = ranks_of(shares, range(samples), last=last, **options)
    alone, full = Loader(range(samples), shuffle=True, **options), loaders[0].shares
    assert sum(full) == size and min(full) >= 1
    for _ in range(2):
        for whole, *parts in zip(*(one.batches() for one in [alone, *loaders]), strict=True):
            assert flat(part.ids[part.mask] for part in parts) == whole.ids.tolist()
            assert sum(part.weight for part in parts) == pytest.approx(len(shares))
            if last == "pad" or len(whole) == size:
                assert tuple(map(len, parts)) == full
            if len(whole) >= len(shares):
                assert all(part.mask.any() for part in parts)


@given(st.data(), st.integers(1, 8))
def test_no_other_split_within_the_bounds_is_more_level(data, ranks):
    def numbers(strategy):
        return np.array(data.draw(st.lists(strategy, min_size=ranks, max_size=ranks)), float)

    speeds, handicaps = numbers(st.floats(0.01, 100)), numbers(st.floats(0, 50))
    least = numbers(st.integers(0, 9))
    most = least + numbers(st.integers(0, 40))
    rows = data.draw(st.integers(int(least.sum()), int(most.sum())))
    parts = apportion(rows, speeds, handicaps, least, most)
    assert parts.sum() == rows and (least <= parts).all() and (parts <= most).all()
    lowered = ((parts - 1 + handicaps) / speeds)[parts > least]
    raised = ((parts + 1 + handicaps) / speeds)[parts < most]
    assert lowered.max(initial=0) <= raised.min(initial=np.inf) * (1 + 1e-9)


def test_shares_follow_a_resize_and_can_be_made_equal_again():
    loader = ranks_of([0.75, 0.25])[0]
    loader.batch_size = 10
    assert (loader.shares, loader.batch_size, len(loader.peek())) == ((15, 5), 10, 15)
    loader.shares = None
    assert loader.shares == (10, 10) and loader.state_dict()["shares"] is None


@pytest.mark.parametrize("order", [None, ladle.Lanes()])
def test_equal_shares_tell_who_gets_the_odd_row(order):
    loaders = [
        Loader(np.arange(60), global_batch_size=5, order=order, shard=Shard(rank, 3))
        for rank in range(3)
    ]
    loops = list(map(iter, loaders))
    for _ in range(4):
        assert loaders[0].shares == tuple(len(next(loop)) for loop in loops)


@every_worker
@pytest.mark.parametrize("stream", [False, True])
def test_changing_shares_while_workers_read_ahead(workers, stream):
    source = ladle.Stream(lambda: iter(range(300)), shuffle_buffer=20) if stream else Calls(300)
    options = {"global_batch_size": 12, "augment": lambda index, rng: index + rng.random()}
    alone = Loader(source, **options)
    loaders = [Loader(source, shard=Shard(r, 2), workers=workers, **options) for r in range(2)]
    for step, (whole, *parts) in enumerate(zip(alone, *loaders, strict=True)):
        assert sorted(flat(parts)) == sorted(whole)
        for loader in loaders:
            loader.shares = [None, (5, 1), (5, 1), (2, 1), (1, 9)][step % 5]
        for loader in [alone, *loaders]:
            loader.global_batch_size = 12 if step % 7 < 4 else 7
    for loader in loaders:
        loader.close()


def test_steady_shares_read_nothing_twice_and_nothing_of_another_rank(tmp_path):
    log = Log(tmp_path / "reads")
    with ranks_of([3, 1], Calls(200, log), workers=ladle.Threads(2), shuffle=False)[1] as loader:
        delivered = flat(loader)
    assert len(delivered) == 50 and set(log.numbers()) == set(delivered)
    # The next epoch may have been begun.
    assert len(log.numbers()) <= 2 * 50 and log.numbers().count(delivered[-1]) == 1


def test_the_state_holds_the_shares_and_other_ranks_begin_equal(monkeypatch):
    loader = ranks_of([3, 1])[1]
    next(loop := iter(loader))
    state = json.loads(SAVED.read_text())
    assert as_version_1(now := loader.state_dict()) | {"checksum": now["checksum"]} == state
    rest = [batch.tolist() for batch in loop]
    for ranks, shares in [(2, (6, 2)), (4, (2, 2, 2, 2)), (1, (8,))]:
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setenv("RANK", str(ranks - 1))
        for shard in ("auto", Shard(ranks - 1, ranks)):
            resumed = Loader(range(100), global_batch_size=8, shuffle=True, shard=shard)
            resumed.load_state_dict(state)
            assert resumed.copy().shares == shares
            assert (ids_of(resumed) == rest) == bool(resumed.state_dict()["shares"]) == (ranks == 2)
    with pytest.raises(ladle.StateError, match="damaged: shares is"):
        loader.load_state_dict(state | {"shares": [1, -1]})


@pytest.mark.parametrize(
    ("shares", "error", "message"),
    [
        ([1, 2, 3], ValueError, "3 shares for 2 rank"),
        ([1, 0], ValueError, "above 0"),
        ([1, np.nan], ValueError, "finite"),
        ([], ValueError, "above 0"),
        (3, TypeError, "a number for each rank"),
        (["1", "2"], TypeError, "a number for each rank"),
        ([[1], [1, 2]], TypeError, "a number for each rank"),
    ],
)
def test_bad_shares_are_refused_and_change_nothing(shares, error, message):
    loader = ranks_of([3, 1])[0]
    with pytest.raises(error, match=message):
        loader.shares = shares
    assert loader.shares == (6, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"order": ladle.ShuffleBatches()}, "whole batches"), ({"echo": ladle.Echo(2)}, "Echo keeps")],
)
def test_groups_and_echo_refuse_unequal_shares(options, message):
    loader = Loader(np.arange(400), 4, shard=Shard(0, 2), **options)
    loader.shares = None
    with pytest.raises(ValueError, match=message):
        loader.shares = [3, 1]
    with pytest.raises(ValueError, match=message):
        ladle.RankBalancer(loader)


def test_a_short_step_gives_no_rank_more_than_a_full_one():
    shares = Shares(np.array([6.0, 6.0, 2.0]))
    for size in range(3, 20):
        for count in range(1, size):
            assert (np.diff(shares.cuts(size, count)) <= np.diff(shares.cuts(size))).all()
