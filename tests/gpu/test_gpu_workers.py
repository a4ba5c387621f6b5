"""A batch that workers have finished is copied during the step before it."""

import numpy as np
import pytest
from support import Calls, ship_by_value, until
from support.links import settle

import ladle

ship_by_value(__name__)


def row(index):
    return np.full(50, index)


def doubled(data, rng):
    return data * 2


CASES = {
    "samples": lambda: (Calls(400, row), {}),
    "arrays": lambda: (np.stack([row(index) for index in range(400)]), {}),
    "assembled": lambda: (Calls(400, row), {"batch_transform": doubled}),
    "echo": lambda: (Calls(400, row), {"echo": ladle.Echo(2, buffer=64)}),
    "assembled echo": lambda: (
        Calls(400, row),
        {"echo": ladle.Echo(2, buffer=64), "collate": np.stack},
    ),
    "stream": lambda: (ladle.Stream(lambda: map(row, range(400))), {}),
}


@pytest.mark.parametrize(
    ("case", "pool"), [*((case, ladle.Threads) for case in CASES), ("samples", ladle.Processes)]
)
def test_the_next_batch_is_copied_ahead_and_dropped_by_a_resize(device, tally, case, pool):
    source, options = CASES[case]()
    expected = ladle.Loader(source, 4, **options)
    with ladle.Loader(source, 4, workers=pool(2), to=device, **options) as loader:
        pairs, ahead = zip(loader, expected, strict=True), 0
        for taken, (data, plain) in enumerate(pairs, 1):
            assert data.tolist() == plain.tolist()
            settle(loader)
            assert tally.tensors in (taken, taken + 1)
            if (ahead := ahead + tally.tensors - taken) == 3:
                break
            jobs = list(loader._fetcher._engine.pool.queue._jobs)
            until(lambda jobs=jobs: all(job.task is None for job in jobs))
        assert ahead == 3
        loader.batch_size = expected.batch_size = 5
        data, plain = next(pairs)
        assert len(data) == 5 and data.tolist() == plain.tolist()
