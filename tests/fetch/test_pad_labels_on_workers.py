"""The warning of padded labels reaches the training loop from any worker, and only once."""

import pyarrow as pa
import pytest
from support import both_pools

import ladle

ROWS = [{"labels": [1] * (1 + n % 3)} for n in range(24)]


def within_a_function():
    pad = ladle.Pad()
    return ROWS, {"collate": lambda samples: pad(samples)}


WAYS = {
    "samples": lambda: (ROWS, {"collate": ladle.Pad()}),
    "table": lambda: (pa.Table.from_pylist(ROWS), {"collate": ladle.Pad()}),
    "echo": lambda: (ROWS, {"collate": ladle.Pad(), "echo": ladle.Echo(2)}),
    "function": within_a_function,
}


@both_pools
@pytest.mark.parametrize("way", WAYS)
def test_once_in_the_loop(way, pool):
    source, options = WAYS[way]()
    loader = ladle.Loader(source, 4, workers=pool(2), **options)
    with loader, pytest.warns(UserWarning, match="-100") as caught:
        list(loader), list(loader)
    assert [one.filename for one in caught if "-100" in str(one.message)] == [__file__]


@pytest.mark.parametrize("workers", [0, ladle.Threads(1)], ids=str)
def test_a_peek_gives_it_in_place_of_the_loop(workers):
    with ladle.Loader(ROWS, 4, collate=ladle.Pad(), workers=workers) as loader:
        with pytest.warns(UserWarning, match="-100"):
            loader.peek()
        list(loader)
