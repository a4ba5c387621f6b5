"""`Loader.copy` with changed arguments."""

import pickle
from itertools import islice

import numpy as np
import pytest
from support import flat

import ladle
from ladle import Loader, Shard

DATA = np.arange(40)


def rest(loader):
    with loader:
        return [np.asarray(batch).tolist() for batch in loader]


def begun(source=DATA, size=4, **options):
    loader = Loader(source, size, **{"shuffle": True, "on_break": "continue"} | options)
    list(islice(loader, 3))
    return loader


@pytest.mark.parametrize("size", [4, ladle.Ramp(2, 5, samples=20), lambda samples: 2 + samples % 3])
def test_a_change_of_how_samples_are_read_keeps_the_place(size):
    loader = begun(size=size)
    changed = loader.copy(prepare=np.negative, workers=ladle.Threads(2))
    assert changed.ids_at(1).tolist() == loader.ids_at(1).tolist()
    assert rest(changed) == [[-own for own in batch] for batch in rest(loader)]


def test_a_new_size_or_shard_goes_on_from_the_place():
    loader = begun()
    larger, halves = (
        loader.copy(global_batch_size=10),
        [loader.copy(shard=Shard(r, 2), batch_size=2) for r in range(2)],
    )
    assert (loader.batch_size, larger.batch_size) == (4, 10)
    expected = rest(loader)
    assert flat(rest(larger)) == flat(expected)
    assert [sorted(one + two) for one, two in zip(*map(rest, halves), strict=True)] == list(
        map(sorted, expected)
    )


def test_other_steps_begin_at_the_start_with_the_present_size():
    loader = begun(
        order=ladle.Shuffle(), shuffle=False, shard=Shard(1, 2), augment=lambda x, rng: -x
    )
    loader.batch_size = 3
    state = loader.state_dict()
    assert rest(loader.copy(source=DATA[:12], shuffle=False, augment=None)) == [
        [1, 3, 5],
        [7, 9, 11],
    ]
    fresh = Loader(DATA, 3, shuffle=True, seed=5, shard=Shard(1, 2))
    assert next(loader.copy(seed=5).batches()).ids.tolist() == fresh.peek().tolist()
    assert loader.state_dict() == state


def test_a_copy_of_a_mix_a_stream_a_budget_and_a_pickle():
    mix = ladle.Mix({"a": DATA, "b": DATA + 100})
    loader = begun(mix)
    state = loader.state_dict()
    mix.weights = {"a": 1, "b": 3}
    changed = loader.copy(retries=0)
    assert changed.peek().tolist() == loader.peek().tolist()
    changed.load_state_dict(state)
    assert mix.weights == {"a": 0.25, "b": 0.75}
    budget = begun(size=ladle.Tokens(20), shuffle=False, order=ladle.Buckets(1 + DATA % 9))
    for loader in (
        begun(ladle.Stream(range(40)), shuffle=False),
        budget,
        pickle.loads(pickle.dumps(begun())),
    ):
        assert rest(loader.copy(retries=0)) == rest(loader)


def test_a_copy_after_a_break_begins_the_next_pass_too():
    loader = begun(on_break="restart")
    assert rest(loader.copy(retries=0)) == rest(loader)


def test_a_wrong_argument_is_refused():
    with pytest.raises(TypeError, match="num_workers"):
        begun().copy(num_workers=2)
    with pytest.raises(ValueError, match="exactly one"):
        begun().copy(batch_size=2, global_batch_size=2)
