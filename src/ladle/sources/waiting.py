"""Waits for other threads in short steps, so that Ctrl-C always interrupts the wait.

A signal does not end a wait if another thread receives it, or if it arrives just before the wait
begins. Python then handles it when the wait is over, so no single wait may be long.
"""

from __future__ import annotations

from threading import Condition
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Future

_SECONDS = 0.1


def wait_briefly(condition: Condition) -> None:
    """Wait for a notification or for a moment. The caller loops until its condition holds."""
    condition.wait(_SECONDS)


def error_of(future: Future[Any]) -> BaseException | None:
    """Wait for a future, and return its error if it has one."""
    from concurrent.futures import wait  # Imported here, to keep `import ladle` quick.

    while not future.done():
        wait([future], _SECONDS)
    return future.exception()
