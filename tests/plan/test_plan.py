"""Sizes, schedules, epochs and loops."""

import inspect
import math
import pickle
import warnings
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Calls, every_worker, flat, ids_of, steering_kit
from support.effort import examples

import ladle
from ladle import Loader, Milestones, Passes, Ramp, Shard, Steps


def sizes_of(loader):
    return [len(batch) for batch in loader]


def far_loader(kind, epoch_length, size, last):
    source = ladle.Mix([range(20), range(17)]) if "mix" in kind else range(37)
    echo = ladle.Echo(1.5, buffer=16) if "echo" in kind else None
    return Loader(source, size, shuffle=True, epoch_length=epoch_length, last=last, echo=echo)


@pytest.mark.parametrize("kind", ["plain", "mix", "echo", "echoed mix"])
@pytest.mark.parametrize("epoch_length", [Passes(1), Passes(Fraction(2, 3)), Passes(2), Steps(5)])
@pytest.mark.parametrize(("size", "last"), [(4, "keep"), (Ramp(2, 4, samples=99), "drop")])
def test_set_epoch_jumps_to_where_a_run_arrives(kind, epoch_length, size, last):
    jumping, walking = (far_loader(kind, epoch_length, size, last) for _ in range(2))
    for epoch in range(1, 32):
        walking.set_epoch(epoch)
    assert jumping.total_steps(31) == walking.state_dict()["place"]["step"]
    jumping.set_epoch(31)
    assert jumping.state_dict() == walking.state_dict()
    # One epoch at a time, this would never end.
    jumping.set_epoch(10**12)
    assert next(jumping.batches()).epoch == 10**12


def test_set_epoch_jumps_over_passes_that_cannot_be_counted():
    for loader in (
        Loader(range(9), 4, shuffle=True, epoch_length=Passes(math.inf)),
        Loader(ladle.Stream(lambda: range(9)), 4),
    ):
        loader.set_epoch(10**12)
        assert loader.state_dict()["place"]["pass_index"] == next(loader.batches()).epoch == 10**12


def test_an_epoch_that_is_too_far_is_refused():
    with pytest.raises(ValueError, match=r"at most 2\*\*40"):
        Loader(range(9), 4).set_epoch(2**40 + 1)
    for loader in (
        Loader(range(9), lambda _: 4),
        Loader(range(9), 4, order=ladle.ShuffleBatches()),
    ):
        with pytest.raises(ValueError, match="over 100,000 epochs away"):
            loader.set_epoch(100_001)
        assert loader.epoch == 0


@every_worker
def test_live_size(workers):
    batches = []
    with Loader(Calls(20), 2, workers=workers) as loader:
        for batch in loader:
            batches.append(batch.tolist())
            if len(batches) == 2:
                loader.batch_size = 4
    assert list(map(len, batches)) == [2, 2, 4, 4, 4, 4]
    assert flat(batches) == list(range(20))


def test_quarter_epochs_on_eight_ranks():
    seen = np.zeros(560_000, int)
    for rank in range(8):
        loader = Loader(
            np.arange(560_000), 32, shuffle=True, epoch_length=Passes(0.25), shard=Shard(rank, 8)
        )
        assert loader.total_steps(4) == 4 * 547
        for _ in range(4):
            assert len(loader) == 547
            batches = list(loader)
            assert len(batches) == 547
            np.add.at(seen, np.concatenate(batches), 1)
    assert (seen == 1).all()


@pytest.mark.parametrize(
    ("count", "epochs"), [(0.1, 10), (1 / 3, 3), (np.float32(0.2), 5), (Fraction(1, 7), 7)]
)
def test_fractional_epochs_add_up_to_whole_passes(count, epochs):
    loader = Loader(range(101), 4, epoch_length=Passes(count))
    for _ in range(3):
        assert flat(flat(ids_of(loader) for _ in range(epochs))) == list(range(101))


def test_steps_are_full_and_never_run_out():
    loader = Loader(np.arange(80), 10, epoch_length=Steps(10))
    batches = [batch.tolist() for _ in range(10) for batch in loader]
    assert len(batches) == loader.total_steps(10) == 100
    assert flat(batches) == [index % 80 for index in range(1000)]


def test_an_endless_epoch_has_no_length():
    loader = Loader(np.arange(3), 2, epoch_length=Passes(math.inf))
    assert ids_of(loader, 2) + ids_of(loader, 2) == [[0, 1], [2, 0], [1, 2], [0, 1]]
    assert loader and loader.epoch == 0 and "endless" in repr(loader)
    for count in (len, lambda loader: loader.total_steps(1)):
        with pytest.raises(TypeError, match="no length"):
            count(loader)


def test_last():
    assert sizes_of(Loader(range(10), 4)) == [4, 4, 2]
    dropping = Loader(range(10), 4, last="drop")
    assert ids_of(dropping) == ids_of(dropping) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    padded = list(Loader(range(10), 4, last="pad").batches())
    assert [batch.data.shape for batch in padded] == [(4,)] * 3
    assert [batch.mask.sum() for batch in padded] == [4, 4, 2]
    assert padded[2].data.tolist() == [8, 9, 8, 9]
    assert padded[2].loss_weights.tolist() == [0.5, 0.5, 0, 0]


