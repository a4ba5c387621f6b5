"""Describes nested data by its types and shapes, for a repr. It reads no array's values."""

from contextlib import suppress
from typing import Any

from ladle import _trees

_MOST_ITEMS, _MOST_DEPTH, _MOST_NAME = 16, 4, 40
# By the top package of an array's class. Torch's dtypes name their framework themselves.
_PREFIXES = {"numpy": "", "torch": "", "tensorflow": "tf.", "jax": "jax.", "jaxlib": "jax."}


def outline(data: Any) -> str:
    """Return text such as `{'image': uint8(8, 32, 32, 3), 'name': list[str](8,)}`."""
    left = _MOST_ITEMS

    def describe(node: Any, depth: int) -> str:
        nonlocal left
        names = range(len(node)) if _holds_fields(node) else _trees.labels(node)
        if names is None:
            left -= 1
            return _leaf(node)
        parts: list[str] = []
        for name, child in zip(names, _trees.children(node, names), strict=True):
            if left <= 0 or depth == _MOST_DEPTH:
                parts.append(f"... {len(names) - len(parts)} more")
                break
            parts.append(_label(node, name) + describe(child, depth + 1))
        left -= not names or depth == _MOST_DEPTH
        inner = ", ".join(parts)
        if _is_record(node):
            return f"{type(node).__name__}({inner})"
        if isinstance(node, tuple):
            return f"({inner}{',' * (len(node) == 1)})"
        return f"[{inner}]" if isinstance(node, list) else f"{{{inner}}}"

    return describe(data, 0)


def _holds_fields(node: Any) -> bool:
    """Tell a list of arrays from a column of Python values, by its first two items."""
    with suppress(_trees.TooDeep):
        return isinstance(node, list) and _trees.holds_arrays(node[:2])
    return False


def _is_record(node: Any) -> bool:
    return hasattr(node, "_make") or hasattr(type(node), "__dataclass_fields__")


def _label(node: Any, name: Any) -> str:
    if _is_record(node):
        return f"{node._fields[name] if hasattr(node, '_make') else name}="
    return "" if isinstance(node, (tuple, list)) else f"{name!r:.{_MOST_NAME}}: "


def _leaf(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, list):
        item = next((type(one).__name__ for one in value if one is not None), None)
        return f"list[{item}]({len(value)},)" if item else f"list({len(value)},)"
    # A nested tensor raises when it is asked for its shape, and so may a user's object.
    with suppress(Exception):
        shape = tuple(value.shape)
        if (dtype := getattr(value, "dtype", None)) is None:
            return f"{kind}{shape}"
        packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
        package = next((one for one in packages if one in _PREFIXES), "")
        name = dtype.name if package == "tensorflow" else str(dtype)
        text = f"{_PREFIXES.get(package, f'{kind} ')}{name:.{_MOST_NAME}}{shape}"
        away = package == "torch" and value.device.type != "cpu"
        return f"{text} on {value.device}" if away else text
    return "None" if value is None else kind
