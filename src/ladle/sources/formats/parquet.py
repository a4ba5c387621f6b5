"""Parquet files, read a row group at a time."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from ladle.sources.blocked import WINDOW, blocks_of
from ladle.sources.cells import PYTHON, TEXT, Cell, arrow, cell_of, innermost, survey, to_numpy
from ladle.sources.formats.files import File
from ladle.sources.formats.paths import Options, Paths, find
from ladle.sources.formats.tabular import (
    Tabular,
    asked_dtypes,
    chosen_columns,
    file_checksums,
    name_list,
    threads_for,
)

MAGIC = b"PAR1"
ENDING = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_SURVEYED_ROWS = 1024
_MARK_BYTES = 256
_LARGEST_REQUEST = 2**26


class _Footer(NamedTuple):
    """What a file says of itself. The arrays have an entry for each row group."""

    types: list[tuple[str, Any]]
    rows: NDArray[np.int64]
    spans: NDArray[np.int64]  # the first byte, the length, and how much of that is to be read
    gaps: set[str]  # the columns in which values are known to be missing
    # For the columns that hold no single numbers: the count of values, and their bytes.
    sizes: dict[str, NDArray[np.int64]]


def _is_part(name: str) -> bool:
    # Hive gives its files no ending.
    return bool(ENDING.search(name)) or ("." not in name and any(map(str.isdigit, name)))


class Parquet(Tabular):
    """The rows of Parquet files, as dicts of columns.

    Args:
        paths: a path, glob, folder or URL, or a list of them.
        columns: the names of those to read. By default all.
        dtypes: a NumPy type, `str` or `object` for any column, in place of its own.
        shuffle_window: the decoded bytes within which `shuffle=True` mixes rows.
        storage_options: for fsspec.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
    ) -> None:
        arrow("parquet")
        wanted = name_list("columns", columns)
        files = find(paths, storage_options, wanted=_is_part, deep=True, what="Parquet files")
        with ThreadPoolExecutor(threads_for(files) if files[0].remote else 1) as pool:
            footers = list(pool.map(partial(_footer, wanted), files))
        stored = {name for footer in footers for name, _ in footer.types}
        self._keys = {k: v for k, v in _partitions(paths, files).items() if k not in stored}
        names = [[*(name for name, _ in footer.types), *self._keys] for footer in footers]
        if wanted is None:
            names = [[name for name in own if not _PANDAS_INDEX.fullmatch(name)] for own in names]
        chosen = chosen_columns(wanted, files, names)
        asked = asked_dtypes(dtypes, chosen)
        cells = {}
        for name in chosen:
            if asked.get(name) in (TEXT, PYTHON):
                cells[name] = asked[name]
                continue
            if name in self._keys:
                cell = cell_of(self._keys[name].type, *survey(self._keys[name]))
            else:
                cell = _cell(name, files, footers)
            if name in asked:
                cell = (
                    asked[name] if cell.dtype.hasobject else cell._replace(dtype=asked[name].dtype)
                )
            cells[name] = cell
        self._keys = {name: values for name, values in self._keys.items() if name in cells}
        counts = [len(footer.rows) for footer in footers]
        self._owners = np.repeat(np.arange(len(files)), counts)
        self._groups = np.concatenate([np.arange(count) for count in counts])
        self._spans = np.concatenate([footer.spans for footer in footers])
        rows = np.concatenate([footer.rows for footer in footers])
        nbytes = np.concatenate([_weights(footer, cells) for footer in footers])
        self._file_checksums = file_checksums(files)
        super().__init__(files, cells, blocks_of(rows, nbytes, shuffle_window))

    def _decode(self, number: int) -> Sequence[NDArray[Any]]:
        owner, group = int(self._owners[number]), int(self._groups[number])
        file, (offset, length, needed) = self._files[owner], self._spans[number].tolist()
        rows = int(self._blocks.starts[number + 1] - self._blocks.starts[number])
        # One request for the whole row group, unless most of it is not wanted.
        request = min(length, _LARGEST_REQUEST) if 2 * needed >= length else 1
        with _reading(file, offset, f"row group {group}"), _opened(file, request) as reader:
            stored = [name for name in self._cells if name not in self._keys]
            table = reader.read_row_group(group, stored, use_threads=False)
            if stored and table.num_rows != rows:
                raise arrow().ArrowInvalid(f"it has {table.num_rows} rows instead of {rows}")
            if not all(cell.is_fixed for cell in self._cells.values()):
                table.validate(full=True)
        columns = []
        for name, cell in self._cells.items():
            keys = self._keys.get(name)
            try:
                array = table[name] if keys is None else arrow().repeat(keys[owner], rows)
                columns.append(to_numpy(array, cell))
            except (ValueError, NotImplementedError) as error:
                raise file.damage(
                    offset,
                    f"column {name!r} of row group {group} does not fit {cell.dtype}: {error}. "
                    "Give it another type in `dtypes`, or leave it out of `columns`.",
                ) from None
        return columns

    def _mark(self, number: int) -> bytes:
        offset, length, _ = self._spans[number].tolist()
        file = self._files[self._owners[number]]
        return b"%d:%s" % (length, file.read(offset, min(length, _MARK_BYTES)))


@contextmanager
def _reading(file: File, offset: int, part: str) -> Iterator[None]:
    """Turn pyarrow's complaints into a FormatError, and let the storage's own errors pass."""
    try:
        yield
    except (arrow().ArrowException, OSError, UnicodeError) as error:
        of_storage = type(error) is not OSError or error.errno or error.__cause__
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and of_storage):
            raise
        raise file.damage(
            offset,
            f"{part} cannot be read ({str(error).strip()}). The file is damaged, cut short or "
            "not Parquet: copy it again.",
        ) from None


