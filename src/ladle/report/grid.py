"""Shows a batch of images as a grid, in a notebook."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._errors import FormatError
from ladle.batch import Batch, internals_of
from ladle.report.formatting import count
from ladle.report.markup import Markup, tag
from ladle.report.pictures import as_bytes, as_pixels, coloured, holds_classes, png_address
from ladle.sources.formats.images.fields import (
    Field,
    Role,
    fields_of,
    is_file_record,
    pictures_among,
    role_of,
)

_MOST_ROWS, _MOST_IMAGES, _MOST_LABELS, _MOST_CHARACTERS, _MOST_BOXES = 32, 3, 3, 24, 100
_SIDE = 112
_BOX_COLOUR = 255, 40, 40
_GRID = "display:flex;flex-wrap:wrap;gap:8px"
_CAPTION = "font-size:11px;text-align:center;overflow-wrap:anywhere"


def batch_html(batch: Batch) -> str | None:
    """Return the first rows of a batch as pictures with captions, or None if it has no images."""
    shown = min(len(batch), _MOST_ROWS)
    columns = _columns(batch.data, len(batch), shown)
    images = {
        place: pixels for place, own in enumerate(columns) if (pixels := _images(own)) is not None
    }
    if not images:
        return None
    names = {place: columns[place].name for place in images}
    pictures = pictures_among(names, lambda place: getattr(images[place][0], "shape", ()))
    order = [*pictures, *(place for place in images if place not in pictures)][:_MOST_IMAGES]
    drawn = [_in_bytes(images[place], is_picture=place in pictures) for place in order]
    others = [own for place, own in enumerate(columns) if place not in images]
    for column in filter(_holds_boxes, others):
        drawn[0] = list(map(_outlined, drawn[0], column.value))
    labels = [own.value for own in others if all(map(_is_label, own.value))][:_MOST_LABELS]
    real = internals_of(batch).rows.full_mask(len(batch))
    cells = [
        _cell(
            [own[row] for own in drawn],
            [
                f"id {batch.ids[row]}" if real[row] else "padding",
                *(_text(own[row]) for own in labels),
            ],
        )
        for row in range(shown)
    ]
    more = tag("p", f"and {count(len(batch) - shown, 'more row')}") if shown < len(batch) else None
    return tag("div", tag("p", tag("code", repr(batch))), tag("div", cells, style=_GRID), more).html


def _columns(data: Any, rows: int, shown: int) -> list[Field]:
    """Return the first rows of each column: an array, or a list with a value for each row."""
    columns = []
    for name, value in fields_of(data, is_value=lambda node: _is_column(node, rows)):
        value = value["bytes"] if is_file_record(value) else value
        # A tensor may be sparse, or of a type that NumPy lacks.
        with suppress(Exception):
            if len(value) == rows and not isinstance(value, (str, bytes)):
                first = value[:shown]
                columns.append(
                    Field(name, backends.to_host(first) if backends.is_tensor(first) else first)
                )
    return columns


def _is_column(node: Any, rows: int) -> bool:
    """Tell a list with a value for each row from a list of columns."""
    if not isinstance(node, list) or len(node) != rows:
        return False
    return not all(tuple(getattr(own, "shape", ()))[:1] == (rows,) for own in node)


def _images(column: Field) -> list[NDArray[Any] | None] | None:
    """Return the pixels of each row, with None for a damaged one. None if these are no images."""
    # The mask that `Pad` gives, like any table of two axes, is no image.
    if role_of(column.name) is Role.BOXES or getattr(column.value, "ndim", None) == 2:
        return None
    images: list[NDArray[Any] | None] = []
    for value in column.value:
        try:
            images.append(as_pixels(value["bytes"] if is_file_record(value) else value))
        except FormatError:
            images.append(None)
    return images if any(pixels is not None for pixels in images) else None


def _in_bytes(images: Sequence[Any], *, is_picture: bool) -> list[Any]:
    """Give all rows one scale, so that normalised images keep their brightness."""
    there = [pixels for pixels in images if pixels is not None]
    if not is_picture and all(map(holds_classes, there)):
        return [None if pixels is None else coloured(pixels) for pixels in images]
    finite = [pixels[np.isfinite(pixels)] for pixels in there if pixels.dtype != np.uint8]
    ends = np.array([(own.min(), own.max()) for own in finite if own.size], np.float64)
    return [None if pixels is None else as_bytes(pixels, ends) for pixels in images]


def _holds_boxes(column: Field) -> bool:
    is_named = role_of(column.name) is Role.BOXES
    return (is_named or not column.name) and all(
        isinstance(own, np.ndarray) and own.shape[-1:] == (4,) and (is_named or own.ndim == 2)
        for own in column.value
    )


def _outlined(pixels: Any, boxes: NDArray[Any]) -> Any:
    if pixels is None:
        return None
    height, width, channels = pixels.shape
    pixels, line = (
        pixels[..., [0, 1, 2] if channels > 1 else [0] * 3],
        -(-max(height, width) // _SIDE),
    )
    for box in np.nan_to_num(boxes.reshape(-1, 4)[:_MOST_BOXES].astype(np.float64)):
        left, top, right, bottom = box.clip(0, (width, height) * 2).round().astype(int)
        inner = pixels[top:bottom, left:right]
        inner[:line] = inner[-line:] = inner[:, :line] = inner[:, -line:] = _BOX_COLOUR
    return pixels


def _is_label(value: Any) -> bool:
    return isinstance(value, (str, int, float, np.number, np.bool_))


def _text(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, (float, np.floating)) else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _cell(images: list[Any], caption: list[str]) -> Markup:
    pictures = [
        "cannot be shown"
        if pixels is None
        else tag(
            "img",
            src=png_address(pixels, _SIDE),
            alt=caption[0],
            style=f"display:inline;margin:1px;width:{_SIDE}px;height:{_SIDE}px;object-fit:contain"
            + ";image-rendering:pixelated" * (max(pixels.shape[:2]) < _SIDE),
        )
        for pixels in images
    ]
    width = f"margin:0;max-width:{len(images) * (_SIDE + 2)}px"
    return tag(
        "figure", pictures, tag("figcaption", " · ".join(caption), style=_CAPTION), style=width
    )
