"""Decodes the bytes of an image file to pixels. Any fault in them raises a ValueError."""

import io
import math
from collections.abc import Callable
from functools import cache
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._extras import require
from ladle.sources.formats.images import modes as image_modes
from ladle.sources.formats.images.losses import Loss

Pixels = NDArray[Any]
Channels = int | Literal["stored"] | None

MAX_PIXELS = 80_000_000
STORED: Final = "stored"

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
# libjpeg only warns of these, and paints what is lost grey.
_JPEG_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")
_BASELINE, _SCAN, _RESTARTS = 0xC0, 0xDA, 0xDD


class View(NamedTuple):
    """A box within an image, in pixels, and the size to which it is scaled."""

    top: float
    left: float
    height: float
    width: float
    size: tuple[int, int]


# Chooses the view, given the height and width of an image.
Framing = Callable[[int, int], View]


def decode_image(
    data: bytes,
    *,
    max_pixels: int = MAX_PIXELS,
    channels: Channels = 3,
    framing: Framing | None = None,
    losses: list[Loss] | None = None,
) -> Pixels:
    """Return pixels of shape (height, width, channels), and add to `losses` what they lack.

    They are uint8, and `channels=None` keeps the image's own channels. "stored" also keeps the
    type and the values, and scales without blending. The pixels are new, and with `framing` may
    be a view of more.
    """
    height, width, own = _header(data, max_pixels)
    view = framing(height, width) if framing else View(0, 0, height, width, (height, width))
    if view.size[0] * view.size[1] > max_pixels:
        raise ValueError(
            f"the image of {height} by {width} pixels would be scaled to {view.size[0]} by "
            f"{view.size[1]}, more than max_pixels={max_pixels}"
        )
    if channels == STORED:
        pixels = _turbo(data, height, width, height, 1, own) if own else None
        return _nearest(_pillow(data, channels, losses) if pixels is None else pixels, view)
    if own and channels in (None, 1, 3):
        top, left, tall, wide, size = view
        shrink = min(tall / size[0], wide / size[1])
        step = next((step for step in (8, 4, 2) if step <= shrink), 1)
        scaled = View(top / step, left / step, tall / step, wide / step, size)
        # Two rows more, since a row's colour is blended with that of its neighbours.
        rows = min(height, (_reach(scaled)[0].stop + 2) * step)
        pixels = _turbo(data, height, width, rows, step, channels or own)
        if pixels is not None:
            return _cut(pixels, scaled)
    return _cut(_pillow(data, channels, losses), view)


def image_size(data: bytes, max_pixels: int = MAX_PIXELS) -> tuple[int, int]:
    """Return the height and the width, from the header alone."""
    return _header(data, max_pixels)[:2]


@cache
def libraries() -> tuple[Any, Any]:
    """Return simplejpeg, which wraps libjpeg-turbo, and Pillow's Image."""
    purpose = "Decoding images"
    return require("simplejpeg", "images", purpose), require("PIL.Image", "images", purpose)


def _header(data: bytes, max_pixels: int) -> tuple[int, int, int | None]:
    """Return the height, the width, and the channels if this is a JPEG that `_turbo` takes."""
    try:
        height, width, space, _ = libraries()[0].decode_jpeg_header(data)
        own = {"Gray": 1, "YCbCr": 3, "RGB": 3}.get(space)
    except (ValueError, KeyError):
        (width, height), own = _opened(data).size, None
    if height * width > max_pixels:
        raise ValueError(
            f"the image has {height} by {width} pixels, more than max_pixels={max_pixels}"
        )
    return height, width, own


