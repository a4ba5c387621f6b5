"""Finds the files of an `Audio` source, and gives each its label."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._casts import exact_array
from ladle._warnings import warn
from ladle.sources.formats.audio.decoding import EXTENSIONS
from ladle.sources.formats.images.class_folders import listed, places
from ladle.sources.formats.images.source import HIDDEN, _Listing
from ladle.sources.formats.storage import Storage
from ladle.sources.io.files import File
from ladle.sources.io.indexes.names import outer_url

_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS)
# Audio that is not read from a folder. To leave it out is worth a warning, unlike a transcript.
_OTHER_ENDINGS = (
    *(".m4a", ".aac", ".mp4", ".wma", ".webm", ".mka", ".amr", ".ac3", ".mp2", ".ape", ".wv"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".w64", ".spx", ".gsm"),
)


def is_audio(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def audio_files(paths: Any, storage: Storage, *, warns_of_order: bool) -> list[File]:
    """Return the files that `paths` name, and warn of audio that is left out by its ending."""
    others: list[str] = []

    def wanted(name: str) -> bool:
        if name.lower().endswith(_OTHER_ENDINGS):
            others.append(name)
        return is_audio(name)

    def problem() -> str:
        kinds = sorted({os.path.splitext(name)[1].lower() for name in others})
        return (
            f"Audio leaves out the {len(others):,} files that end in {listed(kinds)}, such as "
            f"{min(others)}. Convert them to FLAC."
        )

    choice = {"deep": True, "hidden": HIDDEN, "what": "audio files", "warn": warns_of_order}
    try:
        files = storage.find(_entries(paths), wanted=wanted, **choice)
    except FileNotFoundError as error:
        if others:
            raise FileNotFoundError(f"{error} {problem()}") from None
        raise
    if others:
        warn(problem())
    return files


def _entries(paths: Any) -> Any:
    if _is_table(paths):
        raise TypeError(f"files is a {type(paths).__name__}. Give its column of paths.")
    if isinstance(paths, (str, os.PathLike, Set)):
        return paths
    if isinstance(paths, bytes) or not isinstance(paths, Iterable):
        paths = [paths]
    entries = _as_list(paths)
    for row, entry in enumerate(entries):
        if isinstance(entry, Mapping) or (isinstance(entry, bytes) and b"\0" in entry):
            raise TypeError(
                f"Row {row} of files is no path. To decode the bytes of a file, give them to "
                "ladle.EncodedAudio in `prepare`."
            )
    return entries


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or any(
        hasattr(type(value), name) for name in ("columns", "column_names")
    )


def _as_list(column: Any) -> list[Any]:
    for method in ("to_pylist", "to_list"):
        if hasattr(column, method):
            return list(getattr(column, method)())
    return list(column)


def is_folder(paths: Any, first: File) -> bool:
    """Tell whether `paths`, whose first file is given, is one folder."""
    if not isinstance(paths, (str, os.PathLike)):
        return False
    text = os.fsdecode(paths).removeprefix("file://")
    if first.remote is None:
        return os.path.isdir(os.path.expanduser(text))
    # Braces stand for several URLs, and a file knows only its own.
    folder = first.remote.connections().key(first.remote.url).rstrip("/") + "/"
    return first.remote.url == text and first.key.startswith(folder)


def by_class_folder(
    root: Any, files: list[File], classes: list[str] | None
) -> tuple[list[File], list[str], NDArray[Any]]:
    """Return a folder's files by class, its classes, and the labels, as `ImageFolder` would."""
    listing = _Listing(root, files)
    found, labels = listing.classes()
    if classes is not None:
        labels = np.array(places(found, classes, listing.folder), np.int64)[labels]
    elif found != [""] and (empty := sorted(set(listing.subfolders()).difference(found))):
        warn(
            f"{listing.folder} has no audio files in {listed(empty)}. Such a folder gets no "
            "label, so the labels after it may differ from those of another split. Pass "
            "classes=, such as the training set's classes, to fix each label."
        )
    return [listing[index] for index in range(len(files))], classes or found, labels


