"""Which ids a ledger files a subset's losses under. Each sample's loss is its id in the whole."""

import copy
import pickle

import numpy as np
import pytest

import ladle
from ladle import Ledger, Loader
from ladle.sources.combine.subset import subset

WHOLE = np.arange(40)
TRAIN, TEST = ladle.split(WHOLE, [30, 10])


def chosen(source, ids):
    return Ledger(len(source)).subset(source, ids)


def recorded(source, samples, **options):
    ledger = Ledger(samples)
    with Loader(source, 4, **options) as loader:
        for batch in loader.batches():
            for micro in batch.microbatches(3):
                ledger.record(micro, micro.data[0] if isinstance(micro.data, tuple) else micro.data)
    return ledger


SOURCES = {
    "a split": TRAIN,
    "a ledger's": chosen(WHOLE, [39, 7, 7, 20, 1]),
    "a mask": subset(TRAIN, TRAIN.ids % 3 == 0),
    "nested": chosen(ladle.split(TRAIN, [20, 10])[0], [19, 0, 5]),
    "resampled": subset(WHOLE, WHOLE[::-1] // 2),
    "in a tuple": (TEST, ladle.split(-WHOLE, [30, 10])[1], np.zeros(10)),
    "in a Concat": ladle.Concat([TEST, WHOLE, chosen(WHOLE, [3, 4])]),
    "in a Mix": ladle.Mix([TRAIN, chosen(WHOLE, [3, 4])], [0.5, 0.5]),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "last": "pad", "workers": ladle.Threads(2), "prepare": copy.copy}],
    ids=["inline", "threads"],
)
@pytest.mark.parametrize("name", SOURCES)
def test_a_ledger_of_the_whole_gets_the_ids_of_the_whole(name, options):
    ledger = recorded(SOURCES[name], len(WHOLE), **options)
    seen = np.flatnonzero(ledger.times_seen)
    np.testing.assert_array_equal(ledger.last_loss[seen], seen)
    assert ledger.times_seen.sum() == len(Loader(SOURCES[name], 1))


def test_a_ledger_of_a_part_gets_the_ids_of_that_part():
    np.testing.assert_array_equal(recorded(TRAIN, 30).last_loss, TRAIN.ids)
    np.testing.assert_array_equal(recorded(TRAIN, 35).last_loss[:30], TRAIN.ids)
    inner = recorded(chosen(TRAIN, [29, 2]), 30)
    np.testing.assert_array_equal(inner.last_loss[[29, 2]], TRAIN.ids[[29, 2]])
    joined = recorded(ladle.Concat([TRAIN, TEST]), 40)
    np.testing.assert_array_equal(joined.last_loss, [*TRAIN.ids, *TEST.ids])


def test_an_order_that_follows_the_ledger_keeps_its_own_ids():
    source, ledger = SOURCES["resampled"], Ledger(40)
    for batch in Loader(source, 8, order=ladle.Prune(ledger)).batches():
        ledger.record(batch, batch.data)
    np.testing.assert_array_equal(ledger.last_loss, source.ids)


def test_what_has_no_place_in_the_ledger_is_refused():
    with pytest.raises(ValueError, match="no one place"):
        recorded((TEST, chosen(WHOLE, range(10))), 40)
    with pytest.raises(ValueError, match="outside a ledger"):
        recorded(ladle.Concat([TRAIN, chosen(WHOLE + 100, range(20))]), 40)
    batch = next(Loader(TRAIN, 4).batches())
    Ledger(40).record(copy.deepcopy(batch), batch.data)
    sent = pickle.loads(pickle.dumps(batch))
    Ledger(30).record(sent, batch.data)
    with pytest.raises(ValueError, match="pickled"):
        Ledger(40).record(sent, batch.data)
