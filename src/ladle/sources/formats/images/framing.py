"""Validates the image options, and chooses the box of a centre crop or a random crop."""

import math
from typing import Any, Literal

import numpy as np

from ladle._checks import flag, whole
from ladle.sources.formats.images.decoding import STORED
from ladle.sources.formats.images.views import View

Size = int | tuple[int, int]
ExifTranspose = bool | Literal["image"]

_WIDEST = math.log(4 / 3)


def checked_channels(channels: Any) -> int | Literal["stored"]:
    if isinstance(channels, str) and channels == STORED:
        return STORED
    if (
        channels is None
        or isinstance(channels, str)
        or whole("channels", channels) not in (1, 3, 4)
    ):
        raise ValueError(
            f'channels is {channels!r}. Use 1 for grey, 3 for RGB, 4 for RGBA, or "stored" for '
            "each file's own channels and values."
        )
    return int(channels)


def checked_exif(value: Any) -> ExifTranspose:
    if not isinstance(value, str):
        return flag("exif_transpose", value)
    if value != "image":
        raise ValueError(
            f"exif_transpose is {value!r}. Use True to turn images with their masks and boxes, "
            '"image" to turn the images alone, or False.'
        )
    return "image"


def checked_area(area: Any) -> tuple[float, float] | None:
    if area is None:
        return None
    numbers = np.shape(area) == (2,) and np.asarray(area).dtype.kind not in "US"
    if not (numbers and 0 < area[0] <= area[1] <= 1):
        raise ValueError(f"area is {area!r}. Give two shares of the image, as in (0.08, 1).")
    return area[0], area[1]


def pair(name: str, size: Any) -> tuple[int, int]:
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"{name} is {size!r}. Give a number of pixels, or (height, width).")
    height, width = size if np.ndim(size) else (size, size)
    return whole(name, height), whole(name, width)


def middle(resize: Size | None, crop: tuple[int, int] | None, height: int, width: int) -> View:
    """Return the view that applies `resize`, and then cuts `crop` from the centre."""
    if isinstance(resize, int):
        short = min(height, width)
        resize = height * resize // short, width * resize // short
    tall, wide = resize or (height, width)
    size = crop or (tall, wide)
    rows, columns = _fitted(size, tall, wide)
    down, across = height / tall, width / wide
    top, left = (tall - rows) // 2, (wide - columns) // 2
    return View(top * down, left * across, rows * down, columns * across, size)


def anywhere(
    size: tuple[int, int],
    area: tuple[float, float] | None,
    rng: np.random.Generator,
    height: int,
    width: int,
) -> View:
    """Return the view of a random crop. It always draws four numbers from `rng`."""
    wanted: tuple[float, float] = size
    share, shape, down, across = rng.random(4).tolist()
    if area is not None:
        side = math.sqrt(height * width * (area[0] + share * (area[1] - area[0])))
        stretch = math.exp((shape - 0.5) * _WIDEST)
        wanted = side / stretch, side * stretch
    rows, columns = _fitted(wanted, height, width)
    top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
    return View(min(top, height - rows), min(left, width - columns), rows, columns, size)


def _fitted(box: tuple[float, float], height: int, width: int) -> tuple[float, float]:
    """Shrink a box, keeping its shape, until it fits the image."""
    excess = max(1, box[0] / height, box[1] / width)
    return min(height, box[0] / excess), min(width, box[1] / excess)