def test_plain_iteration_warns_of_padding_once():
    loader = Loader(np.arange(10), 4, last="pad")
    with pytest.warns(UserWarning, match="2 padding row") as caught:
        assert sizes_of(loader) + sizes_of(loader) == [4] * 6
    assert [warning.filename for warning in caught] == [__file__]


def test_growing_past_the_tail_under_drop_ends_the_epoch():
    loader = Loader(range(10), 3, last="drop")
    loop = iter(loader)
    next(loop), next(loop)
    loader.batch_size = 5
    assert len(loader) == 2
    assert loader.peek().tolist() == [0, 1, 2, 3, 4]
    assert list(loop) == []
    assert (loader.epoch, sizes_of(loader)) == (1, [5, 5])


def test_schedules():
    assert sizes_of(Loader(range(30), Ramp(2, 6, samples=12))) == [2, 2, 3, 4, 5, 6, 6, 2]
    assert sizes_of(Loader(range(16), Ramp(6, 2, samples=8))) == [6, 3, 2, 2, 2, 1]
    assert sizes_of(Loader(range(20), Milestones({5: 4, 0: 2, 14: 6}))) == [2, 2, 2, 4, 4, 6]
    assert sizes_of(Loader(range(15), lambda samples: samples + 1)) == [1, 2, 4, 8]


def test_a_schedule_counts_all_ranks_and_epochs_until_it_is_replaced():
    loader = Loader(np.arange(8), Milestones({0: 1, 12: 2, 99: 3}), shard=Shard(0, 2))
    assert [sizes_of(loader), sizes_of(loader)] == [[1, 1, 1, 1], [1, 1, 2]]
    assert (loader.batch_size, loader.global_batch_size) == (2, 4)
    loader.global_batch_size = 8
    assert [sizes_of(loader) for _ in range(20)] == [[4]] * 20


def test_counting_a_long_schedule_does_not_walk_its_steps():
    loader = Loader(range(10**15), Milestones({0: 10, 10**14: 100}))
    assert len(loader) == 10**13 + 9 * 10**12
    assert len(Loader(range(10**15), Ramp(1, 2, samples=10**14))) == 10**14 + 45 * 10**13


@every_worker
def test_a_faulty_schedule_fails_at_its_own_step(workers):
    with Loader(range(20), lambda samples: 2 if samples < 6 else 0, workers=workers) as loader:
        loop = iter(loader)
        assert flat(islice(loop, 3)) == list(range(6))
        with pytest.raises(ValueError, match="at 6 samples is 0"):
            next(loop)
        loader.batch_size = 7
        assert flat(loop) == list(range(6, 20))


sizes = st.one_of(
    st.integers(1, 7),
    st.builds(Ramp, st.integers(1, 7), st.integers(1, 7), samples=st.integers(1, 300)),
    st.dictionaries(st.integers(0, 200), st.integers(1, 7)).map(lambda d: Milestones({0: 3} | d)),
    st.just(lambda samples: 1 + samples % 5),
)
lengths = st.sampled_from([Passes(1), Passes(0.4), Passes(2.5), Steps(6)])


@given(st.integers(60, 120), sizes, lengths, st.sampled_from(["keep", "drop"]), st.integers(1, 3))
def test_counts_and_jumps_agree_with_a_real_run(samples, size, length, last, ranks):
    loader = Loader(range(samples), size, epoch_length=length, last=last, shard=Shard(0, ranks))
    fresh, total, starts, taken = loader.copy(), loader.total_steps(4), [], 0
    for epoch in range(4):
        starts.append(loader.state_dict())
        promised = len(loader)
        for step, batch in enumerate(loader.batches(), start=1):
            assert (batch.step, batch.epoch) == (taken + step - 1, epoch)
            assert loader.total_steps(4) == total
            assert step == promised or len(loader) == promised
        assert step == promised
        taken += step
    assert taken == total
    # A history holds the sizes that a user's own schedule gave, and only for steps that were taken.
    unknown = {"history": []} if inspect.isfunction(size) else {}
    for epoch in (3, 1, 1, 2, 0):
        fresh.set_epoch(epoch)
        assert fresh.state_dict() | unknown == starts[epoch] | unknown


SETTINGS = {"global_batch_size": lambda number: number + 2}


@settings(max_examples=examples(100))
@given(
    steering_kit.actions(*SETTINGS, most=30, largest=9),
    lengths,
    st.sampled_from(["keep", "drop", "pad"]),
    st.sampled_from(["restart", "continue"]),
    st.booleans(),
)
def test_the_fast_path_and_read_ahead_follow_any_steering(actions, length, last, on_break, sharded):
    def play(source, **options):
        shard = Shard(1, 3) if sharded else None
        loader = Loader(
            source,
            2,
            shuffle=True,
            epoch_length=length,
            last=last,
            on_break=on_break,
            shard=shard,
            **options,
        )
        seen = []
        for taken, peeked in steering_kit.steer(loader, actions, iter, **SETTINGS):
            seen += [batch.tolist() for batch in taken + peeked]
            seen.append((len(loader), loader.state_dict()["place"], loader.stats.samples))
        return seen

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*padding row")
        expected = play(Calls(61))
        assert play(np.arange(61)) == expected
        assert play(Calls(61), workers=ladle.Threads(2)) == expected
        assert play(Calls(61), workers=ladle.Threads(2), collate=np.array) == expected


