"""Pickles a class by name when it cannot be imported, so that its instances can be cached."""

import sys
import weakref
from typing import Any

from ladle.fetch.transport import pickling

_classes: "weakref.WeakValueDictionary[tuple[str, str], type]" = weakref.WeakValueDictionary()


def reduce_class(kind: type) -> tuple[Any, ...] | None:
    """Return how to pickle a class by its name, or None if pickle can import it."""
    module = kind.__module__
    if module == "builtins" or (
        module != "__main__" and _lookup(module, kind.__qualname__) is kind
    ):
        return None
    _classes[module, kind.__name__] = kind
    return named_class, (module, kind.__name__)


def named_class(module: str, name: str) -> type:
    """Find a class that cannot be imported: a local class, or a worker's copy of a script's."""
    known = [_classes.get((module, name)), _lookup(module, name), *pickling.sent_classes()]
    return next(
        kind for kind in known if kind and (kind.__module__, kind.__name__) == (module, name)
    )


def _lookup(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found
