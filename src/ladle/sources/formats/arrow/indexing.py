"""Builds the index of an Arrow file in one scan: its blocks, their damage and their statistics.

Arrow stores no statistics. The stream format does not even store the offsets of its batches.
"""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from ladle.sources.formats.arrow import messages
from ladle.sources.formats.arrow.extents import GAP_BYTES, extents_of
from ladle.sources.formats.arrow.mapped import ELSEWHERE, places_in
from ladle.sources.formats.arrow.messages import DICTIONARY, Message, Messages, is_damage
from ladle.sources.formats.arrow.statistics import bounds_of, content_bytes, surveyed
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.schema.arrow_types import (
    Path,
    Survey,
    arrow,
    check_nesting,
    paths_of,
)

KIND = "arrow-1"

# Batches are joined into blocks of up to this many bytes, and up to this share of their file.
# Both decide ids, in every release.
_BLOCK_BYTES, _BLOCKS_A_FILE = 2**22, 32


def build(file: File, advance: Callable[[int], None]) -> Index:
    return _Indexer(file).run(advance)


def schema_of(file: File, message: bytes) -> Any:
    try:
        schema = messages.opened([message]).schema
        for field in schema:
            paths_of(field.type, (field.name,))  # A name that is not UTF-8 fails only when used.
        return schema
    except Exception as error:
        if not is_damage(error):
            raise
        problem = f"the schema cannot be read ({error}). The file is damaged: copy it again."
        raise file.damage(0, problem) from None


