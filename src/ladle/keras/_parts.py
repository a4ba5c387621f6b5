"""Converts a batch to the `(x, y, sample_weight)` that a Keras model takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights
from numpy.typing import NDArray

from ladle import _arguments as arguments
from ladle import _trees, backends
from ladle._casts import named_array, warn_of_rounding
from ladle._checks import whole
from ladle.batch import Batch, own_microbatches
from ladle.keras._backend import NAME, backend
from ladle.steering.loader_view import view_of
from ladle.training.batches import (
    as_gpu,
    facts_of,
    host_weights,
)
from ladle.training.micro import Cut


class Part(NamedTuple):
    """A micro-batch, or one replica's rows of it, as tensors.

    `real` and `weights` are None if all rows count alike.
    """

    data: Any
    rows: Any  # how many are real
    scale: Any  # the real rows of the step, over those of this part
    real: Any = None
    weights: Any = None
    share: Any = None  # under a strategy, this replica's fraction of the micro-batch's real rows


@dataclass
class Feeder:
    """The arguments that say how batches are cut and handed to a model."""

    feed: Callable[..., Any] | None = None
    size: int | None = None
    cut: Cut | None = None
    class_weight: Mapping[int, float] | None = None
    # Whether any batch may hold padding. All then get a mask, and share one compiled step.
    pads: bool = False

    def __post_init__(self) -> None:
        arguments.callback("feed", self.feed)
        arguments.callback("cut", self.cut)
        if self.size is not None:
            self.size = whole("micro_batch_size", self.size)

    def split(self, batch: Batch, size: int | None) -> list[Batch]:
        return [batch] if size is None else list(own_microbatches(batch, size, self.cut))

    def data(self, data: Any, draws: Any = None) -> Any:
        """Return `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
        if self.feed is not None:
            data = self.feed(data) if draws is None else self.feed(data, draws)
        elif draws is not None:
            raise TypeError(
                "The loader has draws, and Ladle does not guess where the model takes them. Pass "
                "feed=lambda data, draws: (inputs, targets)."
            )
        data = _trees.map_columns(_in_floatx, tuple(data) if _is_structure(data) else data)
        if self.class_weight is None:
            return data
        x, y, weight = unpack(data)
        if y is None or weight is not None or keras.tree.is_nested(y):
            raise ValueError("class_weight needs batches of (x, y), with a single array as y.")
        return x, y, class_weight_to_sample_weights(backends.to_host(y), self.class_weight)

    def peek(self, loader: Any) -> Any:
        return self.data(*loader.peek()) if view_of(loader).draws else self.data(loader.peek())


def unpack(data: Any) -> tuple[Any, Any, Any]:
    if isinstance(data, tuple) and len(data) > 3:
        raise ValueError(
            f"A batch has {len(data)} fields, and Keras takes (x, y) or (x, y, sample_weight). "
            "Pass feed=lambda data: (inputs, targets)."
        )
    x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
    return x, y, weight


def gpu() -> Any:
    """Return the GPU on which Keras on torch computes, or None."""
    return as_gpu(keras.ops.zeros((0,)).device) if NAME == "torch" else None


def placed(data: Any) -> Any:
    return _trees.map_columns(lambda leaf: None if leaf is None else backend.placed(leaf), data)


def importance(batch: Batch) -> NDArray[np.float64]:
    """Return each row's weight, where an ordinary row has 1 and padding 0."""
    return host_weights(batch) / facts_of(batch).row_weight


def with_sample_weight(data: Any, weights: NDArray[np.float64]) -> tuple[Any, Any, Any]:
    """Fold the weights of rows into a batch's `sample_weight`."""
    x, y, own = unpack(data)

    def column(like: Any) -> Any:
        return weights.astype(keras.config.floatx()).reshape(-1, *[1] * (len(like.shape) - 1))

    if own is not None:
        return x, y, keras.tree.map_structure(lambda w: backends.to_host(w) * column(w), own)
    # A loss has the rank of its labels, or one less, and Keras drops a last axis of 1 to fit.
    return x, y, keras.tree.map_structure(lambda like: column(weights if like is None else like), y)


def real_rows(data: Any, mask: NDArray[np.bool_]) -> Any:
    """Remove the padding rows from each column. A shared pool of draws is left whole."""

    def take(column: Any) -> Any:
        by_row = tuple(getattr(column, "shape", ())[:1]) == mask.shape
        return backends.to_host(column)[mask] if by_row else column

    return data if mask.all() else _trees.map_columns(take, data)


def _is_structure(data: Any) -> bool:
    return isinstance(data, list) and _trees.holds_arrays(data)


def _in_floatx(column: Any) -> Any:
    if isinstance(column, list):
        text = all(isinstance(item, (str, bytes)) for item in column)
        column = np.array(column, object) if text else named_array("A column", column)
    if isinstance(column, np.ndarray) and column.dtype == np.float64:
        dtype = np.result_type(np.float32, keras.config.floatx())
        warn_of_rounding(column, dtype, "Set Keras's floatx to float64, or convert that column.")
        return column.astype(dtype, copy=False)
    return column
