"""Crops decoded pixels and scales them, bilinearly or by nearest neighbour."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._extras import require
from ladle._native import kernel

Pixels = NDArray[Any]

MAX_PIXELS = 80_000_000


class View(NamedTuple):
    """A box within an image, in pixels, and the size to which it is scaled."""

    top: float
    left: float
    height: float
    width: float
    size: tuple[int, int]

    @classmethod
    def whole(cls, height: int, width: int) -> "View":
        return cls(0, 0, height, width, (height, width))

    @property
    def is_plain_crop(self) -> bool:
        return (self.height, self.width) == self.size and self.top % 1 == self.left % 1 == 0

    def reach(self) -> tuple[slice, slice]:
        """Return the rows and columns that scaling reads. They may extend past the image's end."""
        top, left, height, width, size = self
        down = across = 0.0
        if not self.is_plain_crop:
            down, across = max(1, height / size[0]), max(1, width / size[1])
        return (
            slice(max(0, math.floor(top - down)), math.ceil(top + height + down)),
            slice(max(0, math.floor(left - across)), math.ceil(left + width + across)),
        )

    def within(self, rows: slice, columns: slice) -> "View":
        """Return this view relative to a part of the image."""
        return View(self.top - rows.start, self.left - columns.start, *self[2:])


def part(pixels: Pixels, view: View) -> tuple[Pixels, View]:
    """Return only the pixels that `view` needs, and the view relative to them."""
    reach = view.reach()
    return pixels[reach], view.within(*reach)


def nearest(pixels: Pixels, view: View) -> Pixels:
    """Scale by taking the stored pixel under the centre of each new one."""
    if view.is_plain_crop:
        return pixels[view.reach()]

    def along(start: float, length: float, size: int) -> NDArray[np.intp]:
        return (start + (np.arange(size) + 0.5) * (length / size)).astype(np.intp)

    rows = along(view.top, view.height, view.size[0]).clip(max=pixels.shape[0] - 1)
    columns = along(view.left, view.width, view.size[1]).clip(max=pixels.shape[1] - 1)
    return np.asarray(pixels[rows].take(columns, 1))


def bilinear(pixels: Pixels, view: View) -> Pixels:
    """Scale by Pillow's bilinear filter, which antialiases. A plain crop is a view of `pixels`."""
    if view.is_plain_crop:
        return pixels[view.reach()]
    if pixels.dtype == np.uint8 and pixels.shape[2] <= 4:
        return _by_pillow(pixels, view)
    planes = [pixels[..., [own]].astype(np.float32) for own in range(pixels.shape[2])]
    scaled = np.dstack([_by_pillow(plane, view) for plane in planes])
    if pixels.dtype.kind in "iu":
        limits = np.iinfo(pixels.dtype)
        scaled = np.rint(scaled, dtype=np.float64).clip(limits.min, limits.max)
    return scaled.astype(pixels.dtype, copy=False)


def quick_bilinear(pixels: Pixels, view: View, flips: bool) -> Pixels:
    """Scale as `bilinear` does, into a new array, and mirror the result if `flips` is set.

    The kernel does this for 8-bit grey and RGB. It rounds at different steps than Pillow, so a
    value may differ by 1, and very rarely by 2.
    """
    if kernel is None or pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
        return mirrored(bilinear(*part(pixels, view)), flips)
    if view.is_plain_crop and not flips:
        return pixels[view.reach()].copy()
    if not pixels.flags.c_contiguous:
        pixels, view = part(pixels, view)
    scaled = np.empty((*view.size, pixels.shape[2]), np.uint8)
    kernel.resize(np.ascontiguousarray(pixels), pixels.shape, view, flips, scaled)
    return scaled


def mirrored(pixels: Pixels, flips: bool) -> Pixels:
    """Return a copy, mirrored from left to right if `flips` is set."""
    return (pixels[:, ::-1] if flips else pixels).copy()


def _by_pillow(pixels: Pixels, view: View) -> Pixels:
    pillow = require("PIL.Image", "images", "Scaling images")
    top, left, height, width, size = view
    box = left, top, min(left + width, pixels.shape[1]), min(top + height, pixels.shape[0])
    image = pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if len(pixels) * size[1] > MAX_PIXELS:
        # Pillow scales the width first, which would make a tall image huge on the way.
        rows_only = 0, box[1], image.width, box[3]
        image = image.resize((image.width, size[0]), pillow.Resampling.BILINEAR, rows_only)
        box = box[0], 0, box[2], image.height
    scaled = image.resize(size[::-1], pillow.Resampling.BILINEAR, box)
    return np.array(scaled).reshape(*size, -1)
