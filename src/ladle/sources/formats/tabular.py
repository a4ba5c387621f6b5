"""Gathers batches from tables in files, for the CSV, Parquet and Arrow readers."""

import copy
import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_layout import end_to_end
from ladle.sources.block_store import BlockRead, BlockStore, Columns, budget
from ladle.sources.blocks.window_cache import WindowCache
from ladle.sources.formats.file_reader import Field, FileReader, field_of
from ladle.sources.io.files import File, file_parts, identities
from ladle.sources.parts import Part
from ladle.sources.reader import Gather, Reader, cores
from ladle.sources.schema.arrow_forms import form_of_type
from ladle.sources.schema.arrow_types import repeated
from ladle.sources.schema.column_type import PYTHON, TEXT, ColumnType
from ladle.sources.schema.forms import Fields, Forms
from ladle.sources.schema.ragged import Ragged
from ladle.sources.schema.whole_column import listed, missing, spelled
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming

# Each decoding thread holds a block in memory, so their number is limited.
_MOST_THREADS = 8
# A ragged column is stored as the three arrays of a `Ragged`.
_RAGGED_TYPES = (PYTHON, ColumnType(np.dtype(np.int64)), ColumnType(np.dtype(np.int64)))


class Tabular(FileReader):
    """The base of readers of named columns that are decoded a block of rows at a time.

    A sample and a batch are dicts. A subclass supplies `decode`, which the `WindowCache` calls from
    reading threads and from its own background threads, several at a time.
    """

    keeps_offsets = False
    _file_checksums: list[int]  # taken at opening

    def __init__(
        self, files: list[File], column_types: dict[str, ColumnType], blocks: Blocks, owners: Ids
    ) -> None:
        """`owners` has the number of each block's file."""
        self._files, self.column_types, self.blocks = files, column_types, blocks
        self.owners = owners
        self._file_starts = blocks.starts[owners.searchsorted(range(len(files) + 1))]
        pairs = column_types.items()
        self._ragged = {name: own.dtype for name, own in pairs if own.shape == "ragged"}
        stored = [own for name, own in pairs if name not in self._ragged]
        stored += _RAGGED_TYPES * len(self._ragged)
        remote = any(file.remote for file in files)
        self._window_cache = WindowCache(blocks, stored, threads_for(files), remote)
        self._plain = [name for name in column_types if name not in self._ragged]
        self._blank = dict.fromkeys(column_types)  # gives a batch the order of its columns
        self._objects = [name for name, own in pairs if own in (TEXT, PYTHON)]
        gathers = all(own.gathers for own in column_types.values())
        layout = (dict, tuple(column_types), tuple(column_types.values())) if gathers else None
        self.traits = Traits(
            layout, bulk=True, blocks=blocks, lookahead=self._window_cache.lookahead
        )

    @abstractmethod
    def decode(self, number: int) -> Sequence[NDArray[Any] | Ragged]:
        """Return the columns of a block."""

    @abstractmethod
    def _mark(self, number: int) -> bytes:
        """Identify a block by its contents, without decoding it."""

    def forms(self) -> Forms:
        pairs = self.column_types.items()
        return Fields({name: form_of_type(own) for name, own in pairs if own != PYTHON})

    def pads_by_column(self) -> bool:
        return True

    def keeping_offsets(self) -> Self:
        reader = copy.copy(self)
        reader.keeps_offsets = True
        return reader

    def __len__(self) -> int:
        return int(self.blocks.starts[-1])

    def read(self, index: int) -> Any:
        return self.read_many([index])[0]

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        batch = self._gather(np.array(ids, np.int64))
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def gatherer(self) -> Gather:
        return self._gather

    def expect(self, upcoming: Upcoming) -> Reply:
        return self._window_cache.expect(upcoming)

    def block_stores(self) -> Iterable[BlockStore]:
        return [self._window_cache]

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        return [BlockRead(self._window_cache, ids, self._stored_rows)]

    def _stored_rows(self, ids: Ids) -> Columns:
        """Return rows in the cache's layout, but each ragged column as a `Ragged`, to pickle."""
        columns, plain = self._window_cache.gather(ids, self._stored_block), len(self._plain)
        places = zip(self._ragged.values(), range(plain, len(columns), 3), strict=True)
        return [*columns[:plain], *(Ragged(dtype, *columns[at : at + 3]) for dtype, at in places)]

    def merged(self, parts: Sequence[Reader]) -> Reader | None:
        tables = [part for part in parts if isinstance(part, Tabular) and part.can_merge()]
        # Compare as text, because NumPy treats the dtype None as equal to float64.
        if len(tables) < len(parts) or len({repr(table.column_types) for table in tables}) > 1:
            return None
        each = [table.blocks for table in tables]
        # Merge only if all tables fit their caches, or none does. Then they share one window.
        kept = {int(blocks.nbytes.sum()) <= budget(blocks) for blocks in each}
        blocks = end_to_end([(len(table), table.blocks) for table in tables])
        if len(kept) > 1 or blocks is None:
            return None
        window = int(blocks.nbytes.sum()) + 1 if True in kept else max(own.window for own in each)
        return _Merged(tables, blocks._replace(window=window))

    def can_merge(self) -> bool:
        """Tell whether `_Merged` may read this table, which it does through `decode` alone."""
        return True

    def _gather(self, ids: Ids) -> dict[str, Any]:
        columns = self._window_cache.gather(ids, self._stored_block)
        batch: dict[str, Any] = self._blank.copy()
        batch.update(zip(self._plain, columns, strict=False))
        for name in self._objects:
            batch[name] = batch[name].tolist()
        at = len(self._plain)
        for name, dtype in self._ragged.items():
            rows = Ragged(dtype, columns[at], columns[at + 1], columns[at + 2])
            batch[name] = rows if self.keeps_offsets else rows.objects()
            at += 3
        return batch

    def _stored_block(self, number: int) -> Sequence[NDArray[Any]]:
        """Return a block in the cache's layout: ragged columns last, each as three arrays."""
        columns = self.decode(number)
        plain = [column for column in columns if not isinstance(column, Ragged)]
        return plain + [own for one in columns if isinstance(one, Ragged) for own in one.arrays]

    def all_files(self) -> Iterable[File]:
        return self._files

    def file_starts(self) -> Ids:
        return self._file_starts

    def schema(self) -> Mapping[str, Field | None]:
        return {name: field_of(name, own) for name, own in self.column_types.items()}

    def shown_columns(self) -> dict[Any, str]:
        return {name: spelled(*own) for name, own in self.column_types.items()}

    def cache_identity(self) -> list[Any]:
        types = [(name, str(own.dtype), own.shape) for name, own in self.column_types.items()]
        return [identities(self._files), repr(types)]

    def probe(self, index: int) -> bytes:
        number, row = self._window_cache.runs.locate(index)
        return b"%d:%s" % (row, self._mark(number))

    def listed_parts(self) -> list[Part]:
        return file_parts(self._files, self._file_checksums)

    def __repr__(self) -> str:
        columns = listed(self.shown_columns().items(), lambda pair: "{!r}: {}".format(*pair))
        return f"{self.stored_name}({len(self)} rows of {columns})"


