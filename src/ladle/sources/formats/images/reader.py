"""The base of the readers in which each sample is one image file."""

import copy
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ladle._checks import flag, whole
from ladle._keys import Ids
from ladle.sources.formats.file_reader import FileReader
from ladle.sources.formats.images import crops, decoding, framing
from ladle.sources.formats.images.crops import EncodedImage
from ladle.sources.formats.images.framing import ExifTranspose, Size
from ladle.sources.formats.images.views import Pixels
from ladle.sources.io.files import File
from ladle.sources.reader import Location, cores
from ladle.sources.traits import Traits

_LOCAL_THREADS, _REMOTE_THREADS = 16, 32


class Options(NamedTuple):
    """The validated decoding arguments of `ImageFolder` and `Images`."""

    resize: Size | None
    crop: tuple[int, int] | None
    channels: Any
    decodes: bool
    exif_transpose: ExifTranspose
    max_pixels: int

    @classmethod
    def checked(
        cls, resize: Any, crop: Any, channels: Any, decode: Any, exif: Any, max_pixels: Any
    ) -> "Options":
        decoding.libraries()
        channels = framing.checked_channels(channels)
        if not flag("decode", decode) and (resize is not None or crop is not None):
            raise ValueError("With decode=False, give the size to each image's decode method.")
        max_pixels = whole("max_pixels", max_pixels)
        if resize is not None:
            resize = framing.pair("resize", resize) if np.ndim(resize) else whole("resize", resize)
        crop = None if crop is None else framing.pair("crop", crop)
        options = cls(resize, crop, channels, bool(decode), framing.checked_exif(exif), max_pixels)
        if (size := options.size) and size[0] * size[1] > max_pixels:
            raise ValueError(
                f"Each image would have {size[0]} by {size[1]} pixels, more than "
                f"max_pixels={max_pixels}. Use a smaller size, or raise the limit."
            )
        return options

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width of every decoded image, or None if these depend on the file."""
        size = self.crop or self.resize
        return size if isinstance(size, tuple) else None

    @property
    def framing(self) -> decoding.Framing:
        return partial(framing.middle, self.resize, self.crop)

    @property
    def frames(self) -> bool:
        """Whether the source resizes or crops its images."""
        return self.resize is not None or self.crop is not None


class ImageReader(FileReader):
    """Reads and decodes the file at each index of `files`.

    Attributes:
        classes: the name of each label, if the labels are numbers that have names.
    """

    files: Any
    classes: list[str] | None
    _options: Options
    _topic: str  # for the warnings of `losses.py`

    @abstractmethod
    def _columns(self) -> list[Any] | None:
        """Return the arrays that follow the image in a sample. None if they cannot be gathered."""

    def _set_traits(self, *, remote: bool) -> None:
        threads = _REMOTE_THREADS if remote else min(_LOCAL_THREADS, cores())
        size, channels, columns = self._options.size, self._options.channels, self._columns()
        layout: object = None
        # A layout enables gathers. Remote files get none, since one worker runs a whole gather, and
        # requests should run in parallel. Nor do stored values, whose type and channels are unknown
        # until a file is decoded.
        if size and not remote and isinstance(channels, int) and columns is not None:
            layout = np.dtype(np.uint8), (*size, channels)
            if columns:
                types = layout, *((column.dtype, column.shape[1:]) for column in columns)
                layout = tuple, tuple(range(len(types))), types
        self.traits = Traits(layout, threads=threads)

    def undecoded(self) -> Self:
        if self._options.frames or not self._options.decodes:
            return self
        reader = copy.copy(self)
        reader._options = self._options._replace(decodes=False)  # noqa: SLF001
        return reader

    def gatherer(self) -> Any:
        options, columns = self._options, self._columns()
        shape, middle = (*(options.size or ()), options.channels), options.framing

        def gather(ids: Ids) -> Any:
            batch = np.empty((len(ids), *shape), np.uint8)
            for row, index in enumerate(ids.tolist()):
                batch[row] = crops.framed(self._image(self.files[index]), middle, copy=False)
            return (batch, *(column.take(ids, 0) for column in columns)) if columns else batch

        return gather

    def _image(self, file: File, **changes: Any) -> EncodedImage:
        options = self._options._replace(**changes) if changes else self._options
        return crops.of_source(
            file, self._topic, options.channels, options.exif_transpose, options.max_pixels
        )

    def _given(self, image: EncodedImage) -> EncodedImage | Pixels:
        """Return the decoded pixels, or with `decode=False` the encoded image."""
        if self._options.decodes:
            return crops.framed(image, self._options.framing)
        # Check the header now, so that a bad one is reported as the source's error and is not
        # cached.
        _ = image.size
        return image

    def _options_identity(self) -> list[Any]:
        options = self._options
        parts = [options.resize, options.crop, options.channels, options.decodes]
        return [*parts, ("exif", options.exif_transpose)] if options.exif_transpose else parts

    def all_files(self) -> Iterable[File]:
        return map(self.files.__getitem__, range(len(self)))

    def locate(self, ids: Ids) -> Location:
        # The default would list all the files, of which there may be millions.
        paths = [self.files[index].path for index in ids.tolist()]
        return Location(np.array(paths, object), np.zeros_like(ids))
