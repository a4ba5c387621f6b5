"""Partners from the echo buffer. The laws that they keep are in laws/test_partner_laws.py."""

import json
import pickle
import warnings
import weakref
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support import Calls, assert_same, every_worker, flat, ship_by_value

import ladle
from ladle import Draws, Echo, Loader, Shard, Threads
from ladle.profiling.clones import LoaderClones

ship_by_value(__name__)
# With the usual budget, these cheap samples would be read dozens of passes ahead.
THREADS = Threads(2, prefetch="6kB")
inline_and_threads = pytest.mark.parametrize("workers", [0, THREADS], ids=["inline", "threads"])


def within(k=1, **options):
    return Draws(k, within="echo", **options)


def triplets(labels):
    return {"positive": within(same=labels, exclude_self=True), "negative": within(other=labels)}


def facts(batches):
    return [(batch.ids, batch.data, batch.draw_ids, batch.draws) for batch in batches]


def assert_triplets(batches, labels):
    for batch in batches:
        positive, negative = (batch.draw_ids[name][:, 0] for name in ("positive", "negative"))
        assert (labels[positive] == labels[batch.ids]).all() and (positive != batch.ids).all()
        assert (labels[negative] != labels[batch.ids]).all()
        assert_same(batch.draws, batch.draw_ids)


class Counted(Calls):
    """Each sample is its id. It lists the reads of all threads."""

    def __init__(self, length, bad=()):
        super().__init__(length)
        self.reads, self.bad = [], bad

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.bad:
            raise ValueError("unreadable")
        return index


@pytest.mark.parametrize(
    ("classes", "size", "buffer"), [(10, 32, 4096), (10, 20, 200), (2, 128, 512), (100, 32, 4096)]
)
def test_triplets_cost_at_most_1200_reads_for_4000_uses(classes, size, buffer):
    labels, source = np.arange(1000) % classes, Counted(1000)
    echo = Echo(4, buffer=buffer)
    batches = list(Loader(source, size, shuffle=True, echo=echo, draws=triplets(labels)).batches())
    assert Counter(flat(batch.ids for batch in batches)) == dict.fromkeys(range(1000), 4)
    assert_triplets(batches, labels)
    assert len(source.reads) <= 1200


@inline_and_threads
@pytest.mark.parametrize("augment", [None, lambda sample, rng: sample], ids=["plain", "augmented"])
@pytest.mark.filterwarnings("ignore:Two reads")
def test_nothing_is_read_twice_however_it_is_steered(workers, augment):
    """Each sample is stamped by its load. The steering moves rows across the phases' ends."""
    labels, stamps, found = np.arange(403) % 2, iter(range(10**6)), {}
    source = Calls(403, lambda index: (index, next(stamps)))
    options = {"echo": Echo(2.5, buffer=128), "draws": triplets(labels), "augment": augment}
    with Loader(source, 32, shuffle=True, workers=workers, **options) as loader:
        for epoch in range(2):
            for batch in loader.batches():
                for ids, marks in (batch.data, *batch.draws.values()):
                    for index, mark in zip(ids.ravel(), marks.ravel(), strict=True):
                        assert found.setdefault((epoch, index), mark) == mark
                assert (labels[batch.draws["positive"][0][:, 0]] == labels[batch.ids]).all()
                loader.peek()
                loader.batch_size = (32, 7, 25)[batch.step % 3]
                loader.echo_factor = (1, 4, 2.5, 2.5, 1.3)[batch.step % 5]
    assert len(found) == 2 * 403


def test_it_reads_afresh_only_for_a_row_that_nothing_fits():
    """A draw of many shows what is held. Its rows have the positions of the other draw's."""
    labels, source = np.arange(300) % 60, Counted(300)
    draws = {"held": within(600), "positive": within(same=labels, exclude_self=True)}
    loader = Loader(source, 10, shuffle=True, echo=Echo(3, buffer=40), draws=draws)
    fresh = 0
    for batch in loader.batches():
        lacking = set()
        for row, held, (partner,) in zip(batch.ids, *batch.draw_ids.values(), strict=True):
            fitting = set(held[(labels[held] == labels[row]) & (held != row)])
            assert row in held and len(set(held)) <= 40 and labels[partner] == labels[row]
            assert partner in fitting if fitting else partner != row
            lacking |= set() if fitting else {partner}
        fresh += len(lacking)
    assert len(source.reads) == 300 + fresh and 300 < fresh < 800


