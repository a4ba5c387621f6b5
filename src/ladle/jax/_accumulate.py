"""Gradient accumulation in JAX: a loop on the host, over micro-batches of one shape."""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ladle import _trees, backends
from ladle._extras import require
from ladle.backends import _jax
from ladle.batch import Batch
from ladle.jax._global_placement import spans_processes
from ladle.jax._placement import each_draw
from ladle.steering.global_batch import global_converter
from ladle.steering.noise_scale import NoiseScale
from ladle.steering.rows import group_of
from ladle.training import micro
from ladle.training.accumulation import (
    Accumulated,
    Accumulation,
    AllReduce,
    Memory,
    Reduction,
    Size,
    Sums,
    kept,
)
from ladle.training.batches import with_data


def accumulate(
    params: Any,
    batch: Batch,
    loss_fn: Callable[..., Any],
    micro_batch_size: Size,
    *,
    reduction: Reduction,
    args: tuple[Any, ...] = (),
    cut: micro.Cut | None = None,
    loss_scale: Any = None,
    noise_scale: NoiseScale | None = None,
    all_reduce: AllReduce | Literal[False] | None = None,
) -> Accumulated:
    """Compute the gradient of a whole batch, a few rows at a time, and return an `Accumulated`.

    Call it from Python, outside `jax.jit`. It compiles `loss_fn` itself, once for all batch sizes.
    The result's `gradients` have the structure of `params`.

    - `params`: the pytree of parameters to differentiate with respect to.
    - `batch`: a `Batch` from `loader.batches()`. It is cut on the host, so NumPy data is fastest.
    - `loss_fn`: called as `loss_fn(params, micro, *args)` for each `MicroBatch`. It returns the
      loss, optionally followed by outputs with one entry for each row.
    - `micro_batch_size`: the rows in one pass. `"auto"` starts with the whole batch, and halves
      the size whenever memory runs out.
    - `reduction`: what `loss_fn` returns. `"none"` is one loss for each row. `"mean"` and `"sum"`
      are one number. `"tokens"` is `(losses, weights)`, with one of each for every token.
    - `args`: a tuple of further arguments for `loss_fn`, such as a random key. JAX traces them.
    - `cut`: a function `cut(data, rows)` that selects rows of the data, needed after a custom
      `collate`. `rows` is a slice or an array of row numbers.
    - `loss_scale`: for float16, a number or a function that scales a loss. The gradients come
      back scaled.
    - `noise_scale`: a `NoiseScale`, which is given this step's gradient norms.
    - `all_reduce`: a function that sums a list of arrays over the ranks, or `False` to keep this
      rank's own gradients. By default Ladle sums over the process group, if there is one.
    """
    options = reduction, args, cut, loss_scale, noise_scale, all_reduce
    batch = _own_part(batch)
    if all_reduce is not None or group_of(batch).size == 1:
        return _Jax(params, batch, loss_fn, micro_batch_size, *options)()
    # Each process has rows of its own, and perhaps more of them, so it must compute alone.
    own_params, own_args, own_scale = jax.tree.map(_own_copy, (params, args, loss_scale))
    options = reduction, own_args, cut, own_scale, noise_scale, all_reduce
    spans = any(map(spans_processes, jax.tree.leaves((params, args))))
    with _without_a_mesh() if spans else nullcontext():
        step = _Jax(own_params, batch, loss_fn, micro_batch_size, *options)()
        step.gradients = jax.tree.map(_laid_out_like, step.gradients, params)
    return step


def _without_a_mesh() -> Any:
    require("jax", "jax", "Training on several processes", needed="0.8")
    # An empty mesh, since jax 0.8 does not take None.
    return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))


def _own_part(batch: Batch) -> Batch:
    """Cut a batch of global arrays down to this process's rows. Other batches are unchanged."""
    if (converter := global_converter(batch)) is None:
        return batch
    draws = each_draw(
        batch, lambda draws, ids: converter.own_rows(draws) if ids.ndim > 1 else draws
    )
    return with_data(batch, converter.own_rows(batch.data), draws, None)


