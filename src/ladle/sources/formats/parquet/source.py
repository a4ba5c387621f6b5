"""Reads Parquet files, a row group at a time."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle._warnings import warn
from ladle.sources.block_layout import WINDOW, blocks_of
from ladle.sources.formats.file_reader import FileSource
from ladle.sources.formats.parquet import columns as parquet_columns
from ladle.sources.formats.parquet import indexing, surveys
from ladle.sources.formats.parquet.footer import Footer, read_footers
from ladle.sources.formats.parquet.reading import opened, reading
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import (
    Tabular,
    asked_dtypes,
    check_blocks_fit,
    chosen_columns,
    name_list,
)
from ladle.sources.io.files import File
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.schema.arrow_types import arrow
from ladle.sources.schema.column_type import ColumnType, to_numpy, to_ragged
from ladle.sources.schema.forms import Fields, Forms
from ladle.sources.schema.ragged import Ragged

ENDING = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_MARK_BYTES = 256
_UNFIT = (ValueError, NotImplementedError, OverflowError)


def _is_part(name: str) -> bool:
    # Hive gives its files no ending.
    return bool(ENDING.search(name)) or ("." not in name and any(map(str.isdigit, name)))


class Parquet(FileSource["ParquetReader"]):
    """The rows of Parquet files, as dicts of columns.

    Args:
        paths: a path, glob, folder or URL, or a list of them.
        columns: the names of those to read. By default all.
        dtypes: a NumPy type, `str` or `object` for any column, in place of its own.
        shuffle_window: the decoded bytes within which `shuffle=True` mixes rows.
        storage_options: for fsspec.
        index_dir: a folder or URL in which indexes are looked for first, and kept.
        local_cache: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(ParquetReader(paths, columns, dtypes, shuffle_window, storage))


class ParquetReader(Tabular):
    """The reader behind `Parquet`. It decodes row groups for the `WindowCache`."""

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None,
        dtypes: Mapping[str, Any] | None,
        shuffle_window: int | str,
        storage: Storage,
    ) -> None:
        arrow("parquet")
        wanted = name_list("columns", columns)
        files = storage.find(paths, wanted=_is_part, deep=True, what="Parquet files")
        indexes = storage.indexes(files, indexing.KIND, indexing.build, scans=False)
        footers = read_footers(files, indexes, set(wanted) if wanted else None)
        self._file_checksums = [index.facts["checksum"] for index in indexes]
        self._tails = [footer.tail for footer in footers]
        remember = partial(storage.remembered, files, surveys.KIND)
        surveyor = parquet_columns.surveyor_of(footers, remember)
        # A file without rows has no say in the columns.
        filled = [footer for footer in footers if footer.rows.any()] or footers
        stored = {name for footer in filled for name in footer.names}
        texts = {k: v for k, v in _partitions(paths, files).items() if k not in stored}
        names = [[*footer.names, *texts] for footer in filled]
        if wanted is None:
            names = [[name for name in own if not _PANDAS_INDEX.fullmatch(name)] for own in names]
        chosen = chosen_columns(wanted, [footer.file for footer in filled], names)
        asked = asked_dtypes(dtypes, chosen)
        found = parquet_columns.stored(
            [n for n in chosen if n not in texts], footers, asked, surveyor
        )
        self._keys: dict[str, Any] = {}
        for name in chosen:
            if name in texts:
                self._keys[name], found[name] = parquet_columns.of_folders(
                    name, texts[name], asked.get(name)
                )
        self._columns = {name: found[name] for name in chosen}
        # To ask for a type of number is to know that decimals will not stay decimals.
        self._warned = {
            name for name, column_type in asked.items() if column_type.dtype.kind == "f"
        }
        counts = [len(footer.rows) for footer in footers]
        owners = np.repeat(np.arange(len(files)), counts)
        self._groups = np.concatenate([np.arange(count) for count in counts])
        self._spans = np.concatenate([footer.spans for footer in footers])
        rows = np.concatenate([footer.rows for footer in footers])
        weighed = {name: column.weighed for name, column in self._columns.items()}
        nbytes = _weights(footers, weighed)
        column_types = {name: column.column_type for name, column in self._columns.items()}
        blocks = blocks_of(rows, nbytes, shuffle_window)
        check_blocks_fit(blocks, files, owners, "Write smaller row groups.")
        super().__init__(files, column_types, blocks, owners)
        self._try_casts(surveyor)

    def _try_casts(self, surveyor: surveys.Surveyor) -> None:
        """Warn of rounding now, since a warning in a worker process would not reach the loop."""
        casts = {
            name: f"{own.unit} {own.column_type.dtype} {own.column_type.shape}"
            for name, own in self._columns.items()
            if own.may_round and name not in self._warned
        }

        def loss_of(name: str, array: Any) -> str:
            losses: list[str] = []
            # A value that does not fit fails its own row group, when that is read.
            with suppress(*_UNFIT):
                self._converted(name, array, losses.append)
            return next(iter(losses), "")

        for name, loss in surveyor.losses(casts, loss_of).items():
            self._warn_of_loss(name, loss)

    def decode(self, number: int) -> Sequence[NDArray[Any] | Ragged]:
        owner, group = int(self.owners[number]), int(self._groups[number])
        file, offset = self._files[owner], int(self._spans[number, 0])
        rows = int(self.blocks.starts[number + 1] - self.blocks.starts[number])
        stored = [name for name in self.column_types if name not in self._keys]
        with (
            reading(file, offset, f"row group {group}"),
            opened(file, self._tails[owner], group, stored) as reader,
        ):
            table = reader.read_row_group(group, stored, use_threads=False)
            if stored and table.num_rows != rows:
                raise arrow().ArrowInvalid(f"it has {table.num_rows} rows instead of {rows}")
            if not all(column_type.is_fixed for column_type in self.column_types.values()):
                table.validate(full=True)
        columns = []
        for name, column_type in self.column_types.items():
            keys = self._keys.get(name)
            try:
                array = table[name] if keys is None else arrow().repeat(keys[owner], rows)
                columns.append(self._converted(name, array, partial(self._warn_of_loss, name)))
            except _UNFIT as error:
                raise file.damage(
                    offset,
                    f"column {name!r} of row group {group} does not fit {column_type.dtype}: "
                    f"{error}. Give it another type in `dtypes`, such as object, or leave it out "
                    "of `columns`.",
                ) from None
        return columns

    def _warn_of_loss(self, name: str, loss: str) -> None:
        if name not in self._warned:
            warn(
                f"Column {name!r} is not read exactly: {loss}. To keep every digit, give it "
                "another type in `dtypes`, such as 'int64' or str."
            )
            self._warned.add(name)

    def _converted(
        self, name: str, array: Any, lose: Callable[[str], None]
    ) -> NDArray[Any] | Ragged:
        column = self._columns[name]
        if column.unit is not None:
            array = array.cast(column.unit)
        if column.column_type.shape == "ragged":
            return to_ragged(array, column.column_type.dtype, lose)
        return to_numpy(array, column.column_type, lose)

    def stored_bytes(self) -> NDArray[np.int64]:
        return self._spans[:, 2]

    def forms(self) -> Forms:
        return Fields({name: column.form for name, column in self._columns.items()})

    def cache_identity(self) -> list[Any]:
        # A cache that holds these columns as they were once misread must not be found.
        mended = [name for name, column in self._columns.items() if column.renames_cache]
        return [*super().cache_identity(), *mended]

    def _mark(self, number: int) -> bytes:
        offset, length, _ = self._spans[number].tolist()
        file = self._files[self.owners[number]]
        return b"%d:%s" % (length, file.read(offset, min(length, _MARK_BYTES)))


