"""Evaluation gives one answer, however the rows came."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

import ladle
from ladle import Evaluation, Loader

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 3)).astype(np.float32)


def evaluate(*loaders):
    evaluation = Evaluation()
    for loader in loaders:
        for batch in loader.batches():
            x = batch.data
            evaluation.add(batch, {"x": x, "sign": x[:, 0] > 0}, first=x[:, 0], positive=(x, x > 0))
    return evaluation.result()


@given(
    size=st.integers(1, 30),
    ranks=st.integers(1, 4),
    last=st.sampled_from(["keep", "pad"]),
    passes=st.integers(1, 2),
    shuffle=st.booleans(),
)
def test_the_same_bits_at_any_size(size, ranks, last, passes, shuffle):
    options = {"last": last, "shuffle": shuffle, "epoch_length": ladle.Passes(passes)}
    loaders = (Loader(X, size, shard=ladle.Shard(rank, ranks), **options) for rank in range(ranks))
    assert_same(evaluate(*loaders), evaluate(Loader(X, 23)))


@pytest.mark.parametrize("to", [None, "torch", "jax", "tensorflow"])
def test_the_values(to):
    ids, predictions, metrics = evaluate(Loader(X, 5, shuffle=True, last="pad", to=to))
    assert ids.tolist() == list(range(23))
    assert_same(predictions, {"x": X, "sign": X[:, 0] > 0})
    assert metrics == pytest.approx({"first": X[:, 0].mean(), "positive": X[X > 0].mean()})


def test_tokens_of_unequal_widths():
    evaluation, wide = Evaluation(), np.full((1, 8), 3.0)
    evaluation.add([1], wide, loss=(wide, np.ones((1, 8))), none=([1], [0]))
    evaluation.add([0], [[1, 1, 0]], loss=([[1, 1, np.nan]], [[1, 1, 0]]), none=([1], [0]))
    wide[:] = 0
    _, predictions, metrics = evaluation.result()
    assert [row.tolist() for row in predictions] == [[1, 1, 0], [3] * 8]
    assert metrics["loss"] == 2.6 and math.isnan(metrics["none"])


def test_bad_input():
    evaluation = Evaluation()
    with pytest.raises(ValueError, match="empty"):
        evaluation.result()
    with pytest.raises(ValueError, match="not their mean"):
        evaluation.add([0, 1], loss=0.5)
    with pytest.raises(ValueError, match="one shape"):
        evaluation.add([0], loss=([[1, 2]], [1]))
    evaluation.add([0], loss=[1])
    for other in ({"accuracy": [1]}, {"loss": [1], "predictions": [0]}):
        with pytest.raises(ValueError, match="same ones"):
            evaluation.add([1], **other)
    assert evaluation.result().metrics == {"loss": 1}