def _own_copy(leaf: Any) -> Any:
    if not spans_processes(leaf):
        return leaf
    if not leaf.is_fully_replicated:
        raise ValueError(
            f"An array of shape {leaf.shape} is split over processes, so none can differentiate "
            "its own rows alone. Replicate it, or differentiate the global batch of "
            "ladle.jax.batches(loader, sharding) in a step of your own."
        )
    return leaf.addressable_data(0)


def _laid_out_like(gradient: Any, leaf: Any) -> Any:
    if not spans_processes(leaf):
        return gradient
    copies = [jax.device_put(gradient, device) for device in leaf.sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, copies)


_OPS = micro.Ops(
    widen=lambda values: values.astype(jnp.promote_types(values.dtype, jnp.float32)),
    like=lambda values, other: values.astype(other.dtype),
    where=jnp.where,
    sum=jnp.sum,
)


# Without `keep_unused`, JAX would drop the parameters, and the result would lose their mesh.
@partial(jax.jit, keep_unused=True)
def _zeros(params: Any) -> Any:
    """Return empty sums of the gradients, the loss and the tokens."""
    gradients = [_OPS.widen(jnp.zeros_like(leaf)) for leaf in jax.tree.leaves(params)]
    return gradients, jnp.zeros(()), jnp.zeros(())


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _add(
    loss_fn: Any, reduction: str, sums: Any, params: Any, part: Any, args: Any, scale: Any
) -> Any:
    def forward(params: Any) -> Any:
        weighed = micro.weigh(_OPS, reduction, loss_fn(params, part, *args), part.loss_weights)
        return weighed.target, weighed

    _, backward, weighed = jax.vjp(forward, params, has_aux=True)
    gradients = backward(
        weighed.seed if scale is None else _OPS.like(weighed.seed * scale, weighed.seed)
    )
    new = jax.tree.leaves(gradients), *micro.totals(_OPS, weighed.losses, weighed.weights)
    return jax.tree.map(jnp.add, sums, new), (weighed.losses, weighed.outputs)


@partial(jax.jit)
def _square(gradients: Any) -> Any:
    return sum(jnp.vdot(gradient, gradient).real for gradient in gradients)


@partial(jax.jit, donate_argnums=0)
def _divide(gradients: Any, loss: Any, count: Any) -> Any:
    share = 1 / jnp.where(count != 0, count, 1)
    return [(each * share).astype(each.dtype) for each in gradients], loss * share, share


def _on_host(column: Any) -> Any:
    """Return a column in a form that JAX accepts, or None if it holds text or objects."""
    if backends.is_tensor(column) or _trees.is_sparse(type(column)):
        column = backends.to_host(column)
    if isinstance(column, list) or (
        isinstance(column, np.ndarray) and column.dtype.kind in "OUSTMm"
    ):
        return None
    _jax.warn_if_rounded(column)
    return _jax.unwrapped(column)


def _join(lengths: list[int], parts: list[Any]) -> Any:
    # In NumPy, since JAX would compile again for each number of parts.
    return np.concatenate([np.asarray(part)[:n] for part, n in zip(parts, lengths, strict=True)])


