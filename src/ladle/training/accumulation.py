"""One step of gradient accumulation, as far as it is the same in every framework."""

import gc
import inspect
import math
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ladle import _trees, backends
from ladle._checks import one_of, whole
from ladle.batch import Batch
from ladle.steering import agreement
from ladle.steering.noise_scale import NoiseScale
from ladle.steering.rows import group_of
from ladle.training import micro
from ladle.training.batches import (
    facts_of,
    host_weights,
)
from ladle.training.micro import Cut

Size = int | Literal["auto"]
Reduction = Literal["none", "mean", "sum", "tokens"]
AllReduce = Callable[[list[Any]], list[Any]]
T = TypeVar("T")

_NEW_FUNCTIONS = 8
_kept: dict[tuple[int, ...], Any] = {}


def kept(make: Callable[[], T], *owners: Any) -> T:
    """Return what `make` first gave for these owners. It is dropped when one of them dies."""
    key = id(make), *map(id, owners)
    if key not in _kept:
        _kept[key] = [make()]
        for owner in owners:
            try:
                weakref.finalize(owner, _kept.pop, key, None).atexit = False
            except TypeError:
                # It cannot be watched, so it is kept alive, lest another object take its id.
                _kept[key].append(owner)
    found: T = _kept[key][0]
    return found


class Memory:
    """Values kept from step to step for one model and loss function, such as the size that fits."""

    def __init__(self) -> None:
        self.ceiling: float = math.inf
        self.widest = 0
        self.watch_batch_norm = True
        self.fresh_functions = 0


class Sums(NamedTuple):
    """The gradients, loss and outputs of one rank, summed over its micro-batches."""

    gradients: list[Any]
    loss: Any
    tokens: Any
    # For the noise scale: the squared norm of the first micro-batch's gradient.
    first_square: Any
    # The rows' losses and outputs.
    parts: list[tuple[Any, Any]]


class Accumulated:
    """The result of `accumulate`.

    Attributes:

    - `gradients`: the gradients of the whole step, over all micro-batches and ranks.
    - `loss`: the step's mean loss over all ranks, as a scalar tensor.
    - `micro_batch_size`: the size that was used, which `"auto"` may have lowered.
    """

    def __init__(
        self,
        gradients: Any,
        loss: Any,
        size: int,
        parts: list[tuple[Any, Any]],
        join: Callable[[list[Any]], Any],
    ) -> None:
        self.gradients, self.loss, self.micro_batch_size = gradients, loss, size
        self._parts, self._join = parts, join

    @cached_property
    def losses(self) -> Any:
        """The unweighted loss of each row of this rank's batch. None for a mean or a sum."""
        return self._joined([losses for losses, _ in self._parts])

    @cached_property
    def outputs(self) -> Any:
        """The loss function's outputs for the whole batch, or None."""
        return self._joined([outputs for _, outputs in self._parts])

    def _joined(self, trees: list[Any]) -> Any:
        if trees[0] is None:
            return None
        columns = zip(*map(_trees.leaves, trees), strict=True)
        return _trees.map_leaves(lambda _: self._join(list(next(columns))), trees[0])

    def __repr__(self) -> str:
        return f"Accumulated(loss={self.loss}, micro_batch_size={self.micro_batch_size})"


