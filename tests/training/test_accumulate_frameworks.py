"""Accumulation: mixed precision, batch norm, graphs, running out of memory, and real ranks."""

import copy
import gc
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import TESTS, on_two_ranks, run
from support.problems import PROBLEMS, dataset, truth

from ladle import Loader

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(10, 4)).astype(np.float32), RNG.normal(size=10).astype(np.float32)
BATCH = next(Loader((X, Y), 10).batches())
PRELUDE = f"import sys; sys.path.insert(0, {str(TESTS)!r})"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")


def squared_error(model, micro):
    x, y = micro.data
    return (model(x)[:, 0] - y) ** 2


def test_torch_mixed_precision_and_clipping():
    import torch

    from ladle.torch import accumulate

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    plain = copy.deepcopy(model)
    ((plain(torch.tensor(X))[:, 0] - torch.tensor(Y)) ** 2).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    torch.optim.SGD(plain.parameters(), 1).step()

    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu", 2.0**20)
    loss_fn, norms = torch.autocast("cpu", torch.float16)(squared_error), []
    while not norms or not norms[-1].isfinite():
        accumulate(model, BATCH, loss_fn, 3, reduction="none", loss_scale=scaler.scale)
        scaler.unscale_(optimizer)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        scaler.step(optimizer)
        scaler.update()
    assert len(norms) > 1, "The first scale overflows, and those steps are skipped."
    assert_allclose(norms[-1], norm, rtol=5e-3)
    assert_allclose(model.weight.detach(), plain.weight.detach(), atol=5e-4)


def test_keras_mixed_precision_and_clipping():
    import keras
    import tensorflow as tf

    from ladle.tensorflow import accumulate

    def loss_fn(model, micro):
        return (tf.cast(model(micro.data[0])[:, 0], tf.float32) - micro.data[1]) ** 2

    model = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0, clipnorm=0.1), 256.0)
    step = accumulate(model, BATCH, loss_fn, 3, reduction="none", loss_scale=optimizer.scale_loss)
    optimizer.apply(step.gradients, model.trainable_variables)
    gradient = X.T @ (X.sum(1) - Y) / 5
    assert_allclose(step.gradients[0][:, 0], 256 * gradient, rtol=1e-2, atol=0.5)
    assert_allclose(model.kernel[:, 0], 1 - 0.1 * gradient / np.linalg.norm(gradient), atol=5e-4)


def test_jax_sums_half_precision_in_float32():
    import jax.numpy as jnp

    from ladle.jax import accumulate

    batch = next(Loader(np.ones(1024, np.float32), 1024).batches())
    params = jnp.ones((), jnp.bfloat16)
    step = accumulate(params, batch, lambda w, micro: micro.data * w, 1, reduction="none")
    # Summed in bfloat16, it would stop at a quarter.
    assert (step.gradients, step.gradients.dtype) == (1, jnp.bfloat16)


def test_batch_norm_is_warned_of_once():
    import keras
    import torch

    import ladle.jax
    import ladle.tensorflow
    import ladle.torch

    in_torch = torch.nn.Sequential(torch.nn.BatchNorm1d(4))
    in_keras = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
    ladle.torch.accumulate(in_torch.eval(), BATCH, squared_error, 5, reduction="none")
    for module, model, loss_fn in [
        (ladle.torch, in_torch.train(), squared_error),
        (ladle.tensorflow, in_keras, squared_error),
        (ladle.jax, {"BatchNorm_0": 1.0}, lambda w, micro: micro.data[1] * w["BatchNorm_0"]),
    ]:
        module.accumulate(model, BATCH, loss_fn, 10, reduction="none")
        with pytest.warns(UserWarning, match="batch normalisation") as caught:
            module.accumulate(model, BATCH, loss_fn, 5, reduction="none")
        assert caught[0].filename == __file__
        module.accumulate(model, BATCH, loss_fn, 5, reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "tokens"])
