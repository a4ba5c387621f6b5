"""Accumulation: what holds in all three frameworks."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.effort import examples
from support.problems import PROBLEMS, START, dataset, truth

import ladle
from ladle import Loader

REDUCTIONS = ["none", "mean", "sum", "tokens"]
exactly = functools.partial(assert_allclose, rtol=0, atol=1e-10)


@pytest.fixture(scope="module", params=PROBLEMS)
def shared(request):
    return PROBLEMS[request.param]()


@pytest.fixture
def problem(shared):
    with shared.float64():
        yield shared


def first(data, size=None, **options):
    return next(Loader(data, size or len(data[0]), **options).batches())


@pytest.mark.parametrize("reduction", REDUCTIONS)
@settings(max_examples=examples(20))
@given(
    rows=st.integers(1, 24),
    batch_size=st.integers(3, 16),
    size=st.integers(1, 17),
    last=st.sampled_from(["keep", "pad"]),
    converted=st.booleans(),
)
def test_any_cut_gives_the_gradient_of_the_batch(
    problem, reduction, rows, batch_size, size, last, converted
):
    # Each size is a compilation there.
    size = (1, 5, 8)[size % 3] if problem.name == "jax" else size
    data, to = dataset(rows, seed=rows), problem.name if converted else None
    for batch in Loader(data, batch_size, shuffle=True, last=last, to=to).batches():
        step, real = problem.step(batch, size, reduction), np.asarray(batch.mask)
        loss, gradient, by_row = truth([column[batch.ids[real]] for column in data], reduction)
        exactly(problem.gradient(step), gradient)
        exactly(step.loss, loss)
        exactly(step.outputs["guess"], data[0][batch.ids] @ START)
        assert np.asarray(step.outputs["row"]).tolist() == list(range(len(batch)))
        if reduction in ("mean", "sum"):
            assert step.losses is None
        else:
            exactly(np.asarray(step.losses)[real], by_row)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_masks_anywhere(problem, reduction):
    data = dataset(12)
    lanes, masks = Loader(data, 6, order=ladle.Lanes([1, 3, 2, 1, 3, 2])), []
    for batch in lanes.batches():
        real = [column[batch.ids[batch.mask]] for column in data]
        exactly(problem.gradient(problem.step(batch, 5, reduction)), truth(real, reduction)[1])
        masks.append(batch.mask.tolist())
    assert masks[-1] == [False, True, False, False, True, False]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_importance_weights(problem, reduction):
    data, ledger = dataset(9), ladle.Ledger(9)
    ledger.record(range(9), range(9))
    batch = first(data, order=ladle.Hardest(ledger))
    if reduction in ("mean", "sum"):
        with pytest.raises(ValueError, match=r"weigh from.*reduction='none'"):
            problem.step(batch, 5, reduction)
    else:
        expected = truth(batch.data, reduction, batch.loss_weights)
        exactly(problem.gradient(problem.step(batch, 5, reduction)), expected[1])


@pytest.mark.parametrize("collate", [None, np.array], ids=["default", "custom"])
def test_draws_and_resets_reach_the_loss(problem, collate):
    def loss(model, micro):
        own, pool = micro.draws["own"], micro.draws["pool"]
        # After a custom collate, a row's two draws lie one after the other.
        own = problem.xp_sum(own, 1) if collate is None else own[0::2] + own[1::2]
        outputs = own + problem.xp_sum(pool, 0), micro.draw_ids["own"], micro.resets
        return micro.data * problem.weights(model)[0], outputs

    draws = {"own": ladle.Draws(2), "pool": ladle.Draws(3, shared=True)}
    loader = Loader(np.arange(14.0), 7, order=ladle.Lanes(), draws=draws, collate=collate)
    cut = collate and (lambda data, rows: data[rows])
    for batch in loader.batches():
        step = problem.accumulate(problem.model, batch, loss, 3, reduction="none", cut=cut)
        ids = batch.draw_ids
        expected = ids["own"].sum(1) + ids["pool"].sum(), ids["own"], batch.resets
        for pair in zip(step.outputs, expected, strict=True):
            np.testing.assert_array_equal(*pair)


def test_sequences_of_changing_length(problem):
    def loss(model, micro):
        return micro.data * problem.weights(model)[0], micro.data != 0

    sequences = [np.arange(1.0, 2 + row) for row in range(9)]
    for batch in Loader(sequences, 3, collate=ladle.Pad()).batches():
        step = problem.accumulate(problem.model, batch, loss, 2, reduction="tokens")
        exactly(problem.gradient(step)[0], batch.data[batch.data != 0].mean())


def on_threads(work, ranks):
    """Run `work(rank, all_reduce)` for each rank, and return the results and the reductions."""
    barrier, slots, calls = threading.Barrier(ranks, timeout=100), [None] * ranks, []

    def rank_main(rank):
        def all_reduce(tensors):
            slots[rank] = tensors
            calls.append(rank)
            barrier.wait()
            return [sum(column[1:], column[0] * 1) for column in zip(*slots, strict=True)]

        return work(rank, all_reduce)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(rank_main, range(ranks))), sorted(calls)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("rows", [2, 17], ids=["a rank is empty", "unequal ranks"])
def test_ranks_reduce_once(problem, reduction, rows):
    data = dataset(rows)
    problem.step(first(data), 5, reduction)

    def work(rank, all_reduce):
        # Only torch keeps gradients in the model.
        own = PROBLEMS["torch"]() if problem.name == "torch" else problem
        with own.float64():
            batch = first(data, 6, shard=ladle.Shard(rank, 3))
            step = own.step(batch, 5, reduction, all_reduce=all_reduce)
            return float(step.loss), own.gradient(step)

    results, calls = on_threads(work, 3)
    assert calls == [0, 1, 2]
    for loss, gradient in results:
        exactly(loss, truth(data, reduction)[0])
        exactly(gradient, truth(data, reduction)[1])


def test_the_mean_over_tokens(problem):
    # Two tokens at loss 1 and eight at loss 3.
    losses = np.array([[1.0] * 2 + [np.nan] * 6, [3.0] * 8])

    def loss(model, micro):
        return micro.data[0] + 0 * problem.weights(model)[0], micro.data[1]

    for counted, expected in ((~np.isnan(losses), 2.6), (np.zeros((2, 8), bool), 0)):
        batch = first((losses, counted))
        step = problem.accumulate(problem.model, batch, loss, 1, reduction="tokens")
        exactly(step.loss, expected)
        exactly(problem.gradient(step), 0)
        exactly(step.losses, [1, 3] if expected else [0, 0])


def test_a_short_last_window(problem):
    def loss(model, micro):
        return micro.data * problem.weights(model)[0], micro.loss_weights

    steps = [
        problem.accumulate(problem.model, batch, loss, 1, reduction="none")
        for batch in Loader(np.ones(10), 4).batches()
    ]
    exactly(np.concatenate([step.outputs for step in steps]), [1 / 4] * 8 + [1 / 2] * 2)


@pytest.mark.parametrize("scale", [1024.0, lambda loss: loss * 1024], ids=["number", "function"])
def test_loss_scale(problem, scale):
    data = dataset(7)
    step = problem.step(first(data), 5, "tokens", loss_scale=scale)
    exactly(problem.gradient(step) / 1024, truth(data, "tokens")[1])
    exactly(step.loss, truth(data, "tokens")[0])


def test_a_custom_layout(problem):
    def loss(model, micro, power):
        return problem.xp_sum(micro.data["time"], 0) ** power * problem.weights(model)[0]

    def cut(data, rows):
        return {"time": data["time"][:, rows]}

    x = np.arange(21.0).reshape(7, 3)
    batch = next(Loader(x, 7, collate=lambda rows: {"time": np.stack(rows, 1)}).batches())
    call = functools.partial(problem.accumulate, problem.model, batch, loss, 3, reduction="none")
    exactly(problem.gradient(call(args=(2,), cut=cut)), [(x.sum(1) ** 2).mean(), 0, 0])
    with pytest.raises(TypeError, match="custom collate"):
        call(args=(2,))


def test_a_column_of_text_does_no_harm(problem):
    def loss(model, micro):
        return micro.data["x"] * problem.weights(model)[0]

    batch = next(Loader([{"x": float(x), "name": str(x)} for x in range(5)], 5).batches())
    step = problem.accumulate(problem.model, batch, loss, 3, reduction="none")
    exactly(problem.gradient(step), [2, 0, 0])


def test_auto_takes_the_whole_batch_while_it_fits(problem):
    data = dataset(11)
    for batch in Loader(data, 8).batches():
        step = problem.step(batch, "auto", "sum")
        exactly(problem.gradient(step), truth(batch.data, "sum")[1])
        assert step.micro_batch_size == 8


def test_the_ledger_needs_no_second_pass(problem):
    data, ledger = dataset(11), ladle.Ledger(11)
    for batch in Loader(data, 8, shuffle=True, last="pad").batches():
        step = problem.step(batch, 5)
        ledger.record(batch, step.losses, step.outputs["guess"])
    assert_allclose(ledger.last_loss, truth(data, "none")[2], rtol=1e-6)
    exactly(ledger.predictions, data[0] @ START)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("name", ["tensorflow", "jax"])
def test_a_changing_batch_size_compiles_nothing(name, reduction):
    problem, loader = PROBLEMS[name](), Loader(dataset(60), 9, last="keep")
    traces = []
    with problem.float64():
        for batch in loader.batches():
            problem.step(batch, 4, reduction)
            traces.append(problem.calls)
            loader.batch_size = (1, 4, 14, 7)[batch.step % 4]
    # TensorFlow's one trace holds the first micro-batch and the body of the loop.
    assert set(traces) == {1 if name == "jax" else 2} and len(traces) > 6


@pytest.mark.parametrize("name", ["tensorflow", "jax"])
def test_a_new_function_each_step_is_warned_of(name, monkeypatch):
    monkeypatch.setattr("ladle.training.accumulation._NEW_FUNCTIONS", 2)
    problem, batch = PROBLEMS[name](), first((np.ones(2),))

    def step():
        loss = lambda model, micro: micro.data[0] * problem.weights(model)[0]  # noqa: E731
        problem.accumulate(problem.model, batch, loss, 2, reduction="none")

    with problem.float64():
        step()
        with pytest.warns(UserWarning, match="args="):
            step()


@pytest.mark.parametrize(
    ("given", "claimed", "message"),
    [
        ("mean", "none", r"one loss for each row.*shape \(\)"),
        ("none", "mean", "a scalar"),
        ("mean", "tokens", "their weights"),
        ("none", "rows", "reduction is 'rows'"),
    ],
)
def test_a_loss_of_another_kind_is_refused(problem, given, claimed, message):
    with pytest.raises(ValueError, match=message):
        loss = problem.losses[given]
        problem.accumulate(problem.model, first(dataset(7)), loss, 5, reduction=claimed)


def test_bad_arguments(problem):
    data = dataset(4)
    with pytest.raises(TypeError, match=r"loader\.batches"):
        problem.step(data, 2)
    with pytest.raises(TypeError, match="micro_batch_size"):
        problem.step(first(data), "most")
    with pytest.raises(ValueError, match="micro_batch_size"):
        problem.step(first(data), 0)
    with pytest.raises(TypeError, match="all_reduce is True"):
        problem.step(first(data), 2, all_reduce=True)

    def loss(model, micro):
        rows = problem.losses["none"](model, micro)[0]
        return rows, {"accuracy": problem.xp_mean(rows)}

    with pytest.raises(ValueError, match="one entry for each row"):
        problem.accumulate(problem.model, first(data), loss, 2, reduction="none")


@pytest.mark.parametrize("reduction", ["none", "tokens"])
def test_the_norms_for_the_noise_scale(problem, reduction):
    class Spy(ladle.NoiseScale):
        def record(self, *norms):
            self.norms = norms

    x, y, counted = dataset(12)
    data, spy = (x, y, np.ones_like(counted)), Spy(8, 8)
    problem.step(first(data), 5, reduction, noise_scale=spy, loss_scale=8.0)
    small, large = (truth([each[:rows] for each in data], "none")[1] for rows in (5, 12))
    exactly(spy.norms, (5, small @ small, 12, large @ large))
