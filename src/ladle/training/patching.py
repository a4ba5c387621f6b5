"""How an adapter changes a trainer's objects for one call, and leaves no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: Any, **values: Any) -> Iterator[None]:
    """Hide some attributes of one object for a while, unseen by its own `__setattr__`."""
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
