"""Works out what a model's own loss averages over: tokens, shifted or not, or rows.

A model returns only the mean. Exact weights need the number of its terms, and a ledger needs each
row's loss. Both are computed here from the labels and the logits.
"""

import inspect
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import functional
from transformers.models.auto import modeling_auto as auto

IGNORED = -100

_CAUSAL = (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_UNSHIFTED = (
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
)
_CLASSIFIER = re.compile("For(Sequence|Image|Audio|Video)Classification|ForMultipleChoice")


class TokenHead(NamedTuple):
    """A cross-entropy over each token whose label is not -100.

    Attributes:

    - `shifts`: whether the logits at one position are scored against the label at the next.
    """

    shifts: bool

    def fits(self, inputs: Mapping[str, Any]) -> bool:
        labels = inputs.get("labels")
        return isinstance(labels, torch.Tensor) and labels.ndim == 2 and _is_whole(labels)

    def counts(self, inputs: Mapping[str, Any]) -> Any:
        """Return the number of each row's tokens that count."""
        return self._targets(inputs).ne(IGNORED).sum(1)

    def sums(self, outputs: Any, inputs: Mapping[str, Any], *, widen: bool = True) -> Any:
        """Return the sum of each row's token losses, or None without logits that fit the labels."""
        logits, targets = logits_of(outputs), self._targets(inputs)
        if logits is None or logits.shape[:-1] != targets.shape:
            return None
        # Row by row, since a second copy of all the logits may not fit in memory.
        losses = [
            functional.cross_entropy(_wide(own) if widen else own, labels, reduction="none")
            for own, labels in zip(logits, targets.to(logits.device).long(), strict=True)
        ]
        return _wide(torch.stack(losses)).sum(1)

    def predictions(self, outputs: Any, inputs: Mapping[str, Any]) -> None:
        """Return None: a ledger keeps predictions of one shape, and rows of tokens differ."""

    def _targets(self, inputs: Mapping[str, Any]) -> Any:
        if "shift_labels" in inputs:
            return inputs["shift_labels"]
        labels = inputs["labels"]
        return functional.pad(labels, (0, 1), value=IGNORED)[:, 1:] if self.shifts else labels


class RowHead(NamedTuple):
    """A classifier or a regression, which has one loss for each row."""

    config: Any

    def fits(self, inputs: Mapping[str, Any]) -> bool:
        return isinstance(inputs.get("labels"), torch.Tensor)

    def counts(self, inputs: Mapping[str, Any]) -> Any:
        return inputs["labels"].new_ones(len(inputs["labels"]), dtype=torch.long)

    def sums(self, outputs: Any, inputs: Mapping[str, Any]) -> Any:
        if (logits := logits_of(outputs)) is None or logits.ndim != 2:
            return None
        logits, labels = _wide(logits), inputs["labels"].to(logits.device)
        if self._has_classes(logits, labels):
            return functional.cross_entropy(logits, labels.ravel().long(), reduction="none")
        # The model has set `problem_type` by now.
        loss: Any = {
            "regression": functional.mse_loss,
            "multi_label_classification": functional.binary_cross_entropy_with_logits,
        }.get(self.config.problem_type)
        if loss is None or labels.numel() != logits.numel():
            return None
        return loss(logits, labels.reshape(logits.shape).to(logits), reduction="none").mean(1)

    def predictions(self, outputs: Any, inputs: Mapping[str, Any]) -> Any:
        logits = logits_of(outputs)
        return logits.argmax(1) if self._has_classes(logits, inputs["labels"]) else None

    def _has_classes(self, logits: Any, labels: Any) -> bool:
        return _is_whole(labels) and logits.shape[1] > 1 and labels.numel() == len(logits)


Head = TokenHead | RowHead


def head_of(model: Any) -> Head | None:
    """Return the head of a model without its wrappers, or None if its loss is not known."""
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    kind: Any = type(model)
    head = _head_of_class(kind, bool(getattr(model.config, "is_encoder_decoder", False)))
    return RowHead(model.config) if isinstance(head, RowHead) else head


def library_class(model: Any) -> type | None:
    """Return the Transformers model class that `model` is an instance of, or None."""
    own = (
        kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")
    )
    return next(own, None)


@lru_cache(16)
def _head_of_class(kind: type, is_encoder_decoder: bool) -> Head | None:
    # Transformers itself goes by the class's own name, and so misses GPT-2 and every subclass.
    for base in kind.__mro__:
        name = base.__name__
        if _CLASSIFIER.search(name):
            return RowHead(None)
        if name.endswith("ForCausalLM") or _is_listed(name, _CAUSAL):
            return TokenHead(shifts=not (is_encoder_decoder or _takes_shifted_labels(base)))
        if _is_listed(name, _UNSHIFTED):
            return TokenHead(shifts=not is_encoder_decoder and "ForConditionalGeneration" in name)
    return None


def _is_listed(name: str, mappings: tuple[Mapping[str, Any], ...]) -> bool:
    listed = (own for mapping in mappings for own in mapping.values())
    return any(name == own or (isinstance(own, tuple) and name in own) for own in listed)


def _takes_shifted_labels(kind: Any) -> bool:
    """Tell whether a causal model computes its loss itself, unshifted, as Bart's does."""
    if not _is_listed(kind.__name__, _CAUSAL[:1]) or "forward" not in vars(kind):
        return False
    uses = inspect.unwrap(kind.forward).__code__.co_names
    return kind.__module__.startswith("transformers.") and "CrossEntropyLoss" in uses


def logits_of(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("logits")
    return next((own for own in outputs if getattr(own, "ndim", 0) > 1), None)


def _wide(values: Any) -> Any:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _is_whole(values: Any) -> bool:
    return not values.is_floating_point() and values.dtype != torch.bool
