"""Which errors may pass, and how long to wait before trying again."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Trying again does not mend these.
LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.02, 4, 30.0


class TriedError(OSError):
    """Is not to be retried: a reader has done so already, or has found that it cannot help."""


def may_pass(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and not isinstance(error, (*LASTING, TriedError))


def back_off(retry: int) -> None:
    """Wait before a retry, of which the first is number 0."""
    pause(min(_FIRST_PAUSE * _GROWTH ** min(retry, 16), _LONGEST_PAUSE))


def retried(attempt: Callable[[], T], retries: int, wait: Callable[[int], None] = back_off) -> T:
    """Call `attempt`, and up to `retries` more times after errors that may pass."""
    for retry in range(retries):
        try:
            return attempt()
        except OSError as error:
            if not may_pass(error):
                raise
        wait(retry)
    return attempt()


def pause(seconds: float) -> None:
    """Wait for so long, give or take half, lest all workers come back at once."""
    # Not from a generator, which the user may have seeded.
    time.sleep(seconds * (0.5 + os.urandom(1)[0] / 255))
