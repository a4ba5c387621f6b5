"""Defines `Normalize`, the `batch_transform` that converts images to normalised float32."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._assignments import Settings
from ladle._checks import flag
from ladle._native import kernel
from ladle.fetch.transport.recycling import recycled
from ladle.sources.formats.images.fields import (
    Role,
    fields_of,
    pictures_among,
    role_of,
    with_values,
)

FLOAT = np.dtype(np.float32)

_KERNEL_CHANNELS = 4
# A mean or std above this must be on the scale from 0 to 255, and not from 0 to 1.
_IN_LEVELS = 16


class Normalize(Settings):
    """A `batch_transform` that converts images to float32, as `(pixels / 255 - mean) / std`.

    Only uint8 images are divided by 255. Masks, boxes and all other fields are unchanged. You can
    also call it yourself, as `normalize(data)`, on a batch or on one image with its channels last.

    - `mean`: one number, or one for each channel. For uint8 images, use the scale from 0 to 1.
    - `std`: the standard deviation, in the same form.
    - `channels_first`: True gives the shape `(rows, channels, height, width)`, as torch expects.
    """

    def __init__(self, mean: Any, std: Any, *, channels_first: bool = False) -> None:
        means, deviations = _numbers("mean", mean), _numbers("std", std)
        if len(means) != len(deviations) and 1 not in (len(means), len(deviations)):
            raise ValueError(
                f"mean has {len(means)} numbers, and std has {len(deviations)}. Give one number "
                "for each channel, or one for all."
            )
        if not (deviations > 0).all():
            raise ValueError(f"std is {std!r}. Give numbers above 0.")
        means, deviations = np.broadcast_arrays(means, deviations)
        self._scaling = Scaling(
            (means.astype(FLOAT), (1 / deviations).astype(FLOAT)),
            ((255 * means).astype(FLOAT), (1 / (255 * deviations)).astype(FLOAT)),
            float(max(abs(means).max(), deviations.max())),
            flag("channels_first", channels_first),
        )
        self._shown = f"{means.tolist()}, {deviations.tolist()}"

    def __call__(self, data: Any, rng: np.random.Generator | None = None) -> Any:
        """Return `data` with its images normalised, in new arrays.

        - `data`: a batch or one image, with channels last.
        - `rng`: unused. It is accepted because a loader passes one to `batch_transform`.
        """
        scaling, normalized = self._scaling, {}
        for place, pixels in scaling.pictures(data, is_row=False).items():
            normalized[place] = recycled(scaling.shape(pixels), FLOAT)
            scaling.write(pixels, normalized[place])
        return with_values(data, normalized)

    def __repr__(self) -> str:
        return f"Normalize({self._shown}{', channels_first=True' * self._scaling.channels_first})"


def scaling_of(normalize: Normalize) -> "Scaling":
    return normalize._scaling  # noqa: SLF001


class Scaling(NamedTuple):
    """The arithmetic behind `Normalize`. A value becomes `(value - offset) * scale`.

    Attributes:
        plain: the offset and the scale of each channel, for types other than uint8.
        of_bytes: the same for uint8, with the division by 255 folded in.
        largest: the largest mean or deviation, to detect arguments on the scale from 0 to 255.
    """

    plain: tuple[NDArray[np.float32], NDArray[np.float32]]
    of_bytes: tuple[NDArray[np.float32], NDArray[np.float32]]
    largest: float
    channels_first: bool

    def pictures(self, data: Any, *, is_row: bool) -> dict[int, NDArray[Any]]:
        """Return the pictures in `data`, by field index. With `is_row`, each gets a batch axis."""
        fields, arrays = fields_of(data), {}
        for place, (name, value) in enumerate(fields):
            if not isinstance(value, (np.ndarray, int, float, str)) and backends.is_tensor(value):
                value = backends.to_host(value) if len(value.shape) >= 2 else None
            is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            if is_array and value.ndim >= 2 and role_of(name) is not Role.BOXES:
                arrays[place] = value[None] if is_row else value
        # An array of two axes holds vectors, unless it comes first and nothing else is an image.
        deep = {place: array for place, array in arrays.items() if array.ndim > 2}
        arrays = deep or ({0: arrays[0]} if 0 in arrays else {})
        if not arrays:
            raise ValueError(
                "Normalize found no images. It takes arrays of (rows, height, width, channels), so "
                "decode the images and give them one size first, as augment=RandomCrop(...) does"
            )
        names = {place: fields[place].name for place in arrays}
        return {one: arrays[one] for one in pictures_among(names, lambda one: arrays[one].shape)}

    def shape(self, pixels: NDArray[Any]) -> tuple[int, ...]:
        """Return the shape of the result, or raise if the pixels do not fit the arguments."""
        shape, numbers = pixels.shape, len(self.plain[0])
        if numbers > 1 and (shape[-1] != numbers or len(shape) < 3):
            raise ValueError(
                f"Normalize has means for {numbers} channels, and the images have the shape "
                f"{shape}. Give them with their channels last, and one mean for each"
            )
        if pixels.dtype == np.uint8 and self.largest > _IN_LEVELS:
            raise ValueError(
                f"Normalize has a mean or std of {self.largest:g}, and divides uint8 by 255 before "
                "it applies them. Divide the mean and the std by 255 too"
            )
        if not self.channels_first:
            return shape
        *rows, height, width, channels = shape if self._has_channels(pixels) else (*shape, 1)
        return *rows, channels, height, width

    def write(self, pixels: NDArray[Any], out: NDArray[Any]) -> None:
        """Normalise into a contiguous array of the right `shape`."""
        offsets, scales = self.of_bytes if pixels.dtype == np.uint8 else self.plain
        pixels = pixels if self._has_channels(pixels) else pixels[..., None]
        *_, height, width, channels = pixels.shape
        if kernel and pixels.dtype == np.uint8 and channels <= _KERNEL_CHANNELS and pixels.size:
            source = np.ascontiguousarray(pixels)
            kernel.normalize(
                source, height * width, channels, offsets, scales, self.channels_first, out
            )
            return
        # NumPy is quick only along a long last axis.
        if self.channels_first:
            pixels = np.moveaxis(pixels, -1, -3)
            offsets, scales = offsets[:, None, None], scales[:, None, None]
        else:
            shape = math.prod(pixels.shape[:-2]), width * channels
            pixels, out = pixels.reshape(shape), out.reshape(shape)
            offsets, scales = np.resize(offsets, shape[1]), np.resize(scales, shape[1])
        np.subtract(pixels, offsets, out=out)
        out *= scales

    def _has_channels(self, pixels: NDArray[Any]) -> bool:
        """Tell whether the last axis holds channels. Three axes may be a batch of grey images."""
        if pixels.ndim != 3:
            return pixels.ndim > 3
        return len(self.plain[0]) > 1 or pixels.shape[2] in (1, 3, 4)


def _numbers(name: str, value: Any) -> NDArray[np.float64]:
    try:
        numbers = backends.to_host(value)
    except ValueError:
        numbers = np.array(None)
    if numbers.dtype.kind not in "iuf" or numbers.squeeze().ndim > 1 or not numbers.size:
        raise TypeError(f"{name} is {value!r:.80}. Give a number, or one for each channel.")
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} is {value!r:.80}. Give finite numbers.")
    return numbers.astype(np.float64).ravel()
