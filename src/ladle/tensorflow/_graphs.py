"""Caches traces that serve every batch size, and flattens nested values that contain None."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

_GAP = object()


class Graphs:
    """A cache of traces, like `tf.function`'s, that expects lengths to change and is faster.

    It holds only a weak reference to the traced method, so it does not keep a model alive.
    """

    def __init__(self) -> None:
        self._traces: dict[Any, tuple[Any, list[Any]]] = {}
        # Keys hold the ids of these objects. Keep them alive, so that the ids are not reused.
        self._constants: list[Any] = []
        self.traced = False

    def __call__(
        self, method: Callable[..., Any], by_row: Any, others: Any, settings: tuple[Any, ...]
    ) -> Any:
        """Return `method(by_row, others)`. The first axes of `by_row` may have any length."""
        arguments, self.traced = (by_row, others), False
        if tf.config.functions_run_eagerly():
            return method(*arguments)
        leaves = tf.nest.flatten(arguments)
        tensors = list(filter(_is_input, leaves))
        layout = repr(tf.nest.pack_sequence_as(arguments, [0] * len(leaves)))
        key = settings, layout, *map(_identity, leaves)
        trace, specs = self._traces.get(key, (None, []))
        if trace is None:
            free = sum(map(_is_input, tf.nest.flatten(by_row)))
            specs = [_spec(tensor, place < free) for place, tensor in enumerate(tensors)]
        elif not all(spec.is_compatible_with(t) for spec, t in zip(specs, tensors, strict=True)):
            # Another axis has changed, such as the length of a padded sequence.
            wider = zip(specs, map(tf.type_spec_from_value, tensors), strict=True)
            trace, specs = None, [old.most_specific_compatible_type(new) for old, new in wider]
        if trace is None:
            trace, self.traced = _trace(method, arguments, specs), True
            self._traces[key] = trace, specs
            self._constants += [leaf for leaf in leaves if not _is_input(leaf)]
        return trace(*tensors)


def _trace(method: Any, arguments: Any, specs: list[Any]) -> Any:
    weak = weakref.WeakMethod(method)
    gaps = tf.nest.map_structure(lambda leaf: _GAP if _is_input(leaf) else leaf, arguments)

    def flat(*tensors: Any) -> Any:
        bound: Any = weak()
        return bound(*refill(gaps, tensors, lambda leaf: leaf is _GAP))

    return tf.function(flat).get_concrete_function(*specs)


def _is_input(leaf: Any) -> bool:
    return bool(tf.is_tensor(leaf)) and not hasattr(leaf, "assign")


def _identity(leaf: Any) -> Any:
    if _is_input(leaf):
        return type(leaf), leaf.dtype, leaf.shape.rank
    # Variables and the like compare by value, or not at all.
    return type(leaf), leaf if isinstance(leaf, (int, float, str, bytes)) else id(leaf)


def _spec(tensor: Any, any_length: bool) -> Any:
    if any_length and isinstance(tensor, tf.Tensor) and tensor.shape.rank:
        return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)
    return tf.type_spec_from_value(tensor)


def present(tree: Any) -> list[Any]:
    """Return the leaves that are not None, since `tf.while_loop` cannot carry None."""
    return [leaf for leaf in tf.nest.flatten(tree) if leaf is not None]


def refill(
    tree: Any, values: Iterable[Any], chosen: Callable[[Any], bool] = lambda leaf: leaf is not None
) -> Any:
    """Return `tree` with `values` in the places of the chosen leaves."""
    coming = iter(values)
    leaves = [next(coming) if chosen(leaf) else leaf for leaf in tf.nest.flatten(tree)]
    return tf.nest.pack_sequence_as(tree, leaves)
