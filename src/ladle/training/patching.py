"""Temporarily replaces attributes of a trainer's objects, and restores them afterwards."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()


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


class _ByThread:
    """A function that some threads have wrapped, each in its own way."""

    def __init__(self, target: Any, name: str) -> None:
        self.original, self.was_own = getattr(target, name), name in vars(target)
        self.wrappers: dict[int, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        wrapper = self.wrappers.get(threading.get_ident())
        if wrapper is None:
            return self.original(*arguments, **options)
        return wrapper(self.original, *arguments, **options)


@contextmanager
def wrapped_in_thread(target: Any, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """For a while, turn this thread's calls of `target.name(...)` into `wrapper(original, ...)`.

    Several threads may do so at once, as the replicas of a `tf.distribute` strategy do.
    """
    own, thread = vars(target), threading.get_ident()
    with _lock:
        for name, wrapper in wrappers.items():
            if not isinstance(own.get(name), _ByThread):
                own[name] = _ByThread(target, name)
            own[name].wrappers[thread] = wrapper
    try:
        yield
    finally:
        with _lock:
            for name in wrappers:
                function = own[name]
                del function.wrappers[thread]
                if function.wrappers:
                    continue
                if function.was_own:
                    own[name] = function.original
                else:
                    del own[name]
