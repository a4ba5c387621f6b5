"""Reads NumPy's .npy and .npz files."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle._casts import first_changed
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_layout import WINDOW, blocks_of
from ladle.sources.block_store import BlockRead, BlockStore
from ladle.sources.blocks.window_cache import WindowCache
from ladle.sources.formats.file_reader import Field, FileReader, TableFiles, field_of
from ladle.sources.formats.npy_headers import KIND, Stored, build, contents, read_header
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import (
    check_blocks_fit,
    chosen_columns,
    name_list,
    threads_for,
)
from ladle.sources.io.files import File, file_parts, identities
from ladle.sources.io.held import holding
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.memory.array import Array
from ladle.sources.parts import Part
from ladle.sources.reader import Gather
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.schema.whole_column import spelled
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming

# The size of the blocks of a remote file. It decides ids, in every release.
_BLOCK_BYTES = 2**22
_MARK_BYTES = 256


def is_npy(name: str) -> bool:
    return name.lower().endswith((".npy", ".npz"))


class Npy(TableFiles["NpyReader"]):
    """Reads NumPy's .npy and .npz files as one source, with one sample for each row.

    A sample of .npy files is an array. A sample of .npz files is a dict, with a row of each array.
    Local, uncompressed files are memory-mapped, and get a true shuffle.

    - `paths`: a path, glob, folder or URL, or a list of them.
    - `columns`: the names of the arrays to read from .npz files. They must have one length. The
      default is all the arrays.
    - `shuffle_window`: how many decoded bytes of compressed or remote files `shuffle=True` mixes at
      a time.
    - `storage_options`: options for fsspec, such as credentials for remote files.
    - `index_dir`: a folder or URL where indexes are looked for first, and stored.
    - `local_cache`: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(NpyReader(paths, columns, shuffle_window, storage))


