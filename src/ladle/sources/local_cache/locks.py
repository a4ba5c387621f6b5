"""Opens and locks the cache's files.

A lock belongs to one opening of a file, so it keeps threads apart as well as processes, and the
system releases it if its holder is killed. No call here blocks: waiters poll, so that they can
give up on a holder that has stalled, and so that Ctrl-C ends their wait.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02


@contextmanager
def opened(path: str, flags: int) -> Iterator[FileIO]:
    """Yield an unbuffered file, and unlock it at the end. A new one is private to its owner."""
    import fcntl

    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    with FileIO(descriptor, "r+" if flags & os.O_RDWR else "r") as stream:
        try:
            yield stream
        finally:
            # Closing is not enough, as a child that was forked meanwhile shares the lock.
            with suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_UN)


def try_lock(stream: FileIO) -> bool:
    import fcntl

    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def polls(seconds: float) -> Iterator[float]:
    """Yield the elapsed time at once, and then after growing pauses, for up to `seconds`."""
    started, pause = time.monotonic(), _FIRST_PAUSE
    yield 0.0
    while time.monotonic() - started < seconds:
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
        yield time.monotonic() - started
