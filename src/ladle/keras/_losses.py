"""Intercepts a model's compiled losses before they are reduced, to weigh and record rows."""

# Keras has no public names for the private ones used here.
# ruff: noqa: SLF001

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses import loss as keras_losses
from keras.src.losses.loss import apply_mask, squeeze_or_expand_to_same_rank

from ladle.keras._parts import Part
from ladle.training.patching import wrapped_in_thread

if TYPE_CHECKING:
    from ladle.keras._replicas import Replicas

_SUMS = ("sum", "none", None)


class LossRecorder:
    """Makes each compiled loss a mean over a micro-batch's real rows, and records each row's loss.

    Attributes:

    - `counts`: each loss's denominator: its rows, its unmasked tokens or its sum of sample weights.
    """

    def __init__(
        self, model: Any, part: Part, replicas: "Replicas | None", *, reports: bool
    ) -> None:
        self._replicas = replicas
        self._compiled, self._part, self._reports = model._compile_loss, part, reports
        self._rows: list[Any] = []
        self.counts: list[Any] = []
        self._outputs: Any = None
        self._scalar: str | None = None  # the name of a loss that gave no value for each row

    @contextmanager
    def recording(self) -> Iterator[None]:
        compiled = self._compiled
        with ExitStack() as stack:
            if compiled is not None:
                stack.enter_context(wrapped_in_thread(compiled, call=self._all_losses))
                for tracker in compiled.metrics:
                    stack.enter_context(wrapped_in_thread(tracker, update_state=self._track))
            yield
        if self._part.weights is not None and not self.counts:
            raise ValueError(
                "This batch has padding or weighted rows, and the model did not use the loss it "
                "was compiled with, which takes them. Call super().compute_loss, or compile with "
                "loss=None and use the sample_weight that the model is then given."
            )

    def recorded(self, detached: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Return each row's unweighted loss over all outputs, and the outputs. Each may be None."""
        outputs = keras.tree.map_structure(detached, self._outputs)
        if not self._rows or any(rows is None for rows in self._rows):
            return None, outputs
        # A step of the model's own may compute its loss again, and the first is the one to report.
        pairs = zip(self._compiled._flat_losses, map(detached, self._rows), strict=False)
        weighed = (
            rows * (1 if one.loss_weights is None else one.loss_weights) for one, rows in pairs
        )
        return sum(weighed), outputs

    def _all_losses(self, call: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        self._outputs = y_pred if self._outputs is None else self._outputs
        stand_in = _WithWrappedLosses(self._compiled, self._one_loss)
        total = type(self._compiled).call(stand_in, y_true, y_pred, sample_weight)
        # Only now, since Keras would report an error within its call as one of shapes.
        if self._scalar is not None and self._part.weights is not None:
            raise ValueError(
                f"The loss {self._scalar!r} gives one number for the whole batch, which cannot "
                "leave out padding or weigh rows. Return one value for each row."
            )
        return total

    def _track(self, update: Any, value: Any, sample_weight: Any = None) -> None:
        update(value, sample_weight=self.counts[-1])

    def _one_loss(self, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        heard = len(self.counts)
        unreduced = partial(self._values, loss, get_keras_mask(y_pred), sample_weight)
        with (
            wrapped_in_thread(loss, call=unreduced),
            wrapped_in_thread(keras_losses, apply_mask=_masked),
        ):
            value = loss(y_true, y_pred, sample_weight)
        if len(self.counts) == heard:
            self._scalar = loss.name
            self.counts.append(self._part.rows)
            self._rows.append(None)
        if loss.reduction in _SUMS:
            # Micro-batches are averaged later, so scale this sum up to the whole step.
            return value * ops.cast(self._part.scale, value.dtype)
        if self._replicas is not None and self.counts[-1] is not self._part.rows:
            # Replicas are averaged by rows, and this loss is a mean over tokens or weights.
            own = self.counts[-1] * ops.sign(self._part.share)
            self.counts[-1] = self._replicas.summed([own])[0] * self._part.share
            return value * ops.cast(ops.divide_no_nan(own, self.counts[-1]), value.dtype)
        return value

    def _values(self, loss: Any, mask: Any, weight: Any, call: Any, *pair: Any) -> Any:
        """Wrap `Loss.call`, to weigh the rows and mask the padding before Keras reduces them."""
        values, part = call(*pair), self._part
        if not len(values.shape):
            return values
        mask = _both(mask, get_keras_mask(values))
        weight = None if weight is None else ops.cast(weight, values.dtype)
        if self._reports:
            self._rows.append(_row_means(values, mask, weight))
        by_weight = loss.reduction == "mean_with_sample_weight" and weight is not None
        by_row = loss.reduction in _SUMS or (mask is None and not by_weight)
        if part.weights is not None:
            like = mask if mask is not None else weight if by_weight else values
            mask = _both(mask, ops.broadcast_to(_column(part.real, like), ops.shape(like)))
            values = ops.where(_column(part.real, values), values, 0)
            values = values * ops.cast(_column(part.weights, values), values.dtype)
            set_keras_mask(values, mask)
        if by_row:
            self.counts.append(part.rows)
        else:
            counted = _masked(apply_mask, weight if by_weight else None, mask, "float32", "sum")
            self.counts.append(ops.sum(ops.cast(counted, "float32")))
        return values


class _WithWrappedLosses:
    """Stands in for a model's `CompileLoss`, and calls each loss as `wrapper(loss, ...)`.

    The real object stays unchanged, because the replicas' threads share it.
    """

    def __init__(self, compiled: Any, wrapper: Callable[..., Any]) -> None:
        self._compiled, self._wrapper = compiled, wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    @property
    def _flat_losses(self) -> list[Any]:
        losses = self._compiled._flat_losses
        return [one._replace(loss=partial(self._wrapper, one.loss)) for one in losses]


def _masked(apply: Any, weight: Any, mask: Any, dtype: Any, reduction: Any) -> Any:
    """Wrap `apply_mask`, which in Keras 3.15 on torch overwrites the batch's sample weights."""
    if weight is None or mask is None:
        return apply(weight, mask, dtype, reduction)
    factors = apply(None, mask, dtype, reduction), ops.cast(weight, dtype)
    return ops.multiply(*squeeze_or_expand_to_same_rank(*factors))


def _both(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first & second


def _column(by_row: Any, like: Any) -> Any:
    return ops.reshape(by_row, (-1,) + (1,) * (len(like.shape) - 1))


def _row_means(values: Any, mask: Any, weight: Any) -> Any:
    """Average each row over its tokens. Sample weights apply only if there is one per token."""
    values, axes = ops.cast(values, "float32"), tuple(range(1, len(values.shape)))
    if not axes:
        return values
    by_token = weight is not None and any(size != 1 for size in weight.shape[1:])
    counts = _masked(apply_mask, weight if by_token else None, mask, "float32", "sum")
    if counts is None:
        return ops.mean(values, axes)
    values, counts = squeeze_or_expand_to_same_rank(values, ops.cast(counts, "float32"))
    counts, axes = counts * ops.ones_like(values), tuple(range(1, len(values.shape)))
    total = ops.sum(ops.where(counts != 0, values, 0) * counts, axes)
    return ops.divide_no_nan(total, ops.sum(counts, axes))
