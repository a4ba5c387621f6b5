"""Decodes part of a JPEG with libjpeg-turbo, through the kernel or else through simplejpeg.

No Python package exposes libjpeg-turbo's cropping and row skipping. But Pillow's wheels for Linux
and macOS include it as a shared library, so Ladle passes the addresses of its functions to the
kernel. Both paths give the same pixels. The kernel declines a damaged or unusual file, which then
goes to simplejpeg, where any damage is reported.
"""

import ctypes
import struct
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ladle._extras import require
from ladle._native import kernel
from ladle.sources.formats.images.views import Pixels, View

Task = tuple[Any, ...]

# In the order of `JpegLibrary` in the kernel.
_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "has_multiple_scans"),
    *("start_decompress", "crop_scanline", "skip_scanlines", "read_scanlines"),
    *("finish_decompress", "destroy_decompress"),
)
# The kernel replaces the library's Huffman decoder, so it accepts only known releases.
_OLDEST, _TOO_NEW = (2, 1), (4, 0)
# Below these, the kernel's tables cost more than they save, and scaling may round differently.
_FEWEST_BYTES, _SHORTEST_SIDE = 2048, 64
# A row's colour is blended with that of its neighbours.
_BLENDED_ROWS = 2
# libjpeg only warns about these faults, and fills the missing pixels with grey.
_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")
_BASELINE, _SCAN, _RESTARTS = 0xC0, 0xDA, 0xDD


@cache
def simplejpeg() -> Any:
    return require("simplejpeg", "images", "Decoding images")


class Window(NamedTuple):
    """The part of a JPEG that must be decoded for a view.

    Attributes:
        step: the image is decoded at 1/`step` of its size.
        to_end: True if the part is so near the bottom that the rest of the file is checked too.
        box: the top, left, height, width and channels of the part, in the shrunken image.
        view: the view, relative to the part.
    """

    data: bytes
    step: int
    to_end: bool
    box: tuple[int, int, int, int, int]
    view: View

    @classmethod
    def of(
        cls, data: bytes, height: int, width: int, channels: int, view: View, headroom: int
    ) -> "Window":
        """Choose the largest `step` that leaves at least `headroom` times the view's size."""
        top, left, tall, wide, size = view
        shrink = min(tall / size[0], wide / size[1]) / headroom
        step = 8 if shrink >= 8 else 4 if shrink >= 4 else 2 if shrink >= 2 else 1
        if step > 1:
            view = View(top / step, left / step, tall / step, wide / step, size)
        rows, columns = view.reach()
        bottom, right = min(rows.stop, -(-height // step)), min(columns.stop, -(-width // step))
        box = rows.start, columns.start, bottom - rows.start, right - columns.start, channels
        to_end = (bottom + _BLENDED_ROWS) * step >= height
        return cls(data, step, to_end, box, view.within(rows, columns))

    def task(self, out: Pixels, flips: bool | None = None) -> Task:
        """Return a kernel task that fills `out`.

        If `flips` is None, `out` gets the unscaled window. Otherwise it gets the scaled view.
        """
        data, step, to_end, box, view = self
        scales = flips is not None and (flips or not view.is_plain_crop)
        return data, step, to_end, box, scales, view, flips, out


def suits_kernel(data: bytes, height: int, width: int) -> bool:
    return len(data) >= _FEWEST_BYTES and min(height, width) >= _SHORTEST_SIDE and bool(library())


def run(tasks: Iterable[Task]) -> list[bool]:
    """Run tasks in the kernel, releasing the GIL once. Return whether each one succeeded."""
    done: list[bool] = kernel.decode_jpegs(library(), tuple(tasks))
    return done


def decode(window: Window, height: int, width: int) -> Pixels | None:
    """Decode a window of a `height` by `width` image. Return None to leave the file to Pillow."""
    top, left, tall, wide, channels = window.box
    if suits_kernel(window.data, height, width):
        pixels = np.empty((tall, wide, channels), np.uint8)
        if run([window.task(pixels)])[0]:
            return pixels
    rows = min(height, (top + tall + _BLENDED_ROWS) * window.step)
    upper = _top_rows(window.data, height, width, rows, window.step, channels)
    return None if upper is None else upper[top : top + tall, left : left + wide]


@cache
def library() -> bytes | None:
    """Return the addresses of libjpeg-turbo's functions for the kernel, if it can use them."""
    if kernel is None:
        return None
    try:
        core: Any = import_module("PIL._imaging")
        release = tuple(map(int, core.libjpeg_turbo_version.split(".")[:2]))
        # A look-up in a library also searches those that it links to.
        loaded = ctypes.CDLL(core.__file__)
        found = [ctypes.cast(loaded[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
    except (ImportError, AttributeError, OSError, ValueError):
        return None
    functions = struct.pack(f"{len(found)}P", *found)
    return functions if _OLDEST <= release < _TOO_NEW and _decodes_rightly(functions) else None


def _decodes_rightly(functions: bytes) -> bool:
    """Check one crop against simplejpeg. The library's interface or arithmetic may differ."""
    pattern = (np.arange(48 * 64 * 3) ** 2 % 251).astype(np.uint8).reshape(48, 64, 3)
    data = simplejpeg().encode_jpeg(pattern, colorsubsampling="420")
    expected = simplejpeg().decode_jpeg(data)[20:40, 24:44]
    pixels = np.zeros_like(expected, order="C")
    task = Window.of(data, 48, 64, 3, View(20, 24, 20, 20, (20, 20)), 1).task(pixels)
    return bool(kernel.decode_jpegs(functions, (task,))[0]) and np.array_equal(pixels, expected)


def _top_rows(
    data: bytes, height: int, width: int, rows: int, step: int, channels: int
) -> Pixels | None:
    """Decode at least the top `rows` at 1/`step` size. Return None to leave the file to Pillow."""
    short = _shortened(data, rows) if rows < height else None
    shape = -(-(rows if short else height) // step), -(-width // step), channels
    pixels = np.empty(shape, np.uint8)
    least = {"min_height": shape[0], "min_width": shape[1]} if step > 1 else {}
    try:
        space = "RGB" if channels == 3 else "GRAY"
        simplejpeg().decode_jpeg(short or data, space, buffer=pixels, **least)
    except ValueError as error:
        problem = str(error).lower()
        if any(sign in problem for sign in _DAMAGE):
            raise ValueError(f"the image is damaged ({error})") from None
        # Only the first warning is reported. This one comes after the last row of a shortened file,
        # so the rows are intact.
        if not (short and problem.endswith("extraneous bytes before marker 0xd9")):
            return None
    return pixels


def _shortened(data: bytes, rows: int) -> bytearray | None:
    """Return a copy whose header claims only `rows` rows, which makes the decoder stop there.

    Return None unless the file is a baseline JPEG with one scan and no restart markers.
    """
    place, frame = 2, 0
    while place + 4 <= len(data) and data[place] == 0xFF and data[place + 1] != _RESTARTS:
        if data[place + 1] == _BASELINE:
            frame = place
        elif data[place + 1] == _SCAN:
            # A scan of fewer components than the frame has is one of several.
            if not frame or data[place + 4 : place + 5] != data[frame + 9 : frame + 10]:
                break
            short = bytearray(data)
            short[frame + 5 : frame + 7] = rows.to_bytes(2, "big")
            return short
        place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
    return None
