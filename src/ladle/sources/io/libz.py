"""Inflates with the system's zlib, which unlike Python's module reports where blocks end."""

import ctypes
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_char_p, c_int, c_uint, c_ulong, c_void_p
from functools import cache
from typing import Any

_NAMES = ("libz.so.1", "libz.1.dylib", "zlib1.dll")
_BLOCK, _STREAM_END, _NO_PROGRESS = 5, 1, -5
# The value of `data_type` between two blocks, to which zlib adds the spare bits of the last byte.
_BETWEEN_BLOCKS = 128
_PIECE = 2**18


class _Stream(ctypes.Structure):
    """zlib's `z_stream` structure."""

    _fields_ = (
        *(("next_in", c_char_p), ("avail_in", c_uint), ("total_in", c_ulong)),
        *(("next_out", c_void_p), ("avail_out", c_uint), ("total_out", c_ulong)),
        *(("msg", c_char_p), ("state", c_void_p), ("allocator", c_void_p * 3)),
        *(("data_type", c_int), ("adler", c_ulong), ("reserved", c_ulong)),
    )


@cache
def library() -> Any:
    """Return the system's zlib, or None."""
    for name in _NAMES:
        with suppress(OSError):
            return ctypes.CDLL(name)
    return None


class BlockInflater:
    """Like `deflate.Inflater`, but it pauses between deflate blocks to report restart points."""

    def __init__(self, bits: int) -> None:
        self.ended, self.unused = False, 0
        self.spare_bits: int | None = None  # None except between two blocks
        self._stream, self._out = _Stream(), ctypes.create_string_buffer(_PIECE)
        self._pointer = ctypes.pointer(self._stream)
        if library().inflateInit2_(self._pointer, bits, b"1", ctypes.sizeof(_Stream)):
            raise MemoryError("zlib could not start.")
        weakref.finalize(self, library().inflateEnd, self._pointer).atexit = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        stream = self._stream
        stream.next_in, stream.avail_in = data, len(data)
        while not self.ended:
            stream.next_out, stream.avail_out = ctypes.addressof(self._out), _PIECE
            status = library().inflate(self._pointer, _BLOCK)
            if status == _NO_PROGRESS:
                return
            self.ended, self.unused = status == _STREAM_END, stream.avail_in
            spare = stream.data_type - _BETWEEN_BLOCKS
            self.spare_bits = spare if not status and 0 <= spare < 8 else None
            yield ctypes.string_at(self._out, _PIECE - stream.avail_out)
            if status and not self.ended:
                raise zlib.error((stream.msg or b"unknown error").decode())
