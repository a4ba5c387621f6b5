import json
import math
import random
import secrets
import weakref
from collections import Counter, defaultdict
from itertools import islice
from warnings import catch_warnings, filterwarnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Calls, Log, every_worker, flat, ids_of, steering_kit
from support.effort import examples

import ladle
from ladle import Echo, Loader, Passes, Shard, Steps


def most_held(ids):
    """The most samples that stand between their first use and their last at any time."""
    ends = {index: position for position, index in enumerate(ids)}
    held, most = set(), 0
    for position, index in enumerate(ids):
        held.add(index)
        most = max(most, len(held))
        if ends[index] == position:
            held.remove(index)
    return most


def fresh_per_batch(batches):
    seen, counts = set(), []
    for batch in batches:
        counts.append(len(set(batch) - seen))
        seen.update(batch)
    return counts


@every_worker
def test_many_crops_per_load(workers, tmp_path):
    log, crops = Log(tmp_path / "loads"), defaultdict(list)

    def crop(row, rng):
        row[1] += rng.random()
        return row

    dataset = Calls(20, lambda index: np.array([log(index), 0.0]))
    with Loader(dataset, 1, echo=Echo(4, buffer=5), augment=crop, workers=workers) as loader:
        assert len(loader) == 80
        for ((index, draw),) in loader:
            crops[index].append(draw)
    assert [len(set(draws)) for draws in crops.values()] == [4] * 20
    assert max(flat(crops.values())) < 1
    # Workers go on to the next pass.
    assert workers or sorted(log.numbers()) == list(range(20))


@settings(max_examples=examples(50))
@given(st.integers(1, 400), st.integers(1, 20), st.integers(0, 300), st.integers(100, 900))
def test_a_pass(samples, size, room, hundredths):
    size, factor = min(size, samples), hundredths / 100
    buffer = min(2 * size, samples) + room
    loader = Loader(range(samples), size, shuffle=True, echo=Echo(factor, buffer=buffer))
    steps, batches = len(loader), ids_of(loader)
    uses = Counter(flat(batches))
    assert len(batches) == steps and loader.stats.reads == samples
    assert uses.total() == samples * hundredths // 100
    assert len(uses) == samples and set(uses.values()) <= {math.floor(factor), math.ceil(factor)}
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert most_held(flat(batches)) <= buffer


@pytest.mark.parametrize("factor", [1.5, 4, 8])
def test_loading_is_steady_and_uses_are_spread(factor):
    batches = ids_of(Loader(range(30_000), 128, shuffle=True, echo=Echo(factor, buffer=4096)))
    # The buffer fills at the start of a pass, and empties at its end.
    fresh = np.array(fresh_per_batch(batches)[round(16 * factor) : -round(48 * factor)])
    by_eight = np.convolve(fresh, np.ones(8) / 8, "valid") * factor / 128
    assert 0.6 < by_eight.min() < by_eight.max() < 1.4
    steps = defaultdict(list)
    for step, batch in enumerate(batches):
        for index in batch:
            steps[index].append(step)
    gaps = np.concatenate([np.diff(own) for own in steps.values()])
    assert gaps.min() >= 7 and len(set(gaps.tolist())) >= 4
    assert len({frozenset(batch) for batch in batches[:-200]}) == len(batches) - 200


@pytest.mark.parametrize("length", [Steps(50), Passes(3), Passes(math.inf)])
def test_no_batch_repeats_a_sample_across_the_end_of_a_pass(length):
    for seed in range(10):
        loader = Loader(range(53), 10, shuffle=True, seed=seed, echo=Echo(2.3), epoch_length=length)
        assert all(len(set(batch)) == len(batch) for batch in ids_of(loader, 50))


def small(index):
    return {"x": np.full(3, index), "id": index, "name": str(index)}


SETTINGS = {
    "global_batch_size": lambda number: 6 * (1 + number % 3),
    "echo_factor": lambda number: 1 + number / 10,
}


@settings(max_examples=examples(50))
@given(
    steering_kit.actions(*SETTINGS, most=25, largest=40),
    st.sampled_from([Passes(1), Passes(0.4), Steps(70)]),
    st.sampled_from(["keep", "drop", "pad"]),
    st.sampled_from([Shard(0, 1), Shard(1, 2), Shard(2, 3)]),
)
def test_small_samples_follow_any_steering(actions, length, last, shard):
    """They are kept by column and looked up in bulk, which the laws' wide rows never are."""

    def play(workers):
        options = {"epoch_length": length, "last": last, "shard": shard, "workers": workers}
        echo = Echo(3, buffer=100)
        loader = Loader(Calls(203, small), global_batch_size=6, shuffle=True, echo=echo, **options)
        seen = []
        for taken, peeked in steering_kit.steer(loader, actions, Loader.batches, **SETTINGS):
            for batch in taken:
                assert batch.data["name"] == list(map(str, batch.ids))
                assert (batch.ids == batch.data["x"].T).all()
                seen.append(batch.data["id"].tolist())
            seen += [data["id"].tolist() for data in peeked]
        return seen

    assert play(ladle.Threads(2)) == play(0)


