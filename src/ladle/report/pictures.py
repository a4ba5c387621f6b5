"""Detects images in a sample, and encodes them as small PNGs without an image library."""

import base64
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.sources.formats.images import decoding as images
from ladle.sources.formats.images.crops import EncodedImage

_LONGEST = 224
# A table of numbers that is smaller or narrower than this is no image.
_SHORTEST, _WIDEST = 8, 4
_PNG_TYPES = {1: 0, 3: 2, 4: 6}  # by channels
# Steps through red, green and blue that keep neighbouring classes apart.
_HUES = np.array([157, 97, 211], np.uint8)


def as_pixels(value: Any) -> NDArray[Any] | None:
    """Return an image as an array of height, width and channels, and None for anything else."""
    if isinstance(value, EncodedImage):
        pixels = np.atleast_3d(value.decode())
        # The second of two stored channels is alpha.
        return pixels[..., :1] if pixels.shape[2] == 2 else pixels
    if isinstance(value, bytes) and images.is_image_file(value):
        try:
            return images.decode_image(value)
        except (ValueError, ImportError):
            return None
    if hasattr(value, "getbands"):  # a Pillow image
        deep = value.mode.startswith(("I", "F"))
        return np.atleast_3d(np.asarray(value if deep else value.convert("RGBA")))
    if not isinstance(value, np.ndarray) or not np.can_cast(value.dtype, np.longdouble):
        return None
    if value.ndim == 2 and max(value.shape) <= _WIDEST * min(value.shape):
        value = value[..., None]
    elif value.ndim == 3 and value.shape[2] not in _PNG_TYPES:
        value = value.transpose(1, 2, 0)
    fits = value.ndim == 3 and value.shape[2] in _PNG_TYPES and min(value.shape[:2]) >= _SHORTEST
    return value if fits else None


def holds_classes(pixels: NDArray[Any]) -> bool:
    """Tell a mask of class numbers from one of colours or of depths."""
    return pixels.shape[2] == 1 and pixels.dtype.kind in "biu" and bool(pixels.max() < 256)


def coloured(mask: NDArray[Any]) -> NDArray[np.uint8]:
    """Give each class of a mask a colour, since small numbers would all look black."""
    return np.asarray(mask.astype(np.uint8) * _HUES)


def png_address(pixels: NDArray[Any], longest: int = _LONGEST) -> str:
    """Return a `data:` address that holds the image, shrunk if it is large."""
    pixels = _shrunk(as_bytes(pixels), longest)
    height, width, channels = pixels.shape
    # Each row begins with its filter: 2 stores the difference from the row above.
    rows = np.diff(pixels.reshape(height, -1), axis=0, prepend=np.uint8(0))
    chunks = (
        b"IHDR" + struct.pack(">IIBBxxx", width, height, 8, _PNG_TYPES[channels]),
        b"IDAT" + zlib.compress(np.insert(rows, 0, 2, axis=1).tobytes()),
        b"IEND",
    )
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def as_bytes(pixels: NDArray[Any], among: NDArray[Any] | None = None) -> NDArray[np.uint8]:
    """Convert pixels to uint8. Values from 0 to 1 are scaled, and any other range is stretched.

    The range is taken from `among` if it is given, and otherwise from the pixels.
    """
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float64) / 2  # so that no difference overflows
    finite = values[np.isfinite(values)] if among is None else among / 2
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    if low == high or (low >= 0 and high <= 0.5):
        low, high = 0.0, 0.5
    shares = (np.nan_to_num(values, nan=low).clip(low, high) - low) / (high - low)
    return np.asarray(np.rint(shares * 255), np.uint8)


def _shrunk(pixels: NDArray[np.uint8], longest: int) -> NDArray[np.uint8]:
    step = -(-max(pixels.shape[:2]) // longest)
    for axis in (0, 1) if step > 1 else ():
        starts = np.arange(0, pixels.shape[axis], step)
        lengths = np.diff(starts, append=pixels.shape[axis]).reshape(-1, *[1] * (2 - axis))
        pixels = (np.add.reduceat(pixels, starts, axis, np.uint32) // lengths).astype(np.uint8)
    return pixels
