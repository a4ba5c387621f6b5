"""What the plan takes from orders, schedules and mixes, users' subclasses included."""

import copy

import numpy as np
import pytest

import ladle
from ladle import Loader, Mix


class Reversed(ladle.Shuffle):
    def ids(self, positions, this_pass):
        return this_pass.samples - 1 - positions


class Halved(ladle.Ramp):
    def __call__(self, samples):
        return super().__call__(samples) // 2


@pytest.mark.parametrize("echo", [None, ladle.Echo(2, buffer=50)], ids=repr)
@pytest.mark.parametrize(
    ("source", "order", "name"),
    [
        (ladle.Stream(range(40), shuffle_buffer=4), None, "Sliding"),
        (Mix([range(20), range(20)]), None, "Mixture"),
        (range(40), Reversed(), "Reversed"),
    ],
)
def test_the_stored_name_of_an_order(source, order, name, echo):
    assert Loader(source, 2, order=order, echo=echo).state_dict()["order"]["name"] == name


def test_a_subclass_of_an_order_gives_its_own_ids():
    assert Loader(range(4), 4, order=Reversed()).peek().tolist() == [3, 2, 1, 0]


def test_a_subclass_of_a_schedule_is_saved_by_name():
    loader = Loader(range(40), Halved(8, 16, samples=40))
    state = loader.state_dict()
    assert state["size"]["value"] == ["custom", "Halved"]
    loader.load_state_dict(state)
    assert loader.batch_size == 4


def test_a_copy_of_a_mix_has_its_own_weights():
    mix = Mix([np.zeros(8), np.ones(8)], [1, 0])
    other = copy.copy(mix)
    other.weights = [0, 1]
    assert Loader(mix, 4).peek().tolist() == [0] * 4
    assert Loader(other, 4).peek().tolist() == [1] * 4


@pytest.mark.parametrize("ledger", [ladle.Ledger, np.zeros(4)])
def test_only_a_ledger_is_followed(ledger):
    with pytest.raises(TypeError, match=r"Pass a ladle\.Ledger"):
        ladle.Hardest(ledger)