class _Merged(Tabular):
    """Tables with the same columns, end to end, whose blocks share one cache."""

    def __init__(self, tables: list[Tabular], blocks: Blocks) -> None:
        files, owners = list[File](), []
        for table in tables:
            owners.append(table.owners + len(files))
            files += table.all_files()
        super().__init__(files, tables[0].column_types, blocks, np.concatenate(owners))
        self._tables = tables
        self._numbers = Stretches([len(table.blocks.nbytes) for table in tables])

    def decode(self, number: int) -> Sequence[NDArray[Any] | Ragged]:
        table, own = self._numbers.locate(number)
        return self._tables[table].decode(own)

    def _mark(self, number: int) -> bytes:
        raise NotImplementedError("A Concat is identified by its parts.")


def check_blocks_fit(blocks: Blocks, files: Sequence[File], owners: Ids, remedy: str) -> None:
    """Raise if a block is larger than the machine's memory. `owners` has each block's file."""
    if not len(owners) or not hasattr(os, "sysconf"):
        return
    largest = int(blocks.nbytes.argmax())
    nbytes = int(blocks.nbytes[largest])
    if nbytes > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise files[int(owners[largest])].damage(
            None,
            f"{nbytes / 2**30:,.1f} GiB would have to be decoded at once, and this machine has "
            f"{memory / 2**30:,.1f} GiB of memory. {remedy}",
        )