class NpyReader(FileReader):
    """The reader behind `Npy`. Compressed or remote files go through a `WindowCache`."""

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None,
        shuffle_window: int | str,
        storage: Storage,
    ) -> None:
        wanted = name_list("columns", columns)
        files = self._files = storage.find(paths, wanted=is_npy, what=".npy or .npz files")
        self._options = shuffle_window, storage
        settings = sorted(wanted) if wanted else None
        indexes = storage.indexes(files, KIND, partial(build, wanted), settings, scans=False)
        found = list(map(contents, indexes))
        for file, own in zip(files, found, strict=True):
            if ("" in own) != ("" in found[0]) or ("" in own and wanted):
                raise ValueError(
                    f"{file.path} is {'an .npy' if '' in own else 'an .npz'} file. Give files of "
                    "one kind, and `columns` only for .npz."
                )
        self._names = chosen_columns(wanted, files, [list(own) for own in found])
        self._stored = [[own[name] for name in self._names] for own in found]
        self._column_types = [self._column_type(number) for number in range(len(self._names))]
        self._converted_times = [
            number
            for number, column_type in enumerate(self._column_types)
            if column_type.dtype.kind in "Mm"
            and any(own[number].dtype != column_type.dtype for own in self._stored)
        ]
        layout: object = (dict, tuple(self._names), tuple(self._column_types))
        if self._names == [""]:
            layout = self._column_types[0]
        lengths = list(map(self._length, files, self._stored))
        self._runs = Stretches(lengths)
        self._file_checksums = [index.facts["checksum"] for index in indexes]
        row_bytes = max(1, sum(column_type.nbytes for column_type in self._column_types))
        # Each block as its file, its first row there, and its length.
        cuts = []
        for owner, (length, arrays) in enumerate(zip(lengths, self._stored, strict=True)):
            whole = any(array.member or array.fortran for array in arrays)
            step = max(1, length if whole else _BLOCK_BYTES // row_bytes)
            cuts += [(owner, row, min(step, length - row)) for row in range(0, length, step)]
        self._cuts = np.array(cuts, np.int64).reshape(-1, 3)
        blocks = self._blocks = blocks_of(
            self._cuts[:, 2], self._cuts[:, 2] * row_bytes, shuffle_window
        )
        self._window_cache, self.traits = None, Traits(layout=layout, bulk=True)
        compressed = any(array.member for arrays in self._stored for array in arrays)
        if (remote := any(file.remote for file in files)) or compressed:
            check_blocks_fit(blocks, files, self._cuts[:, 0], "Save smaller files, or .npy files.")
            self._window_cache = WindowCache(blocks, self._column_types, threads_for(files), remote)
            self.traits = self.traits._replace(
                blocks=blocks, lookahead=self._window_cache.lookahead
            )

    def __len__(self) -> int:
        return self._runs.total

    def read(self, index: int) -> Any:
        return self.read_many([index])[0]

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        columns = self._columns(np.array(ids, np.int64))
        return list(map(self._shaped, zip(*columns, strict=True)))

    def gatherer(self) -> Gather:
        return lambda ids: self._shaped(self._columns(ids))

    def expect(self, upcoming: Upcoming) -> Reply:
        return Reply.ENOUGH if self._window_cache is None else self._window_cache.expect(upcoming)

    def stored_blocks(self) -> Blocks:
        return self._blocks

    def stored_bytes(self) -> Ids:
        def of_block(owner: int, _: int, rows: int) -> int:
            arrays = self._stored[owner]
            packed = reached = 0
            for start, stop in sorted(span for array in arrays for span in array.ranges):
                packed, reached = packed + max(0, stop - max(start, reached)), max(stop, reached)
            plain = (array for array in arrays if array.member is None)
            width = sum(array.dtype.itemsize * math.prod(array.shape[1:]) for array in plain)
            return rows * width + packed

        sizes = np.array([of_block(*cut) for cut in self._cuts.tolist()], np.int64)
        return sizes if self.traits.blocks else sizes.sum(keepdims=True)

    def block_stores(self) -> Iterable[BlockStore]:
        return [] if self._window_cache is None else [self._window_cache]

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        return [BlockRead(store, ids, self._columns) for store in self.block_stores()]

    def _shaped(self, values: Sequence[Any]) -> Any:
        return values[0] if self._names == [""] else dict(zip(self._names, values, strict=True))

    def _columns(self, ids: Ids) -> list[NDArray[Any]]:
        if self._window_cache is not None:
            return self._window_cache.gather(ids, self.decode)
        if len(self._files) == 1:
            pairs = zip(self._mapped(0, ids), self._column_types, strict=True)
            return [rows.astype(column_type.dtype, copy=False) for rows, column_type in pairs]
        columns = [
            np.empty((len(ids), *column_type.shape), column_type.dtype)
            for column_type in self._column_types
        ]
        for owner, rows, own in self._runs.divide(ids):
            for column, values in zip(columns, self._mapped(owner, own), strict=True):
                column[rows] = values
        return columns

    def _mapped(self, owner: int, rows: Ids) -> list[NDArray[Any]]:
        data = self._files[owner].map()
        arrays = (one.over(data, one.offset, one.shape[0]) for one in self._stored[owner])
        return self._checked(owner, [Array(array).gatherer()(rows) for array in arrays])

    def _checked(self, owner: int, columns: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Return one file's columns. Raise if a time overflows the finest unit of all the files."""
        for number in self._converted_times:
            dtype = self._column_types[number].dtype
            if (found := first_changed(columns[number], dtype)) is not None:
                raise self._files[owner].damage(
                    None,
                    f"the {columns[number].dtype} {found[1]} does not fit {dtype}, the unit of "
                    "another file. Save all the files in one unit.",
                )
        return columns

    def decode(self, number: int) -> list[NDArray[Any]]:
        owner, first, rows = self._cuts[number].tolist()
        arrays, columns = self._stored[owner], []
        file = holding(self._files[owner], [span for array in arrays for span in array.ranges])
        for array in arrays:
            width = array.dtype.itemsize * math.prod(array.shape[1:])
            if array.member is None:
                columns.append(
                    array.over(file.read(array.offset + first * width, rows * width), 0, rows)
                )
                continue
            try:
                with zipfile.ZipFile(file.open(1 if file.remote else _BLOCK_BYTES)) as archive:
                    data = archive.read(array.member)
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise file.damage(
                    array.offset, f"{array.member} is damaged ({error}). Copy the file again."
                ) from None
            stream = io.BytesIO(data)
            read_header(file, stream, array.offset, len(data))
            columns.append(array.over(data, stream.tell(), rows))
        return self._checked(owner, columns)

    def _column_type(self, number: int) -> ColumnType:
        """Return the type that holds a column's values from all the files."""
        first = self._stored[0][number]
        dtype = first.dtype.newbyteorder("=")
        for file, arrays in zip(self._files, self._stored, strict=True):
            array = arrays[number]
            alike = array.dtype.kind == dtype.kind and (
                dtype.kind != "V" or array.dtype == first.dtype
            )
            if alike and dtype.kind != "V":
                try:
                    dtype = np.promote_types(dtype, array.dtype)
                except (TypeError, OverflowError):  # such as months and days
                    raise file.damage(
                        None,
                        f"the values are {array.dtype}, and in the files before it {dtype}. No "
                        "unit holds both, so save all the files in one.",
                    ) from None
            if array.shape[1:] != first.shape[1:] or not alike:
                raise file.damage(
                    None,
                    f"the rows are {array.dtype}{list(array.shape[1:])}, and in "
                    f"{self._files[0].path} they are {first.dtype}{list(first.shape[1:])}. For "
                    "columns side by side, give a tuple: (Npy(first), Npy(second)).",
                )
        return ColumnType(dtype, first.shape[1:])

    def _length(self, file: File, arrays: list[Stored]) -> int:
        shapes = {name: array.shape for name, array in zip(self._names, arrays, strict=True)}
        if len({shape[:1] for shape in shapes.values()}) > 1 or not arrays[0].shape:
            shown = shapes.get("", shapes)
            raise ValueError(
                f"The shapes in {file.path} are {shown}, which are not rows of one table. From an "
                ".npz file, choose arrays of one length with `columns`."
            )
        return arrays[0].shape[0]

    def all_files(self) -> Iterable[File]:
        return self._files

    def file_starts(self) -> Ids:
        return np.append(0, self._runs.ends)

    def schema(self) -> dict[str, Field | None]:
        pairs = zip(self._names, self._column_types, strict=True)
        return {name: field_of(name or "array", column_type) for name, column_type in pairs}

    def shown_columns(self) -> dict[Any, str] | None:
        pairs = zip(self._names, self._column_types, strict=True)
        return None if self._names == [""] else {name: spelled(*own) for name, own in pairs}

    def with_columns(self, names: list[str]) -> FileReader | None:
        if self._names == [""]:
            return None
        files: Any = self._files
        narrow = NpyReader(files, names, *self._options)
        if not np.array_equal(narrow.file_starts(), self.file_starts()):
            raise ValueError(
                f"The array {names[0]!r} does not have a row for each sample of each file. Read it "
                "with numpy.load."
            )
        return narrow

    def unread_damage(self) -> Iterator[tuple[range, FormatError]]:
        # An uncompressed .npz file is mapped, so normal reading never verifies its checksums.
        starts = self.file_starts().tolist()
        for owner, (file, arrays) in enumerate(zip(self._files, self._stored, strict=True)):
            if self._names == [""] or any(array.member for array in arrays):
                continue
            try:
                with zipfile.ZipFile(file.open(_BLOCK_BYTES)) as archive:
                    member = archive.testzip()
            except (zipfile.BadZipFile, zlib.error, EOFError):
                member = "an array"
            if member is not None:
                problem = f"{member} does not match its checksum. Copy the file again."
                yield range(*starts[owner : owner + 2]), file.damage(None, problem)

    def cache_identity(self) -> list[Any]:
        # Older caches hold non-ASCII field names decoded as Latin-1. The mark keeps them unused.
        unicode = any(array.unicode for arrays in self._stored for array in arrays)
        return [identities(self._files), repr(self._names), *["UTF-8"] * unicode]

    def probe(self, index: int) -> bytes:
        (owner, row), marks = self._runs.locate(index), []
        for array in self._stored[owner]:
            width = array.dtype.itemsize * math.prod(array.shape[1:])
            # A member's header holds its checksum, after a date that is left out.
            skip = 14 if array.member else row * width + max(0, width - _MARK_BYTES) // 2
            size = _MARK_BYTES if array.member else min(width, _MARK_BYTES)
            marks.append(self._files[owner].read(array.offset + skip, size))
        return b"".join(sorted(marks))

    def listed_parts(self) -> list[Part]:
        return file_parts(self._files, self._file_checksums)

    def __repr__(self) -> str:
        shapes = [
            f"{column_type.dtype}{[len(self), *column_type.shape]}"
            for column_type in self._column_types
        ]
        return f"Npy({self._shaped(shapes)})"
