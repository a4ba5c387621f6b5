"""Pickles the tasks and results that pass between a loader and its running workers."""

import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._trees import TooDeep
from ladle.fetch.copying import too_deep
from ladle.fetch.transport.arena import Address, Arena, Bytes, Mappings
from ladle.fetch.transport.basics import LARGE_BYTES, LazyResult

_ALIGNMENT = 64

# Classes that were sent to the workers, under a token that both sides know. Sent back by value,
# a class from `__main__` would overwrite the methods of the original with copies.
_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()
# Set in a worker process, which serves one loader only.
mappings: Mappings | None = None


def register_classes(classes: dict[int, type]) -> None:
    for token, kind in classes.items():
        _classes[token], _tokens[kind] = kind, token


def sent_classes() -> list[type]:
    return list(_classes.values())


def _registered_class(token: int) -> type:
    return _classes[token]


def _shared_array(address: Address, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    assert mappings is not None
    return mappings.view(address).view(dtype).reshape(shape)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles an array in `arena` as its address, and a registered class as its token."""

    arena: Arena | None = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            address = None if self.arena is None or not value.size else self.arena.locate(value)
            if address is None:
                return NotImplemented
            return _shared_array, (address, value.shape, value.dtype)
        if isinstance(value, type) and value in _tokens:
            return _registered_class, (_tokens[value],)
        reduced = backends.reduce_tensor(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def dumps(
    value: Any,
    arena: Arena | None = None,
    buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> bytes:
    """Pickle a value. Arrays that lie in `arena` go as addresses."""
    file = io.BytesIO()
    pickler = _Pickler(file, 5, buffer_callback)
    pickler.arena = arena
    try:
        pickler.dump(value)
    except (RecursionError, pickle.PicklingError) as error:
        if isinstance(error.__cause__ or error, RecursionError) and list(too_deep([value])):
            raise TooDeep.of() from None
        raise
    return file.getvalue()


def set_aside(buffers: list[memoryview], least: int) -> Callable[[pickle.PickleBuffer], bool]:
    """Return a `buffer_callback` that moves buffers of at least `least` bytes to `buffers`."""

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= least:
            buffers.append(raw)
        return raw.nbytes < least

    return keep_in_band


# One part of a pickled result: its offset and length in the result buffer, or else its bytes.
Frame = tuple[int, int] | bytearray


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def pickle_result(
    value: Any, result_buffer: Bytes | None, used: int = 0
) -> tuple[list[Frame], int]:
    """Pickle a result, writing its large parts to `result_buffer` while they fit.

    Parts that already lie in its first `used` bytes stay there. Returns the frames, and the size
    of a result buffer that would have held them.
    """
    buffers: list[memoryview] = []

    head = memoryview(dumps(value, buffer_callback=set_aside(buffers, LARGE_BYTES)))
    frames: list[Frame] = []
    wanted, filled = 0, used
    for buffer in (head, *buffers):
        size = buffer.nbytes
        padded = aligned(size) if size >= LARGE_BYTES else 0
        wanted += padded
        if padded and result_buffer is not None:
            source = np.frombuffer(buffer, np.uint8)
            if filled and 0 <= (offset := source.ctypes.data - result_buffer.ctypes.data) < filled:
                frames.append((offset, size))
                continue
            if used + size <= len(result_buffer):
                result_buffer[used : used + size] = source
                frames.append((used, size))
                used += padded
                continue
        frames.append(bytearray(buffer))
    return frames, wanted


class PickledResult(LazyResult):
    """The frames from `pickle_result`. Arrays unpickled from them may view the result buffer."""

    def __init__(self, frames: list[Frame], result_buffer: Bytes | None) -> None:
        self._buffers: list[Any] = [
            result_buffer[frame[0] : sum(frame)]
            if result_buffer is not None and isinstance(frame, tuple)
            else frame
            for frame in frames
        ]

    def copy_out(self, arena: Arena) -> None:
        """Move each array to memory of its own, so that none keeps the others alive."""
        for number, buffer in enumerate(self._buffers):
            if number and isinstance(buffer, np.ndarray):
                own = arena.allocate(len(buffer))
                self._buffers[number] = np.empty_like(buffer) if own is None else own
                self._buffers[number][:] = buffer

    def open(self) -> Any:
        return pickle.loads(self._buffers[0], buffers=self._buffers[1:])
