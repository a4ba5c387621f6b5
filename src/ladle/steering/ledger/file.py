"""Reads and writes a ledger's file: a NumPy .npz archive, with checksums and no pickle."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle._files import replacing
from ladle.steering.ledger.kernel import ENTRY
from ladle.steering.ledger.table import UNSHARED, LedgerTable

VERSION = 1
_COLUMNS = ("last", "smoothed", "seen", "step")


def write(table: LedgerTable, path: Path) -> None:
    arrays: dict[str, Any] = {"ladle_ledger": np.int64(VERSION), "smoothing": table.smoothing}
    arrays |= {name: table.entries[name] for name in _COLUMNS}
    if table.outcomes is not None:
        arrays["outcomes"] = table.outcomes & ~np.uint8(UNSHARED)
    if table.predictions is not None:
        arrays["predictions"] = table.predictions
    if table.frozen is not None:
        arrays["frozen_epoch"], arrays["frozen"] = table.frozen
    # A zip's own directory has no checksum, and damage there can hide an array.
    arrays["contents"] = np.array(list(arrays))
    with replacing(path) as file:
        np.savez(file, **arrays)


def read(path: Path) -> LedgerTable:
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
                return _table(archive)
        except (
            *(ValueError, TypeError, KeyError, EOFError),
            *(OSError, RuntimeError, zipfile.BadZipFile),
        ) as error:
            raise FormatError(
                f"{path} is damaged, or is not a ledger: {error}. Load a file that Ledger.save "
                "wrote.",
                str(path),
            ) from error


def _table(archive: Any) -> LedgerTable:
    table = LedgerTable(len(archive["seen"]), float(archive["smoothing"]))

    def column(name: str, dtype: Any) -> Any:
        array = archive[name]
        fits = dtype is None or (array.dtype == dtype and array.ndim == 1)
        if not fits or len(array) != len(table.entries):
            raise ValueError(f"its {name!r} is {array.dtype} of shape {array.shape}")
        return array

    if missing := set(archive["contents"].tolist()) - set(archive):
        raise ValueError(f"it lacks {sorted(missing)}")
    for name in _COLUMNS:
        table.entries[name] = column(name, ENTRY[name])
    if "predictions" in archive:
        table.predictions = column("predictions", None)
    if "outcomes" in archive:
        table.outcomes = column("outcomes", np.uint8)
    if "frozen" in archive:
        table.frozen = int(archive["frozen_epoch"]), column("frozen", np.float32)
        table.frozen[1].flags.writeable = False
    table.mark_shared()
    return table
