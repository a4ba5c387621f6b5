"""The source that reads Arrow IPC files."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_layout import WINDOW
from ladle.sources.block_store import BlockRead, BlockStore
from ladle.sources.formats.arrow import indexing, statistics
from ladle.sources.formats.arrow.columns import Columns, Schema, schemas_of
from ladle.sources.formats.arrow.folders import arrow_files
from ladle.sources.formats.arrow.mapped import MappedColumn, MappedRows
from ladle.sources.formats.arrow.stored import StoredFile
from ladle.sources.formats.columnar.partitions import partitions
from ladle.sources.formats.columnar.reader import Arguments, ColumnarReader
from ladle.sources.formats.columnar.where import Condition, all_of, check_where
from ladle.sources.formats.file_reader import TableFiles
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import name_list
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.parts import combined
from ladle.sources.schema.arrow_types import arrow
from ladle.sources.schema.casts import cast
from ladle.sources.schema.column_type import TEXT, ColumnType
from ladle.sources.schema.ragged import Ragged
from ladle.sources.upcoming import Reply, Upcoming

# A mapped gather makes one copy per column, and a block gather one in all. This decides ids.
_MOST_MAPPED_COLUMNS = 16
# Casts that may round are tried on this many bytes of blocks.
_TRIED_BYTES = 2**26


class Arrow(TableFiles["ArrowReader"]):
    """Reads Arrow IPC files, Feather files, and the folders that Hugging Face's `datasets` writes.

    A sample and a batch are dicts of columns, with the same values as `Parquet` gives. The first
    use reads each file once, and stores an index. It needs the extra `tables`.

    - `paths`: a path, glob, folder or URL, or a list of them. A folder from `save_to_disk` gives
      the files that its state.json lists, in that order.
    - `columns`: the names of the columns to read, in this order. The default is all.
    - `where`: the rows to keep. Give a dict from a column's name to a value or a list of values,
      or a pyarrow expression. The source's length and ids then count only the kept rows.
    - `dtypes`: a dict from a column's name to a NumPy type, `str` or `object`, to cast it to.
    - `shuffle_window`: how many decoded bytes `shuffle=True` mixes at a time. Files that can be
      memory-mapped get a true shuffle instead.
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
        check_where(where)
        wanted, files = name_list("columns", columns), arrow_files(paths, storage)
        folders = partitions(paths, files)
        given = Arguments(files, folders, wanted, dtypes, where, shuffle_window, storage)
        super().__init__(ArrowReader(given))


