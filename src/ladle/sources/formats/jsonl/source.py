"""The source that reads JSON Lines."""

import copy
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np

from ladle._cache import Cache
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.sources.block_layout import WINDOW
from ladle.sources.blocks.record_files import MOVED, RecordFiles, size_limit
from ladle.sources.formats.file_reader import Field, FileReader, TableFiles, field_of
from ladle.sources.formats.jsonl import indexing, lines
from ladle.sources.formats.jsonl.survey import MOST_COLUMNS, Tally, column_of
from ladle.sources.formats.record_reader import RecordReader
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import name_list
from ladle.sources.io.deflate import starts_as
from ladle.sources.io.files import File
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.reader import Gather
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.schema.forms import Fields, Forms
from ladle.sources.schema.ragged import Ragged
from ladle.sources.schema.whole_column import MissingColumn, listed, spelled
from ladle.sources.traits import Traits

# A plain ".json" is excluded: in a folder of shards it is usually metadata.
_NAME = re.compile(r"\.(jsonl|ndjson)$|\.(jsonl?|ndjson)\.(gz|zstd?)$", re.IGNORECASE)
_ANY_JSON = re.compile(r"\.json(\.(gz|zstd?))?$", re.IGNORECASE)


class Jsonl(TableFiles["JsonlReader"]):
    """Reads JSON Lines: files with one JSON object in each line, plain, gzip or zstd.

    A sample and a batch are dicts of columns. A column's type follows from its values in all the
    lines. The first use reads each file once, and stores an index. It needs the extra `jsonl`.

    - `paths`: a path, glob, folder or URL, or a list of them.
    - `columns`: the keys to read, in this order. The default is every key that any line has.
    - `max_line_size`: a limit in bytes, of at most 2 GiB. A longer line is never loaded, and raises
      `FormatError` when its sample is read.
    - `shuffle_window`: how many bytes of lines from compressed or remote files `shuffle=True` mixes
      at a time. Plain local files get a true shuffle.
    - `storage_options`: options for fsspec, such as credentials for remote files.
    - `index_dir`: a folder or URL where indexes are looked for first, and stored.
    - `local_cache`: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        *,
        max_line_size: int | str = "64MiB",
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(JsonlReader(paths, columns, max_line_size, shuffle_window, storage))


class JsonlReader(RecordReader):
    """The reader behind `Jsonl`. It gets each line from `RecordFiles`, and parses it."""

    keeps_offsets = False

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None,
        max_line_size: int | str,
        shuffle_window: int | str,
        storage: Storage,
    ) -> None:
        lines.parser()
        wanted = name_list("columns", columns)
        self._limit = size_limit("max_line_size", max_line_size)
        files = _find(storage, paths)
        self._options = self._limit, shuffle_window, storage
        build = partial(indexing.build, self._limit)
        found = storage.indexes(files, indexing.KIND, build, self._limit)
        self.shards, survey = RecordFiles(files, found, shuffle_window), Tally()
        for file, index in zip(files, found, strict=True):
            survey.add_lines(Tally.loaded(index.facts["survey"]))
            if len(survey.fields) > MOST_COLUMNS:
                raise file.damage(None, indexing.too_many_columns())
        chosen = {
            name: column_of(survey.fields.get(name, Tally()), survey.count)
            for name in self._chosen(wanted, survey)
        }
        self._types = {name: column_type for name, (column_type, _) in chosen.items()}
        self._forms = Fields({name: form for name, (_, form) in chosen.items()})
        if len(self) == 1 and _ANY_JSON.search(files[0].path):
            warn(
                f"{files[0].path} has one line, and so gives one sample. If it is a JSON document "
                "that holds many samples, write each in a line of its own. If not, name it .jsonl."
            )
        # Use the same layout as `Tabular`, so that batches of both kinds can be joined.
        types = tuple(self._types.values())
        layout = (dict, tuple(chosen), types) if all(own.gathers for own in types) else None
        threads = self.shards.threads(decodes=False)
        self.traits = Traits(
            layout,
            bulk=True,
            threads=threads,
            blocks=self.shards.blocks,
            lookahead=self.shards.lookahead,
        )

    def _chosen(self, wanted: list[str] | None, survey: Tally) -> list[str]:
        if len(self) and not survey.fields:
            raise self.shards.error(0, "no line has a key. Check the path.")
        absent = [name for name in wanted or () if name not in survey.fields]
        if absent and survey.fields:
            raise MissingColumn(
                f"No line has the key {absent[0]!r}. They have {listed(survey.fields)}."
            )
        return wanted or list(survey.fields)

    def read(self, index: int) -> Any:
        return self.read_many([index])[0]

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        batch = self._gather(np.array(ids, np.int64))
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def gatherer(self) -> Gather:
        return self._gather

    def _gather(self, ids: Ids) -> dict[str, Any]:
        stored, extents = self.shards.read(ids), self.shards.extents.take(ids)
        marks = np.fromiter(map(zlib.crc32, stored), np.uint32, len(ids))
        if (wrong := (marks != extents["mark"]) | (extents["size"] == 0)).any():
            raise self.shards.error(int(ids[wrong.argmax()]), MOVED)
        rows = list(map(lines.parser(), stored))
        return {
            name: self._column([row.get(name) for row in rows], column_type)
            for name, column_type in self._types.items()
        }

    def _column(self, values: list[Any], column_type: ColumnType) -> Any:
        """Convert a column. The survey has shown that its type holds every value."""
        dtype, shape = column_type
        if column_type.is_fixed:
            return np.array(values, dtype).reshape(len(values), *shape)
        if shape != "ragged":
            return values
        lengths = np.array([len(own or ()) for own in values], np.int64)
        items = np.fromiter(chain.from_iterable(filter(None, values)), dtype, lengths.sum())
        rows = Ragged.of(items, lengths, np.array([own is None for own in values], bool))
        return rows if self.keeps_offsets else rows.objects()

    def forms(self) -> Forms:
        return self._forms

    def pads_by_column(self) -> bool:
        return True

    def keeping_offsets(self) -> Self:
        reader = copy.copy(self)
        reader.keeps_offsets = True
        return reader

    def schema(self) -> Mapping[str, Field | None]:
        return {name: field_of(name, own) for name, own in self._types.items()}

    def shown_columns(self) -> dict[Any, str]:
        return {name: spelled(*own) for name, own in self._types.items()}

    def with_columns(self, names: list[str]) -> FileReader:
        files: Any = self.shards.files
        return JsonlReader(files, names, *self._options)

    def cache_identity(self) -> list[Any]:
        return ["Jsonl", self.shards.made_of(), list(self._types), self._limit]

    def __repr__(self) -> str:
        return f"Jsonl({self.shards})"


def is_jsonl(name: str) -> bool:
    return _NAME.search(name) is not None


def looks_like_jsonl(file: File) -> bool:
    """Tell by content whether a file, plain or gzip, starts with an object's first key."""
    return starts_as(file, lines.starts_like_jsonl)


def _find(storage: Storage, paths: Paths) -> list[File]:
    """Find the files. A folder gives its plain ".json" files only if it has no others."""
    # An iterator could not be gone through twice.
    again = list(paths) if isinstance(paths, Iterator) else paths
    try:
        return storage.find(again, wanted=is_jsonl, what="JSON Lines files")
    except FileNotFoundError:
        return storage.find(again, wanted=_is_json, what="JSON Lines files")


def _is_json(name: str) -> bool:
    return is_jsonl(name) or _ANY_JSON.search(name) is not None
