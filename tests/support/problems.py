"""One small regression over tokens, in each framework, with its gradient worked out in NumPy."""

import resource
from contextlib import nullcontext
from importlib import import_module

import numpy as np
import psutil

START = np.array([0.3, -0.2, 0.5])


def dataset(rows, seed=0):
    """Inputs, targets, and which of each row's four tokens count."""
    rng = np.random.default_rng(seed)
    counted = (rng.random((rows, 4)) < 0.6).astype(np.float64)
    return rng.normal(size=(rows, 4, 3)), rng.normal(size=(rows, 4)), counted


def truth(data, reduction, weights=None):
    """The loss of one large batch, its gradient, and each row's loss."""
    x, y, counted = data
    counted = counted if reduction == "tokens" else np.ones_like(counted)
    weights = np.full(len(x), 1 / len(x)) if weights is None else weights
    shares = counted * weights[:, None]
    shares /= (shares.sum() or 1) if reduction == "tokens" else 4
    errors = x @ START - y
    by_row = (errors**2 * counted).sum(1) / np.maximum(counted.sum(1), 1)
    return (errors**2 * shares).sum(), np.einsum("rt,rtd->d", 2 * errors * shares, x), by_row


class Problem:
    def __init__(self):
        self.accumulate = import_module(f"ladle.{self.name}").accumulate
        self.model, self.calls = self.make(START), 0
        self.losses = {name: self._loss(name) for name in ("none", "mean", "sum", "tokens")}

    def _loss(self, reduction):
        def loss(model, micro):
            self.calls += 1
            x, y, counted = micro.data
            guesses = self.xp_sum(x * self.weights(model), 2)
            squares, outputs = (guesses - y) ** 2, {"guess": guesses, "row": micro.rows}
            if reduction == "tokens":
                return squares, counted, outputs
            by_row = self.xp_sum(squares, 1) / 4
            reduce = {"none": lambda rows: rows, "mean": self.xp_mean, "sum": self.xp_sum}
            return reduce[reduction](by_row), outputs

        return loss

    def step(self, batch, size, reduction="none", **options):
        loss = self.losses[reduction]
        return self.accumulate(self.model, batch, loss, size, reduction=reduction, **options)

    def float64(self):
        return nullcontext()

    def weights(self, model):
        return model.w

    def gradient(self, step):
        return np.asarray(step.gradients[0])


class Torch(Problem):
    name = "torch"

    def make(self, start):
        import torch

        self.xp_sum, self.xp_mean = torch.sum, torch.mean
        model = torch.nn.Module()
        model.w = torch.nn.Parameter(torch.tensor(start))
        model.unused = torch.nn.Parameter(torch.zeros(2))
        return model

    def gradient(self, step):
        assert step.gradients[0] is self.model.w.grad and self.model.unused.grad is None
        return super().gradient(step)


class TensorFlow(Problem):
    name = "tensorflow"

    def make(self, start):
        import tensorflow as tf

        self.xp_sum, self.xp_mean = tf.reduce_sum, tf.reduce_mean
        model = tf.Module()
        model.w, model.z = tf.Variable(start), tf.Variable([0.0])
        return model

    def gradient(self, step):
        assert step.gradients[1] is None
        return super().gradient(step)


class Jax(Problem):
    name = "jax"

    def make(self, start):
        import jax.numpy as jnp

        self.xp_sum, self.xp_mean = jnp.sum, jnp.mean
        return {"w": start}

    def float64(self):
        import jax

        return jax.enable_x64()

    def weights(self, model):
        return model["w"]

    def gradient(self, step):
        return np.asarray(step.gradients["w"])


PROBLEMS = {kind.name: kind for kind in (Torch, TensorFlow, Jax)}


def cap_memory(spare):
    """Let this process map only `spare` more bytes."""
    limit = psutil.Process().memory_info().vms + spare
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