@every_worker
def test_small_samples_are_loaded_once_and_may_stop_being_alike(workers):
    def stamped(index):
        mark = secrets.randbits(50)  # so that a second read would show
        return np.array([index, mark], np.int64 if index < 4000 else np.float64)

    marks = {}
    with (
        Loader(Calls(6000, stamped), 8, echo=Echo(3, buffer=256), workers=workers) as loader,
        catch_warnings(),
    ):
        filterwarnings("ignore", "Two reads")
        for batch in loader.batches():
            loader.batch_size = 8 + batch.step // 100 % 2 * 8
            assert batch.data[:, 0].tolist() == batch.ids.tolist()
            assert batch.data.dtype == (np.int64 if batch.ids.max() < 4000 else np.float64)
            assert all(marks.setdefault(index, mark) == mark for index, mark in batch.data.tolist())
    assert len(marks) == 6000


def test_each_load_goes_to_one_rank():
    loaders = [
        Loader(range(1000), 5, shuffle=True, echo=Echo(3, buffer=200), shard=Shard(rank, 4))
        for rank in range(4)
    ]
    assert sorted(flat(set(flat(ids_of(loader))) for loader in loaders)) == list(range(1000))
    assert [loader.stats.reads for loader in loaders] == [250] * 4


def test_quarter_epochs_keep_a_pass_whole_while_the_factor_changes():
    loader = Loader(range(400), 4, echo=Echo(6, buffer=32), epoch_length=Passes(0.25))
    ids = []
    for factor in (1, 5, 1, 2):
        for step, batch in enumerate(loader):
            ids += batch.tolist()
            if step == 20:
                loader.echo_factor = factor
    assert sorted(set(ids)) == list(range(400)) and loader.stats.reads == 400
    assert loader.state_dict()["place"]["position"] == 0


def test_a_new_factor_holds_for_new_loads():
    loader = Loader(range(1000), 10, echo=Echo(1, buffer=80))
    loop = loader.batches()
    before = [next(loop).ids.tolist() for _ in range(30)]
    loader.echo_factor = 3
    steps = len(loader)
    batches = before + [batch.ids.tolist() for batch in loop]
    uses = Counter(flat(batches))
    assert len(batches) == steps and loader.echo_factor == 3
    assert {uses[index] for index in range(300)} == {1}
    assert {uses[index] for index in range(320, 1000)} == {3}
    assert len(loader) == 300


def test_the_state_stays_small_but_for_its_history_however_often_the_factor_changes():
    loader = Loader(range(5000), 4, echo=Echo(2, buffer=16))
    for step, _ in enumerate(loader):
        loader.echo_factor = 1 + step % 3
        assert len(json.dumps(loader.state_dict() | {"history": []})) < 1500


def test_set_epoch_after_a_change_of_factor_gives_a_whole_epoch():
    loader, fresh = (Loader(range(200), 4, shuffle=True, echo=Echo(f, buffer=32)) for f in (2, 3))
    for step, _ in zip(range(60), loader, strict=False):
        loader.echo_factor = 2 + step // 30
    loader.set_epoch(0)
    assert ids_of(loader) == ids_of(fresh)


def test_the_batch_may_grow_within_its_lanes_and_further_between_passes():
    loader = Loader(range(1000), 4, echo=Echo(2, buffer=160))
    loop = iter(loader)
    next(loop)
    with pytest.raises(ValueError, match=r"up to 40, not 41.* buffer of 320 samples"):
        loader.batch_size = 41
    loader.batch_size = 40
    assert {len(set(batch)) for batch in islice(loop, 49)} == {40}
    assert len(list(loop)) == 1
    loader.batch_size = 80
    assert {len(set(batch)) for batch in loader} == {80}
    ramp = Loader(range(1000), ladle.Ramp(4, 80, samples=500), echo=Echo(2, buffer=160))
    assert max(len(set(batch)) for batch in ramp) == 80