def test_within_a_tf_function(reduction):
    import tensorflow as tf

    from ladle.tensorflow import traceable

    problem, data = PROBLEMS["tensorflow"](), dataset(45)
    loader = Loader(data, 9, last="pad")

    @tf.function(reduce_retracing=True)
    def train(batch):
        step = problem.step(batch, 4, reduction)
        return step.gradients[0], step.outputs["row"]

    for batch in loader.batches():
        gradient, rows = train(traceable(batch))
        real = [column[batch.ids[batch.mask]] for column in data]
        assert_allclose(gradient, truth(real, reduction)[1], atol=1e-10)
        assert rows.numpy().tolist() == list(range(len(batch)))
        loader.batch_size = 5 + batch.step
    assert train.experimental_get_tracing_count() == 2
    with pytest.raises(TypeError, match=r"traceable\(batch\)"):
        tf.function(lambda: problem.step(batch, 4), autograph=False)()
    with pytest.raises(ValueError, match=r"outside your tf\.function"):
        problem.step(traceable(batch), "auto")


def test_tensorflow_follows_frozen_layers_and_lets_go_of_the_model():
    import keras

    from ladle.tensorflow import accumulate

    def train():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), keras.layers.Dense(1)])
        before = accumulate(model, BATCH, squared_error, 4, reduction="none").gradients
        model.layers[0].trainable = False
        after = accumulate(model, BATCH, squared_error, 4, reduction="none").gradients
        assert (len(before), len(after)) == (4, 2)
        assert_allclose(after[0], before[2], rtol=1e-6)
        return weakref.ref(model)

    model = train()
    gc.collect()
    assert model() is None


def test_jax_refuses_what_it_would_get_wrong():
    import jax

    from ladle.jax import accumulate

    def step(params, batch):
        return accumulate(params, batch, lambda w, micro: w * micro.data, 1, reduction="none").loss

    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda params: step(params, BATCH))(1.0)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        step(1.0, next(Loader(np.array([2**40]), 1).batches()))


# Each row needs 32 MiB for a moment. In torch that is during the backward pass.
HUNGRY = {
    "torch": """
        import torch
        def hungry(losses, micro):
            rows = len(losses)
            losses.register_hook(lambda grad: grad + 0 * len(torch.empty(rows, 2**25, dtype=bool)))
            return losses
    """,
    "jax": """
        import jax
        jax.config.update("jax_enable_x64", True)
        # Or the CPU may hold two micro-batches' memory at once, and 8 rows would not fit either.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        def hungry(losses, micro):
            wide = jax.numpy.zeros((len(losses), 2**22)).at[:, micro.rows[0]].set(1.0)
            return losses * wide.sum(1)
    """,
    "tensorflow": """
        import tensorflow as tf
        def hungry(losses, micro):
            wide = tf.one_hot(micro.rows, 2**22, dtype=tf.float64)
            return losses * tf.reduce_sum(wide, 1)
    """,
}


@linux_only
@pytest.mark.parametrize("name", PROBLEMS)
def test_out_of_memory(tmp_path, name):
    program = f"""
        {PRELUDE}
        import numpy as np, pytest, ladle
        from support.problems import PROBLEMS, cap_memory, dataset, truth
        {HUNGRY[name]}
        problem, data = PROBLEMS["{name}"](), dataset(64)

        def loss(model, micro):
            losses, outputs = problem.losses["none"](model, micro)
            return hungry(losses, micro), outputs

        def step(batch, size="auto"):
            return problem.accumulate(problem.model, batch, loss, size, reduction="none")

        batches = list(ladle.Loader(data, 32).batches())
        problem.gradient(step(batches[0], 1))
        cap_memory(14 * 2**25)
        for batch in batches:
            calls, done = problem.calls, step(batch)
            expected = truth([column[batch.ids] for column in data], "none")
            np.testing.assert_allclose(problem.gradient(done), expected[1], atol=1e-10)
            np.testing.assert_allclose(done.losses, expected[2], atol=1e-10)
            print(done.micro_batch_size, end=" ")
        # The size was remembered: four micro-batches, and in a graph no call at all.
        assert problem.calls - calls == (4 if "{name}" == "torch" else 0)
        with pytest.raises(Exception, match="(?i)allocat|memory"):
            problem.gradient(step(batch, 32))
    """
    # With oneDNN, TensorFlow's pool takes nearly all that the cap leaves, and any `new` may abort.
    assert run(tmp_path, program, MALLOC_ARENA_MAX="1", TF_ENABLE_ONEDNN_OPTS="0") == "8 8"


