"""Wraps a value whose keys vary, so that torch.distributed.checkpoint stores it as one entry.

That library loads into the keys of a new object's state. It looks into dicts and lists, and into
neither text nor tuples.
"""

from typing import Any

_JSON_SCALARS = (type(None), bool, int, float, str)


def as_leaf(value: Any) -> Any:
    """Return JSON text if that loses nothing, and otherwise a tuple of one. None stays None."""
    if value is None:
        return None
    import json

    return json.dumps(value) if _is_json(value) else (value,)


def from_leaf(leaf: Any) -> Any:
    """Undo `as_leaf`, also after a trip through JSON. Anything else is returned as it is."""
    if isinstance(leaf, (tuple, list)):
        (value,) = leaf
        return value
    import json

    return json.loads(leaf) if isinstance(leaf, str) else leaf


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if type(value) is list else type(value) in _JSON_SCALARS
