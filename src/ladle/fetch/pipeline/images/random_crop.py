"""`RandomCrop`, the `augment` that crops, scales and flips an image with its masks and boxes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ladle._assignments import Settings
from ladle._checks import flag
from ladle.sources.formats.images import crops, jpeg
from ladle.sources.formats.images.aligning import (
    Cut,
    Image,
    as_image,
    looks_like_boxes,
    opened,
    size_of,
)
from ladle.sources.formats.images.crops import EncodedImage, PendingCrop
from ladle.sources.formats.images.fields import (
    Field,
    fields_of,
    lone_value,
    pictures_among,
    with_lone_value,
    with_values,
)
from ladle.sources.formats.images.framing import Size, anywhere, checked_area, pair
from ladle.sources.formats.images.orientation import UPRIGHT
from ladle.sources.formats.images.views import MAX_PIXELS, View

_MOST_CHANNELS = 4


class RandomCrop(Settings):
    """An `augment` that takes a random crop of a sample's image, and can scale and flip it.

    The image may be an array with its channels last, a Pillow image, an `EncodedImage`, or the
    bytes of a file. Only the needed part of a JPEG is decoded. Masks get the same crop by nearest
    neighbour, and boxes move with it. You can also call it yourself, as `crop(sample, rng)`.

    - `size`: the size of the result: `(height, width)`, or one number for a square. A smaller image
      is enlarged.
    - `area`: the least and the greatest share of the image to cover, such as `(0.08, 1)`. The crop
      then gets a random aspect ratio from 3:4 to 4:3, and is scaled to `size`. With None, `size`
      pixels are cut without scaling.
    - `flip`: True mirrors half of the crops from left to right.
    """

    def __init__(
        self, size: Size, *, area: tuple[float, float] | None = None, flip: bool = False
    ) -> None:
        self._size, self._area, self._flip = (
            pair("size", size),
            checked_area(area),
            flag("flip", flip),
        )
        if self._size[0] * self._size[1] > MAX_PIXELS:
            raise ValueError(
                f"size is {size!r}, and the limit is {MAX_PIXELS:,} pixels. Use a smaller size."
            )

    def __call__(self, sample: Any, rng: np.random.Generator) -> Any:
        """Return `sample` with its images, masks and boxes cropped, in new arrays.

        - `sample`: an image, or a tuple or dict that holds one.
        - `rng`: the NumPy generator that chooses the crop, such as the one given to `augment`.
        """
        if not isinstance(rng, np.random.Generator):
            raise TypeError(
                f"rng is {rng!r:.80}. Pass on the rng that `augment` was given, or "
                "np.random.default_rng(seed)."
            )
        pending: list[PendingCrop] = []
        sample = self._begin(sample, rng, pending)
        for crop, done in zip(
            pending, pending and jpeg.run(own.task for own in pending), strict=True
        ):
            if not done:
                crop.fill_slowly()
        return sample

    def _begin(self, sample: Any, rng: np.random.Generator, pending: list[PendingCrop]) -> Any:
        if type(image := lone_value(sample)) is EncodedImage:
            return with_lone_value(sample, crops.cropped(image, partial(self._draw, rng), pending))
        fields = fields_of(sample)
        pictures = _pictures(fields)
        first = next(iter(pictures.values()))
        size, orientation = size_of(first), UPRIGHT
        if isinstance(first, EncodedImage):
            orientation = crops.orientation_of_labels(first)
        cut = Cut(size, *self._draw(rng, *size), orientation)
        moved = cut.labels(fields, pictures)
        for place, picture in pictures.items():
            if picture is not first and (own := size_of(picture)) != size:
                raise ValueError(
                    f"{fields[place].name!r} has {own[0]} by {own[1]} pixels, and the first image "
                    f"has {size[0]} by {size[1]}. To crop each by itself, call RandomCrop on each"
                )
            moved[place] = cut.picture(picture, fields[place].name, pending)
        return with_values(sample, moved)

    def _draw(self, rng: np.random.Generator, height: int, width: int) -> tuple[View, bool]:
        """Choose the view, and whether to flip it."""
        view = anywhere(self._size, self._area, rng, height, width)
        return view, self._flip and rng.random() < 0.5

    def __repr__(self) -> str:
        area = "" if self._area is None else f", area={self._area}"
        return f"RandomCrop({self._size}{area}{', flip=True' * self._flip})"


def beginning_of(crop: RandomCrop) -> Callable[[Any, np.random.Generator, list[PendingCrop]], Any]:
    """Return a function like `crop` that leaves JPEG decoding to the caller, as pending crops."""
    return crop._begin  # noqa: SLF001


def _pictures(fields: list[Field]) -> dict[int, Image]:
    """Return the images that are not masks, by their indexes in `fields`."""
    images = {
        place: image for place, field in enumerate(fields) if (image := as_image(field)) is not None
    }
    if not images:
        held = ", ".join(sorted({type(field.value).__name__ for field in fields})) or "nothing"
        raise ValueError(
            f"RandomCrop found no image in a sample that holds {held}. It takes an array of "
            "(height, width, channels), the bytes of an image file, or an EncodedImage. To read "
            "paths, use ladle.Images"
        )
    names = {place: fields[place].name for place in images}
    if len(names) > 1:
        names = {
            one: name for one, name in names.items() if not looks_like_boxes(fields[one])
        } or names
    places = pictures_among(names, lambda place: size_of(opened(images[place], is_mask=False)))
    return {place: _checked(opened(images[place], is_mask=False)) for place in places}


def _checked(image: Image) -> Image:
    if isinstance(image, np.ndarray):
        if not image.size:
            raise ValueError(f"The image is empty: it has the shape {image.shape}")
        if image.ndim == 3 and len(image) in (1, 3) and image.shape[2] > _MOST_CHANNELS:
            raise ValueError(
                f"The image has the shape {image.shape}, and RandomCrop takes (height, width, "
                "channels). Put the channels last. Normalize(channels_first=True) puts them back"
            )
    return image