@pytest.mark.parametrize("options", [{}, {"replace": False}])
def test_partners_are_even_among_those_that_fit(options):
    """The buffer holds the whole pass, in which some samples are loaded many times."""
    labels, weights = np.arange(12) % 2, np.where(np.arange(12) < 2, 4, 1)
    order, draws = ladle.Weighted(weights, length=200), within(2, other=labels, **options)
    loader = Loader(range(12), 200, order=order, echo=Echo(30, buffer=200), draws=draws)
    batches = list(loader.batches())
    assert len(set(batches[0].ids)) == 12
    rows, ids = (
        np.concatenate([getattr(one, name) for one in batches]) for name in ("ids", "draws")
    )
    for label in range(2):
        counts = np.bincount(ids[labels[rows] == label].ravel(), minlength=12)
        assert not counts[label::2].any()
        assert counts[1 - label :: 2] == pytest.approx([counts.sum() / 6] * 6, rel=0.1)


def test_every_stretch_of_a_pass_gives_partners_about_as_often():
    loader = Loader(np.arange(2000), 50, echo=Echo(4, buffer=200), draws=within(10))
    counts = np.bincount(np.concatenate([draws.ravel() for _, draws in loader]))
    assert counts.min() > 0 and counts.reshape(8, -1).mean(1) == pytest.approx([40] * 8, rel=0.15)


def test_without_replacement_fresh_samples_make_up_for_what_is_lacking():
    labels = np.arange(120) % 6
    draws = {"held": within(400), "own": within(8, same=labels, exclude_self=True, replace=False)}
    loader = Loader(np.arange(120), 6, shuffle=True, echo=Echo(2, buffer=24), draws=draws)
    for batch in loader.batches():
        for row, held, own in zip(batch.ids, *batch.draws.values(), strict=True):
            assert len(set(own) - {row}) == 8 and (labels[own] == labels[row]).all()
            fitting = set(held[labels[held] == labels[row]]) - {row}
            assert len(fitting & set(own)) == min(8, len(fitting))


def test_hard_partners_follow_the_ledger_from_epoch_to_epoch():
    ledger, labels = ladle.Ledger(30), np.arange(30) % 3
    ledger.record(next(Loader(range(30), 30).batches()), 100.0 * (np.arange(30) == 5))
    draws = within(50, other=labels, hard=ledger)
    with Loader(range(30), 30, echo=Echo(3), draws=draws, workers=THREADS) as loader:
        for hardest in (5, 6):
            for batch in loader.batches():
                assert (batch.draws[labels[batch.ids] != labels[hardest]] == hardest).mean() > 0.7
                ledger.record(batch, 1e6 * (batch.ids == 6))


@every_worker
def test_each_partner_has_its_own_augmentation(workers):
    options = {
        "augment": lambda sample, rng: sample + rng.random(),
        "batch_transform": lambda data, rng: -data,
        "draws": {"cooked": within(9), "raw": within(9, callbacks=False)},
        "echo": Echo(2, buffer=8),
    }
    with Loader(np.arange(20), 4, workers=workers, **options) as loader:
        batches = list(loader.batches())
    noise = flat((-one.draws["cooked"] - one.draw_ids["cooked"]).ravel() for one in batches)
    noise += flat(-one.data - one.ids for one in batches)
    assert 0 < min(noise) < max(noise) < 1 and len(set(np.round(noise, 9))) == 40 * 10
    assert_same([one.draws["raw"] for one in batches], [one.draw_ids["raw"] for one in batches])
    assert_same(facts(batches), facts(Loader(np.arange(20), 4, **options).batches()))