def _turbo(
    data: bytes, height: int, width: int, rows: int, step: int, channels: int
) -> Pixels | None:
    """Decode at least the top `rows` at 1/`step` of their size, or leave an odd file to Pillow."""
    short = _shortened(data, rows) if rows < height else None
    shape = -(-(rows if short else height) // step), -(-width // step), channels
    pixels = np.empty(shape, np.uint8)
    least = {"min_height": shape[0], "min_width": shape[1]} if step > 1 else {}
    try:
        space = "RGB" if channels == 3 else "GRAY"
        libraries()[0].decode_jpeg(short or data, space, buffer=pixels, **least)
    except ValueError as error:
        problem = str(error).lower()
        if any(sign in problem for sign in _JPEG_DAMAGE):
            raise ValueError(f"the image is damaged ({error})") from None
        # Only the first complaint is reported, and this one comes after the last row.
        if not (short and problem.endswith("extraneous bytes before marker 0xd9")):
            return None
    return pixels


def _shortened(data: bytes, rows: int) -> bytearray | None:
    """Return a JPEG whose header claims only `rows`, which makes the decoder stop there.

    simplejpeg does not offer libjpeg-turbo's cropping. This works for a file of one plain scan.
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


def _opened(data: bytes) -> Any:
    pillow = libraries()[1]
    try:
        return pillow.open(io.BytesIO(data), formats=_FORMATS)
    except pillow.UnidentifiedImageError:
        start = f"it starts with {bytes(data[:12])!r}" if len(data) else "it is empty"
        raise ValueError(f"this is not a whole {', '.join(_FORMATS)} image: {start}") from None
    except Exception as error:
        raise ValueError(f"the image cannot be opened ({error})") from error


def _pillow(data: bytes, channels: Channels, losses: list[Loss] | None) -> Pixels:
    losses = [] if losses is None else losses
    try:
        if channels == STORED:
            return image_modes.stored(data, _opened, losses)
        return image_modes.converted(libraries()[1], _opened(data), channels, losses)
    except (MemoryError, image_modes.UnsupportedError):
        raise
    except Exception as error:
        raise ValueError(f"the image is damaged ({error})") from error


def _is_plain_crop(view: View) -> bool:
    return (view.height, view.width) == view.size and view.top % 1 == view.left % 1 == 0


def _reach(view: View) -> tuple[slice, slice]:
    """Return the rows and columns that a view draws on."""

    def along(start: float, length: float, size: int) -> slice:
        blur = 0 if _is_plain_crop(view) else max(1, length / size)
        return slice(max(0, math.floor(start - blur)), math.ceil(start + length + blur))

    return along(view.top, view.height, view.size[0]), along(view.left, view.width, view.size[1])


def _nearest(pixels: Pixels, view: View) -> Pixels:
    """Scale by taking the stored pixel under the centre of each new one."""
    if _is_plain_crop(view):
        return pixels[_reach(view)]

    def along(start: float, length: float, size: int) -> NDArray[np.intp]:
        return (start + (np.arange(size) + 0.5) * (length / size)).astype(np.intp)

    rows = along(view.top, view.height, view.size[0]).clip(max=pixels.shape[0] - 1)
    columns = along(view.left, view.width, view.size[1]).clip(max=pixels.shape[1] - 1)
    return np.asarray(pixels[rows[:, None], columns])


def _cut(pixels: Pixels, view: View) -> Pixels:
    rows, columns = _reach(view)
    part = pixels[rows, columns]
    if _is_plain_crop(view):
        return part
    pillow = libraries()[1]
    top, left = view.top - rows.start, view.left - columns.start
    box = left, top, min(left + view.width, part.shape[1]), min(top + view.height, part.shape[0])
    image = pillow.fromarray(part[..., 0] if part.shape[2] == 1 else part)
    if len(part) * view.size[1] > MAX_PIXELS:
        # Pillow scales the width first, which would make a tall image huge on the way.
        rows_only = 0, box[1], image.width, box[3]
        image = image.resize((image.width, view.size[0]), pillow.Resampling.BILINEAR, rows_only)
        box = box[0], 0, box[2], image.height
    scaled = image.resize(view.size[::-1], pillow.Resampling.BILINEAR, box)
    return np.array(scaled).reshape(*view.size, -1)
