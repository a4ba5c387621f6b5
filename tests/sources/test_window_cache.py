"""The cache of a table's blocks, when the loop is faster than remote storage."""

import threading
from collections import Counter

import numpy as np

from ladle.sources.block_layout import blocks_of
from ladle.sources.blocks.window_cache import WindowCache
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.upcoming import Upcoming

BLOCKS, ROWS, NBYTES, MIXED = 24, 64, 2**23, 4


def test_the_next_window_is_fetched_while_a_gather_waits_for_this_one():
    blocks = blocks_of([ROWS] * BLOCKS, [NBYTES] * BLOCKS, f"{MIXED * NBYTES}B")
    cache = WindowCache(blocks, [ColumnType(np.dtype(np.int64))], 8, remote=True)
    ids = np.arange(BLOCKS * ROWS).reshape(-1, MIXED, ROWS).transpose(0, 2, 1).ravel()
    cache.expect(Upcoming(ids, np.array([len(ids)]), True, object()))
    decoded, third_window, overlapped = [], threading.Event(), []

    def decode(number):
        decoded.append(number)
        if number == 3 * MIXED - 1:
            third_window.set()
        if number == MIXED:
            overlapped.append(third_window.wait(10))
        return [np.arange(number * ROWS, (number + 1) * ROWS)]

    for batch in np.split(ids, BLOCKS):
        assert np.array_equal(cache.gather(batch, decode)[0], batch)
    assert overlapped == [True]
    assert Counter(decoded) == Counter(range(BLOCKS))
