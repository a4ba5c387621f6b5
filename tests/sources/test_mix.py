"""Mix. The laws that it shares with the orders are in laws/."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import every_worker, flat, ids_of

import ladle
from ladle import Loader, Mix, Shard, Steps


def numbered(*sizes):
    """Sources whose samples are the number of the source."""
    return [np.full(size, number) for number, size in enumerate(sizes)]


@pytest.mark.parametrize(("length", "epoch"), [(None, Steps(20)), (200, ladle.Passes(1))])
def test_a_mixture_is_not_drawn_once(length, epoch):
    mix = Mix([range(1000), range(1000, 1100)], [0.5, 0.5], length=length)
    loader = Loader(mix, 10, shuffle=True, epoch_length=epoch)
    epochs = [flat(ids_of(loader)) for _ in range(10)]
    small = [[index for index in ids if index >= 1000] for ids in epochs]
    assert all(sorted(ids) == list(range(1000, 1100)) for ids in small) and small[0] != small[1]
    assert sorted(index for index in flat(epochs) if index < 1000) == list(range(1000))


@pytest.mark.parametrize("memory", [10, 1000])
def test_replay_share(memory):
    mix = Mix(numbered(40, memory), length=80)
    batches = list(Loader(mix, 8, shuffle=True).batches())
    assert [batch.data.sum() for batch in batches] == [4] * 10
    assert sorted(flat(batch.ids[batch.data == 0] for batch in batches)) == list(range(40))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any), st.integers(0, 99))
def test_shares_are_exact(weights, seed):
    period = sum(weights)
    mix = Mix(numbered(*[3] * len(weights)), np.array(weights) / period, length=5 * period)
    sources = Loader(mix, 5 * period, seed=seed).peek()
    so_far = np.cumsum(sources[:, None] == np.arange(len(weights)), axis=0)
    assert (so_far[period - 1 :: period] == np.outer(range(1, 6), weights)).all()
    due = np.outer(range(1, 5 * period + 1), weights) / period
    assert np.abs(so_far - due).max() < max(1, np.ceil(np.log2(len(weights))))


def test_awkward_weights():
    weights = np.array([np.pi, np.e, 2**0.5, 1e-9])
    mix = Mix(numbered(5, 5, 5, 5), weights, length=100_000)
    found = np.bincount(Loader(mix, 100_000).peek(), minlength=4)
    assert found == pytest.approx(weights / weights.sum() * 100_000, abs=2)
    assert mix.weights[3] > 0


def test_each_rank_sees_each_source():
    for rank in (0, 1):
        loader = Loader(Mix(numbered(500, 500)), 500, shard=Shard(rank, 2))
        assert 0.4 < loader.peek().mean() < 0.6


@every_worker
def test_new_weights_hold_for_the_next_batch_and_lose_nothing(workers):
    mix, batches = Mix([np.arange(5000), np.arange(5000, 5030)], [1, 0], length=6000), []
    with Loader(mix, 12, shuffle=True, workers=workers, epoch_length=ladle.Passes(2)) as loader:
        for step, batch in enumerate(loader):
            batches.append(batch)
            mix.weights = [(3, 1), (0, 1), (1, 0)][step // 40 % 3]
            assert step % 7 or (loader.peek() >= 5000).sum() == 12 * mix.weights[1]
    expected = [0] + [(3, 12, 0)[step // 40 % 3] for step in range(999)]
    assert [(batch >= 5000).sum() for batch in batches] == expected
    sources, own = mix.locate(np.concatenate(batches))
    assert sorted(own[sources == 0][:5000]) == list(range(5000))
    assert np.ptp(np.bincount(own[sources == 1])) <= 1


def test_the_state_holds_the_weights():
    first, second = (Mix(numbered(50, 9)) for _ in range(2))
    loader = Loader(first, 4, shuffle=True, on_break="continue")
    ids_of(loader, 3)
    first.weights = [1, 3]
    resumed, copied = Loader(second, 4, shuffle=True), pickle.loads(pickle.dumps(loader))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert second.weights == (0.25, 0.75)
    assert ids_of(resumed) == ids_of(copied) == ids_of(loader)
    with pytest.raises(ladle.StateError, match="gives other ids"):
        Loader(Mix(numbered(50, 9)), 4).load_state_dict(loader.state_dict())


@every_worker
def test_under_echo_new_weights_wait_for_the_next_pass(workers):
    def build():
        mix = Mix([np.arange(1000), np.arange(1000, 2000)], length=120)
        return mix, Loader(mix, 4, shuffle=True, echo=ladle.Echo(2, buffer=16), workers=workers)

    (mix, loader), (_, resumed), epochs = build(), build(), [[], []]
    with loader, resumed:
        for ids in epochs:
            for batch in loader:
                ids += batch.tolist()
                mix.weights = [1, 5]
                if len(flat(epochs)) == 100:
                    resumed.load_state_dict(loader.state_dict())
        assert flat(ids_of(resumed) + ids_of(resumed)) == flat(epochs)[100:]
    assert [sum(index >= 1000 for index in ids) for ids in epochs] == [120, 200]
    assert set(Counter(flat(epochs)).values()) == {2}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mix(np.ones(3)), "takes a list of sources"),
        (lambda: Mix([range(3), []]), r"sources\[1\] is empty"),
        (lambda: Mix([range(3)], [1, 2]), "one number for each of the 1 sources"),
        (lambda: Mix([range(3)], [0]), "All the weights are 0"),
        (lambda: Mix([range(3), range(3)], [1, -1]), r"weights\[1\] is -1"),
        (lambda: Loader(Mix([range(3)]), 1, order=ladle.Runs()), "has its own order"),
        (lambda: ladle.Concat([Mix([range(3)])]), "is a Mix"),
        (lambda: Mix([range(3)]).locate([3]), "from 0 to 2"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        build()
