"""A look and a validation cost a loader nothing, whatever it reads. All adapters build on this."""

import math

import numpy as np
import pytest
from support import Counting

import ladle
from ladle import Loader
from ladle.training.looks import AdapterLoop, first_epoch, peek_batch

X = np.arange(40)


def noisy(sample, rng):
    return sample + rng.random()


def hardest():
    ledger = ladle.Ledger(len(X))
    ledger.record(X, X)
    return Loader(X, 4, order=ladle.Hardest(ledger))


LOADERS = {
    "shuffled": lambda: Loader(X, 4, shuffle=True),
    "one batch": lambda: Loader(X, 40, shuffle=True),
    "quarters": lambda: Loader(X, 4, shuffle=True, epoch_length=ladle.Passes(1 / 4)),
    "steps": lambda: Loader(X, 4, shuffle=True, epoch_length=ladle.Steps(3)),
    "a ramp": lambda: Loader(X, ladle.Ramp(2, 8, samples=30), shuffle=True, last="drop"),
    "threads": lambda: Loader(X, 4, shuffle=True, augment=noisy, workers=ladle.Threads(2)),
    "a rank": lambda: Loader(X, 4, shuffle=True, shard=ladle.Shard(1, 3)),
    "echo": lambda: Loader(X, 4, shuffle=True, augment=noisy, echo=ladle.Echo(2, buffer=24)),
    "a mix": lambda: Loader(ladle.Mix([X, -X], [0.75, 0.25]), 4, shuffle=True),
    "groups": lambda: Loader(X, 4, order=ladle.ShuffleBatches()),
    "feedback": hardest,
    "a stream": lambda: Loader(ladle.Stream(lambda: Counting(40), shuffle_buffer=5), 4),
    "parts": lambda: Loader(
        ladle.Stream(lambda part: iter(X[part::2]), parts=2), 4, epoch_length=ladle.Steps(3)
    ),
}


def values(batches):
    return [batch.data.tolist() for batch in batches]


def resumed(make):
    """Return a loader that has been resumed two steps into its run."""
    first, second = make(), make()
    loop = AdapterLoop(first, repeat=True)
    next(loop), next(loop)
    second.peek()  # Its ledger takes the snapshot that the state needs.
    second.load_state_dict(first.state_dict())
    first.close()
    return second


def trained(make):
    list((loader := make()).batches())
    return loader


@pytest.mark.parametrize("start", [lambda make: make(), trained, resumed])
@pytest.mark.parametrize("name", LOADERS)
def test_no_look_and_no_validation_changes_what_comes_next(name, start):
    make = LOADERS[name]
    with start(make) as loader, start(make) as undisturbed, make() as new:
        first, epoch = values(new.batches()), loader.epoch
        # A ledger keeps one snapshot, and each further plain look would begin another epoch.
        for _ in range(1 if name == "feedback" else 3):
            next(loader.batches())
        looked = next(AdapterLoop(loader))
        assert loader.epoch == epoch
        assert peek_batch(loader).data.tolist() == looked.data.tolist()
        for _ in range(2):
            with first_epoch(loader) as own:
                assert values(own.batches()) == first
        # The entry of a feedback order also tells whether its snapshot has been taken yet.
        skipped = {"order": None} if name == "feedback" else {}
        assert loader.state_dict() | skipped == undisturbed.state_dict() | skipped
        next(loader.batches())
        for _ in range(2):
            assert values(AdapterLoop(loader)) == values(undisturbed.batches())


def test_a_plain_loop_begins_before_an_adapters_look_but_not_before_a_plain_one():
    loader, wanted = LOADERS["shuffled"](), values(LOADERS["shuffled"]().batches())
    next(AdapterLoop(loader))
    assert loader.peek().tolist() == wanted[0]
    next(AdapterLoop(loader))
    assert values(loader.batches()) == wanted
    next(iter(loader))
    assert loader.epoch == 2


@pytest.mark.parametrize("name", ["shuffled", "groups", "echo"])
def test_steering_after_a_look_holds(name):
    loader, wanted = LOADERS[name](), LOADERS[name]()
    next(iter(loader))
    for one in (loader, wanted):
        one.batch_size = 2
        if name == "echo":
            one.echo_factor = 3
    assert values(AdapterLoop(loader)) == values(wanted.batches())


def test_what_is_no_look():
    loader = Loader(X, 40)
    for epoch in range(3):
        assert [batch.epoch for batch in AdapterLoop(loader)] == [2 * epoch]
        list(loader)
    loader = Loader(X, 4, on_break="continue")
    loop = iter(loader)
    next(loop), next(loop)
    assert next(AdapterLoop(loader, free=0)).step == 2
    assert next(AdapterLoop(loader)).step == 3
    loader.set_epoch(1)
    assert next(AdapterLoop(loader)).epoch == 1


def test_a_look_that_ends_late_leaves_a_newer_loop_alone():
    loader = Loader(X, 16)
    late = AdapterLoop(loader, free=math.inf, repeat=True)
    assert [next(late).epoch for _ in range(4)] == [0, 0, 0, 1]
    newer = AdapterLoop(loader)
    assert next(newer).step == 0
    late.close()
    assert next(newer).step == 1


def test_a_loop_that_only_ever_looks_is_warned():
    loader = Loader(X, 4, on_break="continue")
    with pytest.warns(UserWarning, match="keep one iterator"):
        assert {next(AdapterLoop(loader)).step for _ in range(100)} == {0}
