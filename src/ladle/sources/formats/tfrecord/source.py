"""The source that reads TFRecord files."""

import copy
import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from ladle._cache import Cache
from ladle._checks import flag, whole
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.block_layout import WINDOW
from ladle.sources.blocks.extents import REMEDY
from ladle.sources.blocks.record_files import MOVED, RecordFiles, size_limit
from ladle.sources.formats.file_reader import Field, FileReader, TableFiles
from ladle.sources.formats.images import decoding as images
from ladle.sources.formats.record_reader import RecordReader
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tfrecord import fallback, indexing, kernel, schema
from ladle.sources.formats.tfrecord.columns import Column, Misfit
from ladle.sources.io.batch_prefetcher import LOOKAHEAD, BatchPrefetcher
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.reader import Gather, Reader, cores
from ladle.sources.schema.whole_column import spelled
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming

# Metadata files that tools write next to their shards.
_SIDE_FILES = (".json", ".txt", ".pbtxt", ".md", ".yaml", ".yml", ".csv", ".idx", ".index")
_PROBLEMS = {
    fallback.FRAME: MOVED,
    fallback.CHECKSUM: indexing.BAD_CHECKSUM,
    fallback.MALFORMED: "a record is neither an Example nor a SequenceExample. "
    "Pass features=bytes to get records as they are.",
}


