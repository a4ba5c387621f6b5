"""Finds the files of an `Audio` source, and the classes of its folders."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._warnings import warn
from ladle.sources.formats.audio.decoding import EXTENSIONS
from ladle.sources.formats.images.class_folders import listed, places
from ladle.sources.formats.images.source import HIDDEN, _Listing
from ladle.sources.formats.media.labels import as_list, is_table
from ladle.sources.formats.storage import Storage
from ladle.sources.io.files import File

_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS)
# Audio formats that are skipped in a folder, with a warning. Other files are skipped silently.
_OTHER_ENDINGS = (
    *(".m4a", ".aac", ".mp4", ".wma", ".webm", ".mka", ".amr", ".ac3", ".mp2", ".ape", ".wv"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".w64", ".spx", ".gsm"),
)


def is_audio(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def audio_files(paths: Any, storage: Storage, *, warns_of_order: bool) -> list[File]:
    """Return the files that `paths` name. Warn about audio files with an unsupported extension."""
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
    if is_table(paths):
        raise TypeError(f"files is a {type(paths).__name__}. Give its column of paths.")
    if isinstance(paths, (str, os.PathLike, Set)):
        return paths
    if isinstance(paths, bytes) or not isinstance(paths, Iterable):
        paths = [paths]
    entries = as_list(paths)
    for row, entry in enumerate(entries):
        if isinstance(entry, Mapping) or (isinstance(entry, bytes) and b"\0" in entry):
            raise TypeError(
                f"Row {row} of files is no path. To decode the bytes of a file, give them to "
                "ladle.EncodedAudio in `prepare`."
            )
    return entries


def is_folder(paths: Any, first: File) -> bool:
    """Tell whether `paths` is a single folder. `first` is the first file found there."""
    if not isinstance(paths, (str, os.PathLike)):
        return False
    text = os.fsdecode(paths).removeprefix("file://")
    if first.remote is None:
        return os.path.isdir(os.path.expanduser(text))
    # A pattern with braces expands to several URLs, so it never equals the first file's own URL.
    folder = first.remote.connections().key(first.remote.url).rstrip("/") + "/"
    return first.remote.url == text and first.key.startswith(folder)


def by_class_folder(
    root: Any, files: list[File], classes: list[str] | None
) -> tuple[list[File], list[str], NDArray[Any]]:
    """Return a folder's files sorted by class, the class names and the labels, as `ImageFolder`."""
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
