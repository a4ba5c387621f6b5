"""Applies one crop to all the pictures, masks and boxes of a sample, so that they stay aligned."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle.sources.formats.images import crops, views
from ladle.sources.formats.images.crops import EncodedImage
from ladle.sources.formats.images.decoding import STORED, is_image, is_image_file
from ladle.sources.formats.images.fields import Field, Role, role_of
from ladle.sources.formats.images.orientation import TURNS, UPRIGHT
from ladle.sources.formats.images.views import Pixels, View

Image = EncodedImage | Pixels
Buffer = bytes | bytearray | memoryview

# An array with a side shorter than this may be a table, so it is not reported as a wrong mask.
_SHORTEST = 8
_UPRIGHT_MASKS = (
    ' If masks and boxes were drawn on the upright images, pass exif_transpose="image".'
)


def as_image(field: Field) -> Any:
    """Return a field's value if it may be an image, with a tensor as an array. Otherwise None."""
    name, value = field
    if isinstance(value, EncodedImage):
        return value
    if value is None or isinstance(value, (int, float, str)):
        return None
    if (role := role_of(name)) is Role.BOXES:
        return None
    if isinstance(value, Buffer | dict):
        record: Any = value if isinstance(value, dict) else {"bytes": value, "path": None}
        data, path = record["bytes"], record["path"]
        # Damaged bytes may start in any way, so a name such as "jpg" counts too.
        named = role is Role.PICTURE or (isinstance(path, str) and is_image(path))
        return value if named or (isinstance(data, Buffer) and is_image_file(data)) else None
    if hasattr(value, "getbands"):  # a Pillow image
        return value
    if backends.is_tensor(value) or (role in (Role.PICTURE, Role.MASK) and type(value) is list):
        with suppress(ValueError, TypeError):
            value = backends.to_host(value)
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return value if is_array and value.ndim in (2, 3) else None


def opened(image: Any, *, is_mask: bool) -> Image:
    """Convert a result of `as_image` to an array or an `EncodedImage`. Masks keep their values."""
    if isinstance(image, (EncodedImage, np.ndarray)):
        return image
    if not hasattr(image, "getbands"):
        return (
            crops.as_mask(EncodedImage(image, channels=STORED)) if is_mask else EncodedImage(image)
        )
    keeps_values = is_mask or image.mode.startswith(("I", "F"))
    return np.asarray(image if keeps_values else image.convert("RGB"))


def size_of(image: Image) -> tuple[int, int]:
    return image.size if isinstance(image, EncodedImage) else image.shape[:2]


def looks_like_boxes(field: Field) -> bool:
    """Tell whether an unnamed field, as in a tuple, has the shape of boxes: rows of 4 values."""
    name, value = field
    if name:
        return False
    if type(value) is list:
        return all(isinstance(row, (list, tuple)) and len(row) == 4 for row in value)
    return tuple(getattr(value, "shape", ()))[1:] == (4,)