def test_len_counts_the_whole_epoch_after_a_resize():
    loader = Loader(np.arange(20), 2)
    loop = iter(loader)
    next(loop), next(loop)
    loader.batch_size = 4
    assert (len(loader), loader.total_steps(2)) == (6, 11)
    del loop
    assert (len(loader), loader.epoch) == (5, 1)


def test_a_break_restarts_a_one_pass_epoch():
    loader, unbroken = Loader(range(10), 2, shuffle=True), Loader(range(10), 2, shuffle=True)
    assert ids_of(loader, 2) == ids_of(unbroken)[:2]
    second = ids_of(unbroken)
    assert loader.peek().tolist() == second[0]
    assert ids_of(loader.copy()) == ids_of(loader) == second


@pytest.mark.parametrize(
    ("options", "rest"),
    [
        ({"on_break": "continue"}, [4, 5, 6, 7, 8, 9]),
        ({"epoch_length": Passes(0.6)}, [4, 5]),
        ({"epoch_length": Steps(3)}, [4, 5]),
        ({"epoch_length": Passes(0.6), "on_break": "restart"}, [0, 1, 2, 3, 4, 5]),
        ({"epoch_length": Steps(3), "on_break": "restart"}, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_on_break(options, rest):
    loader = Loader(np.arange(10), 2, **options)
    assert flat(islice(loader, 2)) == [0, 1, 2, 3]
    assert flat(loader) == rest


def test_the_epoch_rolls_over_with_its_last_batch():
    loader = Loader(np.arange(6), 2)
    for epoch in range(3):
        assert loader.epoch == epoch
        assert flat(islice(loader, 3)) == list(range(6))


def test_iterators():
    loader = Loader(np.arange(100), 2, on_break="continue")
    older = iter(loader)
    assert flat(islice(older, 3)) == list(range(6))
    newer = iter(loader)
    assert next(older).tolist() == [6, 7]
    assert next(newer).tolist() == [8, 9]
    with pytest.raises(ladle.StateError, match="newer loop"):
        next(older)
    assert flat(newer) == list(range(10, 100))
    assert list(newer) == []


@pytest.mark.parametrize("length", [Passes(1), Passes(0.5), Steps(3)])
def test_calling_set_epoch_in_turn_changes_nothing(length):
    told, plain = (Loader(range(9), 2, shuffle=True, epoch_length=length) for _ in range(2))
    for epoch in range(4):
        told.set_epoch(epoch)
        assert ids_of(told) == ids_of(plain)


def test_set_epoch_rewinds_an_unfinished_epoch():
    loader = Loader(range(9), 2, epoch_length=Steps(3))
    ids_of(loader), ids_of(loader, 1)
    loader.set_epoch(1)
    assert ids_of(loader) == [[6, 7], [8, 0], [1, 2]]


@every_worker
def test_a_copy_has_its_own_cursor(workers):
    with Loader(np.arange(10), 2, workers=workers) as loader:
        loop = iter(loader)
        next(loop)
        with loader.copy() as twin, pickle.loads(pickle.dumps(loader)) as revived:
            twin.batch_size = 4
            assert ids_of(twin) == [[2, 3, 4, 5], [6, 7, 8, 9]]
            assert (
                ids_of(revived)
                == [batch.tolist() for batch in loop]
                == [[2, 3], [4, 5], [6, 7], [8, 9]]
            )


@every_worker
def test_stats(workers):
    options = {
        "prepare": abs,
        "augment": lambda row, rng: row,
        "batch_transform": lambda data, rng: data,
    }
    with Loader(Calls(30), 4, workers=workers, **options) as loader:
        list(loader)
        stats = loader.stats
    assert stats.samples == 30 and stats.waited > 0
    assert stats.reads >= 30 if workers else stats.reads == 30
    assert [stage for stage, seconds in stats.stages.items() if not seconds] == ["cache", "to"]


def test_stats_on_the_fast_path():
    loader = Loader(np.arange(1000), 10)
    list(islice(loader, 7))
    assert loader.stats.samples == loader.stats.reads == 70


def test_repr():
    source = {"x": np.zeros((100, 3), np.float32), "y": range(100)}
    loader = Loader(source, Ramp(4, 8, samples=1000), shuffle=True, shard=Shard(1, 2))
    loop = iter(loader)
    next(loop)
    assert repr(loader) == (
        "Loader({'x': float32[100, 3], 'y': range[100]}, Shuffle(), batch_size=4, "
        "global_batch_size=8 by Ramp(4, 8, samples=1000), rank 1 of 2, Passes(1), epoch 0, "
        "step 1 of 13, workers=0)"
    )
