"""Holds an image before it is decoded, and decodes a part of it."""

import copy
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ladle._checks import whole
from ladle._errors import FormatError
from ladle.sources.formats.images import decoding as images
from ladle.sources.formats.images import jpeg, views
from ladle.sources.formats.images.decoding import Framing
from ladle.sources.formats.images.framing import (
    ExifTranspose,
    Size,
    anywhere,
    checked_area,
    checked_channels,
    checked_exif,
    pair,
)
from ladle.sources.formats.images.losses import Loss, warn_once
from ladle.sources.formats.images.modes import UnsupportedError
from ladle.sources.formats.images.orientation import TURNS, UPRIGHT
from ladle.sources.formats.images.views import MAX_PIXELS, Pixels, View
from ladle.sources.io.files import File

# A file is refused unread if it has more than 16 bytes for each of `max_pixels`, plus 16 MiB.
_BYTES_A_PIXEL, _SPARE_BYTES = 16, 2**24
# The JPEG decoder shrinks to no less than twice the final size, as in Pillow's `thumbnail`. Any
# smaller, and the result looks blocky.
_HEADROOM = 2


class EncodedImage:
    """The bytes of an image file, decoded on demand. Decoding only part of a JPEG is faster.

    `ImageFolder` and `Images` give these with `decode=False`, and you can build one yourself.
    Decoded pixels have the shape `(height, width, channels)`.

    - `data`: the bytes of an image file, or a dict of `"bytes"` and `"path"`, as Hugging Face
      stores images. If the dict has no bytes, the local file at its path is read.
    - `path`: a name for the image in errors and warnings.
    - `channels`: 1 for grey, 3 for RGB or 4 for RGBA, all as uint8. `"stored"` keeps the file's own
      channels, type and values, as a mask needs.
    - `exif_transpose`: True turns the image upright by its EXIF orientation, and makes `RandomCrop`
      turn its masks and boxes too. `"image"` turns only the image.
    - `max_pixels`: an image with more pixels, as stored or after scaling, raises `FormatError`.

    Attributes:

    - `data`: the bytes of the file.
    - `path`: the file that the bytes came from, or None.
    """

    # Disk caches pickle an image's attributes. These defaults are on the class, and an instance
    # sets one only if it differs.
    _root = ""  # the folder of the source, for its warnings
    _orientation = UPRIGHT
    _turns_labels = False  # whether masks and boxes lie on the stored pixels, and are turned too
    _is_mask = False  # if so, a single channel has no axis
    _shard: tuple[str, int] | None = None  # the archive that holds it, and its sample's offset

    def __init__(
        self,
        data: Any,
        path: str | None = None,
        *,
        channels: int | Literal["stored"] = 3,
        exif_transpose: ExifTranspose = False,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        max_pixels = whole("max_pixels", max_pixels)
        options = checked_channels(channels), checked_exif(exif_transpose), max_pixels
        if type(data) is not bytes:
            data, path = _bytes_of(data, path, max_pixels)
        self._fill(data, None if path is None else os.fsdecode(path), *options)

    def _fill(
        self,
        data: bytes,
        path: str | None,
        channels: int | Literal["stored"],
        exif_transpose: ExifTranspose,
        max_pixels: int,
    ) -> None:
        self.data, self.path, self._channels, self._max_pixels = data, path, channels, max_pixels
        if exif_transpose:
            self._orientation = images.exif_orientation(data, max_pixels)
            self._turns_labels = exif_transpose is True

    @property
    def size(self) -> tuple[int, int]:
        """The image's `(height, width)`, from its header. With `exif_transpose`, it is upright."""
        height, width, _ = self._header()
        return TURNS[self._orientation].size(height, width)

    def decode(
        self, size: Size | None = None, *, box: tuple[int, int, int, int] | None = None
    ) -> Pixels:
        """Decode the image, or a box within it, to an array.

        - `size`: the size to scale to: `(height, width)`, or one number for a square. None keeps
          the size.
        - `box`: the part to decode, as `(top, left, height, width)`. None is the whole image.
        """
        height, width = self.size
        top, left, tall, wide = (0, 0, height, width) if box is None else box
        if not (0 <= top < top + tall <= height and 0 <= left < left + wide <= width):
            raise ValueError(
                f"The box {box} does not lie in the {height} by {width} pixels of {self._name}. "
                "Give (top, left, height, width)."
            )
        view = View(top, left, tall, wide, pair("size", (tall, wide) if size is None else size))
        return self._pixels(lambda *_: view)

    def random_crop(
        self, size: Size, rng: np.random.Generator, *, area: tuple[float, float] | None = None
    ) -> Pixels:
        """Decode a crop from a random place, to an array.

        - `size`: the size of the result: `(height, width)`, or one number for a square. A smaller
          image is enlarged.
        - `rng`: the NumPy generator that chooses the crop, such as the one given to `augment`.
        - `area`: the least and the greatest share of the image to cover, such as `(0.08, 1)`. The
          crop then gets a random aspect ratio from 3:4 to 4:3, and is scaled to `size`.
        """
        area = checked_area(area)
        return self._pixels(partial(anywhere, pair("size", size), area, rng))

    @property
    def _name(self) -> str:
        return f"an image of {len(self.data):,} bytes" if self.path is None else self.path

    def _header(self) -> images.Header:
        try:
            return images.header(self.data, self._max_pixels)
        except ValueError as error:
            raise self._damage(error) from error.__cause__

    def _pixels(self, framing: Framing) -> Pixels:
        view = self._view(framing)
        is_all = view.flags.c_contiguous and (view.base is None or view.base.nbytes == view.nbytes)
        return view if is_all else view.copy()

    def _view(self, framing: Framing, **scaling: Any) -> Pixels:
        losses: list[Loss] = []
        try:
            pixels = images.decode_image(
                self.data,
                max_pixels=self._max_pixels,
                channels=self._channels,
                framing=framing,
                losses=losses,
                orientation=self._orientation,
                **scaling,
            )
        except ValueError as error:
            raise self._damage(error) from error.__cause__
        if losses:
            warn_once(self._root, self.path or f"of {len(self.data):,} bytes", losses)
        return pixels[..., 0] if self._is_mask and pixels.shape[2] == 1 else pixels

    def _damage(self, error: ValueError) -> FormatError:
        remedy = "Convert the file" if isinstance(error, UnsupportedError) else "Replace the file"
        remedy = "Raise the limit" if "max_pixels" in str(error) else remedy
        problem = f'{error}. {remedy}, or use on_error="skip".'
        if self._shard is None:
            return FormatError(f"In {self._name}: {problem}", self.path)
        message = f"In {self._shard[0]}: {self._name} cannot be decoded: {problem}"
        return FormatError(message, *self._shard)

    def __repr__(self) -> str:
        return f"<encoded image {self.path or f'of {len(self.data):,} bytes'}>"


def of_source(
    file: File, root: str, channels: Any, exif_transpose: ExifTranspose, max_pixels: int
) -> EncodedImage:
    """Read a file into an `EncodedImage`, with options that the caller has already validated.

    `root` identifies the source, so that the source gives each warning only once.
    """
    image = EncodedImage.__new__(EncodedImage)
    data = read_image_file(file, max_pixels)
    image._fill(data, file.path, channels, exif_transpose, max_pixels)  # noqa: SLF001
    image._root = root  # noqa: SLF001
    return image


def in_shard(image: EncodedImage, name: str, root: str, shard: str, offset: int) -> EncodedImage:
    """Record a new image's shard and offset, for its errors. `root` is as in `of_source`."""
    image.path, image._root, image._shard = name, root, (shard, offset)  # noqa: SLF001
    return image


def as_mask(image: EncodedImage) -> EncodedImage:
    """Mark a new image as a mask."""
    image._is_mask = True  # noqa: SLF001
    return image


def is_mask(image: EncodedImage) -> bool:
    return image._is_mask  # noqa: SLF001


def orientation_of_labels(image: EncodedImage) -> int:
    """Return the orientation by which the masks and boxes of an image are to be turned."""
    return image._orientation if image._turns_labels else UPRIGHT  # noqa: SLF001


def with_labels_turned(image: EncodedImage) -> EncodedImage:
    """Record on a new image that its masks and boxes have already been turned upright."""
    image._turns_labels = False  # noqa: SLF001
    return image


def turned(image: EncodedImage, orientation: int) -> EncodedImage:
    """Return a copy of `image` with `orientation`, or `image` itself if it already has one."""
    if orientation != UPRIGHT and image._orientation == UPRIGHT:  # noqa: SLF001
        image = copy.copy(image)
        image._orientation = orientation  # noqa: SLF001
    return image


def framed(image: EncodedImage, framing: Framing, *, copy: bool = True) -> Pixels:
    """Decode the part that `framing` picks. Without `copy` it may be a view of a larger array."""
    return image._pixels(framing) if copy else image._view(framing)  # noqa: SLF001


class PendingCrop(NamedTuple):
    """A crop whose array is not filled yet, so that the kernel can fill several in one call."""

    task: jpeg.Task
    image: EncodedImage
    view: View
    flips: bool

    def fill_slowly(self) -> None:
        """Decode the crop after the kernel has declined it. This raises if the file is damaged."""
        self.task[-1][:] = cropped(self.image, lambda *_: (self.view, self.flips), None)


def cropped(
    image: EncodedImage,
    choose: Callable[[int, int], tuple[View, bool]],
    pending: list[PendingCrop] | None,
) -> Pixels:
    """Return a new array for a crop. `choose(height, width)` gives its view, and whether to flip.

    If the kernel can decode the crop, the array is returned unfilled, and its task is added to
    `pending`. Otherwise, or if `pending` is None, the crop is decoded now.
    """
    data, channels, orientation = image.data, image._channels, image._orientation  # noqa: SLF001
    height, width, is_jpeg = image._header()  # noqa: SLF001
    view, flips = choose(*TURNS[orientation].size(height, width))
    if isinstance(channels, str):
        return cropped_unblended(image, view, flips)
    fits = view.size[0] * view.size[1] <= image._max_pixels  # noqa: SLF001
    is_plain = is_jpeg and fits and channels != 4 and orientation == UPRIGHT
    if pending is not None and is_plain and jpeg.suits_kernel(data, height, width):
        out = np.empty((*view.size, channels), np.uint8)
        window = jpeg.Window.of(data, height, width, channels, view, _HEADROOM)
        pending.append(PendingCrop(window.task(out, flips), image, view, flips))
        return out
    scale = partial(views.quick_bilinear, flips=flips)
    return image._view(lambda *_: view, scale=scale, headroom=_HEADROOM)  # noqa: SLF001


def cropped_unblended(image: EncodedImage, view: View, flips: bool) -> Pixels:
    return views.mirrored(views.nearest(framed(image, View.whole, copy=False), view), flips)


def read_image_file(file: File, max_pixels: int) -> bytes:
    if file.size > _BYTES_A_PIXEL * max_pixels + _SPARE_BYTES:
        raise file.damage(
            0, f"{file.size} bytes are too many for max_pixels={max_pixels}. Raise it."
        )
    return file.read()


def _bytes_of(data: Any, path: Any, max_pixels: int) -> tuple[bytes, Any]:
    """Return the bytes and the path for the arguments of `EncodedImage`."""
    if isinstance(data, Mapping) and "bytes" in data:
        data, named = data["bytes"], data.get("path")
        path = named if path is None else path
        # Hugging Face keeps only the path of an image that is in a folder.
        if data is None and isinstance(named, str):
            if not os.path.isfile(named):
                problem = "is no local file. Give the column of paths to ladle.Images"
                raise FormatError(f"An image has no bytes, and its path {problem}.", named)
            return read_image_file(File.local(named), max_pixels), path
    is_array = isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim == 1
    if not (is_array or isinstance(data, (bytes, bytearray, memoryview))):
        raise TypeError(
            f"data is {'None' if data is None else f'a {type(data).__name__}'}. Give the bytes of "
            "an image file, as from Path(name).read_bytes(), or read files with ladle.Images."
        )
    return bytes(data), path
