"""Decodes the bytes of an image file to pixels. Any fault in them raises a ValueError."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Final, Literal, NamedTuple

from ladle._extras import require
from ladle.sources.formats.images import jpeg, views
from ladle.sources.formats.images import modes as image_modes
from ladle.sources.formats.images.losses import Loss
from ladle.sources.formats.images.orientation import TURNS, UPRIGHT
from ladle.sources.formats.images.views import MAX_PIXELS as MAX_PIXELS
from ladle.sources.formats.images.views import Pixels, View

Channels = int | Literal["stored"] | None

STORED: Final = "stored"

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
)
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|II[*+]\0|MM\0[*+]"
    rb"|P[1-6]\s+(#|\d+\s+\d+\s)",
    re.DOTALL,
)
_ORIENTATION_TAG = 0x0112

# Chooses the view, given the height and width of an image.
Framing = Callable[[int, int], View]


class Header(NamedTuple):
    """An image's stored size. `jpeg_channels` is None unless `jpeg.decode` can read the file."""

    height: int
    width: int
    jpeg_channels: int | None


def is_image(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def is_image_file(data: bytes | bytearray | memoryview) -> bool:
    """Tell whether `data` starts with the signature of a supported image format."""
    return _MAGIC.match(data) is not None


def decode_image(
    data: bytes,
    *,
    max_pixels: int = MAX_PIXELS,
    channels: Channels = 3,
    framing: Framing | None = None,
    losses: list[Loss] | None = None,
    orientation: int = UPRIGHT,
    scale: Callable[[Pixels, View], Pixels] = views.bilinear,
    headroom: int = 1,
) -> Pixels:
    """Decode to an array of shape (height, width, channels). Add what was lost to `losses`.

    The pixels are uint8. `channels=None` keeps the image's own channels. "stored" also keeps the
    type and the values, and scales by nearest neighbour. The memory is new, but with `framing` or
    `orientation` the result may be a view of a larger array. `framing` gets the upright size.

    The JPEG decoder shrinks the image as far as it can while keeping at least `headroom` times the
    view's size. `scale` then scales to the exact size.
    """
    head, turn = header(data, max_pixels), TURNS[orientation]
    height, width = turn.size(head.height, head.width)
    view = framing(height, width) if framing else View.whole(height, width)
    if view.size[0] * view.size[1] > max_pixels:
        raise ValueError(
            f"the image of {height} by {width} pixels would be scaled to {view.size[0]} by "
            f"{view.size[1]}, more than max_pixels={max_pixels}"
        )
    if channels == STORED:
        pixels, _ = _part(data, head, View.whole(head.height, head.width), channels, losses, 1)
        return views.nearest(turn.pixels(pixels), view)
    if orientation == UPRIGHT:
        return scale(*_part(data, head, view, channels, losses, headroom))
    stored = turn.stored_view(view, (height, width))
    pixels, view = _part(data, head, stored, channels, losses, headroom)
    pixels = turn.pixels(pixels)
    return scale(pixels, turn.view(view, pixels.shape[:2]))


@cache
def libraries() -> tuple[Any, Any]:
    """Return simplejpeg, which wraps libjpeg-turbo, and Pillow's Image."""
    return jpeg.simplejpeg(), require("PIL.Image", "images", "Decoding images")


def header(data: bytes, max_pixels: int = MAX_PIXELS) -> Header:
    try:
        height, width, space, _ = libraries()[0].decode_jpeg_header(data)
        own = {"Gray": 1, "YCbCr": 3, "RGB": 3}.get(space)
    except (ValueError, KeyError):
        (width, height), own = _opened(data).size, None
    if height * width > max_pixels:
        raise ValueError(
            f"the image has {height} by {width} pixels, more than max_pixels={max_pixels}"
        )
    return Header(height, width, own)


def format_and_size(data: bytes) -> tuple[str, int, int]:
    """Return the name of the format, the height and the width."""
    image = _opened(data)
    return image.format, image.height, image.width


def exif_orientation(data: bytes, max_pixels: int) -> int:
    """Return an image's EXIF orientation, or `UPRIGHT` if the tag is missing or invalid."""
    libraries()
    # A damaged image is reported when it is decoded.
    with suppress(Exception):
        image = _opened(data)
        # Pillow turns a TIFF itself. It decodes a PNG to look for a tag after the pixels.
        skips = image.format == "PNG" and "exif" not in image.info and b"eXIf" not in data
        if not (image.format == "TIFF" or skips or image.height * image.width > max_pixels):
            tag = image.getexif().get(_ORIENTATION_TAG)
            return int(tag) if tag in TURNS else UPRIGHT
    return UPRIGHT


def _part(
    data: bytes,
    head: Header,
    view: View,
    channels: Channels,
    losses: list[Loss] | None,
    headroom: int,
) -> tuple[Pixels, View]:
    """Decode the pixels that `view` needs. Return them, and the view relative to them."""
    if head.jpeg_channels and channels in (None, 1, 3, STORED):
        count = channels if isinstance(channels, int) else head.jpeg_channels
        window = jpeg.Window.of(data, head.height, head.width, count, view, headroom)
        if (pixels := jpeg.decode(window, head.height, head.width)) is not None:
            return pixels, window.view
    return views.part(_pillow(data, channels, losses), view)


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
