"""The cache of record blocks, when several threads read out of order."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from support.prefetch import finish_prefetching

from ladle.sources.block_layout import blocks_of
from ladle.sources.blocks.record_cache import RecordCache
from ladle.sources.upcoming import Upcoming

BLOCKS, ROWS, NBYTES, MIXED, THREADS = 96, 16, 2**23, 4, 8


def announced_reads():
    """Return a cache, and the reads of a pass that it was told of. Each is half a block large."""
    cache = RecordCache(blocks_of([ROWS] * BLOCKS, [NBYTES] * BLOCKS, f"{MIXED * NBYTES}B"), 2)
    windows = np.arange(BLOCKS * ROWS).reshape(-1, MIXED * ROWS)
    ids = np.random.default_rng(0).permuted(windows, axis=1).ravel()
    cache.expect(Upcoming(ids, np.array([len(ids)]), True, object()))
    return cache, np.split(ids, 2 * BLOCKS)


def run(cache, reads):
    """Make the reads one after another, on threads in turn. Return the decodes and most blocks."""
    decoded, most = [], 0
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(THREADS)]
        for turn, ids in enumerate(reads):
            threads[turn % THREADS].submit(list, cache.divide(ids, decoded.append)).result()
            finish_prefetching()
            most = max(most, len(cache._kept))
    return Counter(decoded), most


@pytest.mark.parametrize("delay", [0, 3 * THREADS - 1])
def test_a_thread_that_lags_finds_its_blocks(delay):
    cache, reads = announced_reads()
    turns = np.argsort([turn + delay * (turn % 29 == 15) for turn in range(len(reads))])
    assert run(cache, [reads[turn] for turn in turns])[0] == Counter(range(BLOCKS))


def test_rows_that_are_announced_and_never_read_do_not_fill_memory():
    cache, reads = announced_reads()
    usual = run(cache, reads)[1]
    assert usual <= 2 * MIXED + 4
    cache, reads = announced_reads()
    decodes, most = run(cache, [ids[1:] for ids in reads])
    assert decodes == Counter(range(BLOCKS))
    assert most <= usual + 3 * THREADS // 2
