"""For the tests of sources that are read by column."""

import numpy as np

import ladle


def whole(source, rows=10**6, **options):
    """Return the first batch, which by default has all the samples."""
    with ladle.Loader(source, rows, **options) as loader:
        return loader.peek()


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if not expected.dtype.hasobject:
            return np.testing.assert_array_equal(got, expected)
    if isinstance(expected, (list, tuple, np.ndarray)):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected
