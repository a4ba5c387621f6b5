"""The noise scale, and the learning rate that goes with a size."""

import json
import math

import numpy as np
import pytest
from support import GOLDEN
from support.problems import PROBLEMS

import ladle
from ladle import Loader, NoiseScale, scale_learning_rate


def feed(noise, scale, steps):
    for _ in range(steps):
        noise.record(4, 1 + scale / 4, 16, 1 + scale / 16)


def error_of_estimate(name, mean, seed):
    # Each row's gradient is its own data, so the scale is known exactly.
    rows = np.random.default_rng(seed).normal(mean, np.linspace(0.1, 2, 50), size=(20_000, 50))
    problem, noise = PROBLEMS[name](), NoiseScale(256, 256)
    model = problem.make(np.zeros(50))

    def loss(model, micro):
        return problem.xp_sum(micro.data * problem.weights(model), 1)

    with problem.float64():
        loader = Loader(rows, 256, shuffle=True, seed=seed, epoch_length=ladle.Steps(200))
        for batch in loader.batches():
            problem.accumulate(model, batch, loss, 64, reduction="none", noise_scale=noise)
    return noise.value / (rows.var(0).sum() / (rows.mean(0) ** 2).sum()) - 1


@pytest.mark.parametrize(("name", "mean"), [("torch", 0.25), *((name, 0.07) for name in PROBLEMS)])
def test_within_a_fifth_of_the_truth(name, mean):
    assert abs(error_of_estimate(name, mean, seed=0)) < 0.2


def test_steering_keeps_within_bounds_and_does_not_see_saw():
    loader = Loader(range(1000), 1)
    noise, sizes = NoiseScale(16, 100, loader=loader, window=1), []
    assert math.isnan(noise.value)
    for scale in (31, 33, 31, 17, 1e6, 1e6, 1e6, 51, 49, 0, 0, 0):
        feed(noise, scale, 1)
        sizes.append(loader.global_batch_size)
        assert noise.value == pytest.approx(scale) and noise.batch_size == sizes[-1]
    assert sizes == [16, 32, 32, 32, 64, 100, 100, 100, 64, 32, 16, 16]


def test_a_decision_for_each_window_at_a_multiple_of_the_scale():
    noise = NoiseScale(8, 1024, window=10, factor=0.5)
    feed(noise, 70, 19)
    assert noise.batch_size == 16
    feed(noise, 70, 100)
    assert noise.batch_size == 32


def test_useless_norms():
    noise = NoiseScale(8, 64, window=3)
    feed(noise, 10, 1)
    noise.record(4, math.inf, 16, math.nan)
    for _ in range(3):
        noise.record(8, 1, 8, 1)
    assert noise.value == pytest.approx(10)
    with pytest.warns(UserWarning, match="smaller micro_batch_size"):
        noise.record(8, 1, 8, 1)


def test_resume():
    noise, loader = NoiseScale(8, 512, window=5), Loader(range(9), 1)
    feed(noise, 100, 13)
    resumed = NoiseScale(8, 512, window=5, loader=loader)
    resumed.load_state_dict(json.loads(json.dumps(noise.state_dict())))
    assert loader.batch_size == 32
    for each in (noise, resumed):
        feed(each, 300, 4)
    assert resumed.state_dict() == noise.state_dict()
    resumed.load_state_dict({"version": 1, "batch_size": 16, "noise": 6, "signal": 2, "steps": 1})
    assert (resumed.value, resumed.batch_size) == (3, 16)
    for bad in ({}, noise.state_dict() | {"version": 2}):
        with pytest.raises(ladle.StateError):
            resumed.load_state_dict(bad)


def test_learning_rates():
    assert scale_learning_rate(0.1, 64, 256, rule="linear") == 0.4
    assert scale_learning_rate(0.1, 64, 256, rule="sqrt") == 0.2
    noise = NoiseScale(8, 16, window=1)
    assert noise.learning_rate(0.1) == 0.1
    feed(noise, 16, 1)
    assert noise.learning_rate(0.1) == pytest.approx(0.15)


def test_bad_arguments():
    with pytest.raises(ValueError, match="largest is 4"):
        NoiseScale(8, 4)
    with pytest.raises(ValueError, match="factor is 0"):
        NoiseScale(4, 8, factor=0)
    with pytest.raises(TypeError, match="Loader"):
        NoiseScale(4, 8, loader=[])
    with pytest.raises(ValueError, match="rule is 'log'"):
        scale_learning_rate(0.1, 1, 2, rule="log")


def test_version_1_opens():
    golden = json.loads((GOLDEN / "noise-scale-v1.json").read_text())
    noise = ladle.NoiseScale(8, 64)
    noise.load_state_dict(golden)
    assert (noise.value, noise.batch_size, noise.state_dict()) == (3, 16, golden)


def test_it_steers_any_object_whose_class_has_a_global_batch_size():
    class Wrapper:
        global_batch_size = 0

    wrapper = Wrapper()
    NoiseScale(16, 100, loader=wrapper)
    assert wrapper.global_batch_size == 16