@inline_and_threads
def test_partners_have_the_form_of_fresh_draws(workers):
    arrow, labels = pytest.importorskip("pyarrow"), np.arange(60) % 20
    tokens = [[index] * (index % 4 + 1) for index in range(60)]
    table = arrow.table({"id": range(60), "y": labels, "text": list(map(str, range(60)))})
    for source, collate in [(table, None), (table.append_column("tokens", [tokens]), ladle.Pad())]:
        draws = {"held": within(2, same="y", exclude_self=True), "fresh": Draws(2)}
        options = {"collate": collate, "draws": draws, "workers": workers}
        with Loader(source, 4, shuffle=True, echo=Echo(2, buffer=16), **options) as loader:
            for batch in loader.batches():
                held, fresh = batch.draws.values()
                assert_same(held["id"], batch.draw_ids["held"])
                assert held["text"] == held["id"].astype(str).tolist()
                assert list(map(type, held.values())) == list(map(type, fresh.values()))
                assert collate is None or (held["tokens"][:, :, 0] == held["id"]).all()


def test_the_batch_size_and_other_draws_have_no_say():
    def partners(size, draws):
        loader = Loader(range(200), 20, shuffle=True, echo=Echo(2.5, buffer=80), draws=draws)
        found = []
        for batch in loader.batches():
            found += batch.draw_ids["positive"].tolist()
            loader.batch_size = size
        return found

    draws = triplets(np.arange(200) % 40)
    assert partners(20, draws) == partners(7, {"positive": draws["positive"]})


def test_a_seed_keeps_its_partners():
    draws = triplets(np.arange(100) % 25) | {"pool": within(3, shared=True, replace=False)}
    loader = Loader(range(100), 4, shuffle=True, seed=7, echo=Echo(2.5, buffer=16), draws=draws)
    batches = list(loader.batches())
    found = [
        flat(ids.ravel().tolist() for ids in batches[at].draw_ids.values()) for at in (0, 30, 61)
    ]
    assert found == [
        [38, 69, 20, 71, 21, 70, 21, 13, 13, 70, 21],
        [64, 41, 92, 39, 0, 58, 4, 3, 37, 17, 58],
        [60, 20, 96, 7, 46, 57, 57, 45, 57, 45, 46],
    ]


def test_a_resume_anywhere_is_exact_and_reads_only_the_buffer_again():
    labels = np.arange(150) % 2

    def loader(source):
        return Loader(source, 20, shuffle=True, echo=Echo(2.5, buffer=80), draws=triplets(labels))

    first, states, whole = loader(range(150)), [], []
    for batch in first.batches():
        first.echo_factor = 4 if 3 < batch.step < 9 else 2.5
        whole.append(batch)
        states.append(json.dumps(first.state_dict()))
    for taken, state in enumerate(states[:-1], 1):
        second, rest = loader(source := Counted(150)), []
        second.load_state_dict(json.loads(state))
        for batch in second.batches():
            second.echo_factor = 4 if 3 < batch.step < 9 else 2.5
            rest.append(batch)
        assert_same(facts(rest), facts(whole[taken:]))
        delivered = set(flat(batch.ids for batch in whole[:taken]))
        assert len(set(source.reads)) == len(source.reads)
        assert len(delivered & set(source.reads)) <= 80


@inline_and_threads
def test_seek_and_skip_give_the_same_partners(workers):
    options = {"echo": Echo(3, buffer=48), "draws": triplets(np.arange(120) % 20), "shuffle": True}
    with Loader(range(120), 12, workers=workers, **options) as loader:
        whole = []
        for batch in loader.batches():
            whole.append(batch)
            loader.batch_size, loader.echo_factor = (12, 7)[batch.step % 2], 1.5 + batch.step % 3
        for step in (3, 17):
            loader.seek(step)
            loader.skip(2)
            assert_same(facts(loader.batches()), facts(whole[step + 2 :]))


def test_a_copy_and_a_pickle_go_on_alike():
    loader = Loader(np.arange(90), 6, echo=Echo(3, buffer=24), draws=triplets(np.arange(90) % 9))
    loop = loader.batches()
    list(islice(loop, 11))
    copies = loader.copy(), pickle.loads(pickle.dumps(loader))
    rest = facts(loop)
    for other in copies:
        assert_same(facts(other.batches()), rest)