def threads_for(files: Sequence[File]) -> int:
    return _MOST_THREADS if any(file.remote for file in files) else min(_MOST_THREADS, cores())


def name_list(option: str, names: Any) -> list[str] | None:
    """Check an argument that lists distinct names."""
    if names is None:
        return None
    if isinstance(names, (str, bytes, Mapping)) or not isinstance(names, Iterable):
        raise TypeError(f"{option} is {names!r}. Give a list, as in ['a', 'b'].")
    given = sorted(names) if isinstance(names, (set, frozenset)) else list(names)
    if (
        not given
        or not all(isinstance(name, str) for name in given)
        or len(set(given)) < len(given)
    ):
        raise ValueError(f"{option} is {given!r}. Give one string or more, each once.")
    return list(map(str, given))


def chosen_columns(
    columns: list[str] | None, files: Sequence[File], names: Sequence[Sequence[str]]
) -> list[str]:
    """Return the columns to read. Each must occur once in `names`, the columns of each file."""
    chosen = columns or list(dict.fromkeys(name for own in names for name in own))
    if not chosen:
        raise files[0].damage(None, "there are no columns. Check the path.")
    for file, own in zip(files, names, strict=True):
        if absent := set(chosen).difference(own):
            name = min(absent)
            other = next((files[at] for at in range(len(files)) if name in names[at]), None)
            if other is None:
                raise missing(file.path, name, own)
            raise file.damage(
                None,
                f"there is no column {name!r}, which {other.path} has. Give `columns` that all "
                "the files have.",
            )
        several = repeated(list(own)) if len(set(own)) < len(own) else ()
        if several and (twice := [name for name in chosen if name in several]):
            raise file.damage(
                None, f"two columns are called {twice[0]!r}. Rename one, or leave both out."
            )
    return chosen


def dtypes_of(names: Sequence[str], dtypes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of the argument `dtypes` for the columns `names`."""
    return {name: dtypes[name] for name in names if name in dtypes}


def asked_dtypes(dtypes: Any, names: Sequence[str]) -> dict[str, ColumnType]:
    """Check the argument `dtypes`, and return the column type of a single value for each entry."""
    if dtypes is not None and not isinstance(dtypes, Mapping):
        raise TypeError(f"dtypes is {dtypes!r}. Give a dict, as in {{'price': 'float32'}}.")
    column_types, known = {}, set(names)
    for name, given in (dtypes or {}).items():
        if name not in known:
            raise ValueError(f"dtypes names {name!r}, and the columns are {listed(names)}.")
        dtype: np.dtype[Any] = np.dtype(given)
        timed = dtype.kind in "Mm" and np.datetime_data(dtype)[0] != "generic"
        if not (timed or (dtype.kind in "biufUO" and dtype.isnative)):
            raise ValueError(
                f"dtypes[{name!r}] is {given!r}. Use a type of number, str, object, or a time "
                "with its unit, as in 'datetime64[s]'."
            )
        column_types[name] = {"U": TEXT, "O": PYTHON}.get(dtype.kind, ColumnType(dtype))
    return column_types
