"""Reads image files that a list, a glob or a table's column names, with labels and masks."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle._errors import FormatError
from ladle.sources.formats.file_reader import FileSource
from ladle.sources.formats.images import crops
from ladle.sources.formats.images.aligning import Cut
from ladle.sources.formats.images.class_folders import class_names
from ladle.sources.formats.images.crops import EncodedImage
from ladle.sources.formats.images.decoding import STORED, is_image
from ladle.sources.formats.images.fields import fields_of, with_values
from ladle.sources.formats.images.framing import ExifTranspose, Size
from ladle.sources.formats.images.losses import reset_warnings
from ladle.sources.formats.images.reader import ImageReader, Options
from ladle.sources.formats.images.source import HIDDEN, image_files
from ladle.sources.formats.images.views import MAX_PIXELS
from ladle.sources.formats.media.file_list import FileList
from ladle.sources.formats.media.labels import as_list, is_table, label_array, label_checksum
from ladle.sources.formats.storage import Storage
from ladle.sources.io import paths
from ladle.sources.io.files import File
from ladle.sources.io.paths import Path, Paths
from ladle.sources.parts import Part, combined


class Images(FileSource["ImagesReader"]):
    """A source of the image files in a list, a table's column, a glob or a folder.

    A sample is `(pixels, label, mask)`, without the label or the mask if you give none. With
    neither, it is only the pixels, of shape `(height, width, channels)`. Needs the extra `images`.

    - `files`: paths or URLs. A list or a column keeps its order. A glob or a folder is sorted.
    - `labels`: one label for each file, such as a number, a string, an array of boxes or a dict.
    - `masks`: one mask file for each image, given in any form that `files` takes. A mask keeps its
      stored values, and is scaled by nearest neighbour. With one channel, its shape is
      `(height, width)`.
    - `classes`: the class names, in the order of their labels. `labels` that are names are numbered
      by this list.
    - `resize`: the length to scale the shorter side to, or `(height, width)`.
    - `crop`: the size to cut from the centre after `resize`: one number, or `(height, width)`.
    - `channels`: 1 for grey, 3 for RGB or 4 for RGBA, all as uint8. `"stored"` keeps each file's
      own channels, type and values.
    - `decode`: False gives an `EncodedImage` in place of the pixels, for `augment` to decode.
    - `exif_transpose`: True turns each image upright by its EXIF orientation, together with its
      mask and boxes. Use `"image"` if the masks and boxes were drawn on the upright image.
    - `max_pixels`: an image with more pixels, as stored or after scaling, is refused.
    - `storage_options`: options for fsspec, such as credentials.
    - `index_dir`: accepted as by every reader, but unused, because images need no index.
    - `local_cache`: a `Cache` with a path, which keeps remote files on a local disk.

    Attributes:

    - `classes`: the list that was given, or None.
    """

    def __init__(
        self,
        files: Paths,
        labels: Any = None,
        masks: Paths | None = None,
        *,
        classes: Sequence[str] | None = None,
        resize: Size | None = None,
        crop: Size | None = None,
        channels: int | Literal["stored"] = 3,
        decode: bool = True,
        exif_transpose: ExifTranspose = False,
        max_pixels: int = MAX_PIXELS,
        storage_options: paths.Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        options = Options.checked(resize, crop, channels, decode, exif_transpose, max_pixels)
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(ImagesReader(files, labels, masks, classes, options, storage))
        self.classes = self._reader.classes

    @property
    def labels(self) -> NDArray[Any] | None:
        """The label of each sample, as a new array, or None if there are no labels."""
        return None if self._reader.labels is None else self._reader.labels.copy()

    def path(self, index: int) -> str:
        """Return the path or URL of a sample's image.

        - `index`: the sample's id.
        """
        return self._reader.files[range(len(self))[index]].path


class ImagesReader(ImageReader):
    """The reader behind `Images`."""

    files: FileList

    def __init__(
        self,
        files: Paths,
        labels: Any,
        masks: Paths | None,
        classes: Sequence[str] | None,
        options: Options,
        storage: Storage,
    ) -> None:
        self._options = options
        self.classes = None if classes is None else class_names(classes)
        if classes is not None and labels is None:
            raise ValueError("classes is given, and there are no labels. Give labels too.")
        found = _found("files", files, storage)
        self.labels = None if labels is None else label_array(labels, len(found), self.classes)
        self.files, self._masks = FileList(found), None
        checksums = [self.files.checksum, label_checksum(self.labels)]
        if masks is not None:
            theirs = _found("masks", masks, storage)
            if len(theirs) != len(found):
                raise ValueError(
                    f"There are {len(found):,} files and {len(theirs):,} masks. Give one for each."
                )
            self._masks = FileList(_paired(found, theirs) if _is_one_path(masks) else theirs)
            checksums.append(self._masks.checksum)
        self._checksum, self._topic = combined(checksums), found[0].path
        reset_warnings(self._topic)
        self._set_traits(remote=any(self.files.remotes + (self._masks or self.files).remotes))

    def __len__(self) -> int:
        return len(self.files)

    @property
    def _labels_may_move(self) -> bool:
        """Whether a label may hold boxes or masks."""
        return self.labels is not None and (self.labels.ndim > 2 or self.labels.dtype.hasobject)

    def _columns(self) -> list[Any] | None:
        if self._masks is not None or self._labels_may_move:
            return None
        return [] if self.labels is None else [self.labels]

    def read(self, index: int) -> Any:
        options, image = self._options, self._image(self.files[index])
        mask = None if self._masks is None else self._mask(self._masks[index], image)
        rest = []
        if self.labels is not None:
            label = self.labels[index]
            if self._labels_may_move and (options.frames or options.exif_transpose is True):
                moved = self._cut(image).labels(fields_of(label))
                label = with_values(label, moved)
                image = crops.with_labels_turned(image) if moved else image
            rest.append(int(label) if type(label) is np.int64 else label)
        if mask is not None:
            rest.append(self._given(mask))
        return (self._given(image), *rest) if rest else self._given(image)

    def _cut(self, image: EncodedImage) -> Cut:
        size = image.size
        return Cut(size, self._options.framing(*size), False, crops.orientation_of_labels(image))

    def _mask(self, file: File, image: EncodedImage) -> EncodedImage:
        # With True, a mask is aligned with the stored pixels. It is then turned by its image's tag,
        # and its own tag is ignored.
        by_own_tag = self._options.exif_transpose == "image"
        mask = crops.as_mask(self._image(file, channels=STORED, exif_transpose=by_own_tag))
        cut = self._cut(image)
        mask = crops.turned(mask, cut.orientation)
        if mask.size != cut.size:
            problem = cut.mismatch(f"the mask of {image.path}", mask.size)
            raise FormatError(f"In {file.path}: {problem}", file.path)
        return mask

    def all_files(self) -> Iterable[File]:
        masks = () if self._masks is None else map(self._masks.__getitem__, range(len(self)))
        return chain(super().all_files(), masks)

    def named(self, sample: Any) -> dict[str, Any]:
        given = {"image": self.files, "label": self.labels, "mask": self._masks}
        names = [name for name, values in given.items() if values is not None]
        return dict(zip(names, sample if len(names) > 1 else [sample], strict=True))

    def cache_identity(self) -> list[Any]:
        masks = None if self._masks is None else self._masks.versions()
        return [self.files.versions(), self.labels, masks, *self._options_identity()]

    def probe(self, index: int) -> bytes:
        return b"%s:%d" % (os.fsencode(self.files.name(index)), self.files[index].size)

    def listed_parts(self) -> list[Part]:
        # A single `Part` covers all the images, since there may be millions.
        return [Part("the names, sizes or labels of the images", self._checksum, is_file=True)]

    def __repr__(self) -> str:
        return f"Images({len(self)} images{'' if self._masks is None else ', with masks'})"


def _is_one_path(files: Any) -> bool:
    return isinstance(files, (str, os.PathLike))


def _found(name: str, files: Any, storage: Storage) -> list[File]:
    """Find the files for the argument `name`. A list keeps its order, and may have any endings."""
    if _is_one_path(files):
        return image_files(files, storage, "Images")
    if is_table(files):
        raise TypeError(f"{name} is a {type(files).__name__}. Give its column of paths.")
    if isinstance(files, bytes) or not isinstance(files, Iterable):
        files = [files]
    if not isinstance(files, Set):
        files = as_list(files)
    for row, entry in enumerate(files):
        is_path = _is_one_path(entry) or (isinstance(entry, bytes) and b"\0" not in entry)
        if not is_path:
            held = isinstance(entry, (bytes, Mapping, np.ndarray)) or hasattr(entry, "getbands")
            raise TypeError(
                f"Row {row} of {name} is no path. Give the images themselves to a Loader as they "
                "are, with RandomCrop, or with ladle.EncodedImage in `prepare`."
                if held
                else f"Row {row} of {name} is {entry!r:.80}. Give a path, or leave that row out."
            )
    return storage.find(files, wanted=is_image, deep=True, hidden=HIDDEN, what="images", warn=False)


def _paired(images: list[File], masks: list[File]) -> list[File]:
    """Reorder `masks` to match `images` by name. If any name has no match, keep their order.

    Sorting alone would pair "1.jpg" with "10_mask.png", which comes before "1_mask.png".
    """
    wanted, by_core = _cores(images), dict(zip(_cores(masks), masks, strict=True))
    all_are = len(by_core) == len(masks) and by_core.keys() == set(wanted)
    return [by_core[core] for core in wanted] if all_are else masks


def _cores(files: list[File]) -> list[str]:
    """Return each path without its extension, and without the prefix and suffix that all share."""
    stems = [os.path.splitext(file.identity)[0] for file in files]
    start = len(os.path.commonprefix(stems))  # noqa: RUF071 (within a name too)
    end = len(os.path.commonprefix([stem[start:][::-1] for stem in stems]))  # noqa: RUF071
    return [stem[start : len(stem) - end] for stem in stems]
