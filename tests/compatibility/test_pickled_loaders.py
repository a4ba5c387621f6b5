"""Loaders that were pickled before they had a history go on with the same ids."""

import pickle
from pathlib import Path

import pytest

# By name: the pickle of a loader and any mix of it, and the ids and draws of two more loops.
PICKLED = pickle.loads((Path(__file__).parent / "golden" / "loaders-1.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_loader_goes_on(name):
    data, expected = PICKLED[name]
    loader, mix = pickle.loads(data)
    loader.load_state_dict(loader.state_dict())
    batches = [*loader.batches(), *loader.batches()]
    draws = [None if one.draws is None else one.draw_ids.tolist() for one in batches]
    assert list(zip((one.ids.tolist() for one in batches), draws, strict=True)) == expected
    assert loader.ids_at(batches[1].step).tolist() == expected[1][0]
    if mix is not None:
        mix.weights = [0, 1]
        assert mix.locate(loader.ids_at(batches[-1].step + 1))[0].tolist() == [1] * 4
    with pytest.raises(TypeError, match="pickled by an earlier release"):
        loader.copy(retries=0)