def test_a_missing_framework_names_its_install_command(tmp_path):
    program = """
        import sys
        sys.modules["jax"] = None
        try:
            import ladle.jax
        except ModuleNotFoundError as error:
            print(error)
    """
    assert run(tmp_path, program).endswith("pip install jax")


def test_only_a_lack_of_memory_is_retried():
    problem, sizes = PROBLEMS["torch"](), []

    def loss_fn(model, micro, size):
        sizes.append(len(micro.rows))
        np.empty(size)

    with pytest.raises(ValueError, match="negative"):
        problem.accumulate(problem.model, BATCH, loss_fn, "auto", reduction="none", args=(-1,))
    with pytest.raises(MemoryError, match="one row does not fit"):
        problem.accumulate(problem.model, BATCH, loss_fn, "auto", reduction="none", args=(2**55,))
    assert sizes == [10, 10, 5, 3, 2, 1]


@linux_only
def test_two_ranks(tmp_path):
    program = f"""
        {PRELUDE}
        import jax, numpy as np, torch, torch.distributed as dist
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        import ladle, ladle.torch
        from support.problems import PROBLEMS, START, cap_memory, dataset, truth

        jax.config.update("jax_enable_x64", True)
        dist.init_process_group("gloo")
        rank, data = dist.get_rank(), dataset(37)
        close = lambda left, right: np.testing.assert_allclose(left, right, atol=1e-10)

        def each_step(reduction):
            # The ranks get 5 and 4 rows, and so differ in micro-batches. In the end one has none.
            for batch in ladle.Loader(data, global_batch_size=9).batches():
                rows = slice(9 * batch.step, 9 * batch.step + 9)
                yield batch, truth([column[rows] for column in data], reduction)

        for problem in (PROBLEMS["torch"](), PROBLEMS["jax"]()):
            for reduction in ("mean", "tokens"):
                for batch, (loss, gradient, _) in each_step(reduction):
                    step = problem.step(batch, 2, reduction)
                    close(step.loss, loss), close(problem.gradient(step), gradient)

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.tensor(START))
                self.last = torch.nn.Parameter(torch.zeros(()).double())
                self.register_buffer("broadcast", torch.zeros(1))

            def forward(self, x, y, counted, row_bytes):
                guesses = x @ self.w
                need = lambda grad: grad + 0 * len(torch.empty(len(x), row_bytes, dtype=bool))
                guesses.register_hook(need)
                return (guesses + self.last - y) ** 2, counted

        def loss_fn(model, micro, reduction, row_bytes=0):
            squares, counted = model(*micro.data, row_bytes)
            return (squares, counted) if reduction == "tokens" else squares.mean()

        model, buckets = torch.nn.parallel.DistributedDataParallel(Model()), []
        def count(state, bucket):
            buckets.append(bucket)
            return allreduce_hook(state, bucket)
        model.register_comm_hook(None, count)

        def check(size, reduction, *args, **options):
            options |= dict(reduction=reduction, args=(reduction, *args))
            for batch, (loss, gradient, _) in each_step(reduction):
                step = ladle.torch.accumulate(model, batch, loss_fn, size, **options)
                close(step.loss, loss), close(model.module.w.grad, gradient)
                offsets.append(model.module.last.grad.item())
            return step

        offsets = []
        check(2, "mean"), check(2, "tokens")
        assert len(buckets) == 10

        # Rank 1 alone runs out of memory, after `last` has had its gradient.
        cap_memory(2**31)
        step = check("auto", "tokens", rank * 3 * 2**28)
        assert step.micro_batch_size == (2 if rank else 5)
        close(offsets[-5:], offsets[5:10])

        noise = ladle.NoiseScale(9, 9)
        check(8, "mean", noise_scale=noise)
        values = [None, None]
        dist.all_gather_object(values, noise.value)
        assert values[0] == values[1] > 0
        check(2, "mean")

        evaluation = ladle.Evaluation()
        for batch, _ in each_step("none"):
            evaluation.add(batch, batch.data[1], first=batch.data[1][:, 0])
        ids, predictions, metrics = evaluation.result()
        assert ids.tolist() == list(range(37)) and (predictions == data[1]).all()
        close(metrics["first"], data[1][:, 0].mean())
        assert len(evaluation.result(gather=False).ids) == (18 if rank else 19)
        print("ok", end="")
        dist.destroy_process_group()
    """
    assert on_two_ranks(tmp_path, program) == "okok"
