"""Decides which errors are transient, and how long to wait before a retry."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Trying again does not mend these.
LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.02, 4, 30.0


class TriedError(OSError):
    """An error not to retry: a reader has retried already, or knows that a retry cannot help."""


def may_pass(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and not isinstance(error, (*LASTING, TriedError))


def back_off(retry: int) -> None:
    """Wait before a retry, of which the first is number 0."""
    pause(min(_FIRST_PAUSE * _GROWTH ** min(retry, 16), _LONGEST_PAUSE))


def retried(attempt: Callable[[], T], retries: int, wait: Callable[[int], None] = back_off) -> T:
    """Call `attempt`, and retry up to `retries` times after transient errors."""
    for retry in range(retries):
        try:
            return attempt()
        except OSError as error:
            if not may_pass(error):
                raise
        wait(retry)
    return attempt()


def pause(seconds: float) -> None:
    """Sleep for 0.5 to 1.5 times `seconds`, so that workers do not all retry at once."""
    # Not from a generator, which the user may have seeded.
    time.sleep(seconds * (0.5 + os.urandom(1)[0] / 255))
