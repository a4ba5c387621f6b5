"""The ids and the states of `Buckets` and `Weighted` after steering, in version 3."""

import json

import numpy as np
import pytest
from support import GOLDEN
from support.corpora import SIZES, corpus, mix_of, saved, take

from ladle import Buckets, Loader, Mix, Tokens, Weighted

SAVED = GOLDEN / "state-v3-steered.json"
RUNS = ["tokens", "pooled rows", "listed mix", "named mix", "weighted"]
SPREAD = np.arange(90) * 7 % 11 + 1


def golden_loader(name, weights=(("web", 3), ("code", 1))):
    """The loaders that saved the golden states. Neither they nor the file may ever change."""
    lengths = {own: corpus(own) * 7 % 11 + 1 for own in SIZES}
    source, order = {
        "tokens": (np.arange(90), Buckets(SPREAD)),
        "pooled rows": (np.arange(90), Buckets(SPREAD, pool=20)),
        "listed mix": (Mix([np.arange(70), np.arange(70, 90)]), Buckets(SPREAD, pool=30)),
        "named mix": (mix_of(dict(weights), 90), Buckets(lengths)),
        "weighted": (np.arange(90), Weighted(SPREAD)),
    }[name]
    size = 4 if name in ("pooled rows", "weighted") else Tokens(24)
    return Loader(source, size, order=order, seed=3, on_break="continue"), source, order


def run_to_the_golden_place(name):
    loader, source, order = golden_loader(name)
    take(loader, 3)
    if name == "weighted":
        order.weights = SPREAD[::-1] / 3
    elif "mix" in name:
        source.weights = [1, 2] if name == "listed mix" else {"web": 1, "code": 2}
    take(loader, 2)
    loader.batch_size *= 2
    take(loader, 2)
    return {"state": saved(loader), "next": take(loader, 20)}


def after_an_edit(state):
    loader = golden_loader("named mix", {"web": 1, "math": 1})[0]
    loader.load_state_dict(state)
    return take(loader, 12)


@pytest.mark.parametrize("name", RUNS)
def test_version_3_opens_and_is_what_a_run_gives(name):
    # States are not compared, since another zlib may pack the same bits in another way.
    golden, loader = json.loads(SAVED.read_text())[name], golden_loader(name)[0]
    loader.load_state_dict(golden["state"])
    assert take(loader, 20) == golden["next"] == run_to_the_golden_place(name)["next"]
    if name == "named mix":
        assert after_an_edit(golden["state"]) == golden["edited"]