class TFRecords(TableFiles["TFRecordsReader"]):
    """Reads TFRecord files of `Example` or `SequenceExample` records, without TensorFlow.

    A sample and a batch are dicts of features. Files may be plain, gzip or zlib. The first use
    reads each file once, infers the schema, and stores an index.

    - `paths`: a path, glob, folder or URL, or a list of them.
    - `features`: None for all features, a list of names, or `bytes` for unparsed records. It may
      also be a dict that gives each name a dict with any of `shape`, `dtype`, `default` and
      `decode` ("raw" or "image"), as in `{"image": {"decode": "raw", "shape": (28, 28)}}`.
    - `verify`: whether to verify checksums, when indexing and at every read.
    - `max_record_size`: a limit in bytes, of at most 2 GiB. A longer record is never loaded, and
      raises `FormatError` when its sample is read.
    - `max_pixels`: an image with more pixels is not decoded, and raises `FormatError`.
    - `shuffle_window`: how many bytes of records from compressed or remote files `shuffle=True`
      mixes at a time. Plain local files get a true shuffle.
    - `storage_options`: options for fsspec, such as credentials for remote files.
    - `index_dir`: a folder or URL where indexes are looked for first, and stored.
    - `local_cache`: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        features: Sequence[str] | Mapping[str, Mapping[str, Any]] | type[bytes] | None = None,
        *,
        verify: bool = True,
        max_record_size: int | str = "256MiB",
        max_pixels: int = images.MAX_PIXELS,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(
            TFRecordsReader(
                paths, features, verify, max_record_size, max_pixels, shuffle_window, storage
            )
        )


class TFRecordsReader(RecordReader):
    """The reader behind `TFRecords`. The kernel parses the bytes that `RecordFiles` reads."""

    def __init__(
        self,
        paths: Paths,
        features: Sequence[str] | Mapping[str, Mapping[str, Any]] | type[bytes] | None,
        verify: bool,
        max_record_size: int | str,
        max_pixels: int,
        shuffle_window: int | str,
        storage: Storage,
    ) -> None:
        self._parses = features is not bytes
        asked = schema.requested(features) if self._parses else None
        self._verify = flag("verify", verify)
        self._limits = (
            size_limit("max_record_size", max_record_size),
            whole("max_pixels", max_pixels),
        )
        files = storage.find(paths, wanted=_may_be_shard, what="TFRecord files")
        self._asked = {name: dict(options) for name, options in (asked or {}).items()}
        self._options = self._verify, *self._limits, shuffle_window, storage
        settings = self._limits[0], self._verify
        found = storage.indexes(files, indexing.KIND, partial(indexing.build, *settings), settings)
        self.shards = RecordFiles(files, found, shuffle_window)
        self._forms = {"": schema.WHOLE_RECORD}
        if self._parses:
            self._forms = schema.forms(asked, indexing.Survey.of(found))
        if len(self) and not self._forms:
            problem = "no record has a feature. Pass features=bytes to get records as they are."
            raise self.shards.error(0, problem)
        forms = self._forms.values()
        self._columns = [Column(form, max_pixels) for form in forms]
        self._wanted = tuple((own.section, indexing.encoded(own.name), own.kind) for own in forms)
        decodes = [form.image for form in forms if form.image]
        if decodes:
            images.libraries()
        layout = None
        # Images of any size are left to collation, which stacks them if they agree.
        if not any(None in shape for shape in decodes):
            named = ((name, *form._replace(fill=())) for name, form in self._forms.items())
            layout = (TFRecords, *named)
        threads = self.shards.threads(decodes=bool(decodes))
        self.traits = Traits(
            layout=layout,
            bulk=True,
            threads=threads,
            blocks=self.shards.blocks,
            lookahead=self.shards.lookahead,
        )
        self._prefetcher: BatchPrefetcher | None = None  # once it is opened
        if kernel.chosen is not fallback and not self.shards.blocks and cores() > 1:
            self.traits = self.traits._replace(lookahead=LOOKAHEAD)

    def read(self, index: int) -> Any:
        return self.read_many([index])[0]

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        data = self._gather(np.array(ids, np.int64))
        if not self._parses:
            return list(data)
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]

    def gatherer(self) -> Gather:
        return self._gather

    def open(self, worker: int, closing: ExitStack) -> Reader:
        if self.shards.blocks or not self.traits.lookahead or kernel.chosen is fallback:
            return self
        opened: TFRecordsReader = copy.copy(self)
        opened._prefetcher = BatchPrefetcher(lambda ids: kernel.chosen.begin(*self._request(ids)))
        return opened

    def expect(self, upcoming: Upcoming) -> Reply:
        if self.shards.blocks:
            return super().expect(upcoming)
        return Reply.ENOUGH if self._prefetcher is None else self._prefetcher.expect(upcoming)

    def merged(self, parts: Sequence[Reader]) -> Reader | None:
        alike = [part for part in parts if isinstance(part, TFRecordsReader)]
        if len(alike) < len(parts) or any(part.traits.blocks for part in parts):
            return None
        if len({part.parsing() for part in alike}) > 1:
            return None
        merged: TFRecordsReader = copy.copy(self)
        merged.shards = self.shards.followed_by([part.shards for part in alike[1:]])
        return merged

    def parsing(self) -> tuple[object, ...]:
        """Return the settings that determine how a record becomes a sample."""
        # Defaults may be arrays, which cannot be compared as they are.
        forms = [form._replace(fill=(pickle.dumps(form.fill),)) for form in self._forms.values()]
        return self._parses, self._verify, self._limits, *self._forms, *map(repr, forms)

    def _request(self, ids: Ids) -> tuple[Any, ...]:
        # Only the C kernel survives a bus error.
        checked = kernel.chosen is fallback
        views = self.shards.views(np.ascontiguousarray(ids, np.int64), checked=checked)
        return *views, self._verify, self._wanted

    def _gather(self, ids: Ids) -> Any:
        chosen, ticket = kernel.chosen, self._prefetcher and self._prefetcher.ticket_for(ids)
        parsed = chosen.parse(*self._request(ids)) if ticket is None else chosen.collect(ticket)
        if isinstance(parsed, tuple):
            raise self._error(parsed[0], int(ids[parsed[1]]), parsed[2])
        data = {}
        for name, column, own in zip(self._forms, self._columns, parsed, strict=True):
            try:
                data[name] = column.build(own)
            except Misfit as misfit:
                problem = f"the feature {name!r} {misfit.problem}"
                raise self.shards.error(int(ids[misfit.row]), problem) from None
        return data if self._parses else data[""]

    def _error(self, fault: int, index: int, column: int) -> FormatError:
        if fault in _PROBLEMS:
            return self.shards.error(index, _PROBLEMS[fault])
        name, form = list(self._forms.items())[column]
        return self.shards.error(
            index,
            f"the feature {name!r} does not hold {schema.KINDS[form.kind]}, as it does in other "
            f"records. {REMEDY}",
        )

    def schema(self) -> dict[str, Field | None]:
        return {name: _field(name or "record", form) for name, form in self._forms.items()}

    def shown_columns(self) -> dict[Any, str] | None:
        fields = (_field(name, form) for name, form in self._forms.items())
        return {name: spelled(*rest) for name, *rest in fields} if self._parses else None

    def with_columns(self, names: list[str]) -> FileReader:
        files: Any = self.shards.files
        features = {name: self._asked.get(name, {}) for name in names}
        return TFRecordsReader(files, features, *self._options)

    def cache_identity(self) -> list[Any]:
        # Leave out an unset `pixel_type`, so that the keys of existing caches stay valid.
        forms = [
            (name, *map(_plain, form[:-1] if form.pixel_type is None else form))
            for name, form in self._forms.items()
        ]
        return ["TFRecords", self.shards.made_of(), forms, self._verify, self._limits]

    def __repr__(self) -> str:
        slow = ", without the C kernel" if kernel.chosen is fallback else ""
        return f"TFRecords({self.shards}{slow})"


def _may_be_shard(name: str) -> bool:
    return not name.lower().endswith(_SIDE_FILES) and name not in ("LICENSE", "README")


def _field(name: str, form: schema.FeatureSpec) -> Field:
    steps = (form.steps,) if form.section == fallback.SEQUENCE else ()
    if form.image:
        dtype = "uint8" if form.pixel_type is None else str(form.pixel_type)
        return Field(name, dtype, (*steps, *form.image))
    return Field(name, getattr(form.dtype, "__name__", str(form.dtype)), (*steps, *form.shape))


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, (np.dtype, type)) else value
