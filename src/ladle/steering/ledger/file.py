"""A ledger on disk: a NumPy .npz archive, which has a checksum for each array and no pickle."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle._files import replacing
from ladle.steering.ledger.kernel import ENTRY
from ladle.steering.ledger.table import UNSHARED, Book

VERSION = 1
_COLUMNS = ("last", "smoothed", "seen", "step")


def write(book: Book, path: Path) -> None:
    arrays: dict[str, Any] = {"ladle_ledger": np.int64(VERSION), "smoothing": book.smoothing}
    arrays |= {name: book.entries[name] for name in _COLUMNS}
    if book.outcomes is not None:
        arrays["outcomes"] = book.outcomes & ~np.uint8(UNSHARED)
    if book.predictions is not None:
        arrays["predictions"] = book.predictions
    if book.frozen is not None:
        arrays["frozen_epoch"], arrays["frozen"] = book.frozen
    # A zip's own directory has no checksum, and damage there can hide an array.
    arrays["contents"] = np.array(list(arrays))
    with replacing(path) as file:
        np.savez(file, **arrays)


def read(path: Path) -> Book:
    with path.open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole .npz archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                if (version := int(archive["ladle_ledger"])) != VERSION:
                    raise FormatError(
                        f"{path} is a ledger of format {version}, and this release reads format "
                        f"{VERSION}. Upgrade Ladle.",
                        str(path),
                    )
                return _book(archive)
        except (
            *(ValueError, TypeError, KeyError, EOFError),
            *(OSError, RuntimeError, zipfile.BadZipFile),
        ) as error:
            raise FormatError(
                f"{path} is damaged, or is not a ledger: {error}. Load a file that Ledger.save "
                "wrote.",
                str(path),
            ) from error


def _book(archive: Any) -> Book:
    book = Book(len(archive["seen"]), float(archive["smoothing"]))

    def column(name: str, dtype: Any) -> Any:
        array = archive[name]
        fits = dtype is None or (array.dtype == dtype and array.ndim == 1)
        if not fits or len(array) != len(book.entries):
            raise ValueError(f"its {name!r} is {array.dtype} of shape {array.shape}")
        return array

    if missing := set(archive["contents"].tolist()) - set(archive):
        raise ValueError(f"it lacks {sorted(missing)}")
    for name in _COLUMNS:
        book.entries[name] = column(name, ENTRY[name])
    if "predictions" in archive:
        book.predictions = column("predictions", None)
    if "outcomes" in archive:
        book.outcomes = column("outcomes", np.uint8)
    if "frozen" in archive:
        book.frozen = int(archive["frozen_epoch"]), column("frozen", np.float32)
        book.frozen[1].flags.writeable = False
    book.mark_shared()
    return book
