"""The ids and the saved states of the orders that need more than a seed. They never change."""

import json

import numpy as np
import pytest
from support import GOLDEN, as_version_1

import ladle
from ladle.orders.spec import snapshots_of

SAVED = GOLDEN / "state-v1-orders.json"


def golden_loader(name, samples):
    """The loaders that saved the golden states. Neither they nor the file may ever change."""
    spread = np.arange(samples) * 7 % 11 % 5 + 1
    ledger = ladle.Ledger(samples)
    ledger.record(next(ladle.Loader(range(samples), samples).batches()), spread / 4)
    snapshots_of("ledger", ledger).freeze(1)
    series = ladle.Windows([np.arange(samples - 20), np.arange(3), np.arange(17)], 1)
    mix = ladle.Mix([range(samples), range(5), range(9)], [3, 1, 2], length=samples)
    options = {
        "batches": {"order": ladle.ShuffleBatches()},
        "tiled": {"order": ladle.Runs(), "source": series},
        "all": {"order": ladle.Runs("all"), "source": series},
        "lanes": {"order": ladle.Lanes(shuffle=True), "source": series},
        "buckets": {"order": ladle.Buckets(spread, pool=10), "last": "drop"},
        "tokens": {"order": ladle.Buckets(spread), "batch_size": ladle.Tokens(9)},
        "classes": {"order": ladle.ClassBalanced(spread, per_class=2)},
        "stages": {"order": ladle.Curriculum(spread, stages=3)},
        "pacing": {"order": ladle.Curriculum(spread, pacing=lambda turn: 0.5 + turn / 4)},
        "weighted": {"order": ladle.Weighted(spread / 3)},
        "hardest": {"order": ladle.Hardest(ledger)},
        "prune": {"order": ladle.Prune(ledger, until=9)},
        "mix": {"source": mix, "shuffle": True},
        "draws": {
            "draws": {
                "any": ladle.Draws(2, replace=False, exclude_self=True),
                "pool": ladle.Draws(2, shared=True),
                "same": ladle.Draws(1, same=spread),
                "hard": ladle.Draws(1, other=spread, hard=ledger),
            }
        },
    }[name]
    return ladle.Loader(**{"source": range(samples), "batch_size": 4, "seed": 3} | options), mix


def following(loader):
    batch = next(loader.batches())
    drawn = {name: ids.tolist() for name, ids in (batch.draw_ids or {}).items()}
    return {"ids": batch.ids.tolist(), "weights": batch.loss_weights.round(9).tolist(), **drawn}


def run_to_the_golden_place(name, samples):
    loader, mix = golden_loader(name, samples)
    loader.set_epoch(1)
    mix.weights = [1, 1, 2]
    loop = loader.batches()
    next(loop), next(loop)
    return loader.state_dict(), following(loader.copy())


@pytest.mark.parametrize(
    "golden", json.loads(SAVED.read_text()), ids=lambda one: f"{one['name']} {one['samples']}"
)
def test_version_1_opens_and_is_what_a_run_gives(golden):
    loader, _ = golden_loader(golden["name"], golden["samples"])
    loader.load_state_dict(golden["state"])
    assert as_version_1(loader.state_dict()) == golden["state"]
    assert following(loader) == golden["next"]
    state, batches = run_to_the_golden_place(golden["name"], golden["samples"])
    assert (as_version_1(state), batches) == (golden["state"], golden["next"])
