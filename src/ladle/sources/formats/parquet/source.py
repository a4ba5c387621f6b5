"""Reads Parquet files, a row group at a time."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle.sources.block_layout import WINDOW
from ladle.sources.formats.columnar.partitions import partitions
from ladle.sources.formats.columnar.reader import Arguments, ColumnarReader
from ladle.sources.formats.columnar.where import Condition, check_where
from ladle.sources.formats.file_reader import TableFiles
from ladle.sources.formats.parquet import columns as parquet_columns
from ladle.sources.formats.parquet import indexing, surveys
from ladle.sources.formats.parquet.footer import Footer, read_footers
from ladle.sources.formats.parquet.reading import metadata_of, opened, reading
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import name_list
from ladle.sources.io.files import File
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.schema.arrow_types import arrow
from ladle.sources.schema.column_type import ColumnType

ENDING = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)

_MARK_BYTES = 256


def _is_part(name: str) -> bool:
    # Hive gives its files no ending.
    return bool(ENDING.search(name)) or ("." not in name and any(map(str.isdigit, name)))


class Parquet(TableFiles["ParquetReader"]):
    """Reads Parquet files, a row group at a time. A sample and a batch are dicts of columns.

    A folder is read with its subfolders, and folders such as `year=2024` become columns. It needs
    the extra `tables`.

    - `paths`: a path, glob, folder or URL, or a list of them.
    - `columns`: the names of the columns to read, in this order. The default is all.
    - `where`: the rows to keep. Give a dict from a column's name to a value or a list of values,
      or a pyarrow expression. The source's length and ids then count only the kept rows.
    - `dtypes`: a dict from a column's name to a NumPy type, `str` or `object`, to cast it to.
    - `shuffle_window`: how many decoded bytes `shuffle=True` mixes at a time. Data that fits gets a
      true shuffle.
    - `storage_options`: options for fsspec, such as credentials for remote files.
    - `index_dir`: a folder or URL where indexes are looked for first, and stored.
    - `local_cache`: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        where: Any = None,
        dtypes: Mapping[str, Any] | None = None,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        arrow("parquet")
        check_where(where)
        wanted = name_list("columns", columns)
        files = storage.find(paths, wanted=_is_part, deep=True, what="Parquet files")
        folders = partitions(paths, files)
        given = Arguments(files, folders, wanted, dtypes, where, shuffle_window, storage)
        super().__init__(ParquetReader(given))


class ParquetReader(ColumnarReader):
    """The reader behind `Parquet`. Its blocks are the row groups."""

    index_kind, smaller_blocks = indexing.KIND, "Write smaller row groups."

    def __init__(self, given: Arguments) -> None:
        files, storage = given.files, given.storage
        indexes = storage.indexes(files, indexing.KIND, indexing.build, scans=False)
        footers = read_footers(files, indexes, set(given.columns) if given.columns else None)
        super().__init__(given, [own.names for own in footers], [own.rows for own in footers])
        self._file_checksums = [index.facts["checksum"] for index in indexes]
        self._tails = [footer.tail for footer in footers]
        self._spans = np.concatenate([footer.spans for footer in footers])
        remember = partial(storage.remembered, files, surveys.KIND)
        surveyor = parquet_columns.surveyor_of(footers, remember)
        found = parquet_columns.stored(self.stored_names, footers, self.asked, surveyor)

        def type_of(name: str) -> Any:
            # One file of each schema tells the types.
            distinct = {indexes[at].facts["schema"]: at for at in self.filled}.values()
            own = [files[at] for at in distinct], [indexes[at] for at in distinct]
            return parquet_columns.type_in(name, read_footers(*own, {name}))

        self.finish(found, partial(_weights, footers), type_of)
        for name, loss in surveyor.losses(self.rounding_casts(), self.loss_of).items():
            self.warn_of_loss(name, loss)

    def read_block(self, file: File, owner: int, block: int, names: list[str]) -> Any:
        rows = self.stored_rows[self.first_blocks[owner] + block]
        with (
            reading(file, *self.place_of(owner, block)),
            opened(file, self._tails[owner], block, names) as reader,
        ):
            table = reader.read_row_group(block, names, use_threads=False)
            if names and table.num_rows != rows:
                raise arrow().ArrowInvalid(f"it has {table.num_rows} rows instead of {rows}")
            if not self._are_fixed.issuperset(names):
                table.validate(full=True)
        return table

    def place_of(self, owner: int, block: int) -> tuple[int, str]:
        return int(self._spans[self.first_blocks[owner] + block, 0]), f"row group {block}"

    def within_bounds(self, owner: int, condition: Condition, keys: Any) -> Collection[int]:
        pa, footer = arrow(), arrow().BufferOutputStream()
        # The library is given the footer alone, so that it fetches nothing.
        metadata_of(self._files[owner].uncached(), self._tails[owner]).write_metadata_file(footer)
        parquet = arrow("dataset").ParquetFileFormat()
        fragment = parquet.make_fragment(footer.getvalue(), partition_expression=keys)
        stored = fragment.physical_schema
        schema = pa.schema(
            [*stored, *(own for own in condition.schema if own.name not in stored.names)]
        )
        return [group.id for group in fragment.subset(condition.expression, schema).row_groups]

    def stored_bytes(self) -> NDArray[np.int64]:
        return self._spans[:, 2].take(self.numbers)

    def _mark(self, number: int) -> bytes:
        offset, length, _ = self._spans[self.numbers[number]].tolist()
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
