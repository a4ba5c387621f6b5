"""A loaded state says once that it overrides the script's size or weights."""

import warnings

import pytest
from support import ids_of

from ladle import Buckets, Loader, Milestones, Mix, Ramp, Shard, Tokens
from ladle.steering.loader_view import view_of

# The suite's settings ignore these warnings, since many tests steer and then resume.
pytestmark = pytest.mark.filterwarnings("error:The loaded state overrides")


def doubling(samples):
    return 2 if samples < 6 else 4


def warnings_of(loader, state):
    with warnings.catch_warnings(record=True, action="always") as caught:
        loader.load_state_dict(state)
    assert all(one.filename == __file__ for one in caught)
    return [str(one.message) for one in caught]


def state_under(**size):
    loader = Loader(range(1000), shard=Shard(0, 2), **size)
    ids_of(loader, 5)
    return loader.state_dict()


@pytest.mark.parametrize(
    ("saved", "given", "both"),
    [
        (8, 4, "batch_size=4 with batch_size=8"),
        (4, Ramp(4, 8, samples=999), "batch_size=Ramp(4, 8, samples=999) with batch_size=4"),
        (4, doubling, "batch_size=doubling with batch_size=4"),
        (
            Ramp(2, 8, samples=99),
            Ramp(2, 8, samples=99, multiple_of=2),
            "batch_size=Ramp(2, 8, samples=99, multiple_of=2) "
            "with batch_size=Ramp(2, 8, samples=99)",
        ),
    ],
)
def test_another_size_is_told_once(saved, given, both):
    loader, state = Loader(range(1000), given), state_under(batch_size=saved)
    assert warnings_of(loader, state) == [
        f"The loaded state overrides {both}. To keep your own, set loader.batch_size after "
        "load_state_dict."
    ]
    loader.batch_size = given
    assert not warnings_of(loader, state)


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        ({"batch_size": 4}, {"batch_size": 4}),
        ({"batch_size": 4}, {"global_batch_size": 8}),
        ({"batch_size": Ramp(2, 50, samples=99)}, {"batch_size": Ramp(2, 50, samples=99)}),
        ({"batch_size": doubling}, {"batch_size": doubling}),
        ({"batch_size": 4}, {"batch_size": Milestones({0: 2, 9: 4})}),
    ],
)
def test_the_scripts_own_size_is_no_override(saved, given):
    assert not warnings_of(Loader(range(1000), shard=Shard(1, 2), **given), state_under(**saved))


def test_a_budget_of_tokens_is_spelt_as_one():
    first, second = (Loader(range(9), Tokens(n), order=Buckets([2] * 9)) for n in (4, 8))
    (message,) = warnings_of(second, first.state_dict())
    assert "batch_size=Tokens(8) with batch_size=Tokens(4)" in message


def test_other_weights_are_told_unless_the_script_gave_none_or_they_hold():
    def loader(weights, names="ab"):
        return Loader(Mix(dict.fromkeys(names, range(9)), weights), 4)

    state = loader({"a": 1, "b": 3}).state_dict()
    assert warnings_of(loader({"a": 1, "b": 1}), state) == [
        "The loaded state overrides the weights {'a': 0.5, 'b': 0.5} with {'a': 0.25, 'b': 0.75}. "
        "To keep your own, set mix.weights after load_state_dict."
    ]
    assert not warnings_of(loader({"b": 0.75, "a": 0.25}, "ba"), state)
    assert not warnings_of(loader(None), state)
    assert not warnings_of(loader({"a": 1, "b": 1, "c": 1}, "abc"), state)
    first, second = (Loader(Mix([range(9)] * 2, [1, n]), n) for n in (1, 3))
    size, weights = warnings_of(second, first.state_dict())
    assert "batch_size=3" in size and "[0.25, 0.75] with [0.5, 0.5]" in weights


def test_ladles_own_rewind_says_nothing():
    loader = Loader(mix := Mix([range(9)] * 2, [1, 1]), 4)
    checkpoint = view_of(loader).checkpoint()
    ids_of(loader, 1)
    loader.batch_size, mix.weights = 2, [1, 2]
    view_of(loader).rewind(checkpoint)
    assert (loader.batch_size, loader.state_dict()["place"]["step"]) == (2, 0)
