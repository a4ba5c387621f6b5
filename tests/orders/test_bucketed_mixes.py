"""`Buckets` and `Tokens` over a `Mix`."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat, ids_of
from support.corpora import SIZES, corpus, mix_of, name_of, of, saved, take
from support.effort import examples

import ladle
from ladle import Buckets, Loader, Mix, Shard, Tokens


def length_of(values):
    return np.asarray(values, np.int64) * 7 % 11 + 1


def make(weights, rank=0, ranks=1, pool=None, length=None, **options):
    mix = mix_of(weights, length)
    order = Buckets({name: length_of(corpus(name)) for name in SIZES}, pool=pool)
    options = {"global_batch_size": Tokens(36), "on_break": "continue"} | options
    loader = Loader(mix, order=order, shard=Shard(rank, ranks), **options)
    loader.mix = mix
    return loader


def own_order(name, count):
    return next(iter(Loader(mix_of({name: 1}, count), count, shuffle=True))).tolist()


@pytest.mark.parametrize("pool", [None, 12])
def test_a_pass_holds_the_samples_of_the_plain_mix_whatever_the_budget(pool):
    weights = {"web": 3, "code": 1}
    loader, plain = make(weights, pool=pool), Loader(mix_of(weights), 48, shuffle=True)
    for epoch in range(3):
        seen, steps, budget = [], len(loader), int(loader.batch_size)
        for step, batch in enumerate(loader):
            assert len(batch) * length_of(batch).max() <= budget
            seen.append(batch.tolist())
            if epoch == 1:
                loader.batch_size = Tokens(budget := 15 + step * 7 % 30)
        assert sorted(flat(seen)) == sorted(flat(plain))
        assert Counter(map(name_of, flat(seen))) == {"web": 36, "code": 12}
        assert epoch == 1 or steps == len(seen)
    assert loader.stats.sources["code"].samples == 36


def test_the_shares_are_exact_after_each_pool():
    loader, seen, ends = make({"web": 3, "code": 1}, pool=12), [], 0
    for batch in loader:
        seen += batch.tolist()
        assert loader.stats.sources["code"].samples == len(of("code", seen))
        if len(seen) % 12 == 0:
            ends += 1
            assert len(of("code", seen)) * 4 == len(seen)
    assert ends == 4


weightings = st.dictionaries(st.sampled_from(sorted(SIZES)), st.integers(0, 3), min_size=1).filter(
    lambda weights: any(weights.values())
)


@settings(max_examples=examples(20))
@given(
    st.lists(st.tuples(weightings, st.integers(1, 3), st.integers(1, 4)), min_size=2, max_size=5),
    st.none() | st.integers(2, 30),
)
def test_no_change_loses_or_repeats_a_sample_of_any_source(stages, pool):
    """Each stage has other sources, weights and ranks. At the end, each source runs alone."""
    state, seen = None, []
    for weights, ranks, steps in stages:
        for rank in range(ranks):
            loader = make(weights, rank, ranks, pool)
            if state:
                loader.load_state_dict(state)
            loader.mix.weights = weights
            own = flat(take(loader, steps))
            assert all(weights[name_of(value)] for value in own)
            seen += own
        state = saved(loader)
        assert {name: one.samples for name, one in loader.stats.sources.items()} == {
            name: len(of(name, seen)) for name in weights
        }
    for name in set(map(name_of, seen)):
        loader = make({name: 1}, pool=pool, length=120, global_batch_size=Tokens(99))
        loader.load_state_dict(state)
        loader.batch_size = Tokens(300)
        values = of(name, seen) + flat(loader) + flat(loader)
        assert sorted(values) == sorted(own_order(name, len(values)))


def test_new_weights_hold_at_once_and_are_exact_from_there():
    loader = make({"web": 1, "code": 1, "books": 1}, length=90)
    before = len(flat(take(loader, 3)))
    loader.mix.weights = {"web": 0, "code": 1, "books": 2}
    resumed = make({"books": 1, "web": 1, "code": 1}, length=90)
    resumed.load_state_dict(saved(loader))
    assert resumed.mix.weights["web"] == 0
    rest = flat(loader)
    assert len(rest) == 90 - before and abs(len(of("code", rest)) - len(rest) / 3) < 1
    assert not of("web", rest) and flat(resumed) == rest
    assert take(resumed, 9) == take(loader, 9)


def test_set_epoch_after_new_weights_is_as_if_they_had_always_held():
    loader, other = make({"web": 1, "code": 1}), make({"web": 1, "code": 3})
    other.set_epoch(1)
    loader.set_epoch(1)
    take(loader, 2)
    loader.mix.weights = {"web": 1, "code": 3}
    take(loader, 2)
    loader.set_epoch(1)
    assert loader.state_dict() | {"history": []} == other.state_dict() | {"history": []}


def test_a_source_that_repeats_does_not_fill_a_batch_with_one_sample():
    lengths = np.random.default_rng(0).permutation(44_000) + 1
    mix = Mix([range(4000), range(40_000)], [1, 1])
    batches = ids_of(Loader(mix, 16, order=Buckets(lengths)), 300)
    assert np.mean([len(set(ids)) for ids in batches]) > 15.9


def test_every_way_to_give_the_lengths():
    texts = {
        "a": {"text": [[1] * (1 + row % 5) for row in range(20)]},
        "b": {"text": [[2] * (1 + row % 7) for row in range(9)]},
    }
    a, b = ([len(row) for row in source["text"]] for source in texts.values())

    def ids(lengths):
        return ids_of(Loader(Mix(texts), Tokens(14), order=Buckets(lengths), collate=ladle.Pad()))

    ways = "text", [a, b], (np.array(a), "text"), {"b": b, "a": "text", "gone": [1]}
    assert list(map(ids, ways)) == [ids(a + b)] * 4


def test_other_lengths_under_a_name_are_refused_or_lose_nothing():
    def loader(lengths):
        return Loader(Mix({"a": range(30)}), Tokens(12), order=Buckets(lengths))

    first, second = loader([2, 3] * 15), loader([4, 1] * 15)
    seen, state = next(iter(first)).tolist(), saved(first)
    with pytest.raises(ladle.StateError, match="source 'a' has other lengths"):
        second.load_state_dict(state)
    state["order"]["fingerprint"] = None
    second.load_state_dict(state)
    assert sorted(seen + flat(second)) == list(range(30))


def test_the_saved_weights_override_with_a_warning():
    first = make({"web": 1, "code": 1})
    with pytest.warns(UserWarning, match="overrides the weights"):
        make({"web": 1, "code": 3}).load_state_dict(saved(first))
    with pytest.raises(ladle.StateError, match="was Named Mixture in Buckets and is now"):
        Loader(first.mix, 4, shuffle=True).load_state_dict(saved(first))


TWO = [range(2), range(3)]


@pytest.mark.parametrize(
    ("source", "order", "message"),
    [
        (Mix(TWO), Buckets([1, 2]), "for 2 samples, and the source has 5"),
        (Mix(TWO), Buckets([[1, 2], [1, 2]]), r"lengths\[1\] is for 2 samples"),
        (Mix(TWO), Buckets([[1, 2]] * 3), "for 3 sources, and the Mix has 2"),
        (Mix(TWO), Buckets({"a": [1]}), "have no names"),
        (Mix(TWO), Buckets("size"), r"lengths\[0\] cannot be looked up"),
        (Mix({"a": range(2), "b": range(2)}), Buckets({"a": [1, 1]}), r"lacks \['b'\]"),
        (Mix(TWO), Buckets([1] * 5, reshuffle=False), "cannot repeat its first"),
        (Mix(TWO, length=10**9), Buckets([1] * 5), "sorts passes of up to 100,000,000"),
        (Mix([range(2), corpus("chat")]), Buckets([1, 1]), "Mix with streams cannot tell"),
        (range(5), Buckets([[1, 2], [1, 2, 3]]), "the source is no Mix"),
    ],
)
def test_mistakes(source, order, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(source, Tokens(9), order=order)