def _opened(file: File, request: int) -> Any:
    return _reader(file, request, metadata=_metadata(file))


def _reader(file: File, request: int, **options: Any) -> Any:
    file.check()
    source = file.open(max(request, 1)) if file.remote else file.path
    return arrow("parquet").ParquetFile(
        source, memory_map=True, pre_buffer=False, page_checksum_verification=True, **options
    )


@lru_cache(32)
def _metadata(file: File) -> Any:
    with _reader(file, 1) as reader:
        return reader.metadata


def _footer(wanted: list[str] | None, file: File) -> _Footer:
    with _reading(file, max(0, file.size - 8), "the footer"):
        return _summary(wanted, file, _metadata(file))


def _summary(wanted: list[str] | None, file: File, metadata: Any) -> _Footer:
    schema = metadata.schema.to_arrow_schema()
    types = list(zip(schema.names, schema.types, strict=True))
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    rows = np.array([group.num_rows for group in groups], np.int64)
    footer = _Footer(types, rows, np.zeros((len(groups), 3), np.int64), set(), {})
    leaves = [name for name, kind in types for _ in range(_leaves(kind))]
    physical = [metadata.schema.column(leaf).physical_type for leaf in range(len(leaves))]
    if rows.sum() != metadata.num_rows or any(own.num_columns != len(leaves) for own in groups):
        raise arrow().ArrowInvalid("its counts of rows or columns disagree")
    for number, group in enumerate(groups):
        first, length, needed = file.size, 0, 0
        for leaf, name in enumerate(leaves):
            chunk = group.column(leaf)
            # Asked for the statistics of such a chunk, pyarrow ends the process.
            if chunk.physical_type != physical[leaf]:
                raise arrow().ArrowInvalid(f"column {name!r} is given two types")
            first = min(first, chunk.dictionary_page_offset or chunk.data_page_offset)
            length += chunk.total_compressed_size
            if wanted is not None and name not in wanted:
                continue
            needed += chunk.total_compressed_size
            if chunk.is_stats_set and chunk.statistics.null_count:
                footer.gaps.add(name)
            sizes = footer.sizes.setdefault(name, np.zeros((2, len(groups)), np.int64))
            sizes[:, number] += chunk.num_values, chunk.total_uncompressed_size
        footer.spans[number] = first, length, needed
    return footer


def _leaves(kind: Any) -> int:
    """Count the columns in which Parquet stores an Arrow type."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _cell(name: str, files: list[File], footers: list[_Footer]) -> Cell:
    """Return the one form that a column takes in all the files."""
    pa = arrow()
    kinds = {dict(footer.types)[name]: file for file, footer in zip(files, footers, strict=True)}
    (kind, first), *others = kinds.items()
    for other, file in others:
        try:
            pair = [pa.schema({name: _bare(one)}) for one in (kind, other)]
            kind = pa.unify_schemas(pair, promote_options="permissive").types[0]
        except pa.ArrowException:
            raise file.damage(
                None,
                f"column {name!r} is {other}, and in {first.path} it is {kind}. Give it one type "
                "in `dtypes`, or leave it out of `columns`.",
            ) from None
    gaps = any(name in footer.gaps for footer in footers) or pa.null() in kinds
    if not innermost(kind)[1] or cell_of(kind, False, ()) == PYTHON:
        return cell_of(kind, gaps, ())
    # A footer counts an empty list as a missing value, and does not tell the lengths of lists.
    filled = [pair for pair in zip(files, footers, strict=True) if pair[1].rows.any()]
    if not filled:
        return PYTHON
    holes, shape = survey(_head(name, *filled[0]))
    counts = ((f.sizes[name][0], f.rows * math.prod(shape or ())) for _, f in filled)
    if shape is None or not all(np.array_equal(*pair) for pair in counts):
        return cell_of(kind, holes, None)
    return cell_of(kind, gaps, None if gaps and not holes else shape)


def _head(name: str, file: File, footer: _Footer) -> Any:
    """Return the first rows of a column, a row group at a time, so that damage names its own."""
    chunks, wanted = [], _SURVEYED_ROWS
    for number in np.flatnonzero(footer.rows).tolist():
        offset = int(footer.spans[number, 0])
        with _reading(file, offset, f"row group {number}"), _opened(file, 1) as reader:
            chunks.append(next(reader.iter_batches(wanted, [number], [name]))[name])
        if not (wanted := wanted - len(chunks[-1])):
            break
    return arrow().chunked_array(chunks)


def _bare(kind: Any) -> Any:
    return kind.value_type if arrow().types.is_dictionary(kind) else kind


def _weights(footer: _Footer, cells: dict[str, Cell]) -> NDArray[np.int64]:
    """Estimate the decoded bytes of each row group. They decide ids, in every release."""
    nbytes = footer.rows * sum(cell.nbytes for cell in cells.values())
    for name, cell in cells.items():
        if not cell.is_fixed and name in footer.sizes:
            values, stored = footer.sizes[name]
            nbytes += np.maximum(stored, values * cell.dtype.itemsize)
    return nbytes


def _partitions(paths: Paths, files: list[File]) -> dict[str, Any]:
    """Return each file's values of the columns that folders such as `year=2024` stand for.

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
        values = [None if value == "__HIVE_DEFAULT_PARTITION__" else value for value in values]
        column = arrow().array(values, arrow().string())
        whole = all(re.fullmatch(r"-?\d{1,15}", value) for value in values if value is not None)
        columns[name] = column.cast("int64") if whole else column
    return columns