@pytest.mark.parametrize("order", [ladle.Shuffle(), ladle.Stripes(4)], ids=repr)
def test_each_rank_draws_from_its_own_part_of_the_buffer(order):
    labels = np.arange(400) // 4 % 2

    def run(rank, ranks):
        options = {"echo": Echo(3, buffer=192), "draws": triplets(labels)}
        source, shard = Counted(400), Shard(rank, ranks)
        loader = Loader(source, global_batch_size=48, order=order, shard=shard, **options)
        return list(loader.batches()), source.reads

    alone, ranks = run(0, 1)[0], [run(rank, 2) for rank in range(2)]
    assert sorted(flat(reads for _, reads in ranks)) == list(range(400))
    for rank, (batches, _) in enumerate(ranks):
        assert_triplets(batches, labels)
        assert_same([batch.ids for batch in batches], [batch.ids[rank::2] for batch in alone])


@inline_and_threads
def test_a_shared_pool_is_the_same_on_any_number_of_ranks(workers):
    def pools(rank, ranks):
        options = {"echo": Echo(2, buffer=48), "draws": within(5, shared=True, replace=False)}
        options |= {"shard": Shard(rank, ranks), "workers": workers, "shuffle": True}
        with Loader(Calls(97), global_batch_size=12, **options) as loader:
            found = []
            for batch in (one for _ in range(2) for one in loader.batches()):
                loader.global_batch_size = (12, 7, 11)[batch.step % 3]
                assert_same(batch.draws, batch.draw_ids)
                found.append(batch.draws)
            return found

    alone = pools(0, 1)
    for rank in range(3):
        assert_same(pools(rank, 3), alone)


def test_a_resume_on_ranks_that_do_not_divide_the_buffer():
    labels = np.arange(600) % 3

    def loader(source, rank, ranks, **options):
        options |= {"echo": Echo(3, buffer=128), "draws": triplets(labels), "shuffle": True}
        return Loader(source, global_batch_size=32, shard=Shard(rank, ranks), **options)

    first = loader(range(600), 0, 2)
    list(islice(loop := first.batches(), 9))
    inline, threads = (
        loader(source := Counted(600), 1, 3),
        loader(range(600), 1, 3, workers=THREADS),
    )
    with threads:
        for other in (inline, threads):
            other.load_state_dict(first.state_dict())
        batches = list(inline.batches())
        assert_same(facts(threads.batches()), facts(batches))
    assert_triplets(batches, labels)
    assert len(batches) == len(list(loop)) and len(source.reads) < 1.5 * sum(map(len, batches))


class Sample:
    def __init__(self, index, alive):
        self.index, self.payload = index, np.zeros(100 if index < 8 else 400)
        alive.add(self)


@pytest.mark.parametrize(("buffer", "most"), [(64, 64 + 8), ("56kB", 32)])
def test_the_buffer_keeps_its_bound(buffer, most):
    """In bytes, the samples turn out four times as large, and some partners are read again."""
    alive, labels = weakref.WeakSet(), np.arange(600) % 2

    def loader(source, **options):
        return Loader(source, 8, draws=triplets(labels), **options)

    own = loader(
        Calls(600, lambda index: Sample(index, alive)),
        echo=Echo(3, buffer=buffer),
        collate=lambda samples: np.array([sample.index for sample in samples]),
    )
    held, found = [], []
    with warnings.catch_warnings(action="ignore"):
        for batch in own.batches():
            held.append(len(alive))
            found.append(batch.draws["positive"])
    assert 8 < max(held) <= most
    plain = loader(range(600), echo=Echo(3, buffer=own.state_dict()["echo"]["buffer"]["samples"]))
    assert_same(found, [draws["positive"].ravel() for _, draws in plain])


@inline_and_threads
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("replace", [True, False])
def test_unreadable_samples_are_no_partners_whenever_they_were_found(workers, on_error, replace):
    labels, bad = np.arange(120) % 15, range(0, 120, 7)

    def loader(**options):
        draws = within(2, same=labels, exclude_self=True, replace=replace)
        options |= {"echo": Echo(3, buffer=32), "draws": draws, "on_error": on_error}
        return Loader(Counted(120, bad), 8, shuffle=True, **options)

    first = loader()
    with loader(workers=workers) as second, warnings.catch_warnings(action="ignore"):
        batches = list(islice(loop := first.batches(), 20))
        second.load_state_dict(first.state_dict())
        batches += loop
        assert_same(facts(second.batches()), facts(batches[20:]))
    assert sorted(first.stats.skipped) == list(bad)
    for batch in batches:
        assert_same(batch.draws, batch.draw_ids)
        assert (batch.draws % 7).all() and (labels[batch.ids] == labels[batch.draws].T).all()
        assert (batch.ids != batch.draws.T).all()
        assert replace or (batch.draws[:, 0] != batch.draws[:, 1]).all()


