"""Finds where the documents of packed rows begin, for variable-length attention."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ladle import backends


def varlen(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that variable-length attention needs for a batch of packed rows.

    Use it as `model(**data, **ladle.varlen(data), use_cache=False)`. The rows are treated as one
    long sequence of tokens, in which each document, and each row's padding, is a sequence.

    - `data`: the data of a batch or a micro-batch from a `Pack`: a dict with `position_ids`.

    The result is a dict. `cu_seq_lens_q` and `cu_seq_lens_k` are the same int32 array: the start
    of each sequence, followed by the total number of tokens. For a batch of torch tensors it is a
    tensor on their device, and otherwise a NumPy array. `max_length_q` and `max_length_k` are the
    length of the longest sequence.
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
