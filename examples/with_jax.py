"""Fit a linear model on all of JAX's devices, while the batch size grows at every step.

Needs jax. Set JAX_NUM_CPU_DEVICES=4 to try several devices on a CPU.
"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ladle
import ladle.jax

x, truth = np.random.default_rng(0).normal(size=(2000, 3)).astype("float32"), np.array([1, 2, 3])
loader = ladle.Loader((x, x @ truth), ladle.Ramp(16, 128, samples=4000), shuffle=True)
mesh = Mesh(jax.devices(), "data")
compiled = []


@jax.jit
def step(params, data, weights):
    compiled.append(len(weights))
    inputs, targets = data
    gradient = jax.grad(lambda params: ((inputs @ params - targets) ** 2 * weights).sum())(params)
    return params - 0.1 * gradient


params = jax.device_put(np.zeros(3, "float32"), NamedSharding(mesh, PartitionSpec()))
sizes = set()
for _ in range(2):
    for batch in ladle.jax.batches(loader, NamedSharding(mesh, PartitionSpec("data"))):
        params = step(params, batch.data, batch.loss_weights)
        sizes.add(int(np.asarray(batch.mask).sum()))

print(f"Found {params}. {len(sizes)} batch sizes were compiled as {compiled}.")
assert np.allclose(params, truth, atol=1e-3) and len(compiled) <= 5