def label_array(labels: Any, count: int, classes: list[str] | None) -> NDArray[Any]:
    """Return a user's labels as a new array with a row for each file: of numbers, or of objects."""
    if isinstance(labels, (str, bytes, Set)) or _is_table(labels) or not _has_rows(labels):
        raise TypeError(
            f"labels is a {type(labels).__name__}. Give a list, an array or a table's column, "
            "with one label for each file. For several columns, load the tuple (audio, table)."
        )
    array = _as_array(backends.to_numpy(labels) if backends.is_tensor(labels) else labels)
    if len(array) != count:
        raise ValueError(f"There are {count:,} files and {len(array):,} labels. Give one for each.")
    if array.ndim == 1 and array.dtype.kind in "fO":
        values = enumerate(array.tolist())
        if (row := next((row for row, label in values if _is_missing(label)), None)) is not None:
            raise ValueError(f"Row {row} of labels is missing. Fill it, or leave that file out.")
    return array if classes is None else _numbered(array, classes)


def _has_rows(labels: Any) -> bool:
    return isinstance(labels, Iterable) and getattr(labels, "shape", None) != ()


def _is_missing(label: Any) -> bool:
    is_nan = isinstance(label, float) and label != label
    return label is None or is_nan or type(label).__name__ == "NAType"


def _as_array(labels: Any) -> NDArray[Any]:
    labels = labels if hasattr(labels, "__array__") else list(labels)
    # NumPy would make each text as long as the longest.
    if not (isinstance(labels, list) and any(isinstance(one, (str, bytes)) for one in labels)):
        with suppress(ValueError, TypeError):
            if (array := exact_array(labels)).dtype.kind in "biufc":
                return array.copy()
    values = labels.tolist() if isinstance(labels, np.ndarray) else _as_list(labels)
    return np.fromiter(values, object, len(values))


def _numbered(labels: NDArray[Any], classes: list[str]) -> NDArray[Any]:
    """Return each label's place in `classes`. A whole number is such a place already."""
    is_numbered = labels.dtype.kind in "iu"
    known: dict[Any, int] = {
        place if is_numbered else name: place for place, name in enumerate(classes)
    }
    values = labels.tolist()
    for row, label in enumerate(values):
        if not isinstance(label, (str, int)) or label not in known:
            raise ValueError(
                f"Row {row} of labels is {label!r:.80}, which is none of the classes "
                f"{listed(classes)}. Give a class's name or its place in the list."
            )
    return np.array([known[label] for label in values], np.int64)


def label_checksum(labels: NDArray[Any] | None) -> int:
    """Identify labels that are numbers or text. States rely on the value."""
    if labels is None:
        return 0
    if not labels.dtype.hasobject:
        return zlib.crc32(labels.real.astype("<f8").tobytes())
    texts = (label if isinstance(label, str) else "" for label in labels.flat)
    return zlib.crc32("\0".join(texts).encode(errors="surrogatepass"))


class FileList:
    """Millions of files in a few arrays, which worker processes share instead of copying.

    Attributes:
        checksum: of their sizes, and their names less the folder that they share. It is in states.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.remotes = list(dict.fromkeys(file.remote for file in files))
        numbers = {remote: number for number, remote in enumerate(self.remotes)}
        self._cache = next((file.cache for file in files if file.cache), None)
        texts = [
            os.fsencode(f"{file.path}\0{file.stamp}\0{file.key}\0{file.key_digest}")
            if file.remote
            else os.fsencode(f"{file.path}\0{file.stamp}\0\0")
            for file in files
        ]
        self._text = np.frombuffer(b"".join(texts), np.uint8)
        self._starts = np.cumsum([0, *map(len, texts)])
        self._numbers = np.array([(file.size, numbers[file.remote]) for file in files], np.int64)
        names = [file.identity.replace(os.sep, "/") for file in files]
        self._shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (URLs too)
        joined = os.fsencode("\0".join(name[self._shared :] for name in names))
        self.checksum = zlib.crc32(self._numbers[:, 0].astype("<i8").tobytes(), zlib.crc32(joined))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> File:
        start, stop = self._starts[index : index + 2].tolist()
        path, stamp, key, key_digest = os.fsdecode(self._text[start:stop].tobytes()).split("\0")
        size, number = self._numbers[index].tolist()
        if (remote := self.remotes[number]) is None:
            return File(path, size, stamp)
        return File(path, size, stamp, remote, key, key_digest=key_digest, cache=self._cache)

    def name(self, index: int) -> str:
        """Return a file's path within the folder that all share."""
        return self[index].identity.replace(os.sep, "/")[self._shared :]

    def versions(self) -> bytes:
        """Return what stands for the files in the name of a disk cache."""
        files = map(self.__getitem__, range(len(self)))
        texts = (f"{file.identity}\0{outer_url(file)}\0{file.size}\0{file.stamp}" for file in files)
        return os.fsencode("\0".join(texts))
