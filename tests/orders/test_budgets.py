"""`Buckets` under sizes and ranks that change in mid-pass, and batches that exceed their budget."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat, ids_of
from support.corpora import saved, take
from support.effort import examples

import ladle
from ladle import Buckets, Loader, Pad, Passes, Shard, Threads, Tokens
from ladle.orders.groups import Taken

LENGTHS = np.random.default_rng(0).integers(1, 21, 200)


def make(size=60, rank=0, ranks=1, pool=None, lengths=LENGTHS, **options):
    order, shard = Buckets(lengths, pool=pool), Shard(rank, ranks)
    options = {"global_batch_size": Tokens(size), "on_break": "continue"} | options
    return Loader(np.arange(len(lengths)), order=order, shard=shard, **options)


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)))
def test_a_set_of_taken_numbers_is_a_plain_set(first, second):
    one, more = (Taken(0, np.array(sorted(own), np.int64)) for own in (first, second))
    left = [number for number in range(200) if number not in first]
    assert one.left(np.arange(100)).tolist() == left[:100]
    both = one.then(more)
    assert [*range(both.done), *both.later] == sorted(first | {left[at] for at in second})
    assert both.count == len(first) + len(second)


@settings(max_examples=examples(15))
@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(20, 70), st.booleans()), min_size=1),
    st.none() | st.integers(1, 80),
    st.sampled_from([1, 0.25]),
)
def test_any_budgets_and_ranks_give_each_sample_once(stages, pool, passes):
    """Each step is taken by new loaders, under another budget and number of ranks."""
    state, seen, step = None, [], 0
    while len(seen) < 100:
        ranks, budget, in_rows = stages[step % len(stages)]
        for rank in range(ranks):
            loader = make(60, rank, ranks, pool, LENGTHS[:100], epoch_length=Passes(passes))
            if state:
                loader.load_state_dict(state)
            with warnings.catch_warnings(action="ignore"):
                loader.global_batch_size = 12 if in_rows else ranks * Tokens(budget)
            (ids,) = take(loader, 1)
            longest = LENGTHS[ids].max(initial=0)
            assert len(ids) * ranks <= 12 if in_rows else len(ids) * longest <= budget
            seen += ids
        state, step = saved(loader), step + 1
    assert sorted(seen) == list(range(100))
    assert state["version"] == 2 and state["place"]["position"] == 0


@pytest.mark.parametrize("workers", [0, Threads(2)])
def test_a_new_budget_fills_the_very_next_batch(workers):
    with make(20, lengths=[10] * 60, workers=workers) as loader:
        sizes = []
        for batch in loader:
            sizes.append(len(batch))
            if len(sizes) == 3:
                loader.batch_size *= 3
                assert len(loader) == 12 and len(loader.peek()) == 6
        assert sizes == [2] * 3 + [6] * 9
        assert ids_of(loader) == ids_of(after_one_pass(make(60, lengths=[10] * 60)))


def after_one_pass(loader):
    loader.set_epoch(1)
    return loader


def test_a_budget_that_is_changed_back_leaves_no_trace():
    plain, steered, resumed = make(), make(), make()
    assert take(plain, 4) == take(steered, 4)
    steered.batch_size = Tokens(99)
    resumed.load_state_dict(saved(steered))
    assert resumed.peek().tolist() == steered.peek().tolist()
    steered.global_batch_size = resumed.global_batch_size = Tokens(60)
    assert steered.state_dict() == plain.state_dict()
    assert ids_of(plain) == ids_of(steered) == ids_of(resumed)


def test_a_resume_before_the_ranks_are_known_is_exact(monkeypatch):
    whole = make(120, 1, 2)
    take(whole, 3)
    resumed = Loader(np.arange(200), global_batch_size=Tokens(120), order=Buckets(LENGTHS))
    resumed.load_state_dict(saved(whole))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert take(resumed, 20) == take(whole, 20)


def test_a_state_keeps_its_keys_and_its_size_through_many_changes():
    loader = make(lengths=np.tile(LENGTHS, 100))
    fresh = saved(loader)
    for step in range(30):
        take(loader, 1)
        loader.batch_size = Tokens(500 + step)
    state = saved(loader)
    assert state["order"]["layout"].keys() == fresh["order"]["layout"].keys()
    assert state["version"] == 3 and len(str(state | {"history": []})) < 20_000 / 6 + 1000
    resumed = make(lengths=np.tile(LENGTHS, 100))
    resumed.load_state_dict(state)
    twins = resumed, loader.copy(), pickle.loads(pickle.dumps(loader))
    assert [take(twin, 3) for twin in twins] == [take(loader, 3)] * 3


@pytest.mark.parametrize(
    ("entry", "value"), [(1, 7), (2, 99), (4, 500), (5, "AAAA"), (5, "eJw="), (5, None)]
)
def test_a_damaged_rest_is_refused(entry, value):
    loader = make()
    take(loader, 2)
    loader.batch_size = Tokens(40)
    take(loader, 1)
    state = saved(loader)
    state["order"]["layout"]["size"][entry] = value
    with pytest.raises(ladle.StateError, match="damaged"):
        make().load_state_dict(state)


def test_quarter_epochs_stay_quarters_after_a_change():
    loader, rows = make(20, lengths=[10] * 400, epoch_length=Passes(0.25)), []
    rows.append(len(flat(take(loader, 40))))
    loader.batch_size = Tokens(200)
    rows[0] += len(flat(loader))
    rows += [len(flat(loader)) for _ in range(3)]
    assert rows == [100] * 4


def test_an_epoch_keeps_its_next_step_under_a_far_larger_budget():
    loader = make(10, lengths=[10] * 100, epoch_length=Passes(0.25))
    take(loader, 24)
    loader.batch_size = Tokens(200)
    assert list(map(len, loader)) == [20]


def test_going_back_forgets_the_change():
    loader = make()
    take(loader, 5)
    loader.batch_size = Tokens(90)
    take(loader, 2)
    loader.set_epoch(0)
    assert ids_of(loader) == ids_of(make(90))


def test_a_size_that_no_pass_could_fill_is_refused_without_harm():
    loader = Loader(range(40), 4, order=Buckets(range(40)), last="drop", on_break="continue")
    next(iter(loader))
    before = loader.state_dict()
    with pytest.raises(ValueError, match="would have no step"):
        loader.batch_size = 41
    assert loader.state_dict() == before


def test_no_two_rows_of_a_pass_share_their_rng():
    loader, drawn = make(200, augment=lambda sample, rng: rng.integers(2**62)), []
    for batch in loader.batches():
        drawn += batch.data.tolist()
        loader.batch_size = Tokens((40, 200, 25)[batch.step % 3])
    assert len(set(drawn)) == len(drawn) == 200


def reported(loader):
    with warnings.catch_warnings(record=True, action="always") as caught, loader:
        batches = list(loader.batches())
    return [str(one.message) for one in caught], loader.stats.over_budget, batches


def test_a_sample_longer_than_a_ranks_share_goes_alone_and_is_reported():
    loader, other = (make(32, rank, 2, lengths=[2] * 80 + [17, 30]) for rank in range(2))
    (message,), count, batches = reported(loader)
    assert "Sample 80 has a length of 17, and a batch holds 16 tokens (2 too long" in message
    _, other_count, others = reported(other)
    assert count + other_count == 2 and sorted(map(len, batches + others)) == [1, 1] + [8] * 10
    assert reported(loader)[0] == [] and reported(loader.copy())[0] == [message]
    assert reported(copy.deepcopy(loader))[1] == reported(loader.copy())[1]


def test_more_ranks_than_the_longest_sample_allows():
    first = make(40)
    seen = flat(take(first, 3))
    for rank in range(4):
        loader = make(40, rank, 4)
        loader.load_state_dict(saved(first))
        (_,), count, batches = reported(loader)
        own = flat(batch.ids[batch.mask] for batch in batches)
        assert count == (LENGTHS[own] > 10).sum()
        seen += own
    assert sorted(seen) == list(range(200))


@pytest.mark.parametrize("workers", [0, Threads(2)])
@pytest.mark.parametrize(
    ("wrap", "pad", "fill"),
    [
        (lambda tokens: tokens, Pad(), 7),
        (lambda tokens: (np.ones(99), tokens), Pad(-1, side="left"), 0),
        (lambda tokens: {"input_ids": tokens, "class": np.ones(4)}, Pad(mask=True), 0),
        (lambda tokens: np.tile(tokens, (30, 1)), Pad(axis=1), 7),
    ],
)
def test_lengths_that_understate_are_reported(wrap, pad, fill, workers):
    def loader(real):
        samples = [wrap(np.full(length, fill)) for length in real]
        return Loader(samples, Tokens(16), order=Buckets([4] * 12), collate=pad, workers=workers)

    assert reported(loader([4] * 12))[:2] == ([], 0)
    (message,), count, _ = reported(loader([4] * 9 + [6, 4, 4]))
    assert "4 x 6 tokens" in message and "Sample 9 has 6 tokens, and a length of 4" in message
    assert count == 1


def test_pads_own_rounding_is_reported_on_the_fast_path():
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table({"tokens": [[1] * 5] * 30 + [[1] * 4] * 4})
    loader = Loader(table, Tokens(16), order=Buckets("tokens"), collate=Pad(multiple_of=4))
    (message,), count, _ = reported(loader)
    assert "multiple_of raises to 8" in message and count == 10


def test_a_collate_of_ones_own_is_measured_by_its_input_ids():
    def loader(name):
        def collate(samples):
            return {name: np.zeros((len(samples), 9))}

        return Loader(range(4), Tokens(8), order=Buckets([4] * 4), collate=collate)

    (message,), count, _ = reported(loader("input_ids"))
    assert "One of samples" in message and count == 2
    assert reported(loader("pixels"))[:2] == ([], 0)