def _weights(footers: list[Footer], column_types: dict[str, ColumnType]) -> NDArray[np.int64]:
    """Estimate the decoded bytes of each row group. They decide ids, in every release."""
    row_bytes = sum(column_type.nbytes for column_type in column_types.values())
    varying = {name: own.dtype.itemsize for name, own in column_types.items() if not own.is_fixed}
    weights = []
    for footer in footers:
        nbytes = footer.rows * row_bytes
        sizes: dict[str, NDArray[np.int64]] = {}
        for path, own in footer.sizes.items() if varying else ():
            if (name := path[0]) in varying:
                sizes[name] = sizes[name] + own if name in sizes else own
        for name, own in sizes.items():
            nbytes += np.maximum(own[1], own[0] * varying[name])
        weights.append(nbytes)
    return np.concatenate(weights)


def _partitions(paths: Paths, files: list[File]) -> dict[str, list[str | None]]:
    """Return each file's text for the columns that folders such as `year=2024` stand for.

    Folders that `paths` spells out lie above the table, and do not count.
    """
    given = paths if isinstance(paths, (list, tuple, set)) else [paths]
    texts = [os.fsdecode(path) for path in given if isinstance(path, (str, os.PathLike))]
    above = {part for text in texts for part in re.split(r"[/\\]", os.path.abspath(text))}
    found: list[dict[str, str]] = []
    for file in files if texts else ():
        folders = [part for part in re.split(r"[/\\]", file.path)[:-1] if part not in above]
        pairs = (part.split("=", 1) for part in folders if "=" in part)
        found.append({unquote(name): unquote(value) for name, value in pairs})
    columns = {}
    for name in dict.fromkeys(name for keys in found for name in keys):
        values = [keys.get(name) for keys in found]
        columns[name] = [
            None if value == "__HIVE_DEFAULT_PARTITION__" else value for value in values
        ]
    return columns
