"""Which errors may pass, and how long to wait before trying again."""

import os
import time

# Trying again does not mend these.
LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.02, 4, 30.0


class TriedError(OSError):
    """Has been tried again already, by a reader with its own patience."""


def may_pass(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and not isinstance(error, (*LASTING, TriedError))


def back_off(retry: int) -> None:
    """Wait before a retry, of which the first is number 0."""
    pause(min(_FIRST_PAUSE * _GROWTH ** min(retry, 16), _LONGEST_PAUSE))


def pause(seconds: float) -> None:
    """Wait for so long, give or take half, lest all workers come back at once."""
    # Not from a generator, which the user may have seeded.
    time.sleep(seconds * (0.5 + os.urandom(1)[0] / 255))