class Cut(NamedTuple):
    """The crop and flip chosen for a sample's picture, to be applied to its masks and boxes too.

    Attributes:
        size: the height and width of the upright picture.
        orientation: the EXIF orientation by which masks and boxes are turned before the crop.
    """

    size: tuple[int, int]
    view: View
    flips: bool = False
    orientation: int = UPRIGHT

    def picture(self, image: Image, name: str, pending: list[crops.PendingCrop]) -> Pixels:
        """Return the cropped picture. The array may be unfilled, with a task added to `pending`."""
        blends = not name or role_of(name) is not Role.MASK
        if isinstance(image, EncodedImage):
            if blends:
                return crops.cropped(image, lambda *_: (self.view, self.flips), pending)
            return crops.cropped_unblended(image, self.view, self.flips)
        if not blends or image.dtype == np.bool_:
            return views.mirrored(views.nearest(image, self.view), self.flips)
        pixels = views.quick_bilinear(np.atleast_3d(image), self.view, self.flips)
        return pixels[..., 0] if image.ndim == 2 else pixels

    def labels(self, fields: Sequence[Field], pictures: Collection[int] = ()) -> dict[int, Any]:
        """Crop the masks and boxes among `fields`. Return them by their indexes in `fields`."""
        moved = {}
        for place, field in enumerate(fields):
            if (
                place in pictures
                or field.value is None
                or isinstance(field.value, (int, float, str))
            ):
                continue
            if (image := as_image(field)) is not None and (
                mask := self._mask(opened(image, is_mask=True), field.name)
            ) is not None:
                moved[place] = mask
            elif role_of(field.name) is Role.BOXES or looks_like_boxes(field):
                moved[place] = self._boxes(field)
        return moved

    def mismatch(self, what: str, size: Sequence[int]) -> str:
        """Return the error message for a mask whose `size` differs from the picture's."""
        turned = TURNS[self.orientation].transposes and tuple(size) == self.size[::-1]
        height, width = size[::-1] if TURNS[self.orientation].transposes else size
        return (
            f"{what} has {height} by {width} pixels, and the image has {self.size[0]} by "
            f"{self.size[1]}"
            + (f" once it is upright.{_UPRIGHT_MASKS}" if turned else ". Give both one size.")
        )

    def _mask(self, image: Image, name: str) -> Pixels | None:
        """Return the cropped mask, or None if the array turns out not to be a mask."""
        what, turn = repr(name) if name else "A mask", TURNS[self.orientation]
        if isinstance(image, EncodedImage):
            image = crops.turned(image, self.orientation)
            if image.size != self.size:
                raise ValueError(self.mismatch(what, image.size))
            return crops.cropped_unblended(image, self.view, self.flips)
        stored = turn.size(*self.size)
        # One mask for each object comes as (objects, height, width).
        is_stack = image.shape[:2] != stored and image.shape[1:] == stored
        pixels = turn.pixels(np.moveaxis(image, 0, 2) if is_stack else image)
        if pixels.shape[:2] == self.size:
            pixels = views.nearest(pixels, self.view)[:, :: -1 if self.flips else 1]
            return (np.moveaxis(pixels, 2, 0) if is_stack else pixels).copy()
        role = role_of(name)
        is_meant = role is Role.MASK or (role is Role.UNNAMED and image.dtype.kind != "f")
        if is_meant and any(min(own) >= _SHORTEST for own in (image.shape[:2], image.shape[-2:])):
            raise ValueError(self.mismatch(what, pixels.shape[:2]))
        return None

    def _boxes(self, field: Field) -> NDArray[Any]:
        boxes = TURNS[self.orientation].boxes(_checked_boxes(field), self.size)
        top, left, tall, wide, (height, width) = self.view
        boxes = (boxes - (left, top, left, top)) * ((width / wide, height / tall) * 2)
        boxes = boxes.clip(0, (width, height) * 2)
        if self.flips:
            boxes[..., [0, 2]] = width - boxes[..., [2, 0]]
        return np.asarray(boxes, np.float32)


def _checked_boxes(field: Field) -> NDArray[np.float64]:
    name, value = field
    what = repr(name) if name else "An array with 4 columns"
    rule = "Boxes are rows of (left, top, right, bottom) in pixels."
    try:
        rows = value.tolist() if getattr(value, "dtype", None) == np.object_ else value
        boxes = np.asarray(backends.to_host(rows), np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{what} does not hold rows of 4 numbers. {rule}") from None
    if not boxes.size:
        return boxes.reshape(0, 4)
    if boxes.shape[-1:] != (4,):
        raise ValueError(f"{what} has the shape {boxes.shape}. {rule}")
    if (wrong := (boxes[..., 2:] < boxes[..., :2]).any(-1)).any():
        raise ValueError(
            f"{what} holds {boxes[wrong][0].tolist()}, which ends before it starts. {rule} Convert "
            "others in `prepare`. If these are no boxes, put them in a dict under another name."
        )
    return boxes