@dataclass
class Accumulation(ABC):
    """The arguments of one call to `accumulate`, and the order of its work."""

    model: Any
    batch: Any
    loss_fn: Callable[..., Any]
    size: Any
    reduction: str
    args: tuple[Any, ...]
    cut: Cut | None
    loss_scale: Any
    noise_scale: NoiseScale | None
    all_reduce: AllReduce | Literal[False] | None

    def __post_init__(self) -> None:
        one_of("reduction", self.reduction, micro.REDUCTIONS)
        self.auto = isinstance(self.size, str) and self.size == "auto"
        if not self.auto:
            self.size = whole("micro_batch_size, unless it is 'auto',", self.size)
        if not callable(self.loss_fn):
            raise TypeError(f"loss_fn is {self.loss_fn!r:.80}. Pass a function(model, micro).")
        if not isinstance(self.args, tuple):
            raise TypeError(f"args is a {type(self.args).__name__}. Pass a tuple, as in (key,).")
        if not (self.all_reduce in (None, False) or callable(self.all_reduce)):
            raise TypeError(f"all_reduce is {self.all_reduce!r}. Pass a function, False or None.")
        self.group = group_of(self.batch)
        self.scale: Any = 1.0
        self.flat: Sequence[Any] = ()
        function = inspect.unwrap(getattr(self.loss_fn, "func", self.loss_fn))
        # By its code, so that a lambda written inside the loop is known again.
        self.code = getattr(function, "__code__", type(function))
        self.memory = self.recall()

    def __call__(self) -> Accumulated:
        if not isinstance(self.batch, Batch):
            raise TypeError(
                f"batch is a {type(self.batch).__name__}, which has no loss weights. Iterate "
                "over loader.batches()."
            )
        self.weights, self.flat = host_weights(self.batch), facts_of(self.batch).flat_draws
        self.prepare()
        if not self.auto:
            return self.finish(self.attempt())
        memory = self.memory
        rows = memory.widest = max(memory.widest, len(self.batch))
        # The noise scale needs two sizes to compare.
        self.size = min(memory.ceiling, rows if self.noise_scale is None else -(-rows // 2))
        while True:
            try:
                sums = self.attempt()
                self.wait(sums)
                break
            except Exception as error:
                if not (isinstance(error, MemoryError) or self.is_out_of_memory(error)):
                    raise
                if not self.may_retry():
                    error.add_note(
                        "The step cannot begin again with smaller micro-batches, since other "
                        "ranks wait inside this model's passes. Give micro_batch_size a number."
                    )
                    raise
                failed = self.largest_part()
                if failed == 1:
                    error.add_note("Even a micro-batch of one row does not fit in memory.")
                    raise
            # Out here, since the error's frames hold the memory. The step begins again from
            # nothing, because a failed backward pass may have added part of its gradients.
            self.release()
            self.size = memory.ceiling = -(-failed // 2)
        return self.finish(sums)

    def attempt(self) -> Sums:
        self.bounds = self.find_bounds()
        if self.is_cut():
            if self.cut is None:
                micro.check_columns(self.batch)
            self.warn_of_batch_norm()
        return self.run()

    def find_bounds(self) -> list[int]:
        return micro.bounds(self.weights, self.size, self.reduction)

    def may_retry(self) -> bool:
        """Tell whether this rank can begin the step again without the others."""
        return True

    def warn_of_batch_norm(self) -> None:
        if self.memory.watch_batch_norm:
            layers = self.batch_norms()
            if any(layers):
                warnings.warn(micro.BATCH_NORM_WARNING, stacklevel=5)
            self.memory.watch_batch_norm = bool(layers) and not any(layers)

    def note_new_function(self, is_new: bool) -> None:
        self.memory.fresh_functions = self.memory.fresh_functions + 1 if is_new else 0
        if self.memory.fresh_functions == _NEW_FUNCTIONS:
            warnings.warn(
                f"The last {_NEW_FUNCTIONS} steps were each compiled anew. Define loss_fn and "
                "cut once, and pass what changes as tensors, in args=(...).",
                stacklevel=6,
            )

    def factor(self, one: Callable[[], Any]) -> Any:
        """Return the loss scale as a number or a scalar tensor."""
        if self.loss_scale is None:
            return 1.0
        return self.loss_scale(one()) if callable(self.loss_scale) else self.loss_scale

    def finish(self, sums: Sums) -> Accumulated:
        by_tokens, reduce = self.reduction == "tokens", self.reducer()
        gradients, loss = sums.gradients, sums.loss
        # Without tokens each rank counts once, so dividing by the total takes their mean.
        counts = [loss, sums.tokens if by_tokens else 1.0]
        if self.noise_scale is not None:
            first = np.count_nonzero(self.weights[: self.bounds[1]])
            counts += [sums.first_square, first, first**2, np.count_nonzero(self.weights)]
        if reduce is not None:
            *gradients, counts = reduce([*gradients, self.stack(counts, loss)])
        share = 1.0
        if by_tokens or reduce is not None:
            gradients, loss, share = self.divide(gradients, counts[0], counts[1])
        if self.noise_scale is not None:
            self.measure_noise(self.noise_scale, gradients, share, counts)
        parts = sums.parts
        if self.reduction in micro.SCALARS:
            parts = [(None, outputs) for _, outputs in parts]
        return Accumulated(self.deliver(gradients), loss, self.size, parts, self.joiner())

    def measure_noise(self, noise: NoiseScale, gradients: Any, share: Any, counts: Any) -> None:
        large, square, first, first_squared, rows = self.noise_terms(gradients, counts)
        unscale = float(self.scale) ** -2
        # As if each first micro-batch had been the whole step. With unequal ones, the size that
        # has the same noise is their mean, weighted by size.
        small = square * (float(share) * rows) ** 2 / max(first_squared, 1)
        noise.record(first_squared / max(first, 1), small * unscale, rows, large * unscale)

    def noise_terms(self, gradients: Any, counts: Any) -> list[float]:
        """Return the step's squared norm, and then what `finish` has summed for the noise."""
        return [float(self.square(gradients)), *map(float, counts[2:])]

    def reducer(self) -> AllReduce | None:
        if self.all_reduce is not None:
            return self.all_reduce or None
        return self.sum_if_agreed if self.group.size > 1 else None

    def sum_if_agreed(self, tensors: list[Any]) -> list[Any]:
        signature = facts_of(self.batch).signature
        *sums, votes = self.sum_over_ranks([*tensors, agreement.ballot(signature)])
        agreement.count(backends.to_host(votes), signature)
        return sums

    def sum_over_ranks(self, tensors: list[Any]) -> list[Any]:
        return self.group.sum(tensors)

    def recall(self) -> Memory:
        return kept(Memory, self.code, self.model)

    def is_cut(self) -> bool:
        return len(self.bounds) > 2

    def largest_part(self) -> int:
        return int(np.diff(self.bounds).max())

    def wait(self, sums: Sums) -> None:  # noqa: B027
        """Block until the work is done, where errors come late."""

    def release(self) -> None:
        gc.collect()

    @abstractmethod
    def prepare(self) -> None:
        """Check and convert what does not depend on the cut, and set `scale`."""

    @abstractmethod
    def run(self) -> Sums:
        """Differentiate the micro-batches between `bounds`, starting from no gradient."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    @abstractmethod
    def batch_norms(self) -> list[bool]:
        """Tell for each batch normalisation layer whether it is learning now."""

    @abstractmethod
    def stack(self, values: list[Any], like: Any) -> Any: ...

    @abstractmethod
    def square(self, gradients: list[Any]) -> Any: ...

    @abstractmethod
    def divide(self, gradients: list[Any], loss: Any, count: Any) -> tuple[list[Any], Any, Any]:
        """Divide both by a count, unless that is 0, and return the factor too."""

    @abstractmethod
    def deliver(self, gradients: list[Any]) -> Any:
        """Return the gradients as the framework's optimisers take them."""

    @abstractmethod
    def joiner(self) -> Callable[[list[Any]], Any]:
        """Return the function that makes one column from its parts."""
