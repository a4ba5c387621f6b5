"""Turns pixels, views and boxes upright by an EXIF orientation."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from ladle.sources.formats.images.views import Pixels, View

UPRIGHT = 1


class Turn(NamedTuple):
    """The operations that undo one orientation, in order. Sizes are `(height, width)`."""

    transposes: bool
    flips_rows: bool
    flips_columns: bool

    def size(self, height: int, width: int) -> tuple[int, int]:
        """Return the upright size for a stored one, or the stored for an upright one."""
        return (width, height) if self.transposes else (height, width)

    def pixels(self, pixels: Pixels) -> Pixels:
        pixels = pixels.swapaxes(0, 1) if self.transposes else pixels
        return pixels[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]

    def view(self, stored: View, upright_size: tuple[int, int]) -> View:
        return self._flipped(self._transposed(stored), upright_size)

    def stored_view(self, upright: View, upright_size: tuple[int, int]) -> View:
        return self._transposed(self._flipped(upright, upright_size))

    def boxes(self, boxes: NDArray[Any], upright_size: tuple[int, int]) -> NDArray[Any]:
        """Turn rows of (left, top, right, bottom), into a new array."""
        boxes = boxes[..., [1, 0, 3, 2]] if self.transposes else boxes.copy()
        if self.flips_rows:
            boxes[..., [1, 3]] = upright_size[0] - boxes[..., [3, 1]]
        if self.flips_columns:
            boxes[..., [0, 2]] = upright_size[1] - boxes[..., [2, 0]]
        return boxes

    def _transposed(self, view: View) -> View:
        top, left, height, width, size = view
        return View(left, top, width, height, (size[1], size[0])) if self.transposes else view

    def _flipped(self, view: View, size: tuple[int, int]) -> View:
        top = max(0, size[0] - view.height - view.top) if self.flips_rows else view.top
        left = max(0, size[1] - view.width - view.left) if self.flips_columns else view.left
        return view._replace(top=top, left=left)


# By the value of the tag.
TURNS = {
    UPRIGHT: Turn(False, False, False),
    2: Turn(False, False, True),
    3: Turn(False, True, True),
    4: Turn(False, True, False),
    5: Turn(True, False, False),
    6: Turn(True, False, True),
    7: Turn(True, True, True),
    8: Turn(True, True, False),
}
