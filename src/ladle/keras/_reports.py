"""Passes each sample's loss and prediction to a ledger and to callbacks."""

# Keras has no public names for the private ones used here.
# ruff: noqa: SLF001

from collections.abc import Callable
from typing import Any

import numpy as np

from ladle import _arguments as arguments
from ladle.batch import Batch
from ladle.keras._runner import Trained
from ladle.steering.ledger.ledger import Ledger


class Reports:
    """Sends a step's results to a ledger, and to each callback that has a method named `hook`."""

    def __init__(
        self,
        ledger: Ledger | None,
        keep: Callable[[Any], Any] | None,
        callbacks: list[Any],
        hook: str,
    ) -> None:
        self._ledger = arguments.optional("ledger", ledger, Ledger)
        self._keep = arguments.callback("keep", keep) or _vectors
        self._hooks = [getattr(one, hook) for one in callbacks if hasattr(one, hook)]

    @property
    def wanted(self) -> bool:
        return self._ledger is not None or bool(self._hooks)

    def send(self, model: Any, batch: Batch, result: Trained) -> None:
        if self._ledger is not None:
            if result.losses is None:
                raise ValueError(
                    "A ledger needs a loss for each row, and this model gave none. Compile it "
                    "with a loss that returns one, and use that in any step of your own."
                )
            kept = self._keep(result.predictions)
            self._ledger.record(batch, result.losses, kept, correct=_correct(model, result))
        for hook in self._hooks:
            hook(batch, result.losses, result.predictions)


def _vectors(predictions: Any) -> Any:
    """Keep a number or a vector for each sample. Images and sequences would fill the memory."""
    return predictions if isinstance(predictions, np.ndarray) and predictions.ndim <= 2 else None


def _correct(model: Any, result: Trained) -> Any:
    """Tell which rows were right, if the one loss is a cross-entropy with one label a row."""
    losses, scores, labels = model._compile_loss._flat_losses, result.predictions, result.labels
    if len(losses) != 1 or _vectors(scores) is None or _vectors(labels) is None:
        return None
    name = getattr(getattr(losses[0].loss, "fn", None), "__name__", "")
    if not name.endswith("crossentropy"):
        return None
    scores = scores.reshape(len(scores), -1).astype(np.float64)
    labels = labels.reshape(len(labels), -1)
    if name.startswith("binary"):
        logits = getattr(losses[0].loss, "from_logits", False)
        right = ((scores > (0 if logits else 0.5)) == (labels > 0.5)).all(1)
    else:
        right = scores.argmax(1) == (
            labels[:, 0] if name.startswith("sparse") else labels.argmax(1)
        )
    return right & ~np.isnan(scores).any(1)
