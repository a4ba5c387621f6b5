"""Default collation, which must come out the same from tables filled by workers."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Calls, assert_same, every_worker
from support.effort import examples

import ladle
from ladle import Loader

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Record:
    value: object

    def __post_init__(self):
        assert isinstance(self.value, int)


def rich(index):
    return {
        "scalars": (index, index / 2, index > 0, np.float32(index), 2**63 + index),
        "text": Pair(str(index), b"%d" % index),
        "record": Record(index),
        "tokens": [index, 7],
        "words": ["a"] * index,
        "fields": [np.full(2, index, np.uint8), index],
        "other": OrderedDict(path=Path(str(index)), nothing=None),
    }


@every_worker
def test_nested_samples(workers):
    with Loader(Calls(8, rich), 2, workers=workers) as loader:
        for start, batch in zip(range(0, 8, 2), loader, strict=True):
            ids = np.array([start, start + 1])
            record = batch.pop("record")
            assert type(record) is Record
            assert_same(record.value, ids)
            assert_same(
                batch,
                {
                    "scalars": (ids, ids / 2, ids > 0, ids.astype("f4"), ids.astype("u8") + 2**63),
                    "text": Pair(list(map(str, ids)), [b"%d" % index for index in ids]),
                    "tokens": np.array([[start, 7], [start + 1, 7]]),
                    "words": [["a"] * index for index in ids],
                    "fields": [np.repeat(ids, 2).reshape(2, 2).astype("u1"), ids],
                    "other": OrderedDict(path=[Path(str(i)) for i in ids], nothing=[None, None]),
                },
            )


@every_worker
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ({"x": np.zeros(3)}, {"x": np.zeros(4)}, r"sample\['x'\] .*\(3,\) in sample 4.*\(4,\) in"),
        ((0, [1, 2]), (0, [1]), r"sample\[1\] is an array of shape \(2,\)"),
        ({"x": 1}, {"y": 1}, r"keys \['x'\].*keys \['y'\]"),
        ((1, 2), (1, 2, 3), "length 2.*length 3"),
        (1, None, "of type int.*None"),
        ("a", ("a",), "of type str.*tuple"),
    ],
)
def test_rows_that_do_not_stack(workers, usual, odd, message):
    with Loader([usual] * 6 + [odd, usual], 4, workers=workers) as loader:
        loop = iter(loader)
        next(loop)
        with pytest.raises(ladle.SampleError, match=f"{message}.* sample 6.*`collate`") as caught:
            next(loop)
    assert caught.value.id == 6


@every_worker
def test_shapes_may_differ_between_batches(workers):
    with Loader(Calls(40, lambda i: np.full((i // 4, 5000), i)), 2, workers=workers) as loader:
        for step, batch in enumerate(loader):
            assert batch.shape == (2, step // 2, 5000)
            assert (batch[0] == 2 * step).all() and (batch[1] == 2 * step + 1).all()


leaves = st.sampled_from(
    [
        1,
        2.5,
        True,
        "a",
        None,
        [],
        [1, 2],
        [0.5, 1],
        ["a"],
        np.int8(3),
        np.str_("bc"),
        np.ones(2, "u1"),
        np.ones(2),
        np.ones(9000),
        [np.ones(2), 1],
        (1, "a"),
    ]
)


@settings(max_examples=examples(100))
@given(st.lists(st.tuples(leaves, st.integers(1, 9)), min_size=1, max_size=4), st.integers(1, 4))
def test_where_workers_cut_their_chunks_never_shows(stretches, size):
    samples = [{"value": leaf} for leaf, count in stretches for _ in range(count)]

    def batches(workers):
        found = []
        try:
            found.extend(Loader(samples, size, workers=workers))
        except ladle.SampleError as error:
            found.append(error.id)
        return found

    assert_same(batches(ladle.Threads(2)), batches(0))
