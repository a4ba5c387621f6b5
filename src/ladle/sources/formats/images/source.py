"""Reads image files that are sorted into one folder for each class."""

import os
import zlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ladle._cache import Cache
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.sources.formats.file_reader import FileSource
from ladle.sources.formats.images.class_folders import class_names, listed, places, subfolders
from ladle.sources.formats.images.decoding import is_image as is_image
from ladle.sources.formats.images.framing import ExifTranspose, Size
from ladle.sources.formats.images.losses import reset_warnings
from ladle.sources.formats.images.reader import ImageReader, Options
from ladle.sources.formats.images.views import MAX_PIXELS
from ladle.sources.formats.storage import Storage
from ladle.sources.io import paths
from ladle.sources.io.files import File
from ladle.sources.io.paths import Path
from ladle.sources.parts import Part, combined
from ladle.sources.remote.urls import shown

# Image formats that are skipped with a warning. Other files are skipped silently.
_OTHER_ENDINGS = (
    *(".avif", ".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jpf", ".jpx", ".jxr", ".qoi"),
    *(".apng", ".mpo", ".jif", ".jfi", ".pjpeg", ".dib", ".pnm", ".pam", ".pfm", ".exr", ".hdr"),
    *(".tga", ".ico", ".pcx", ".psd", ".dds", ".sgi", ".svg", ".dcm", ".dicom", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
# Unlike in other readers, "_" does not hide a file, since cameras start some names with it.
HIDDEN = (".", "__MACOSX")


class ImageFolder(FileSource["ImageFolderReader"]):
    """A source of the images under a folder, in which each subfolder is a class.

    A sample is `(pixels, label)`, where the pixels have the shape `(height, width, channels)`.
    Needs the extra `images`.

    - `root`: a folder or a URL.
    - `classes`: the folder names in the order of their labels, such as the training set's
      `classes`. It must name every folder that has images, and may name others.
    - `resize`: the length to scale the shorter side to, or `(height, width)`.
    - `crop`: the size to cut from the centre after `resize`: one number, or `(height, width)`. A
      smaller image is enlarged.
    - `channels`: 1 for grey, 3 for RGB or 4 for RGBA, all as uint8. `"stored"` keeps each file's
      own channels, type and values, such as 16-bit depths or class numbers.
    - `decode`: False gives an `EncodedImage` in place of the pixels, for `augment` to decode.
    - `exif_transpose`: True turns each image upright by its EXIF orientation.
    - `max_pixels`: an image with more pixels, as stored or after scaling, is refused.
    - `storage_options`: options for fsspec, such as credentials.
    - `index_dir`: accepted as by every reader, but unused, because images need no index.
    - `local_cache`: a `Cache` with a path, which keeps remote files on a local disk.

    Attributes:

    - `classes`: the list that was given, or the sorted names of the subfolders that hold images. A
      label is an index into this list.
    """

    def __init__(
        self,
        root: Path,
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
        storage = Storage(storage_options, index_dir, local_cache)
        options = Options.checked(resize, crop, channels, decode, exif_transpose, max_pixels)
        super().__init__(ImageFolderReader(root, classes, options, storage))
        self.classes = self._reader.classes

    @property
    def labels(self) -> Ids:
        """The label of each sample, as a new array."""
        return self._reader.labels.copy()

    def path(self, index: int) -> str:
        """Return the path or URL of a sample's file.

        - `index`: the sample's id.
        """
        return self._reader.files[range(len(self))[index]].path


class ImageFolderReader(ImageReader):
    """The reader behind `ImageFolder`."""

    files: "_Listing"
    classes: list[str]

    def __init__(
        self, root: Path, classes: Sequence[str] | None, options: Options, storage: Storage
    ) -> None:
        if not isinstance(root, (str, os.PathLike)):
            raise TypeError(
                f"root is a {type(root).__name__}. Give the one folder that holds the classes."
            )
        self._options, given = options, None if classes is None else class_names(classes)
        files = image_files(root, storage, "ImageFolder")
        self.files = _Listing(root, files)
        found, self.labels = self.files.classes()
        self.classes = given or found
        # The label of each folder, if `classes` makes that differ from its place among them.
        self._relabelled: list[int] | None = None
        if given is None:
            self._warn_of_empty_folders()
        elif (labels := places(found, given, self.files.folder)) != list(range(len(found))):
            self._relabelled, self.labels = labels, np.array(labels, np.int64)[self.labels]
        self._topic = self.files.folder
        reset_warnings(self._topic)
        self._set_traits(remote=files[0].remote is not None)

    def __len__(self) -> int:
        return len(self.labels)

    def _warn_of_empty_folders(self) -> None:
        if self.classes == [""]:
            return
        held = set(self.classes)
        if empty := [name for name in self.files.subfolders() if name not in held]:
            warn(
                f"{self.files.folder} has no readable images in {listed(empty)}. Such a folder "
                "gets no label, so the labels after it may differ from those of another split. "
                "Pass classes=, such as the training set's classes, to fix each label."
            )

    def _columns(self) -> list[Any]:
        return [self.labels]

    def read(self, index: int) -> Any:
        return self._given(self._image(self.files[index])), int(self.labels[index])

    def named(self, sample: Any) -> dict[str, Any]:
        return dict(zip(("image", "label"), sample, strict=True))

    def cache_identity(self) -> list[Any]:
        parts = [self.files, *self._options_identity()]
        return parts if self._relabelled is None else [*parts, self._relabelled]

    def probe(self, index: int) -> bytes:
        return b"%s:%d" % (os.fsencode(self.files.name(index)), self.files[index].size)

    def listed_parts(self) -> list[Part]:
        # A single `Part` covers all the images, since there may be millions.
        checksum = self.files.checksum
        if self._relabelled is not None:
            checksum = combined([checksum, *self._relabelled])
        return [Part("the names, sizes or labels of the images", checksum, is_file=True)]

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images, {len(self.classes)} classes)"


def image_files(root: Path, storage: Storage, reader: str) -> list[File]:
    """Return the images under `root`. Warn about images with an unsupported extension."""
    files = storage.find(
        root,
        wanted=lambda name: is_image(name) or name.lower().endswith(_OTHER_ENDINGS),
        deep=True,
        hidden=HIDDEN,
        what="images",
        warn=False,  # numbers in the names of images do not imply an order
    )
    others = [file.path for file in files if file.path.lower().endswith(_OTHER_ENDINGS)]
    if not others:
        return files
    kinds = sorted({os.path.splitext(path)[1].lower() for path in others})
    problem = (
        f"{reader} does not read files that end in {listed(kinds)}, and leaves out "
        f"{len(others):,}, such as {others[0]}. Convert them to PNG or JPEG."
    )
    if len(others) == len(files):
        raise FileNotFoundError(f"No images were found that can be read. {problem}")
    warn(problem)
    return [file for file in files if not file.path.lower().endswith(_OTHER_ENDINGS)]


class _Listing:
    """The files under a folder, sorted by class, in arrays that worker processes can share."""

    def __init__(self, root: Path, files: list[File]) -> None:
        first = files[0]
        self._remote, self._cache = first.remote, first.cache
        if first.remote is None:
            folder = os.path.abspath(os.path.expanduser(os.fspath(root).removeprefix("file://")))
            self._key = self._folder = os.path.join(folder, "")
        else:
            self._key = first.remote.connect()[1].rstrip("/") + "/"
            self._folder = first.path.removesuffix(first.key[len(self._key) :])
        if not (first.key or first.path).startswith(self._key):
            given = shown(os.fspath(root))
            raise ValueError(f"{given} is not a folder. Give the folder that holds the classes.")
        # Sort by path components, so that classes stay together and the order is the same on every
        # system.
        slash = "/" if first.remote else os.sep
        named = sorted((file.path[len(self._folder) :].split(slash), file) for file in files)
        texts = [os.fsencode(f"{'/'.join(parts)}\0{file.stamp}") for parts, file in named]
        self._text = np.frombuffer(b"".join(texts), np.uint8)
        self._starts = np.cumsum([0, *map(len, texts)])
        self._sizes = np.array([file.size for _, file in named], np.int64)
        names = b"\0".join(text.partition(b"\0")[0] for text in texts)
        self.checksum = zlib.crc32(self._sizes.astype("<i8").tobytes(), zlib.crc32(names))

    def __getitem__(self, index: int) -> File:
        name, stamp = self._entry(index)
        size = int(self._sizes[index])
        return File(
            self._folder + name, size, stamp, self._remote, self._key + name, cache=self._cache
        )

    def name(self, index: int) -> str:
        return self._entry(index)[0]

    @property
    def folder(self) -> str:
        return self._folder

    def subfolders(self) -> list[str]:
        """List the folders directly under the root, with or without images."""
        return [name for name in subfolders(self._key, self._remote) if not name.startswith(HIDDEN)]

    def classes(self) -> tuple[list[str], Ids]:
        """Return the names of the subfolders that hold files, and each file's label."""
        numbers: dict[str, int] = {}
        labels = np.empty(len(self._sizes), np.int64)
        for index in range(len(labels)):
            folder, slash, _ = self.name(index).partition("/")
            labels[index] = numbers.setdefault(folder if slash else "", len(numbers))
        if "" in numbers and len(numbers) > 1:
            stray = self[int(np.argmax(labels == numbers[""]))].path
            raise ValueError(f"{stray} is in no class's folder. Move it into one, or away.")
        return list(numbers), labels

    def cache_key(self) -> list[Any]:
        return [self._folder.encode(), self._text, self._sizes]

    def _entry(self, index: int) -> list[str]:
        start, stop = self._starts[index : index + 2].tolist()
        return os.fsdecode(self._text[start:stop].tobytes()).split("\0")
