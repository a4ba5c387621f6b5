"""`Weighted.weights`, set while a loader runs."""

import copy
import pickle

import numpy as np
import pytest
from support import flat, ids_of
from support.corpora import saved, take

import ladle
from ladle import Echo, Loader, Shard, Threads, Weighted
from ladle.steering.loader_view import view_of

EVEN = np.arange(400) % 2 == 0


def make(weights=EVEN, **options):
    order = Weighted(weights)
    return Loader(np.arange(len(weights)), 4, order=order, on_break="continue", **options), order


@pytest.mark.parametrize("how", [iter, Loader.batches])
@pytest.mark.parametrize(
    "options",
    [{}, {"workers": Threads(2)}, {"echo": Echo(2, buffer=64)}, {"shard": Shard(1, 2)}],
    ids=["inline", "threads", "echo", "ranks"],
)
def test_new_weights_hold_for_the_next_batch(options, how):
    loader, order = make(**options)
    with loader:
        steps, odd = len(loader), False
        for step, batch in enumerate(how(loader)):
            assert ((batch if how is iter else batch.data) % 2 == odd).all()
            if step % 7 == 5:
                order.weights, odd = order.weights == 0, not odd
        assert step + 1 == steps == loader.state_dict()["place"]["step"]
        expected = make(order.weights, **options | {"workers": 0})[0]
        expected.set_epoch(1)
        assert ids_of(loader) == ids_of(expected)


def test_a_resume_restores_the_weights():
    loader, order = make()
    first = saved(loader)
    take(loader, 3)
    order.weights = weights = np.random.default_rng(0).random(400)
    state, (resumed, own) = saved(loader), make()
    with pytest.warns(UserWarning, match="overrides the weights of Weighted"):
        resumed.load_state_dict(state)
    assert own.weights.tolist() == weights.tolist() and saved(resumed) == state
    assert take(resumed, 120) == take(loader, 120)
    assert (state["version"], first["version"]) == (3, 2)
    assert state["order"].keys() == first["order"].keys()
    resumed.load_state_dict(first)
    assert own.weights.tolist() == EVEN.tolist() and saved(resumed) == first


def test_a_state_only_checks_weights_that_are_too_many():
    weights = np.random.default_rng(0).random(400_000)
    (loader, order), (resumed, own) = make(np.ones(400_000)), make(np.ones(400_000))
    order.weights = weights
    state, checkpoint = saved(loader), view_of(loader).checkpoint()
    assert len(str(state)) < 1000
    with pytest.raises(ladle.StateError, match=r"Set order\.weights to what they were"):
        resumed.load_state_dict(state)
    own.weights = weights
    resumed.load_state_dict(state)
    assert take(resumed, 2) == take(loader, 2)
    order.weights = np.arange(400_000) == 7
    view_of(loader).rewind(checkpoint)
    assert take(loader, 1) == [[7] * 4]
    state["order"]["fingerprint"] = None
    loader.load_state_dict(state)
    assert take(loader, 1) == [[7] * 4]


def test_other_arguments_and_damaged_weights_are_refused():
    loader, order = make()
    order.weights = ~EVEN
    state = saved(loader)
    with pytest.raises(ladle.StateError, match="gives other ids"):
        Loader(np.arange(400), 4, order=Weighted(EVEN, length=9)).load_state_dict(state)
    state["order"]["fingerprint"][1] += 1
    with pytest.raises(ladle.StateError, match="do not match their checksum"):
        make()[0].load_state_dict(state)


def test_a_copy_follows_the_weights_that_are_set_and_keeps_those_that_it_loads():
    loader, order = make()
    twin, even = loader.copy(), saved(loader)
    loop = iter(twin)
    next(loop), next(loop)
    order.weights = ~EVEN
    assert (next(loop) % 2).all()
    twin.load_state_dict(even)
    assert not (twin.peek() % 2).any() and (loader.peek() % 2).all()
    copy.copy(order).weights = EVEN
    assert (pickle.loads(pickle.dumps(loader)).peek() % 2).all()


def test_ranks_that_set_other_weights_have_other_signatures():
    (one, order), (other, _) = make(shard=Shard(0, 2)), make(shard=Shard(1, 2))
    order.weights = EVEN + 1e-9
    take(one, 1), take(other, 1)
    assert view_of(one).rank_signature() != view_of(other).rank_signature()


def test_writing_in_place_is_never_silent():
    weights = np.ones(400)
    loader, order = make(weights)
    with pytest.raises(ValueError, match="read-only"):
        order.weights[3] = 0
    with pytest.raises(ValueError, match="read-only"):
        pickle.loads(pickle.dumps(order)).weights *= 2
    flat(loader)
    weights[3] = 0
    with pytest.warns(UserWarning, match="changed in place.*order.weights = weights"):
        assert 3 in flat(loader)
    order.weights = weights
    assert 3 not in flat(loader)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 2], "is for 2 samples"), (EVEN * 0, "All the weights"), (EVEN - 0.5, r"weights\[1\]")],
)
def test_bad_weights_change_nothing(weights, message):
    _, order = make()
    with pytest.raises(ValueError, match=message):
        order.weights = weights
    assert order.weights.tolist() == EVEN.tolist()