@every_worker
def test_the_buffer_is_refilled_on_resume(workers):
    def loader():
        echo = Echo(3, buffer=50)
        noisy = lambda row, rng: row + rng.random()  # noqa: E731
        return Loader(range(200), 5, shuffle=True, echo=echo, augment=noisy, workers=workers)

    with loader() as first, loader() as second:
        loop = iter(first)
        list(islice(loop, 20))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert flat(second) == flat(loop)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_resume_under_other_ranks(ranks):
    def loader(rank, ranks):
        echo = Echo(2.5, buffer=100)
        return Loader(range(301), global_batch_size=12, echo=echo, shard=Shard(rank, ranks))

    first, after = loader(0, 4), [loader(rank, ranks) for rank in range(ranks)]
    ids_of(first, 9)
    for one in after:
        one.load_state_dict(first.state_dict())
    steps = zip(*(one.batches() for one in after), strict=True)
    rest = [sorted(flat(batch.ids[batch.mask] for batch in step)) for step in steps]
    assert rest == [sorted(batch) for batch in ids_of(loader(0, 1))[9:]]


@pytest.mark.parametrize("echo", [None, Echo(2, buffer=60)])
def test_a_state_with_another_buffer_is_refused(echo):
    saved = Loader(range(200), 5, echo=Echo(2, buffer=50)).state_dict()
    with pytest.raises(ladle.StateError, match="echo buffer was 50 samples and is now"):
        Loader(range(200), 5, echo=echo).load_state_dict(saved)


ALIVE = weakref.WeakSet()


class Sample:
    def __init__(self, nbytes):
        self.nbytes = nbytes
        ALIVE.add(self)


def most_alive(loader):
    ALIVE.clear()
    return max(sum(one.nbytes for one in ALIVE) for _ in loader)


@pytest.mark.parametrize("buffer", [100, "1MB"])
@pytest.mark.parametrize("samples", [2000, 20_000])
def test_the_buffer_is_a_real_bound(buffer, samples):
    dataset = Calls(samples, lambda index: Sample(10_000))
    loader = Loader(dataset, 10, shuffle=True, echo=Echo(3, buffer=buffer), collate=len)
    assert 400_000 < most_alive(loader) <= 1_000_000


def test_bytes_bound_samples_that_are_larger_than_those_weighed():
    dataset = Calls(1401, lambda index: Sample(1000 if index % 200 == 0 else 10_000))
    loader = Loader(dataset, 4, echo=Echo(3, buffer="200kB"), collate=len)
    with pytest.warns(UserWarning, match="overflows"):
        assert most_alive(loader) <= 1.25 * 200_000
    assert loader.stats.samples == 3 * 1401


FREEZERS = {"echo": Echo(2, buffer=8), "cache": ladle.Cache("1MB")}


@pytest.mark.parametrize("option", FREEZERS)
@pytest.mark.parametrize("workers", [0, ladle.Threads(1), 1], ids=repr)
@pytest.mark.parametrize(
    ("draw", "epochs"),
    [
        (lambda: random.random(), 1),
        (lambda: np.random.random(3), 1),
        (lambda: np.random.default_rng().random(), 3),
    ],
    ids=["random", "numpy", "own generator"],
)
def test_frozen_randomness_is_warned_of_once(option, workers, draw, epochs):
    options = {option: FREEZERS[option], "prepare": lambda index: {"value": draw()}}
    with (
        Loader(range(20), 2, workers=workers, **options) as loader,
        pytest.warns(UserWarning, match="Two reads of sample .* `augment`") as caught,
    ):
        for _ in range(epochs):
            list(loader)
    assert len(caught) == 1


@pytest.mark.parametrize("option", FREEZERS)
def test_equal_reads_give_no_warning(option):
    dataset = Calls(20, lambda i: (np.full(2, np.nan), str(i), [None, 1.5], random.random() < 2))
    loader = Loader(dataset, 2, collate=len, **{option: FREEZERS[option]})
    assert sum(loader) == sum(loader) > 0


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("factor is 0.5", lambda: Echo(0.5)),
        ("factor is 'more'", lambda: Echo("more")),
        ("buffer is 0", lambda: Echo(2, buffer=0)),
        ("echo is 4", lambda: Loader(range(9), 2, echo=4)),
        ("of 63 samples.* at least 64", lambda: Loader(range(999), 32, echo=Echo(2, buffer=63))),
        ("at least 64", lambda: Loader(range(999), 8, echo=Echo(2, buffer=63), shard=Shard(0, 4))),
        (
            r"at least 8 samples \(about",
            lambda: Loader(np.ones((99, 50)), 4, echo=Echo(2, buffer="1kB")),
        ),
        ("batch of 10 from 9", lambda: Loader(range(9), 10, echo=Echo(2))),
        ("needs 50 samples", lambda: Loader(range(20), 10, echo=Echo(2), epoch_length=Steps(9))),
        ("no echo buffer", lambda: setattr(Loader(range(9), 2), "echo_factor", 2)),
    ],
)
def test_bad_echo(message, build):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
