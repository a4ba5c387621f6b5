"""The kernel's gather, against NumPy's indexing."""

import numpy as np
import pytest
from support import assert_same

import ladle
from ladle.sources import picking


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(picking, "LEAST_ARRAY_BYTES", 0)


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f2", "c16", "?"])
@pytest.mark.parametrize("shape", [(33,), (5, 7), (1023,)])
def test_rows(shape, dtype):
    rng = np.random.default_rng(0)
    array = rng.integers(2 if dtype == "?" else 99, size=(50, *shape)).astype(dtype)
    gather = picking.picker(array, shape)
    for ids in (rng.integers(50, size=200)[::2], np.array([[49, 0], [0, 7]]), np.arange(0)):
        assert_same(gather(ids), array[ids])
    for outside in (50, -1):
        with pytest.raises(IndexError):
            gather(np.array([3, outside]))


def test_windows_with_a_horizon():
    series = np.arange(600.0).reshape(200, 3)
    windows = ladle.Windows(series, 9, shift=2, horizon=4)
    batch = next(ladle.Loader(windows, len(windows), shuffle=True).batches())
    points = 2 * batch.ids[:, None] + np.arange(13)
    assert_same(batch.data, (series[points[:, :9]], series[points[:, 9:]]))
