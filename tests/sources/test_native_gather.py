"""The kernel's gather and shuffle, against their twins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

import ladle
from ladle.orders import permutation
from ladle.sources.memory import native_gather


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f2", "c16", "?"])
@pytest.mark.parametrize("shape", [(), (2,), (33,), (64,), (5, 7), (1023,)])
def test_rows(shape, dtype):
    rng = np.random.default_rng(0)
    array = rng.integers(2 if dtype == "?" else 99, size=(50, *shape)).astype(dtype)
    gather = native_gather.picker(array, shape)
    for ids in (rng.integers(50, size=206)[::2], np.array([[49, 0], [0, 7]]), np.arange(0)):
        assert_same(gather(ids), array[ids])
    for outside in (50, -1):
        with pytest.raises(IndexError):
            gather(np.array([3, outside]))


def test_columns_together():
    columns = np.arange(40.0).reshape(20, 2), np.arange(20, dtype=np.int8), np.arange(20) % 2 > 0
    gather = native_gather.together([native_gather.picker(one, one.shape[1:]) for one in columns])
    ids = np.arange(20)[::-3]
    assert_same(gather(ids), tuple(column[ids] for column in columns))
    assert native_gather.together([gather]) is native_gather.together([len]) is None
    for other in (ids.astype(np.int32), ids.astype(">i8"), ids.tolist()):
        assert_same(gather(other), gather(ids))


def test_windows_with_a_horizon():
    series = np.arange(600.0).reshape(200, 3)
    windows = ladle.Windows(series, 9, shift=2, horizon=4)
    batch = next(ladle.Loader(windows, len(windows), shuffle=True).batches())
    points = 2 * batch.ids[:, None] + np.arange(13)
    assert_same(batch.data, (series[points[:, :9]], series[points[:, 9:]]))


@given(
    st.integers(12, 61).flatmap(lambda b: st.integers(2**b + 1, 2 ** (b + 1))),
    st.integers(0, 2**64 - 1),
    st.data(),
)
def test_the_kernel_shuffles_as_its_twin_does(n, key, data):
    assert permutation._kernel is not None
    start = data.draw(st.integers(0, n - 1))
    positions = np.append(np.arange(start, min(n, start + 300), 2), [0, n - 1])[::-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(permutation, "_kernel", None)
        expected = permutation.permute(positions, n, key)
    assert_same(permutation.permute(positions, n, key), expected)
