"""Holds an image before it is decoded, and chooses the part of it to decode."""

import math
from functools import partial
from typing import Any

import numpy as np

from ladle._checks import whole
from ladle._errors import FormatError
from ladle.sources.formats.images import decoding as images
from ladle.sources.formats.images.decoding import Channels, Framing, Pixels, View
from ladle.sources.formats.images.losses import Loss, warn_once
from ladle.sources.formats.images.modes import UnsupportedError

Size = int | tuple[int, int]

_WIDEST = math.log(4 / 3)


class EncodedImage:
    """An image that has been read but not decoded. Decoding only a part of it is quicker.

    Attributes:
        data: the bytes of the file.
        path: where they came from.
    """

    # The folder of the source, for its warnings. An image in an older cache does not have one.
    _root = ""

    def __init__(
        self, data: bytes, path: str, channels: Channels, max_pixels: int, root: str = ""
    ) -> None:
        self.data, self.path, self._channels, self._max_pixels = data, path, channels, max_pixels
        self._root = root

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        try:
            return images.image_size(self.data, self._max_pixels)
        except ValueError as error:
            raise self._damage(error) from error.__cause__

    def decode(
        self, size: Size | None = None, *, box: tuple[int, int, int, int] | None = None
    ) -> Pixels:
        """Return the pixels of `box`, which is `(top, left, height, width)`, scaled to `size`."""
        height, width = self.size
        top, left, tall, wide = (0, 0, height, width) if box is None else box
        if not (0 <= top < top + tall <= height and 0 <= left < left + wide <= width):
            raise ValueError(
                f"The box {box} does not lie in the {height} by {width} pixels of {self.path}. "
                "Give (top, left, height, width)."
            )
        view = View(top, left, tall, wide, pair("size", (tall, wide) if size is None else size))
        return self._pixels(lambda *_: view)

    def random_crop(
        self, size: Size, rng: np.random.Generator, *, area: tuple[float, float] | None = None
    ) -> Pixels:
        """Return `size` pixels from a random place.

        With `area=(0.08, 1)`, the box covers a random share of the image between those two, has
        sides in a random ratio up to 4:3, and is scaled to `size`.
        """
        if area is not None and not (np.shape(area) == (2,) and 0 < area[0] <= area[1] <= 1):
            raise ValueError(f"area is {area!r}. Give two shares of the image, as in (0.08, 1).")
        return self._pixels(partial(_anywhere, pair("size", size), area, rng))

    def _pixels(self, framing: Framing) -> Pixels:
        view = self._view(framing)
        return view if view.base is None or view.base.nbytes == view.nbytes else view.copy()

    def _view(self, framing: Framing) -> Pixels:
        losses: list[Loss] = []
        try:
            pixels = images.decode_image(
                self.data,
                max_pixels=self._max_pixels,
                channels=self._channels,
                framing=framing,
                losses=losses,
            )
        except ValueError as error:
            raise self._damage(error) from error.__cause__
        if losses:
            warn_once(self._root, self.path, losses)
        return pixels

    def _damage(self, error: ValueError) -> FormatError:
        remedy = "Convert the file" if isinstance(error, UnsupportedError) else "Replace the file"
        remedy = "Raise the limit" if "max_pixels" in str(error) else remedy
        return FormatError(f'In {self.path}: {error}. {remedy}, or use on_error="skip".', self.path)

    def __repr__(self) -> str:
        return f"<encoded image {self.path}>"


def framed(image: EncodedImage, framing: Framing, *, copy: bool = True) -> Pixels:
    """Decode the part that `framing` picks. Without `copy` it may be a view of a larger array."""
    return image._pixels(framing) if copy else image._view(framing)  # noqa: SLF001


def pair(name: str, size: Any) -> tuple[int, int]:
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"{name} is {size!r}. Give a number of pixels, or (height, width).")
    height, width = size if np.ndim(size) else (size, size)
    return whole(name, height), whole(name, width)


def middle(resize: Size | None, crop: tuple[int, int] | None, height: int, width: int) -> View:
    if isinstance(resize, int):
        short = min(height, width)
        resize = height * resize // short, width * resize // short
    tall, wide = resize or (height, width)
    size = crop or (tall, wide)
    rows, columns = _fitted(size, tall, wide)
    down, across = height / tall, width / wide
    top, left = (tall - rows) // 2, (wide - columns) // 2
    return View(top * down, left * across, rows * down, columns * across, size)


def _anywhere(
    size: tuple[int, int],
    area: tuple[float, float] | None,
    rng: np.random.Generator,
    height: int,
    width: int,
) -> View:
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