class _Jax(Accumulation):
    """One call of `accumulate`. All micro-batches have the same size, so JAX compiles once."""

    def recall(self) -> Memory:
        # The parameters are new objects at each step, so identify a model by their shapes.
        self.leaves, self.structure = jax.tree.flatten(self.model)
        models: dict[Any, Memory] = kept(dict, self.code)
        return models.setdefault(
            tuple(getattr(leaf, "shape", ()) for leaf in self.leaves), Memory()
        )

    def prepare(self) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self.leaves):
            raise TypeError(
                "accumulate was called under jit, where the batch would become a constant. Call "
                "it from Python, and jit the update. It compiles the loss function itself."
            )
        self.whole = micro.from_batch(self.batch, self.weights, _on_host)
        if self.reduction in micro.SCALARS:
            self.whole = self.whole._replace(mask=np.ones(len(self.batch), bool))
        self.scale = self.factor(lambda: np.float32(1))

    def is_cut(self) -> bool:
        return self.bounds != [0, self.size]

    def largest_part(self) -> int:
        return int(self.size)

    def run(self) -> Sums:
        seen: set[Any] = kept(set, getattr(self.loss_fn, "__self__", self.loss_fn))
        self.note_new_function(not seen)
        seen.add(self.code)
        add = partial(_add, self.loss_fn, self.reduction)
        scale = None if self.loss_scale is None else self.scale
        sums, parts, first_square = _zeros(self.model), [], None
        for start, stop in pairwise(self.bounds):
            for turn, part in enumerate(self.filled(start, stop)):
                sums, by_row = add(sums, self.model, part, self.args, scale)
                if turn == 0:
                    parts.append(by_row)
            if start == 0 and self.noise_scale is not None:
                first_square = _square(sums[0])
        return Sums(sums[0], sums[1], sums[2], first_square, parts)

    def filled(self, start: int, stop: int) -> Iterator[micro.MicroBatch]:
        """Yield full-size micro-batches whose gradients add up to that of rows `start:stop`."""
        rows, size = stop - start, self.size
        if rows == size:
            is_whole = size == len(self.batch)
            yield self.whole if is_whole else self.select(slice(start, stop))
            return
        turns = np.arange(size)
        times, spare = divmod(size, rows)
        chosen = start + np.where(turns < size - spare, turns % rows, 0)
        part = self.select(chosen)
        if self.reduction not in micro.SCALARS:
            real = turns < rows
            yield part._replace(mask=part.mask & real, loss_weights=part.loss_weights * real)
            return
        # A mean or a sum cannot mask rows. So repeat each row `times` times, and fill the spare
        # places with the first row. A second pass over that row alone subtracts the spare copies.
        weights = part.loss_weights / times
        yield part._replace(loss_weights=weights)
        if spare and weights[0]:
            alone = self.select(np.full(size, start))
            yield alone._replace(loss_weights=weights * (-spare / size))

    def select(self, rows: Any) -> micro.MicroBatch:
        return micro.select(self.whole, rows, self.cut, self.flat)

    def wait(self, sums: Sums) -> None:
        jax.block_until_ready(sums.gradients)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, (RuntimeError, ValueError)) and bool(
            re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
        )

    def batch_norms(self) -> list[bool]:
        # A pytree has no layers, only the names that Flax and Haiku give them.
        paths = jax.tree_util.tree_flatten_with_path((self.model, self.args))[0]
        names = (jax.tree_util.keystr(path) for path, _ in paths)
        return [True for name in names if re.search("batch_?(norm|stats)", name, re.IGNORECASE)]

    def stack(self, values: list[Any], like: Any) -> Any:
        return jnp.array(values, like.dtype)

    def square(self, gradients: list[Any]) -> Any:
        return _square(gradients)

    def divide(self, gradients: list[Any], loss: Any, count: Any) -> tuple[list[Any], Any, Any]:
        gradients, loss, share = _divide(list(map(jnp.asarray, gradients)), loss, count)
        return gradients, loss, share

    def deliver(self, gradients: list[Any]) -> Any:
        narrowed = (
            gradient.astype(leaf.dtype) if getattr(leaf, "itemsize", 4) < 4 else gradient
            for gradient, leaf in zip(gradients, self.leaves, strict=True)
        )
        return self.structure.unflatten(narrowed)

    def joiner(self) -> Callable[[list[Any]], Any]:
        return partial(_join, [stop - start for start, stop in pairwise(self.bounds)])
