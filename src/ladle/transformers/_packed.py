"""Stops the documents of a packed row from attending to each other in Transformers' models.

Eager and sdpa attention find the documents from `position_ids`, but only if there is no
`attention_mask` and no cache. Flash attention finds them only in a batch of one row.
"""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.utils.generic import is_flash_attention_requested

from ladle.packing.boundaries import varlen
from ladle.transformers._heads import TokenHead, head_of, library_class

# Layers of these types pass state from token to token, whatever the attention mask.
_CARRY_STATE = frozenset({"conv", "hybrid", "hybrid_sliding", "linear_attention"})
_ALLOW = "To let documents attend to each other, drop document_ids in batch_transform."


def is_packed(data: Any) -> bool:
    """Tell whether a batch holds rows from `Pack`."""
    return isinstance(data, Mapping) and "document_ids" in data and "position_ids" in data


def keep_apart(arguments: dict[str, Any], sure: bool, model: Any, trainer: Any) -> None:
    """Change a model's `arguments` so that packed documents stay apart.

    `sure` says that the rows come from `Pack`. Other rows are treated as packed if they have
    positions and no mask.
    """
    positions = arguments.get("position_ids")
    if sure and isinstance(model, transformers.PreTrainedModel):
        _check_model(model, trainer)
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        return
    if (mask := arguments.get("attention_mask")) is not None:
        if not sure or mask.ndim != 2:
            return
        _check_mask(mask, positions)
        del arguments["attention_mask"]
    names, takes_any = parameters_of(type(model))
    if "use_cache" in names or (sure and takes_any):
        arguments.setdefault("use_cache", False)
    config = getattr(model, "config", None)
    flash = isinstance(config, transformers.PreTrainedConfig) and is_flash_attention_requested(
        config
    )
    if flash and takes_any and "cu_seq_lens_q" not in arguments:
        if trainer.args.n_gpu <= 1:
            arguments.update(varlen({"position_ids": positions}))
        elif sure:
            raise ValueError(
                "DataParallel cannot split the boundaries of packed documents for flash attention. "
                "Run one process for each GPU, as torchrun does."
            )


def parameters_of(kind: Any) -> tuple[frozenset[str], bool]:
    """Return the names that a model's `forward` takes, and whether it takes any other too."""
    parameters = inspect.signature(kind.forward).parameters
    return frozenset(parameters), any(own.kind is own.VAR_KEYWORD for own in parameters.values())


def _starts(positions: Any) -> Any:
    """Mark the first token of each document, by Transformers' own rule. A row starts one too."""
    return torch.diff(positions, prepend=positions[:, :1]) != 1


def _check_mask(mask: Any, positions: Any) -> None:
    """Refuse a mask that hides tokens within a document. Any other mask can safely be dropped."""
    shown = mask.bool()
    if (shown[:, 1:] & ~shown[:, :-1] & ~_starts(positions)[:, 1:]).any():
        raise ValueError(
            "attention_mask hides tokens within a document of a packed row, and Transformers keeps "
            f"documents apart only without a mask. Leave those tokens out. {_ALLOW}"
        )


def _check_model(model: Any, trainer: Any) -> None:
    names, _ = parameters_of(type(model))
    if "document_ids" in names:
        return
    if trainer.get_cp_size() > 1:
        raise ValueError(
            f"Context parallelism cannot keep the documents of a packed row apart. {_ALLOW}"
        )
    head, kind = head_of(model), library_class(model)
    if (
        kind
        and isinstance(head, TokenHead)
        and not (head.shifts and _masks_by_position(model, kind))
    ):
        raise ValueError(
            f"{type(model).__name__} cannot keep the documents of a packed row apart, as a causal "
            f"model with only attention does by position_ids. Use Pad in place of Pack. {_ALLOW}"
        )


def _masks_by_position(model: Any, kind: Any) -> bool:
    if "position_ids" not in parameters_of(kind)[0] or getattr(model, "_is_stateful", False):
        return False
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if not _CARRY_STATE.isdisjoint(layers):
        return False
    # Older models build their masks in another way, which knows nothing of positions.
    decoder = library_class(model.get_decoder()) or kind
    return hasattr(sys.modules[decoder.__module__], "create_causal_mask")
