"""Runs a step on every replica of a `tf.distribute` strategy, with the result of one device.

Keras weighs all replicas equally, and clips each one's gradient before adding them up. Here each
replica computes the plain loss of its own rows. The gradients are averaged by the replicas' shares
of the real rows, and only then passed to the optimiser.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src.losses import loss as keras_losses

from ladle.training.patching import patched, wrapped_in_thread

T = TypeVar("T")


class Replicas:
    """The devices of a strategy within this process."""

    def __init__(self, strategy: Any) -> None:
        self._strategy, self.count = strategy, int(strategy.num_replicas_in_sync)

    def check(self, model: Any, *, training: bool, stateful: bool) -> None:
        """Refuse a built model that cannot run on these replicas."""
        if stateful and self.count > 1:
            raise ValueError(
                f"A stateful layer keeps all its lanes in one variable, which {self.count} "
                "replicas cannot divide among them. Build the model without a strategy, or use "
                "keras.distribution.DataParallel on JAX."
            )
        mirrored = isinstance(self._strategy, tf.distribute.MirroredStrategy)
        for optimizer in _optimizers(model) if training and mirrored else ():
            if (steps := _inner(optimizer).gradient_accumulation_steps) and not model.run_eagerly:
                raise ValueError(
                    f"The optimiser has gradient_accumulation_steps={steps}, which Keras cannot "
                    f"compile under MirroredStrategy. Make the batch {steps} times as large, and "
                    "pass micro_batch_size=."
                )

    def device(self, replica: int) -> Any:
        """Return a context in which eager operations run on a replica's device."""
        return tf.device(self._strategy.extended.worker_devices[replica])

    def summed(self, tensors: list[Any]) -> list[Any]:
        """Within `run`, return the sum of each tensor over the replicas."""
        if self.count == 1 or not tensors:
            return tensors
        extended = self._strategy.extended
        reduce = extended.batch_reduce_to
        if all("CPU" in device for device in extended.worker_devices):
            # The strategy's own collectives clash with those of any earlier one in the process.
            reduce = tf.distribute.ReductionToOneDevice().batch_reduce

        def merged(strategy: Any, columns: list[Any]) -> Any:
            return reduce(tf.distribute.ReduceOp.SUM, [(column, column) for column in columns])

        return list(tf.distribute.get_replica_context().merge_call(merged, args=(tensors,)))

    def run(
        self,
        model: Any,
        function: Callable[..., T],
        arguments: list[tuple[Any, ...]],
        shares: list[Any],
        averaged: list[Any],
    ) -> list[T]:
        """Call `function` on each replica with that replica's arguments, and return the results.

        - `shares`: each replica's weight in the gradient. A replica with 0 changes no metric.
        - `averaged`: variables that each replica updates for itself, and that are then averaged.
        """
        results: dict[int, T] = {}
        optimizers = _optimizers(model)

        def on_replica() -> None:
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group))
            share = shares[replica]
            with ExitStack() as stack:
                scaling = ("scale_loss_for_distribution", "unscale_loss_for_distribution")
                stack.enter_context(
                    wrapped_in_thread(keras_losses, **dict.fromkeys(scaling, _same))
                )
                for optimizer in optimizers:
                    apply = partial(self._apply, share)
                    stack.enter_context(wrapped_in_thread(optimizer, apply=apply))
                stack.enter_context(_kept_unless(share > 0, model.metrics_variables))
                stack.enter_context(self._averaging(share, averaged))
                results[replica] = function(*arguments[replica])

        with ExitStack() as stack:
            for optimizer in optimizers:
                # For all threads, since a loss scale starts new ones for its inner optimiser.
                stack.enter_context(patched(_inner(optimizer), _all_reduce_sum_gradients=list))
            self._strategy.run(on_replica)
        return [results[replica] for replica in range(self.count)]

    def _apply(self, share: Any, apply: Any, grads: Any, trainable_variables: Any = None) -> Any:
        """Stand in for an optimiser's `apply`, and give it the gradient of the whole batch."""
        grads = list(grads)
        own = [
            tf.math.scalar_mul(tf.cast(share, one.dtype), one) for one in grads if one is not None
        ]
        joint = iter(self.summed(own))
        return apply([None if one is None else next(joint) for one in grads], trainable_variables)

    @contextmanager
    def _averaging(self, share: Any, variables: list[Any]) -> Iterator[None]:
        before = _read(variables)
        yield
        if variables:
            pairs = zip(_read(variables), before, strict=True)
            changes = self.summed([tf.cast(share, old.dtype) * (new - old) for new, old in pairs])
            for variable, old, change in zip(variables, before, changes, strict=True):
                variable.assign(old + change)


@contextmanager
def _kept_unless(wanted: Any, variables: list[Any]) -> Iterator[None]:
    before = _read(variables)
    yield
    for variable, old, new in zip(variables, before, _read(variables), strict=True):
        variable.assign(tf.where(wanted, new, old))


def _read(variables: list[Any]) -> list[Any]:
    return [tf.identity(tf.convert_to_tensor(variable)) for variable in variables]


def _same(scale: Any, loss: Any) -> Any:
    return loss


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _optimizers(model: Any) -> list[Any]:
    """Return the model's optimiser, and any others that it holds for a `train_step` of its own."""
    found: dict[int, Any] = {}
    for layer in model._flatten_layers():  # noqa: SLF001
        for value in vars(layer).values():
            held = value.values() if isinstance(value, dict) else value
            for one in held if isinstance(value, (dict, list, tuple)) else [value]:
                if isinstance(one, keras.Optimizer):
                    found[id(one)] = one
    return list(found.values())
