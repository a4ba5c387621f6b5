"""Converts an image that Pillow has opened to an array of 8-bit colours or of its stored values.

Pillow's modes hide how a file stores its pixels: 16-bit RGB and 8-bit RGB are both "RGB". The raw
mode in the image's tiles tells them apart. Changing that raw mode changes how Pillow decodes.
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.sources.formats.images.losses import Loss

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_OWN_CHANNELS = {"1": 1, "L": 1, "LA": 2, "RGBA": 4}
# TIFF tags, and the values of theirs that matter here.
_BITS, _PHOTOMETRIC, _SAMPLES, _PLANAR, _EXTRA, _SAMPLE_FORMAT = 258, 262, 277, 284, 338, 339
_WHITE_IS_ZERO, _PREMULTIPLIED, _SIGNED, _SEPARATE = 0, 1, 2, 2
# Pillow keeps one byte of each 16-bit colour value. The opposite byte order gives the other.
_OPPOSITE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# libtiff returns these in native byte order, and Pillow would swap those of a big-endian file.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
# Pillow stretches values of fewer than 8 bits. A shift to the right restores them.
_SHIFTS = {"L;2": 6, "L;4": 4, "BGR;15": 3, "BGR;16": (3, 2, 3)}


class UnsupportedError(ValueError):
    """The file is not damaged, but cannot be decoded to the requested form."""


def converted(pillow: Any, image: Any, channels: int | None, losses: list[Loss]) -> NDArray[Any]:
    """Return uint8 pixels, and add to `losses`. With `channels=None`, a palette is not applied."""
    opened, bits = image, _bits(image)
    signed = _SIGNED in _tag(image, _SAMPLE_FORMAT, ())
    if image.mode == "F" or (image.mode == "I" and (bits != 16 or signed)):
        raise UnsupportedError(
            'the image has signed, 32-bit or float pixels, which need channels="stored"'
        )
    if bits > 8 and _has_planes(image) and image.tile[0][0] == "raw":
        raise UnsupportedError("the image has 16-bit colour planes, which Pillow misreads")
    if bits > 8:
        losses.append(Loss.LOW_BITS)
    elif signed or _raw_mode(image)[:3] in _SHIFTS or _maxval(image) not in (None, 255):
        losses.append(Loss.RANGE)
    if image.mode.startswith("I"):
        # Pillow would clip these to 255.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "La":
        image = image.convert("LA")
    elif image.mode == "P" and channels is not None:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if channels is None and image.mode in ("P", "PA"):
        pixels = np.array(image)
    else:
        pixels = np.array(image.convert(_MODES[channels or _OWN_CHANNELS.get(image.mode, 3)]))
    if channels == 1 and opened.mode == "P" and not np.array_equal(pixels, opened):
        losses.append(Loss.PALETTE)
    if channels in (1, 3) and _is_transparent(image):
        losses.append(Loss.ALPHA)
    losses += _left_out(opened)
    return np.atleast_3d(pixels)


def stored(data: bytes, reopen: Callable[[bytes], Any], losses: list[Loss]) -> NDArray[Any]:
    """Return the numbers that the file holds, in their own type, and add to `losses`."""
    image = reopen(data)
    raw, bits, maxval = _raw_mode(image), _bits(image), _maxval(image)
    if _has_planes(image) and (bits > 8 or _PREMULTIPLIED in _tag(image, _EXTRA, ())):
        raise UnsupportedError("the image has colour planes whose values Pillow would change")
    if maxval is not None:
        return _netpbm(data, image, maxval)
    # Under "RGBa", Pillow would divide the colours by alpha.
    raw = raw.replace("RGBa", "RGBA")
    if image.tile and image.tile[0][0] == "libtiff":
        raw = _NATIVE.get(raw, raw)
    if raw == "LA;16B":
        pixels = _decoded_as(image, "RGBA").view(">u2").astype(np.uint16)
    elif bits == 16 and len(image.getbands()) > 1:
        low = _decoded_as(reopen(data), raw[:-1] + _OPPOSITE[raw[-1]])
        pixels = _decoded_as(image, raw).astype(np.uint16) << 8 | low
    else:
        pixels = _restored(_decoded_as(image, raw), image, raw, bits)
    losses += _left_out(image)
    return pixels


def _decoded_as(image: Any, raw: str) -> NDArray[Any]:
    """Decode an image by the raw mode `raw`."""
    if raw != _raw_mode(image):
        image.tile = [_with_raw_mode(tile, raw) for tile in image.tile]
    return np.atleast_3d(np.array(image))


def _with_raw_mode(tile: Any, raw: str) -> Any:
    args = raw if isinstance(tile[3], str) else (raw, *tile[3][1:])
    # Before Pillow 11, a tile is a plain tuple.
    return (*tile[:3], args) if type(tile) is tuple else tile._replace(args=args)


def _restored(pixels: NDArray[Any], image: Any, raw: str, bits: int) -> NDArray[Any]:
    """Undo what Pillow does for display: stretching, inverting and widening values."""
    signed = _SIGNED in _tag(image, _SAMPLE_FORMAT, ())
    if image.mode == "F":
        return pixels
    if image.mode.startswith("I") or signed:
        size = 1 if bits <= 8 else 2 if bits <= 16 else 4
        return pixels.astype(f"{'i' if signed else 'u'}{size}")
    if _tag(image, _PHOTOMETRIC, None) == _WHITE_IS_ZERO or (image.format, raw) == ("PPM", "1;I"):
        pixels = ~pixels
    if image.mode == "1":
        return pixels.astype(np.uint8)
    shift = _SHIFTS.get(raw.rstrip("IR"))
    return pixels if shift is None else pixels >> np.array(shift, np.uint8)


def _netpbm(data: bytes, image: Any, maxval: int) -> NDArray[Any]:
    """Read a PGM or PPM file, whose values Pillow would scale by `maxval`."""
    shape = image.height, image.width, len(image.getbands())
    count, (codec, _, start, _) = shape[0] * shape[1] * shape[2], image.tile[0]
    dtype = np.dtype(np.uint8 if maxval < 256 else np.uint16)
    if codec == "ppm_plain":
        words = re.finditer(rb"#[^\r\n]*|([^\s#]+)", data[start:])
        values = np.fromiter((int(word[1]) for word in words if word[1]), dtype, count)
    else:
        values = np.frombuffer(data, dtype.newbyteorder(">"), count, start).astype(dtype)
    return values.reshape(shape)


def _raw_mode(image: Any) -> str:
    args = image.tile[0][3] if image.tile else None
    first = args[0] if isinstance(args, tuple) and args else args
    return first if isinstance(first, str) else ""


def _bits(image: Any) -> int:
    """Return the bits of each stored value. For fewer than 8, the answer may be 8."""
    if image.format == "TIFF":
        return int(max(_tag(image, _BITS, (1,))))
    deep = _raw_mode(image).endswith(";16B") or (_maxval(image) or 0) > 255
    return 16 if deep else 8


def _maxval(image: Any) -> int | None:
    """Return the largest value of a PGM or PPM file, unless Pillow copies its values unchanged."""
    if image.format != "PPM" or image.mode == "1" or image.tile[0][0] == "raw":
        return None
    return int(image.tile[0][3][-1])


def _tag(image: Any, number: int, default: Any) -> Any:
    return image.tag_v2.get(number, default) if image.format == "TIFF" else default


def _has_planes(image: Any) -> bool:
    return bool(_tag(image, _PLANAR, 1) == _SEPARATE and len(image.getbands()) > 1)


def _is_transparent(image: Any) -> bool:
    if not image.has_transparency_data:
        return False
    with_alpha = image if image.mode in ("LA", "PA", "RGBA") else image.convert("RGBA")
    return bool(with_alpha.getchannel("A").getextrema()[0] < 255)


def _left_out(image: Any) -> list[Loss]:
    """Return the losses that no value of `channels` avoids. Call this after decoding."""
    losses = [Loss.BANDS] * (_tag(image, _SAMPLES, 1) > len(image.getbands()))
    # Damage after the first frame does not spoil that frame.
    with suppress(Exception):
        if image.format in ("GIF", "PNG", "TIFF", "WEBP") and image.is_animated:
            losses.append(Loss.FRAMES)
    return losses
