"""Curriculum, Weighted, Hardest and Prune. The laws they share are in laws/."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Calls, Log, every_worker, flat, ids_of, on_two_ranks

import ladle
from ladle import Curriculum, Hardest, Ledger, Loader, Passes, Prune, Shard, Steps, Weighted
from ladle.orders.weighted import CumulativeWeights


def filled(losses):
    ledger = Ledger(len(losses))
    ledger.record(next(Loader(range(len(losses)), len(losses)).batches()), np.array(losses))
    return ledger


def counts(loader, samples):
    return np.bincount(flat(ids_of(loader)), minlength=samples)


@pytest.mark.parametrize(
    "order", [Curriculum(np.arange(100) // 50), Curriculum(np.arange(100.0), stages=2)], ids=repr
)
def test_curriculum_is_not_wrecked(order):
    loader = Loader(range(100), 10, order=order)
    first, second = flat(ids_of(loader)), flat(ids_of(loader))
    for ids in (first, second):
        assert sorted(ids[:50]) == list(range(50)) != ids[:50]
        assert sorted(ids[50:]) == list(range(50, 100)) != ids[50:]
    assert first != second


def test_pacing():
    order = Curriculum(-np.arange(100), pacing=lambda turn: 0.1 + 0.2 * turn)
    loader = Loader(range(100), 10, order=order)
    assert loader.total_steps(7) == 1 + 3 + 5 + 7 + 9 + 10 + 10
    for easiest in (10, 30, 50, 70, 90, 100, 100):
        assert sorted(flat(ids_of(loader))) == list(range(100 - easiest, 100))


def test_ties_do_not_favour_low_ids():
    ids = flat(ids_of(Loader(range(1000), 100, order=Curriculum([0] * 1000, pacing=lambda _: 0.2))))
    assert 400 < np.mean(ids) < 600


@given(st.lists(st.integers(0, 50), min_size=1, max_size=30).filter(any), st.integers(1, 200))
def test_each_sample_comes_as_often_as_it_is_due(weights, length):
    order, due = Weighted(weights, length=length), np.array(weights) * length / sum(weights)
    found = counts(Loader(range(len(weights)), 7, order=order), len(weights))
    assert ((np.floor(due) <= found) & (found <= np.ceil(due))).all()


def test_fractions_of_a_turn_add_up():
    loader = Loader(range(4), 4, order=Weighted([0.01, 0.09, 0.3, 0.6]), epoch_length=Passes(2000))
    assert counts(loader, 4) / 8000 == pytest.approx([0.01, 0.09, 0.3, 0.6], abs=0.006)


def test_weights_of_over_2_to_the_24_samples():
    weights = np.zeros(2**24 + 9, np.uint8)
    weights[[3, -1]] = 1, 3
    order = Weighted(weights, length=400)
    ranks = [Loader(Calls(len(weights)), 50, order=order, shard=Shard(rank, 2)) for rank in (0, 1)]
    assert sorted(flat(flat(map(ids_of, ranks)))) == [3] * 100 + [len(weights) - 1] * 300


@given(st.lists(st.sampled_from([0, 1e-12, 1e-3, 1, 7, 1e6]), min_size=1, max_size=300).filter(any))
def test_a_point_falls_to_the_sample_that_a_full_search_finds(weights):
    line = CumulativeWeights(np.array(weights))
    beside = [np.nextafter(line.ends, way) for way in (0, np.inf)]
    points = np.concatenate([line.ends, *beside, np.linspace(0, line.ends[-1], 500)])
    assert line.find(points).tolist() == line.ends.searchsorted(points, "right").tolist()


def test_hardest_follows_the_loss_above_a_floor():
    losses = [0.0] * 90 + [1.0] * 5 + [3.0] * 5
    loader = Loader(range(100), 100, order=Hardest(filled(losses)), epoch_length=Passes(500))
    due = 0.2 + 0.8 * np.array(losses) / np.mean(losses)
    assert counts(loader, 100) / 500 == pytest.approx(due, abs=0.08)


@pytest.mark.parametrize("losses", [[0.0] * 9, [math.nan] * 9, [-2.0] * 9])
def test_hardest_is_a_shuffle_with_nothing_to_go_by(losses):
    batch = next(Loader(range(9), 9, order=Hardest(filled(losses))).batches())
    assert sorted(batch.ids) == list(range(9)) and batch.weight == pytest.approx(1)


@pytest.mark.parametrize("make", [Hardest, lambda ledger: Hardest(ledger, power=2), Prune])
def test_the_weighted_loss_is_unbiased(make):
    losses = np.random.default_rng(0).exponential(size=40) ** 2
    gradients = np.where(losses < np.median(losses), 1.0, 5.0)
    loader = Loader(gradients, 100, order=make(filled(losses)), epoch_length=Passes(1500))
    batches = list(loader.batches())
    assert np.mean([batch.data.mean() for batch in batches]) > 3.4
    estimate = np.mean([batch.data @ batch.loss_weights for batch in batches])
    assert estimate == pytest.approx(3, abs=0.06)


def test_prune_skips_only_the_well_learnt_and_ends_with_all():
    loader = Loader(range(100), 5, order=Prune(filled(np.arange(100.0)), quantile=0.6, until=4))
    assert loader.total_steps(6) == 20 + 3 * 14 + 2 * 20
    passes = [counts(loader, 100) for _ in range(6)]
    assert all((passes[whole] == 1).all() for whole in (0, 4, 5))
    for found in passes[1:4]:
        assert found.max() == 1 and found[:60].sum() == 30 and found[60:].all()
    assert (passes[1] != passes[2]).any()


def train(loader, ledger, epochs):
    """Yield the ids of each step. The losses depend on the step, so each epoch is another."""
    while loader.epoch < epochs:
        for batch in loader.batches():
            assert batch.data.tolist() == batch.ids.tolist() and len(loader)
            ledger.record(batch, (batch.ids * (batch.step + 3) % 11) ** 2.0)
            yield batch.ids.tolist()


@every_worker
def test_the_last_step_counts_and_nothing_is_read_past_it(workers, tmp_path):
    ledger, log = Ledger(40), Log(tmp_path / "reads")
    with Loader(Calls(40, log), 4, order=Hardest(ledger, floor=0.01), workers=workers) as loader:
        for batch in loader.batches():
            assert len(loader) and loader.state_dict()
            ledger.record(batch, np.full(4, float(batch.step == 9)))
        assert len(log.numbers()) == 40
        assert np.isin(flat(ids_of(loader)), batch.ids).mean() > 0.9


@pytest.mark.parametrize("stop", [7, 10, 13, 20])
@pytest.mark.parametrize(("make", "length"), [(Prune, Passes(1)), (Hardest, Steps(5))])
def test_resume_with_the_ledger(make, length, stop, tmp_path):
    def build():
        ledger = Ledger(40)
        return Loader(np.arange(40), 4, order=make(ledger), epoch_length=length), ledger

    whole, (loader, ledger) = list(train(*build(), 5)), build()
    steps = train(loader, ledger, 5)
    before = [next(steps) for _ in range(stop)]
    state = json.dumps(loader.state_dict())
    ledger.save(tmp_path / "ledger")
    loader, ledger = build()
    loader.load_state_dict(json.loads(state))
    ledger.load(tmp_path / "ledger")
    assert before + list(train(loader, ledger, 5)) == whole


def test_resume_without_the_ledger_is_refused():
    first = Loader(range(9), 3, order=Hardest(filled(np.arange(9.0))))
    ids_of(first, 1)
    second, state = Loader(range(9), 3, order=Hardest(Ledger(9))), first.state_dict()
    second.load_state_dict(state)
    with pytest.raises(ladle.StateError, match="Load the ledger that was saved with the state"):
        second.peek()
    state["order"]["layout"]["snapshot"] = None
    second.load_state_dict(state)
    assert len(ids_of(second)) == 2


def test_forgetting_the_weights_or_the_ledger_warns():
    loader = Loader(np.arange(9), 3, order=Prune(Ledger(9)))
    with pytest.warns(UserWarning, match="use batch.loss_weights"):
        list(loader)
    with pytest.warns(UserWarning, match="The ledger is still empty in epoch 1"):
        list(loader.batches())


def test_ranks_prune_by_the_merged_ledger(tmp_path):
    program = """
        import numpy as np, torch.distributed as dist, ladle
        dist.init_process_group("gloo")

        def steps(**options):
            ledger = ladle.Ledger(60)
            order = ladle.Prune(ledger)
            loader = ladle.Loader(range(60), global_batch_size=6, order=order, **options)
            for _ in range(3):
                for batch in loader.batches():
                    ledger.record(batch, batch.ids * 7 % 60 + 1.0 * batch.epoch)
                    yield batch.ids[batch.mask].tolist()

        found = [None, None]
        dist.all_gather_object(found, list(steps()))
        dist.destroy_process_group()
        alone = map(sorted, steps(shard=None))
        print([sorted(one + other) for one, other in zip(*found)] == list(alone), end="")
    """
    assert on_two_ranks(tmp_path, program) == "TrueTrue"


def test_ranks_without_a_process_group_are_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="cannot merge the ledgers of 2 ranks"):
        Loader(range(9), 3, order=Hardest(Ledger(9))).peek()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Weighted([1, math.nan]), r"weights\[1\] is nan"),
        (lambda: Weighted([0, 0]), "All the weights are 0"),
        (lambda: Weighted(["a"]), "Give numbers"),
        (
            lambda: Loader(range(3), 1, order=Weighted([1, 2])),
            "for 2 samples, and the source has 3",
        ),
        (lambda: Curriculum([1], stages=2, pacing=abs), "Keep one"),
        (lambda: Loader(range(1), 1, order=Curriculum([1], pacing=abs)), r"pacing\(0\) is 0"),
        (lambda: Hardest(np.ones(3)), "Pass a ladle.Ledger"),
        (lambda: Hardest(Ledger(3), floor=0), "floor is 0"),
        (lambda: Prune(Ledger(3), 1), "share is 1. Use a number at least 0 and below 1"),
        (lambda: Loader(range(4), 1, order=Prune(Ledger(3))), "The ledger is for 3 samples"),
        (
            lambda: Loader(range(3), 1, order=Prune(Ledger(3)), epoch_length=Steps(2)),
            "whole passes",
        ),
        (lambda: Loader(range(3), 1, order=Prune(Ledger(3)), echo=ladle.Echo(2)), "Echo cannot"),
        (
            lambda: Loader(range(3), 1, order=Hardest(Ledger(3)), epoch_length=Passes(math.inf)),
            "Use Steps",
        ),
    ],
)
def test_refusals(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