class ArrowReader(ColumnarReader):
    """The reader behind `Arrow`. Its blocks are runs of record batches.

    If the data is larger than the shuffle window and can be mapped, it is gathered from memory
    maps instead of decoded blocks.
    """

    index_kind, smaller_blocks = indexing.KIND, "Write smaller record batches."

    def __init__(self, given: Arguments) -> None:
        arrow("ipc")
        files = given.files
        found = given.storage.indexes(files, indexing.KIND, indexing.build)
        schemas = schemas_of(files, found)
        self._stored = list(map(StoredFile, schemas, found))
        super().__init__(given, [own.names for own in schemas], [own.rows for own in self._stored])
        self._file_checksums = [combined([*own.rows, *own.marks]) for own in self._stored]
        columns = Columns([schemas[at] for at in self.filled], [found[at] for at in self.filled])
        settled = {name: columns.settled(name, self.asked) for name in self.stored_names}
        self._opening = list(zip(schemas, found, strict=True))
        self.finish(settled, self._weights, columns.type_of)
        self._mapped = self._mapped_columns(columns)
        self._opening = []
        if self._mapped is not None:
            self._use_maps()
        self._try_casts()
        if cut := [file for file, own in zip(files, found, strict=True) if not own.facts["ended"]]:
            warn(
                f"{cut[0].path} lacks the mark that ends an Arrow stream, so its writer may not "
                "have finished. Its rows so far are read. If any are missing, write it again."
            )

    def _weights(self, column_types: dict[str, ColumnType]) -> Ids:
        """Estimate the decoded bytes of each block. They decide ids, in every release."""
        nbytes = self.stored_rows * sum(own.nbytes for own in column_types.values())
        varying = [name for name in self.stored_names if not column_types[name].is_fixed]
        for owner in self.filled:
            schema, index = self._opening[owner]
            sizes = index.arrays["sizes"][:, [schema.fields[name] for name in varying]]
            nbytes[slice(*self.first_blocks[owner : owner + 2])] += sizes.sum(1)
        return nbytes

    def _try_casts(self) -> None:
        names = [name for name in self.rounding_casts() if name in self.stored_names]
        count = int(np.cumsum(self.blocks.nbytes).searchsorted(_TRIED_BYTES)) + 1
        for number in range(min(count, len(self.numbers))) if names else ():
            owner, block = self.in_file(number)
            # A damaged block is reported when its rows are asked for.
            with suppress(FormatError):
                table = self.read_block(self._files[owner].uncached(), owner, block, names)
                for name in names:
                    if loss := self.loss_of(name, table[name]):
                        self.warn_of_loss(name, loss)

    def read_block(self, file: File, owner: int, block: int, names: list[str]) -> Any:
        return self._stored[owner].read(file, block, names)

    def decode(self, number: int) -> Sequence[NDArray[Any] | Ragged]:
        # Copy ragged rows, or the cache would keep the map or the whole block alive.
        return [own.copy() if isinstance(own, Ragged) else own for own in super().decode(number)]

    def place_of(self, owner: int, block: int) -> tuple[int, str]:
        return int(self._stored[owner].spans[block, 0]), self._stored[owner].name_of(block)

    def within_bounds(self, owner: int, condition: Condition, keys: Any) -> Collection[int]:
        schema, index = self._opening[owner]
        fields = [
            (own, schema.fields[own.name]) for own in condition.schema if own.name in schema.fields
        ]
        guarantees = [
            all_of(
                [
                    keys,
                    *(
                        statistics.guarantee(own, schema.types[at], bounds[at])
                        for own, at in fields
                    ),
                ]
            )
            for bounds in index.facts["bounds"]
        ]
        return condition.may_hold(guarantees)

    def damaged_blocks(self) -> dict[int, FormatError]:
        found = {
            int(first) + block: error
            for file, own, first in zip(self._files, self._stored, self.first_blocks, strict=False)
            for block, error in own.damage(file, self.stored_names)
        }
        return found | super().damaged_blocks()

    def stored_bytes(self) -> Ids:
        places = map(self.in_file, range(len(self.numbers)))
        ranges = (self._stored[owner].ranges(block, self.stored_names) for owner, block in places)
        sizes = np.array([sum(stop - start for start, stop in own) for own in ranges], np.int64)
        return sizes if self._mapped is None else sizes.sum(keepdims=True)

    def _mark(self, number: int) -> bytes:
        owner, block = self.in_file(number)
        return b"%d" % self._stored[owner].marks[block]

    def _mapped_columns(self, columns: Columns) -> dict[str, MappedColumn] | None:
        """Return how to gather each stored column from memory maps, or None to decode blocks."""
        names, is_remote = self.stored_names, any(file.remote for file in self._files)
        if is_remote or self.blocks.windows <= 1 or len(names) > _MOST_MAPPED_COLUMNS:
            return None
        mapped = {}
        for name in names:
            places = [_places(name, *own) for own in self._opening]
            (kind, *others), column_type = columns.types(name), self.column_types[name]
            if others or any(own is None for own in places):
                return None
            column = mapped[name] = MappedColumn.of(kind, np.concatenate(places))  # type: ignore[arg-type]
            is_ragged = column_type.shape == "ragged"
            if column.is_nested and not (
                column_type.is_fixed or (is_ragged and column.offset_type)
            ):
                return None
        return mapped

    def _use_maps(self) -> None:
        self.traits = self.traits._replace(blocks=None, lookahead=0)
        self._batches = Stretches(np.concatenate([own.batches[:, 2] for own in self._stored]))
        counts = [len(own.batches) for own in self._stored]
        self._batch_owners = np.repeat(np.arange(len(counts)), counts)
        self._kept = (
            self.stored_ids(np.arange(len(self))) if len(self) < self._batches.total else None
        )
        damaged = list(self.damaged_blocks())
        self._is_damaged = np.isin(self.numbers, damaged) if damaged else None

    def _gather(self, ids: Ids) -> dict[str, Any]:
        if self._mapped is None:
            return super()._gather(ids)
        if self._is_damaged is not None:
            numbers = self._window_cache.runs.find(ids)
            for number in numbers[self._is_damaged[numbers]][:1].tolist():
                self.decode(number)  # raises the block's error
        stored = ids if self._kept is None else self._kept.take(ids)
        rows, batch = MappedRows(self._files, self._batch_owners, self._batches, stored), {}
        for name in self.column_types:
            try:
                batch[name] = self._taken(name, rows, ids)
            except self.UNFIT as error:
                if len(ids) > 1:
                    for at in range(len(ids)):  # Find the row at fault, to name its batch.
                        self._gather(ids[at : at + 1])
                raise self.unfit(
                    name, self._window_cache.runs.locate(int(ids[0]))[0], error
                ) from None
        for name in self._objects:
            batch[name] = batch[name].tolist()
        for name in () if self.keeps_offsets else self._ragged:
            batch[name] = batch[name].objects()
        return batch

    def _taken(self, name: str, rows: MappedRows, ids: Ids) -> Any:
        """Return one column from the maps, in new memory or as a `Ragged`."""
        column, wanted = (self._mapped or {}).get(name), self.column_types[name]
        if column is not None and column.dtype is not None and not column.has_gaps:
            if column.dtype == wanted.dtype:
                return rows.numbers(column, wanted)
            if column.is_nested:
                lose = partial(self.warn_of_loss, name)
                return _recast(rows.numbers(column, wanted), wanted.dtype, lose)
        if column is None:
            array = self.keys[name].take(self.owners[self._window_cache.runs.find(ids)])
        else:
            array = rows.array(column)
            if column.offset_type and wanted == TEXT:
                return array.to_numpy(zero_copy_only=False)
        # Arrow's own memory is read-only.
        return np.require(self.converted(name, array), requirements="W")

    def expect(self, upcoming: Upcoming) -> Reply:
        return super().expect(upcoming) if self._mapped is None else Reply.ENOUGH

    def stored_blocks(self) -> Blocks:
        return self.blocks

    def block_stores(self) -> Iterable[BlockStore]:
        return super().block_stores() if self._mapped is None else []

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        return super().block_reads(ids) if self._mapped is None else []

    def can_merge(self) -> bool:
        return self._mapped is None


def _places(name: str, schema: Schema, index: Index) -> Ids | None:
    """Return where each batch of a file has the buffers of a column, if it can be mapped."""
    facts, arrays = index
    if not arrays["batches"][:, 2].any():
        return np.zeros_like(arrays["batches"])
    field = schema.fields[name]
    return arrays["places"][facts["mapped"].index(field)] if field in facts["mapped"] else None


def _recast(rows: Any, dtype: np.dtype[Any], lose: Any) -> Any:
    """Return lists of numbers in another type."""
    values = rows.values() if isinstance(rows, Ragged) else rows.ravel()
    values = np.require(cast(arrow().array(values), dtype, lose), requirements="W")
    if isinstance(rows, Ragged):
        return Ragged.of(values, rows.lengths, np.zeros(len(rows), bool))
    return values.reshape(rows.shape)
