"""Finds where the documents of packed rows begin, for variable-length attention."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ladle import backends


def varlen(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return what variable-length attention needs for a batch of packed rows, laid end to end.

        model(**data, **ladle.varlen(data), use_cache=False)

    `cu_seq_lens_q` and `cu_seq_lens_k` are int32: where each sequence starts, and then the number
    of tokens. They are torch tensors on the batch's device if the batch is of torch, and otherwise
    NumPy arrays. `max_length_q` and `max_length_k` are the length of the longest sequence. A row's
    padding counts as a sequence.
    """
    if not isinstance(data, Mapping) or "position_ids" not in data:
        raise TypeError("varlen takes the data of a batch from a Pack: a dict with 'position_ids'.")
    given = data["position_ids"]
    positions = backends.to_host(given)
    starts = np.diff(positions, prepend=positions[..., :1]) != 1
    bounds: Any = np.append(np.flatnonzero(starts), positions.size).astype(np.int32)
    longest = int(np.diff(bounds).max(initial=0))
    if hasattr(given, "new_tensor"):
        bounds = given.new_tensor(bounds).int()
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