class _Indexer:
    """Goes through one file, a block at a time."""

    def __init__(self, file: File) -> None:
        self._file, self._messages = file, Messages(file)
        self._schema = schema_of(file, self._messages.schema)
        self._fields = [at for at, kind in enumerate(self._schema.types) if _is_shallow(kind)]
        self._in_force: list[Message] = []  # the dictionaries that the next block starts with
        self._batches: list[tuple[int, int, int]] = []
        self._dictionaries: list[tuple[int, int, int, bool]] = []
        self._blocks: list[tuple[int, int]] = []
        self._sizes: list[list[int]] = []
        self._bounds: list[list[Any]] = []
        self._damage: list[tuple[int, int | None, str]] = []
        self._surveys: dict[Path, Survey] = {}
        self._extents: dict[int, list[tuple[int, int]]] = {}  # by batch, if large and remote
        # For each column that can still be mapped, where its buffers lie in each batch.
        self._places: dict[int, list[tuple[int, int, int]]] = {}
        if file.remote is None:
            self._places = {field: [] for field in self._fields}

    def run(self, advance: Callable[[int], None]) -> Index:
        most = min(_BLOCK_BYTES, self._file.size // _BLOCKS_A_FILE)
        run: list[Message] = []  # the messages of the next block
        for message in self._messages:
            advance(message.stop - message.start)
            if message.kind == DICTIONARY and not message.problem:
                self._dictionaries.append(
                    (message.start, message.stop, message.dictionary, message.is_delta)
                )
                if self._messages.has_footer:
                    self._in_force.append(message)
                    continue
            is_near = run and run[-1].stop <= message.start <= message.stop <= run[0].start + most
            if run and (message.problem or run[-1].problem or not is_near):
                self._add(run)
                run = []
            run.append(message)
        self._add(run)
        return self._index()

    def _add(self, run: list[Message]) -> None:
        """Add a run of messages as one block. If it is damaged, add each batch as its own block."""
        batches = [own for own in run if own.kind != DICTIONARY or own.problem]
        if batches:
            read, faults = self._decoded(run, batches)
            if faults and len(batches) > 1:
                for message in run:
                    self._add([message])
                return
            self._add_block(batches, read, faults)
        for message in run:
            if message.kind == DICTIONARY:
                kept = (
                    own
                    for own in self._in_force
                    if message.is_delta or own.dictionary != message.dictionary
                )
                self._in_force = [*kept, message]

    def _decoded(
        self, run: list[Message], batches: list[Message]
    ) -> tuple[dict[int, Any], dict[int | None, str]]:
        """Return the valid columns, and the problem of each invalid one. The key None means all."""
        if batches[0].problem:
            return {}, {None: batches[0].problem}
        pieces = chain.from_iterable((own.header, own.body) for own in [*self._in_force, *run])
        try:
            read = list(messages.opened([self._messages.schema, *pieces]))
            if [len(batch) for batch in read] != [batch.rows for batch in batches]:
                raise arrow().ArrowInvalid("its counts of rows disagree")
        except Exception as error:
            return {}, {None: _problem(error)}
        columns: dict[int, Any] = {}
        faults: dict[int | None, str] = {}
        for field in self._fields:
            try:
                chunks = [batch.column(field) for batch in read]
                if list(map(len, chunks)) != list(map(len, read)):
                    raise arrow().ArrowInvalid("its counts of rows disagree")
                for chunk in chunks:
                    chunk.validate(full=True)
                columns[field] = chunks
            except Exception as error:
                faults[field] = _problem(error, f" in column {self._schema.names[field]!r}")
        return columns, faults

    def _add_block(
        self, batches: list[Message], read: dict[int, Any], faults: dict[int | None, str]
    ) -> None:
        self._damage += [(len(self._blocks), field, problem) for field, problem in faults.items()]
        mark = 0
        for piece in chain.from_iterable((own.header, own.body) for own in batches):
            mark = zlib.crc32(piece, mark)
        self._blocks.append((len(self._batches), mark))
        for number, own in enumerate(batches, len(self._batches)):
            if self._file.remote and own.stop - own.start > GAP_BYTES and not faults:
                self._extents[number] = extents_of(own, self._schema.types)
        # A damaged batch counts as at least one row, so that reading it raises.
        self._batches += [(own.start, own.stop, max(own.rows, bool(faults))) for own in batches]
        sizes, bounds = [0] * len(self._schema), list[Any]([None] * len(self._schema))
        for field, chunks in read.items():
            column = arrow().chunked_array(chunks)
            sizes[field], bounds[field] = sum(map(content_bytes, chunks)), bounds_of(column)
            name = self._schema.names[field]
            for path, kind in paths_of(column.type, (name,)).items() if len(column) else ():
                seen = surveyed(column, path[1:], kind)
                self._surveys[path] = self._surveys.get(path, Survey()) | seen
        self._sizes.append(sizes)
        self._bounds.append(bounds)
        for field, places in list(self._places.items()):
            chunks = read.get(field, [None] * len(batches))
            found = [places_in(*pair) for pair in zip(chunks, batches, strict=True)]
            places += found
            if ELSEWHERE in found:
                del self._places[field]

    def _index(self) -> Index:
        fields, bare = len(self._schema), self._schema.remove_metadata().serialize()
        places = np.array(list(self._places.values()), "<i8")
        arrays = {
            "schema": np.frombuffer(self._messages.schema, np.uint8),
            "batches": np.array(self._batches, "<i8").reshape(-1, 3),
            "dictionaries": np.array(self._dictionaries, "<i8").reshape(-1, 4),
            "blocks": np.array(self._blocks, "<i8").reshape(-1, 2),
            "sizes": np.array(self._sizes, "<i8").reshape(len(self._blocks), fields),
            "places": places.reshape(len(self._places), len(self._batches), 3),
        }
        if self._extents:
            arrays["divided"] = np.array(list(self._extents), "<i8")
            arrays["extents"] = np.array(list(self._extents.values()), "<i8")
        facts = {
            "schema": hashlib.sha256(bare).hexdigest()[:32],
            "footer": self._messages.has_footer,
            "ended": self._messages.is_ended,
            "damage": self._damage,
            "surveys": [[path, seen.saved()] for path, seen in self._surveys.items()],
            "bounds": self._bounds,
            "mapped": list(self._places),
        }
        return Index(facts, arrays)


def _problem(error: Exception, place: str = "") -> str:
    if not is_damage(error):
        raise error
    return f"cannot be read{place} ({str(error).strip():.300})"


def _is_shallow(kind: Any) -> bool:
    """Tell whether a type is within the nesting limit. Deeper columns raise only if selected."""
    with suppress(ValueError):
        check_nesting(kind, "")
        return True
    return False
