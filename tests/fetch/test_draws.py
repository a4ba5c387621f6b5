"""Draws. The laws that they keep are in laws/."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Calls, Log, assert_same, every_worker, flat

import ladle
from ladle import Draws, Loader

LABELS = np.arange(30) % 4


def drawn(draws, source=None, epochs=1, **options):
    """Return the id of each row, and the ids drawn for it."""
    loader = Loader(np.arange(30) if source is None else source, 8, draws=draws, **options)
    batches = flat(loader.batches() for _ in range(epochs))
    return (np.concatenate([getattr(one, name) for one in batches]) for name in ("ids", "draw_ids"))


def filled(losses):
    ledger = ladle.Ledger(len(losses))
    ledger.record(next(Loader(range(len(losses)), len(losses)).batches()), losses)
    return ledger


@every_worker
@pytest.mark.parametrize("by_column", [True, False])
def test_draws_have_the_structure_of_the_source(by_column, workers):
    x, y = np.arange(600, dtype=np.float32).reshape(100, 2, 3), np.arange(100)
    source = {"x": x, "y": y} if by_column else [{"x": x[i], "y": i} for i in range(100)]
    with Loader(source, 32, shuffle=True, draws=Draws(80), workers=workers) as loader:
        plain = loader.copy()
        for batch, (data, draws) in zip(loader.batches(), plain, strict=True):
            assert batch.draw_ids.shape == (len(batch), 80) and batch.draw_ids.dtype == np.int64
            assert_same(batch.draws, {"x": x[batch.draw_ids], "y": batch.draw_ids})
            assert_same((data, draws), (batch.data, batch.draws))
        plain.close()


def test_draws_are_even_and_repeat_for_a_seed():
    _, ids = drawn(Draws(100), epochs=10)
    assert np.bincount(ids.ravel()) == pytest.approx([1000] * 30, rel=0.12)
    assert len({tuple(row) for row in ids}) == 300
    assert (ids == list(drawn(Draws(100), epochs=10))[1]).all()
    assert (ids == list(drawn(Draws(100), epochs=10, seed=1))[1]).mean() < 0.05


@given(st.sampled_from([None, "same", "other"]), st.booleans(), st.sampled_from("rdh"))
def test_every_choice_and_no_other_is_drawn(kind, exclude_self, manner):
    options = {"d": {"replace": False}, "h": {"hard": filled(np.arange(30.0))}}.get(manner, {})
    options |= {kind: LABELS} if kind else {}
    rows, ids = drawn(Draws(6, exclude_self=exclude_self, **options), epochs=300 // 5, shuffle=True)
    alike = LABELS[:, None] == LABELS
    allowed = {None: alike | True, "same": alike, "other": ~alike}[kind]
    allowed = allowed & ~(np.eye(30, dtype=bool) & exclude_self)
    found = np.zeros((30, 30), bool)
    found[rows[:, None], ids] = True
    assert not (found & ~allowed).any() and found.sum() > 0.97 * allowed.sum()
    assert manner != "d" or all(len(set(row)) == 6 for row in ids)


def test_without_replacement_every_order_is_as_likely():
    _, ids = drawn(Draws(3, replace=False), np.arange(4), epochs=600)
    assert list(Counter(map(tuple, ids)).values()) == pytest.approx([100] * 24, rel=0.35)


def test_hard_negatives_follow_the_ledger_from_epoch_to_epoch():
    ledger = filled(100.0 * (np.arange(30) == 5))
    draws = Draws(50, other=LABELS, hard=ledger)
    with Loader(np.arange(30), 8, draws=draws, workers=ladle.Threads(2)) as loader:
        for hardest in (5, 6):
            for batch in loader.batches():
                assert (batch.draws[LABELS[batch.ids] != LABELS[hardest]] == hardest).mean() > 0.7
                ledger.record(batch, 1e6 * (batch.ids == 6))


def test_validation_draws_from_the_training_set():
    train, labels = np.arange(1000, 1010), np.arange(10) % 5
    loader = Loader(np.arange(30), 30, draws=Draws(9, train, same=(LABELS, labels)))
    batch = next(loader.batches())
    assert (batch.draws == train[batch.draw_ids]).all()
    assert (labels[batch.draw_ids] == LABELS[:, None]).all()


@every_worker
def test_a_stream_draws_from_another_source(workers):
    stream = ladle.Stream(lambda: iter(range(21)))
    with Loader(stream, 4, draws=Draws(2, np.arange(9) * 10), workers=workers) as loader:
        batches = list(loader.batches())
    assert all((batch.draws == 10 * batch.draw_ids).all() for batch in batches)
    expected = list(drawn(Draws(2, range(9)), range(21)))[1]
    assert_same(np.concatenate([batch.draw_ids for batch in batches]), expected)


def test_named_draws_and_a_shared_pool_in_micro_batches_on_jax():
    named = {"pool": Draws(5, shared=True), "words": Draws(2, list("abcdef")), "own": Draws(3)}
    loader = Loader(np.arange(30), 7, draws=named, to="torch", last="pad")
    batch = list(loader.batches())[-1]
    assert list(batch.draws) == list(named) and batch.draws["pool"].shape == (5,)
    assert batch.draws["words"] == [["abcdef"[i] for i in row] for row in batch.draw_ids["words"]]
    assert (batch.draw_ids["own"][:2] == batch.draw_ids["own"][2:4]).all()
    for start, micro in zip((0, 3, 6), batch.to("jax").microbatches(3), strict=True):
        assert micro.draws["pool"].tolist() == batch.draw_ids["pool"].tolist()
        assert micro.draws["own"].tolist() == batch.draw_ids["own"][start : start + 3].tolist()
        assert micro.draws["own"].tolist() == micro.draw_ids["own"].tolist()
        assert micro.draws["words"] == batch.draws["words"][start : start + 3]
    alone = Loader(np.arange(30), 7, draws={"own": Draws(3)}, last="pad")
    assert_same(list(alone.batches())[-1].draw_ids["own"], batch.draw_ids["own"])


def test_an_id_drawn_twice_is_read_once(tmp_path):
    log = Log(tmp_path / "reads")
    memory = Calls(10, log)
    draws = {"one": Draws(20, memory), "other": Draws(20, memory)}
    batch = next(Loader(range(8), 8, draws=draws).batches())
    assert sorted(log.numbers()) == list(range(10))
    assert_same(batch.draws, batch.draw_ids)


@every_worker
def test_draws_go_through_the_callbacks(workers):
    options = {
        "prepare": lambda sample: sample * 10.0,
        "augment": lambda sample, rng: sample + rng.random(),
        "batch_transform": lambda data, rng: -data,
        "draws": {"cooked": Draws(9), "raw": Draws(9, callbacks=False)},
    }
    with Loader(np.arange(3), 3, workers=workers, **options) as loader:
        batch = next(loader.batches())
    assert_same(batch.draws["raw"], batch.draw_ids["raw"])
    noise = -batch.draws["cooked"] - 10 * batch.draw_ids["cooked"]
    assert ((noise > 0) & (noise < 1)).all() and len(np.unique(noise)) == 27
    assert_same(Loader(np.arange(3), 3, **options).peek(), (batch.data, batch.draws))


def test_draws_share_the_cache():
    loader = Loader(Calls(20), 5, draws=Draws(10), cache=ladle.Cache("1MB"))
    list(loader)
    reads = loader.stats.reads
    list(loader)
    assert loader.stats.reads - reads <= 1 and reads < 30


def test_draws_and_collates():
    tokens = [{"tokens": [index] * (index % 4 + 1)} for index in range(12)]
    batch = next(Loader(tokens, 6, draws=Draws(5), collate=ladle.Pad()).batches())
    assert batch.draws["tokens"].shape == (6, 5, 4)
    assert (batch.draws["tokens"][:, :, 0] == batch.draw_ids).all()
    assert [len(micro.draws["tokens"]) for micro in batch.microbatches(4)] == [4, 2]
    batch = next(Loader(range(12), 6, draws=Draws(5), collate=tuple).batches())
    for micro in batch.microbatches(4, cut=lambda data, rows: data[rows]):
        assert micro.draws == tuple(micro.draw_ids.ravel())


@every_worker
def test_each_use_of_an_echo_has_its_own_draws(workers):
    options = {"draws": Draws(4, same=LABELS), "echo": ladle.Echo(3, buffer=16), "workers": workers}
    with Loader(np.arange(30), 4, **options) as loader:
        uses = flat(zip(data, map(tuple, draws), strict=True) for data, draws in loader)
    assert len(set(uses)) == 90
    assert all((LABELS[list(draws)] == LABELS[row]).all() for row, draws in uses)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (lambda: 5, r"Pass ladle.Draws\(k\)"),
        (lambda: {1: Draws(1)}, "dict of them by name"),
        (lambda: Draws(0), "k of Draws is 0"),
        (lambda: Draws(1, same=LABELS, other=LABELS), "For triplets, name two"),
        (lambda: Draws(1, shared=True, exclude_self=True), "same for all rows"),
        (lambda: Draws(1, range(5), exclude_self=True), "Drop exclude_self"),
        (lambda: Draws(1, range(5), same=LABELS), "labels of the rows"),
        (lambda: Draws(1, same=LABELS[:9]), "for 9 samples, and the source has 30"),
        (lambda: Draws(31, replace=False), "has 30 samples to choose from"),
        (lambda: Draws(1, same=np.arange(30) > 0, exclude_self=True), "class False has 0 samples"),
        (lambda: Draws(1, other=np.zeros(30, int)), "class 0 has 0 samples"),
        (lambda: Draws(1, hard=ladle.Ledger(3)), "for 3 samples"),
    ],
)
def test_refusals(draws, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(range(30), 4, draws=draws())
