"""The key-value store of torch's process group. Ranks use it at any time, without one another."""

import multiprocessing
import os
import sys
from typing import Any

# The store lives in the memory of one process. All of Ladle's large values together get this much.
BUDGET = 2**30
# Torch's server drops a connection that sends over 8 MiB at once.
PIECE_BYTES = 2**22

_PREFIX = "ladle-1/"
_ABSENT = b"absent"
# A value is "=" and its bytes, or else "*", the name of its pieces, and its length.
_WHOLE, _IN_PIECES = b"=", b"*"
_SMALL_BYTES = 256
_inherited = False


class KeyValueStore:
    """Named bytes of any size. No method waits for another rank, and failures are `OSError`."""

    def __init__(self, store: Any, ranks: int) -> None:
        self._store, self._ranks = store, ranks

    def get(self, name: str) -> bytes | None:
        head = self._get(name)
        if head is None or head.startswith(_WHOLE):
            return head and head[1:]
        pieces = [self._get(key) for key in _pieces(head)]
        return None if None in pieces else b"".join(filter(None, pieces))

    def put(self, name: str, data: bytes) -> None:
        """Write a value, or raise `MemoryError` if the budget has no room for it."""
        head = _WHOLE + data
        if len(data) > _SMALL_BYTES:
            if self._call("add", "bytes", len(data)) > BUDGET:
                self._call("add", "bytes", -len(data))
                raise MemoryError
            head = b"%s%s %d" % (_IN_PIECES, os.urandom(8).hex().encode(), len(data))
            for number, key in enumerate(_pieces(head)):
                self._call("set", key, data[number * PIECE_BYTES : (number + 1) * PIECE_BYTES])
        self._call("set", name, head)

    def create(self, name: str, data: bytes) -> bool:
        """Write a small value unless the name has one. Tell whether the name now has this one."""
        return bool(self._call("compare_set", name, b"", _WHOLE + data) == _WHOLE + data)

    def remove(self, name: str) -> None:
        head = self._get(name)
        if head and self._call("delete_key", name) and head.startswith(_IN_PIECES):
            for key in _pieces(head):
                self._call("delete_key", key)
            self._call("add", "bytes", -int(head.split()[1]))

    def is_last_to_leave(self, name: str) -> bool:
        """Count this rank as done with something, and tell whether all ranks now are."""
        return bool(self._call("add", f"left-{name}", 1) % self._ranks == 0)

    def _get(self, name: str) -> bytes | None:
        # Torch's `get` waits for a key. This answers at once, with `_ABSENT` if there is none.
        value = bytes(self._call("compare_set", name, _ABSENT, _ABSENT))
        return None if value == _ABSENT else value

    def _call(self, method: str, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(_PREFIX + name, *arguments)
        except RuntimeError as error:
            raise OSError(f"The store of the process group failed: {error}") from error


def job_store() -> KeyValueStore | None:
    """Return the store of torch's process group, if this process is one of several ranks."""
    distributed = _distributed()
    # A forked worker has its parent's group, and must not talk over its parent's connection.
    if distributed is None or _inherited or multiprocessing.current_process().daemon:
        return None
    if (ranks := distributed.get_world_size()) == 1:
        return None
    return KeyValueStore(distributed.distributed_c10d._get_default_store(), ranks)  # noqa: SLF001


def _distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")
    ready = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if ready else None


def _pieces(head: bytes) -> list[str]:
    name, length = head[1:].decode().split()
    return [f"{name}-{start}" for start in range(0, int(length), PIECE_BYTES)]


def _after_fork() -> None:
    global _inherited
    _inherited = _distributed() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
