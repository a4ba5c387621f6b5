"""Reads CSV files, working out the dialect and the column types of each."""

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle._checks import one_of, whole
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.sources.block_layout import WINDOW, blocks_of
from ladle.sources.formats.csv import indexing, inference, quotes, values
from ladle.sources.formats.csv.header import Layout
from ladle.sources.formats.csv.text import Dialect, Text, parse_cells
from ladle.sources.formats.file_reader import FileReader, TableFiles
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import (
    Tabular,
    asked_dtypes,
    chosen_columns,
    dtypes_of,
    name_list,
)
from ladle.sources.io.held import holding
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.parts import combined
from ladle.sources.schema.column_type import TEXT, arrow, to_numpy

_ENDINGS = tuple(
    kind + packed for kind in (".csv", ".tsv", ".tab") for packed in ("", ".gz", ".bz2", ".xz")
)


def is_csv(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


class Csv(TableFiles["CsvReader"]):
    """Reads CSV and TSV files. A sample and a batch are dicts of columns.

    The first use reads each file once, and stores an index. The delimiter, header, encoding and
    column types are detected for you. If a file can be read in two ways, an error or a warning
    names the option to give. It needs the extra `tables`.

    - `paths`: a path, glob, folder or URL, or a list of them.
    - `columns`: the names of the columns to read, in this order. The default is all.
    - `dtypes`: a dict from a column's name to a NumPy type or `str`, to replace the inferred type.
    - `delimiter`: the one ASCII character that separates fields.
    - `quoting`: False if quotation marks are part of the text, and True if they enclose fields. By
      default they enclose fields, with an error or a warning if the file suggests otherwise.
    - `decimal`: the decimal mark, "." or ",".
    - `date_order`: "dmy", "mdy" or "ymd", for dates that can be read in several ways.
    - `encoding`: the encoding of files that have no byte-order mark, such as "cp1250".
    - `missing`: more spellings of a missing number or date, such as `["?"]`.
    - `skip_lines`: the number of lines above the header.
    - `names`: the names of the columns, for files that have no header.
    - `shuffle_window`: how many decoded bytes `shuffle=True` mixes at a time.
    - `storage_options`: options for fsspec, such as credentials for remote files.
    - `index_dir`: a folder or URL where indexes are looked for first, and stored.
    - `local_cache`: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        delimiter: str | None = None,
        quoting: bool | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        encoding: str | None = None,
        missing: Sequence[str] | None = None,
        skip_lines: int | None = None,
        names: Sequence[str] | None = None,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(
            CsvReader(
                paths,
                columns,
                dtypes,
                delimiter,
                quoting,
                decimal,
                date_order,
                encoding,
                missing,
                skip_lines,
                names,
                shuffle_window,
                storage,
            )
        )


class CsvReader(Tabular):
    """The reader behind `Csv`. It parses a block of rows at a time."""

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None,
        dtypes: Mapping[str, Any] | None,
        delimiter: str | None,
        quoting: bool | None,
        decimal: str | None,
        date_order: str | None,
        encoding: str | None,
        missing: Sequence[str] | None,
        skip_lines: int | None,
        names: Sequence[str] | None,
        shuffle_window: int | str,
        storage: Storage,
    ) -> None:
        arrow("csv")
        wanted, layout = name_list("columns", columns), _layout(delimiter, skip_lines, names)
        if not (quoting is None or isinstance(quoting, (bool, np.bool_))):
            raise TypeError(f"quoting is {quoting!r}. Give True or False.")
        quoted = quoting is None or bool(quoting)
        decimal = None if decimal is None else one_of("decimal", decimal, (".", ","))
        order = None if date_order is None else one_of("date_order", date_order, values.ORDERS)
        self._encoding = _encoding(encoding)
        self._missing = [] if missing in ([], ()) else name_list("missing", missing) or []
        files = storage.find(paths, wanted=is_csv, what="CSV files")
        settings = layout, self._encoding, self._missing
        build = partial(indexing.build, *settings, quoted)
        found = storage.indexes(files, indexing.KIND, build, [*settings, quoted])
        self._dialects = [Dialect(*index.facts["dialect"]) for index in found]
        quoting_stats = [quotes.QuoteStats(*index.facts["quotes"]) for index in found]
        self._has_quotes = [own != quotes.QuoteStats() for own in quoting_stats]
        if quoting is None:
            quotes.check(files, self._dialects, quoting_stats)
        named = indexing.named_columns(self._dialects, found)
        chosen = chosen_columns(wanted, files, [[column.name for column in own] for own in named])
        seen = [
            inference.FileStats(
                file,
                dialect.delimiter,
                {column.name: column.stats for column in own},
                {column.name: column.losses for column in own},
            )
            for file, dialect, own in zip(files, self._dialects, named, strict=True)
        ]
        asked = asked_dtypes(dtypes, chosen)
        conventions = inference.conventions(seen, decimal, order)
        settled = {
            name: inference.settle(name, seen, conventions, asked.get(name), decimal)
            for name in chosen
        }
        # For each file, the field and the format of each column.
        self._formats = []
        for owner, own in enumerate(named):
            fields = {column.name: column.field for column in own}
            self._formats.append([(fields[name], settled[name].formats[owner]) for name in chosen])
        chosen_types = {name: choice.column_type for name, choice in settled.items()}
        self._warned: set[str] = set()
        self._truncated = {name for name, choice in settled.items() if choice.truncated}
        self._ranges = np.concatenate([index.arrays["blocks"] for index in found])
        owners = np.repeat(range(len(files)), [len(i.arrays["blocks"]) for i in found])
        self._file_checksums = [combined(index.arrays["blocks"][:, 2:].flat) for index in found]
        starts, stops, rows, _ = self._ranges.T
        nbytes = rows * sum(column_type.nbytes for column_type in chosen_types.values())
        nbytes += (stops - starts) * (TEXT in chosen_types.values())
        super().__init__(files, chosen_types, blocks_of(rows, nbytes, shuffle_window), owners)
        self._bad = np.concatenate(
            [
                index.arrays["bad"] + [first, 0, 0]
                for index, first in zip(found, self.file_starts()[:-1], strict=True)
            ]
        )
        # This is part of disk cache keys, so add to it only where the samples would differ.
        self._settings = repr([settings, decimal, order]) + ("" if quoted else " unquoted")
        if any(dialect.quotes_decide_padding for dialect in self._dialects):
            self._settings += " padding outside quotes"
        reading = layout.delimiter, quoting, decimal, order, self._encoding, self._missing
        self._options = *reading, skip_lines, layout.names, shuffle_window, storage
        self._dtypes = dict(dtypes or {})
        if doubts := [choice.warning for choice in settled.values() if choice.warning]:
            more = [f"{len(doubts) - 5} more columns are in doubt."] * (len(doubts) > 5)
            warn("\n".join(doubts[:5] + more))
        for file, index in zip(files, found, strict=True):
            if index.facts["doubt"]:
                warn(
                    f"{file.path} is not UTF-8. Read as Windows-1252, it holds the characters "
                    f"{index.facts['doubt']!r}. If those are right, give encoding='cp1252', and "
                    "otherwise the right one, such as 'cp1250'."
                )
                break

    def with_columns(self, names: list[str]) -> FileReader:
        files: Any = self._files
        return CsvReader(files, names, dtypes_of(names, self._dtypes), *self._options)

    def stored_bytes(self) -> Ids:
        # A compressed file is one block, whose range counts bytes after decompression.
        sizes = np.array([file.size for file in self._files])[self.owners]
        whole = np.bincount(self.owners)[self.owners] == 1
        stored: Ids = np.where(whole, sizes, self._ranges[:, 1] - self._ranges[:, 0])
        return stored

    def can_merge(self) -> bool:
        return not len(self._bad)

    def _gather(self, ids: Ids) -> dict[str, Any]:
        if len(self._bad):
            nearest = self._bad.take(self._bad[:, 0].searchsorted(ids), axis=0, mode="clip")
            for bad in nearest[nearest[:, 0] == ids][:1].tolist():
                raise self._bad_row(*bad)
        return super()._gather(ids)

    def known_damage(self) -> dict[int, FormatError]:
        return {bad[0]: self._bad_row(*bad) for bad in self._bad.tolist()}

    def _bad_row(self, index: int, offset: int, fields: int) -> FormatError:
        owner = int(self.owners[self._window_cache.runs.locate(index)[0]])
        row = index - self.file_starts()[owner]
        return self._files[owner].damage(
            None if offset < 0 else offset,
            f"row {row + 1} below the header has {fields} field(s) instead of "
            f'{len(self._dialects[owner].names)}. Mend it, or use on_error="skip".'
            + self._quoting_hint(owner),
        )

    def _quoting_hint(self, owner: int) -> str:
        if not self._has_quotes[owner]:
            return ""
        return " If quotation marks are part of the text, give quoting=False."

    def decode(self, number: int) -> Sequence[NDArray[Any]]:
        owner, (start, stop, rows, _) = self.owners[number], self._ranges[number].tolist()
        file, dialect = self._files[owner], self._dialects[owner]
        damage: Callable[[int, str], Exception]
        blocks: Iterable[bytes]
        if number and self.owners[number - 1] == owner:
            # Text that is held whole has only one block, so this file is read by ranges.
            damage, blocks = file.damage, [file.read(start, stop - start)]
        else:
            # One request gives both the block and the first bytes, which tell how to read it.
            text = Text(holding(file, [(0, stop)]), self._encoding)
            damage = text.damage
            blocks = (
                (data for _, data in text.blocks(start, dialect))
                if text.whole
                else [text.read(start, stop)]
            )
        table = arrow().concat_tables([parse_cells(data, dialect).table for data in blocks])
        if len(table) < rows:
            # Fill each bad row's place with a neighbour. `_gather` raises before it is delivered.
            first = self.blocks.starts[number]
            low, high = self._bad[:, 0].searchsorted([first, first + rows])
            good = np.ones(rows, bool)
            good[self._bad[low:high, 0] - first] = False
            table = table.take((np.cumsum(good) - 1).clip(0))
        columns = []
        pairs = zip(self.column_types.items(), self._formats[owner], strict=True)
        for (name, column_type), (field, format_name) in pairs:
            column = table.column(field)
            try:
                if column_type != TEXT:
                    column = values.read(column, format_name, self._missing, column_type.dtype)
                    if name in self._truncated:
                        moments = column.to_numpy(zero_copy_only=False)
                        column = arrow().array(moments.astype("M8[us]")) if format_name else column
                elif dialect.padded:
                    column = arrow("compute").ascii_ltrim(column, " ")
                columns.append(to_numpy(column, column_type, partial(self._warn_of_loss, name)))
            except ValueError as error:
                raise damage(
                    start,
                    f"from here on, column {name!r} does not fit {column_type.dtype}: {error}. "
                    "Give it another type in `dtypes`.",
                ) from None
        return columns

    def _warn_of_loss(self, name: str, loss: str) -> None:
        if name not in self._warned:
            warn(f"Column {name!r} is not read exactly: {loss}. Give it another type in `dtypes`.")
            self._warned.add(name)

    def _mark(self, number: int) -> bytes:
        return b"%d" % self._ranges[number, 3]

    def cache_identity(self) -> list[Any]:
        return [*super().cache_identity(), self._settings]


def _layout(delimiter: Any, skip_lines: Any, names: Any) -> Layout:
    single = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
    if delimiter is not None and not (single and delimiter not in '"\r\n\0'):
        raise ValueError(f"delimiter is {delimiter!r}. Give one ASCII character, such as ';'.")
    skipped = None if skip_lines is None else whole("skip_lines", skip_lines, 0)
    return Layout(delimiter, skipped, name_list("names", names))


def _encoding(name: Any) -> str | None:
    try:
        return None if name is None else codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise ValueError(
            f"encoding is {name!r}. Give one that Python knows, as 'cp1252'."
        ) from None
