"""Builds the columns of a batch from the flat values that the kernel has parsed."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, SupportsInt

import numpy as np

from ladle._casts import warn_of_rounding
from ladle._keys import Ids
from ladle.sources.formats.images import decoding as images
from ladle.sources.formats.images.losses import Loss, reset_warnings, warn_once
from ladle.sources.formats.tfrecord.fallback import RAW, SEQUENCE, Parsed
from ladle.sources.formats.tfrecord.schema import STORED, FeatureSpec, cast


class Misfit(Exception):
    """A row does not fit its column. `problem` continues the sentence "The feature x ..."."""

    def __init__(self, row: SupportsInt, problem: str) -> None:
        self.row, self.problem = int(row), problem


class Column:
    """Builds one column: an array, or a list for bytes and text.

    Rows of numbers that differ in shape are held by an array of objects.
    """

    def __init__(self, form: FeatureSpec, max_pixels: int) -> None:
        self._form, self._max_pixels = form, max_pixels
        self._listed = form.dtype in (bytes, str)
        self._stored: Any = form.dtype if form.kind == RAW else STORED.get(form.kind)
        # Frameworks take no foreign byte order.
        self._dtype: Any = None if self._listed else form.dtype.newbyteorder("=")
        # What the kernel counts: bytes for a raw feature, and values otherwise.
        self._unit = form.dtype.itemsize if form.kind == RAW else 1
        self._count = self._unit * math.prod(size for size in form.shape if size is not None)
        self._ragged = None in form.shape
        self._warned, self._topic = False, f"the feature {form.name}"
        reset_warnings(self._topic)
        as_stored = (
            form.dtype is bytes and not form.shape if self._listed else self._stored == self._dtype
        )
        self._plain = as_stored and not (self._ragged or form.image or form.section == SEQUENCE)

    def build(self, parsed: Parsed) -> Any:
        values, counts, steps, common = parsed
        if self._plain and common == self._count:
            shape: Any = len(counts) // 8, *self._form.shape
            return values if self._listed else np.ndarray(shape, self._dtype, values)
        if self._form.section != SEQUENCE:
            return self._features(values, counts, common)
        lengths, wanted = np.frombuffer(steps, np.int64), self._form.steps
        if wanted is not None and (odd := np.flatnonzero(lengths != wanted)).size:
            raise Misfit(odd[0], f"has {lengths[odd[0]]} steps, not {wanted}. Change its shape.")
        try:
            features = self._features(values, counts, common)
        except Misfit as misfit:
            raise Misfit(_owner(lengths, misfit.row), misfit.problem) from None
        if isinstance(features, list):
            return _cut(features, lengths)
        if features.dtype == object:
            return _objects(_cut(list(features), lengths))
        if wanted is None:
            return _objects(_cut(features, lengths))
        return features.reshape(len(lengths), wanted, *features.shape[1:])

    def _features(self, values: Any, packed: bytes, common: int) -> Any:
        """Return a column with a row for each Feature."""
        form = self._form
        counts = np.frombuffer(packed, np.int64)
        regular = common == self._count and not self._ragged
        gaps: Any = () if regular else self._gaps(counts)
        if self._listed:
            return self._listed_features(values, counts, gaps)
        values = np.frombuffer(values, self._stored)
        if values.dtype != self._dtype:
            values = self._cast(values, counts)
        if regular:
            return values.reshape(len(counts), *form.shape)
        values = values.reshape(-1, *form.shape[self._ragged :])
        if self._ragged:
            column = _objects(_cut(values, counts.clip(0) // self._count))
            for row in gaps:
                column[row] = form.fill[0].astype(self._dtype)
            return column
        column = np.empty((len(counts), *form.shape), self._dtype)
        column[counts > 0] = values
        if len(gaps):
            column[gaps] = form.fill[0]
        return column

    def _gaps(self, counts: Ids) -> Ids:
        """Check the number of values in each Feature. Return the rows that need the default."""
        form = self._form
        if self._ragged:
            gaps, odd = counts < 0, counts.clip(0) % self._count != 0
        else:
            gaps, odd = counts <= 0, (counts > 0) & (counts != self._count)
        if odd.any():
            row, unit = odd.argmax(), "bytes" if form.kind == RAW else "values"
            need = f"{'a multiple of ' * self._ragged}{self._count}"
            raise Misfit(
                row,
                f"has {counts[row]} {unit}, and the shape {form.shape} takes {need}. "
                "Change its shape, in which None stands for any length.",
            )
        if gaps.any() and not form.fill:
            raise Misfit(gaps.argmax(), "is missing or empty. Give it a default.")
        return np.flatnonzero(gaps)

    def _cast(self, values: Any, counts: Ids) -> Any:
        if self._form.kind == RAW:
            return values.astype(self._dtype)
        if (result := cast(values, self._dtype)) is not None:
            if not self._warned:
                remedy = f"Give the feature {self._form.name!r} a wider dtype."
                self._warned = warn_of_rounding(values, self._dtype, remedy)
            return result
        odd = next(at for at in range(len(values)) if cast(values[at:][:1], self._dtype) is None)
        raise Misfit(
            _owner(counts.clip(0), odd),
            f"holds {values[odd]}, which does not fit {self._dtype}. Give it a wider dtype, "
            "and a default if it can be missing.",
        )

    def _listed_features(self, values: list[Any], counts: Ids, gaps: Sequence[int]) -> Any:
        form = self._form
        if form.dtype is str:
            values = _each(bytes.decode, values, counts, "is not UTF-8 text: {}. Read it as bytes.")
        if form.image:
            values = _each(self._image, values, counts, "cannot be decoded: {}.")
        if form.shape:
            values = _cut(values, counts.clip(0))
        elif len(gaps):
            present = iter(values)
            values = [next(present) if count > 0 else None for count in counts.tolist()]
        for row in gaps:
            fill = form.fill[0]
            values[row] = fill.copy() if isinstance(fill, (list, np.ndarray)) else fill
        if not form.image:
            return values
        if None in form.image or any(fill is None for fill in form.fill):
            return _objects(values)
        dtype = np.uint8 if form.pixel_type is None else form.pixel_type
        return np.array(values, dtype).reshape(len(values), *form.image)

    def _image(self, data: bytes) -> Any:
        name, shape, dtype = self._form.name, self._form.image, self._form.pixel_type
        assert shape is not None
        channels: images.Channels = shape[2] if dtype is None else images.STORED
        losses: list[Loss] = []
        pixels: Any = images.decode_image(
            data, max_pixels=self._max_pixels, channels=channels, losses=losses
        )
        if losses:
            warn_once(self._topic, f"in the feature {name!r}", losses, "'dtype': 'uint16'")
        if dtype is not None and (pixels := cast(pixels, dtype)) is None:
            raise ValueError(f"the image has values that do not fit {dtype}")
        if any(size not in (None, own) for size, own in zip(shape, pixels.shape, strict=True)):
            raise ValueError(f"the image has the shape {pixels.shape}, not {shape}")
        return pixels


def _each(decode: Callable[[bytes], Any], values: list[Any], counts: Ids, problem: str) -> Any:
    decoded = []
    try:
        for value in values:
            decoded.append(decode(value))
    except ValueError as error:
        raise Misfit(_owner(counts.clip(0), len(decoded)), problem.format(error)) from None
    return decoded


def _owner(lengths: Ids, place: int) -> int:
    return int(lengths.cumsum().searchsorted(place, "right"))


def _cut(values: Any, lengths: Ids) -> list[Any]:
    return [values[low:high] for low, high in pairwise([0, *lengths.cumsum().tolist()])]


def _objects(rows: list[Any]) -> Any:
    return np.fromiter(rows, object, len(rows))
