"""The ids and the states of mixes with names or streams, in version 3. They never change."""

import json

import pytest
from support import GOLDEN
from support.corpora import corpus, mix_of, saved, take

from ladle import Echo, Loader, Mix, Ramp, Steps, Stripes

SAVED = GOLDEN / "state-v3-mixes.json"
# Each has the weights before and after an edit, and the loader's options.
RUNS = {
    "named": ({"web": 3, "code": 1}, {"math": 1, "web": 2}, {"shuffle": True}),
    "striped": ({"web": 3, "code": 1}, {"books": 1, "code": 2}, {"order": Stripes(4)}),
    "streams": (
        {"web": 1, "chat": 1, "news": 2},
        {"wiki": 1, "web": 1, "chat": 2},
        {"shuffle": True, "epoch_length": Steps(25)},
    ),
    "echo": (
        {"web": 1, "chat": 1},
        {"web": 1, "chat": 1, "news": 3},
        {"epoch_length": Steps(25), "echo": Echo(2, buffer=200)},
    ),
    "list": (None, None, {"epoch_length": Steps(25)}),
}


def golden_loader(name, *, edited):
    """The loaders that saved the golden states. Neither they nor the file may ever change."""
    weights, options = RUNS[name][edited], RUNS[name][2]
    mix = Mix([corpus("news"), corpus("web")])
    if weights is not None:
        mix = mix_of(weights, items=150, shuffle_buffer=8)
    size = Ramp(4, 16, samples=900, multiple_of=4)
    return Loader(mix, size, seed=3, on_break="continue", **options)


def run_to_the_golden_place(name):
    first, second = golden_loader(name, edited=False), golden_loader(name, edited=True)
    take(first, 131)
    second.load_state_dict(saved(first))
    take(second, 3)
    return {"state": saved(second), "next": take(second, 12)}


@pytest.mark.parametrize("name", RUNS)
def test_version_3_opens_and_is_what_a_run_gives(name):
    golden, loader = json.loads(SAVED.read_text())[name], golden_loader(name, edited=True)
    loader.load_state_dict(golden["state"])
    assert take(loader, 12) == golden["next"] == run_to_the_golden_place(name)["next"]
    if name != "echo":
        back = golden_loader(name, edited=False)
        back.load_state_dict(golden["state"])
        assert take(back, 5) == golden["back"]
