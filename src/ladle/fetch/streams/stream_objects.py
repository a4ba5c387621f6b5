"""Keeps loaders that share a stateful iterable from disturbing each other.

Such an iterable stores its read position in itself. This module tracks who is reading it, and
copies it for a second reader.
"""

import copy
import gc
import inspect
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ladle.sources.memory.frames import is_a
from ladle.sources.stream import Stream, has_state, is_hugging_face, stream_spec

# `_parts` stops after `_MOST_OBJECTS` objects. A container with more than `_MOST_ENTRIES` entries
# counts as data, and is not searched.
_MOST_OBJECTS, _MOST_ENTRIES = 20_000, 1000
# A copy of an iterable shares the arrays in it that are larger than this.
_SHARED_BYTES = 2**24
_HUGGING_FACE = "datasets.iterable_dataset"


class Claim:
    """One reader's exclusive use of an iterable, until it closes or another reader takes over.

    The reader holds `lock` while it takes an item, on whichever thread reads the stream.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ended = False


class Usage:
    """The record of one iterable, shared by all the loaders and threads of a process.

    Attributes:
        origin: the iterable's own state before its first item, or None.
        left_at: the checksum of its state when a reader last stopped in mid-pass.
        next_pass: the pass after the one that it last finished, if it has not been read since.
    """

    def __init__(self) -> None:
        self.origin: Any = None
        self.left_at: int | None = None
        self.next_pass: int | None = None
        self._claim: Claim | None = None

    @property
    def is_read(self) -> bool:
        return self._claim is not None and not self._claim.ended

    def take(self, claim: Claim) -> bool:
        """Give the iterable to `claim`. Return whether that ended another reader's claim."""
        with _TAKING:
            before, self._claim = self._claim, claim
        if before is None or before.ended:
            return False
        with before.lock:
            held, before.ended = not before.ended, True
        return held


_TAKING = threading.RLock()
_USAGES: dict[int, Usage] = {}


def usage_of(made: Any, stream: Stream) -> Usage:
    """Return the record of an iterable, which lasts as long as the iterable does."""
    with _TAKING:
        usage = _USAGES.get(id(made))
        if usage is None:
            usage = Usage()
            try:
                weakref.finalize(made, _USAGES.pop, id(made), None)
            except TypeError:
                # The iterable takes no weak reference. If the stream holds it, tie the record to
                # the stream's lifetime instead.
                if made is not stream_spec(stream).make:
                    return usage
                weakref.finalize(stream, _USAGES.pop, id(made), None)
            _USAGES[id(made)] = usage
        return usage


def keeps_a_place(made: Any) -> bool:
    """Tell whether an iterable is stateful, so that two iterations would disturb each other."""
    return has_state(made) or hasattr(made, "set_epoch")


def is_one_iterator(stream: Stream, made: Any) -> bool:
    """Tell whether the stream's function always returns `made`, which cannot be started again."""
    if (
        not isinstance(made, Iterator)
        or has_state(made)
        or isinstance(stream_spec(stream).make, Iterable)
    ):
        return False
    return stream_spec(stream).iterable() is made


def iterated_by(made: Any) -> Any:
    """Return `x` if `made` is a new generator from `iter(x)` and `x` keeps a place, or None."""
    if not inspect.isgenerator(made) or inspect.getgeneratorstate(made) != inspect.GEN_CREATED:
        return None
    owner = inspect.getgeneratorlocals(made).get("self")
    return owner if made.__name__ == "__iter__" and keeps_a_place(owner) else None


def copied(made: Any) -> Any:
    """Return a copy of `made` that iterates independently, or `made` if it cannot be copied.

    The copy is deep, but shares large arrays, the entries of long containers, and locks.
    """
    if not inspect.isfunction(getattr(type(made), "__iter__", None)):
        return made  # A list or an array keeps no place, and a generator cannot be copied.
    try:
        shared: dict[int, Any] = {}
        for part in _parts(made):
            if _is_long(part):
                shared[id(part)] = copy.copy(part)
            elif _is_large(part) or isinstance(part, (type(_TAKING), type(threading.Lock()))):
                shared[id(part)] = part
        shared.pop(id(made), None)
        return copy.deepcopy(made, shared)
    except Exception:
        return made


def hugging_face_streams(made: Any) -> list[Any]:
    """Return the Hugging Face streams that an iterable is or holds."""
    return list(filter(is_hugging_face, _parts(made))) if _HUGGING_FACE in sys.modules else []


def forget_loaded_states(made: Any) -> None:
    """Make Hugging Face streams start afresh. They apply a loaded state at every later start."""
    for stream in hugging_face_streams(made):
        stream.load_state_dict(None)


def loses_a_buffer(*roots: Any) -> bool:
    """Tell whether a stream contains a Hugging Face shuffle, whose buffer is not in its state.

    The usual checksum of the next items can miss that loss. If the shuffled stream is a rare one
    among several that are interleaved, the checked items may all come from the others.
    """
    return _HUGGING_FACE in sys.modules and any(
        is_a(part, _HUGGING_FACE, "BufferShuffledExamplesIterable") for part in _parts(*roots)
    )


def _parts(*roots: Any) -> Iterator[Any]:
    """Yield the objects that can be reached through attributes, containers and generators."""
    seen = {id(root): root for root in roots}
    queue = deque(seen.values())
    while queue and len(seen) < _MOST_OBJECTS:
        yield (part := queue.popleft())
        if _is_long(part) or isinstance(part, (type, ModuleType, FunctionType, CodeType)):
            continue
        for child in gc.get_referents(part):
            if id(child) not in seen and type(child) not in (str, bytes, int, float):
                seen[id(child)] = child
                queue.append(child)
    yield from queue


def _is_long(part: Any) -> bool:
    return type(part) in (list, tuple, dict, set, deque) and len(part) > _MOST_ENTRIES


def _is_large(part: Any) -> bool:
    # Look for `nbytes` on the class first, so that no `__getattr__` is triggered.
    if not inspect.isdatadescriptor(getattr(type(part), "nbytes", None)):
        return False
    return isinstance(nbytes := part.nbytes, int) and nbytes > _SHARED_BYTES