def test_a_row_whose_partners_are_all_unreadable_raises():
    draws = within(same=np.arange(40) // 2, exclude_self=True)
    loader = Loader(Counted(40, [9]), 4, echo=Echo(2, buffer=16), draws=draws, on_error="skip")
    with warnings.catch_warnings(action="ignore"), pytest.raises(ladle.SampleError, match="9"):
        list(loader)


def test_fresh_partners_share_the_cache():
    options = {"echo": Echo(2, buffer=16), "cache": ladle.Cache("1MB")}
    loader = Loader(Calls(100), 4, draws=triplets(np.arange(100) % 50), **options)
    assert_triplets(loader.batches(), np.arange(100) % 50)
    assert loader.stats.reads <= 101 and loader.stats.cache_hits > 100


@inline_and_threads
@pytest.mark.filterwarnings("ignore:Two reads")
def test_new_weights_of_a_mix_leave_the_buffer_as_it_is(workers):
    stamps, found = iter(range(10**6)), {}
    parts = {
        name: Calls(500, lambda index, first=first: (first + index, next(stamps)))
        for name, first in (("a", 0), ("b", 500))
    }
    mix, labels = ladle.Mix(parts, length=200), np.arange(1000) % 2
    options = {"echo": Echo(2, buffer=80), "draws": triplets(labels), "workers": workers}
    with Loader(mix, 20, shuffle=True, **options) as loader:
        for epoch in range(2):
            for batch in loader.batches():
                mix.weights = {"a": 0, "b": 1 + batch.step} if batch.step % 2 else {"a": 1, "b": 1}
                assert_same(batch.draws["positive"][0], batch.draw_ids["positive"])
                for ids, marks in (batch.data, *batch.draws.values()):
                    assert epoch == 0 or (ids >= 500).all()
                    for index, mark in zip(ids.ravel(), marks.ravel(), strict=True):
                        assert found.setdefault((epoch, index), mark) == mark


def test_fresh_draws_that_were_prefetched_follow_a_new_factor():
    labels = np.arange(200) % 10
    options = {"echo": Echo(4, buffer=16), "draws": Draws(1, same=labels), "workers": THREADS}
    with Loader(np.arange(200), 8, shuffle=True, **options) as loader:
        for batch in loader.batches():
            assert (labels[batch.draws[:, 0]] == labels[batch.ids]).all()
            loader.echo_factor = (1, 4)[batch.step // 3 % 2]


def test_automatic_workers_and_a_profile():
    options = {"echo": Echo(2, buffer=32), "draws": triplets(np.arange(100) % 20)}
    with Loader(Calls(100), 8, workers="auto", **options) as loader:
        assert_same(facts(loader.batches()), facts(Loader(Calls(100), 8, **options).batches()))
    clone = LoaderClones(loader).whole(None)
    rows, draws = clone.next()
    assert (draws["positive"][:, 0] % 20 == rows % 20).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"draws": within(), "echo": None}, r"has none. Give it echo=Echo\(factor\)"),
        (lambda: {"draws": Draws(1, within="buffer")}, "within is 'buffer'. Use 'echo'"),
        (lambda: {"draws": Draws(1, within=True)}, "within is True"),
        (lambda: {"draws": within(source=range(5))}, "only the loader's own samples"),
        (lambda: {"draws": within(callbacks=False), "prepare": int}, "what prepare returned"),
        (lambda: {"draws": within(), "source": ladle.Stream(list)}, "stream has no ids to read"),
        (lambda: {"draws": within(same=range(30), exclude_self=True)}, "has 0 samples to choose"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        Loader(**{"source": range(30), "batch_size": 4, "echo": Echo(2)} | options())
