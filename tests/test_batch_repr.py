"""A batch shows its types and shapes."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse

import ladle

Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: object


def shown(data):
    batch = next(ladle.Loader(range(2), 2).batches())
    batch.data = data
    return repr(batch).removeprefix("Batch(rows=2, step=0, epoch=0, data=")[:-1]


X = np.zeros((2, 3), np.float32)
CASES = [
    ({"a": (X, None), 1: ["x", "y"]}, "{'a': (float32(2, 3), None), 1: list[str](2,)}"),
    (Pair([X, 7], Record((X,))), "Pair(x=[float32(2, 3), int], y=Record(x=(float32(2, 3),)))"),
    ([[None, b""], []], "list[list](2,)"),
    (([None, b""], [], {}), "(list[bytes](2,), list(0,), {})"),
    (np.array(["2020"], "M8[D]"), "datetime64[D](1,)"),
    (sparse.csr_array(X), "csr_array float32(2, 3)"),
    (object(), "object"),
]


@pytest.mark.parametrize(("data", "text"), CASES, ids=range(len(CASES)))
def test_containers_and_columns(data, text):
    assert shown(data) == text


def test_padding_and_draws():
    *_, batch = ladle.Loader(np.zeros(3), 2, last="pad", draws=ladle.Draws(5)).batches()
    assert repr(batch) == (
        "Batch(rows=2, padding=1, step=1, epoch=0, data=float64(2,), draws=float64(2, 5))"
    )


def test_large_structures_stay_short():
    assert shown({f"c{n}": X for n in range(1000)}).endswith("'c15': float32(2, 3), ... 984 more}")
    loop, knot = {}, []
    loop.update(dict.fromkeys(range(50), loop))
    knot.append(knot)
    for data in ([X] * 10_000, loop, knot, {"k" * 10_000: X}, ((),) * 10_000):
        assert len(shown(data)) < 600


def test_tensors_of_the_frameworks():
    import jax.numpy as jnp
    import tensorflow as tf
    import torch

    data = torch.from_numpy(X), torch.empty(2, device="meta"), jnp.asarray(X), tf.constant(X)
    assert shown((*data, tf.ragged.constant([[1], []]))) == (
        "(torch.float32(2, 3), torch.float32(2,) on meta, jax.float32(2, 3), tf.float32(2, 3), "
        "tf.int32(2, None))"
    )
