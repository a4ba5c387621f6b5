"""Replaces a file atomically, so that a reader sees either the old file or the whole new one.

The new file is first written as a draft in the same folder. The writer holds a lock on the draft,
which the system releases if the writer is killed. Later writers remove unlocked drafts.
"""

import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import BinaryIO

_DRAFT = r"\..+\.[0-9a-f]{8}\.partial"
# Some shared file systems do not show one machine's locks to another, so only age can tell that
# another machine's draft was abandoned.
_ABANDONED_SECONDS = 24 * 3600
_swept: set[str] = set()


@contextmanager
def replacing(
    path: str | os.PathLike[str], *, mode: int = 0o666, durable: bool = True
) -> Iterator[BinaryIO]:
    """Yield a new file, which replaces `path` if the `with` block ends without an error.

    If `durable`, the file is synced before the rename, so a power cut also leaves one whole file.
    """
    folder, name = os.path.split(path)
    # Files that need not be durable come by the thousand, so their folder is listed only once.
    if durable or folder not in _swept:
        _swept.add(folder)
        _remove_abandoned_drafts(folder)
    with ExitStack() as cleanup:
        while True:
            draft = os.path.join(folder, f".{name[:50]}.{_machine()}.{os.urandom(4).hex()}.partial")
            cleanup.callback(_remove, draft)
            with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
                _lock(file, cleanup)
                if not os.path.exists(draft):
                    continue  # Another writer removed the draft just before it was locked.
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(draft, path)
            return


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}" if os.name == "posix" else "0"


def _lock(file: BinaryIO, cleanup: ExitStack) -> None:
    if os.name == "posix":
        import fcntl

        # A second descriptor keeps the lock after the file is closed, until it has been renamed.
        descriptor = os.dup(file.fileno())
        cleanup.callback(os.close, descriptor)
        with suppress(OSError):  # The file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _remove(draft: str) -> None:
    with suppress(OSError):
        os.unlink(draft)


def _remove_abandoned_drafts(folder: str) -> None:
    with suppress(OSError):
        for name in os.listdir(folder or "."):
            if name.endswith(".partial") and re.fullmatch(_DRAFT, name):
                with suppress(OSError):
                    _remove_if_abandoned(os.path.join(folder, name))


def _remove_if_abandoned(draft: str) -> None:
    old = time.time() - os.stat(draft).st_mtime > _ABANDONED_SECONDS
    if os.name != "posix":
        if old:
            os.unlink(draft)
    elif old or draft.split(".")[-3] == _machine():
        import fcntl

        with open(draft, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                # The writer lives, or the file system has no locks with which to tell.
                if isinstance(error, BlockingIOError) or not old:
                    return
            os.unlink(draft)
